"""Replacement of layers with equivalent ones, and rejection of the layers that have no equivalent in the target."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NoReturn, TypeAlias

import numpy as np

from layerserve.errors import UnsupportedError
from layerserve.formats.keras.dialects import NETWORK_CLASSES
from layerserve.formats.keras.names import reserve_name
from layerserve.formats.keras.weights.lora import merge_lora_weights
from layerserve.layers.lowered_model import LoweredModel, MaskedValue
from layerserve.layers.lowering import infer_shapes
from layerserve.spec import Array, CallSpec, Config, LayerSpec, TensorRef
from layerserve.utils.nest import map_structure

MAX_REPORTED_LAYERS = 10
# hard_sigmoid(x * HARD_SIGMOID_SLOPE_RATIO) equals hard_sigmoid_fifth(x).
HARD_SIGMOID_SLOPE_RATIO = 6 / 5
_AFFINE_CLASS_PREFIXES = ("Dense", "Conv", "Depthwise")

# Maps a layer and its inputs to the sequence of layers that replaces it. Raises UnsupportedExportError.
RewriteRule: TypeAlias = Callable[[LayerSpec, list[MaskedValue]], list[LayerSpec]]
# A layer, and the reason why it cannot be exported.
LayerRejection: TypeAlias = tuple[LayerSpec, str]


class UnsupportedExportError(Exception):
    """The target has no equivalent of a layer. NetworkRewriter collects the messages into one UnsupportedError."""


def raise_export_error(target: str, rejections: Iterable[LayerRejection]) -> NoReturn:
    """Raise an UnsupportedError that lists the first MAX_REPORTED_LAYERS `rejections`."""
    descriptions = [f'layer "{layer.name}" ({layer.class_name}): {reason}' for layer, reason in rejections]
    omitted_count = len(descriptions) - MAX_REPORTED_LAYERS
    if omitted_count > 0:
        descriptions[MAX_REPORTED_LAYERS:] = [f"and {omitted_count} more"]
    raise UnsupportedError(f"the model cannot be exported to {target}: {'; '.join(descriptions)}")


def trace_network(network: LayerSpec) -> LoweredModel:
    """Lower `network` with example input shapes, to obtain the inputs and outputs of each layer. Needs no weights."""
    return infer_shapes(network, collects_weight_specs=True)[0]


def has_masked_input(inputs: Iterable[MaskedValue]) -> bool:
    return any(x.mask is not None for x in inputs)


def is_mask_source(layer: LayerSpec) -> bool:
    return layer.class_name == "Masking" or bool(layer.config.get("mask_zero"))


class NetworkRewriter:
    """Applies `rule` to every layer of one model, propagates frozen flags to sublayers, and assigns valid names.

    If `has_global_names` is true, layer names are unique across nested models, and otherwise within each model.
    """

    def __init__(
        self, target: str, rule: RewriteRule, sanitize_name: Callable[[str], str], *, has_global_names: bool
    ) -> None:
        self._target = target
        self._rule = rule
        self._sanitize_name = sanitize_name
        self._has_global_names = has_global_names
        self._global_names: set[str] = set()
        self._layer_inputs: dict[LayerSpec, list[MaskedValue]] = {}
        self._rejections: list[LayerRejection] = []

    def rewrite_model(self, network: LayerSpec) -> LayerSpec:
        """Return the rewritten `network`. Raises an UnsupportedError that lists the layers that `rule` rejects."""
        network = merge_lora_weights(network)
        self._layer_inputs = trace_network(network).layer_inputs
        (rewritten,) = self._rewrite_layer(network, is_parent_trainable=True)
        if self._rejections:
            raise_export_error(self._target, self._rejections)
        return replace(rewritten, name=self._sanitize_name(network.name))

    def _rewrite_layer(self, layer: LayerSpec, is_parent_trainable: bool) -> list[LayerSpec]:
        is_trainable = is_parent_trainable and layer.trainable
        if layer.class_name in NETWORK_CLASSES:
            return [self._rewrite_network(layer, is_trainable)]
        updated_layer = replace(
            layer,
            trainable=is_trainable,
            children={key: self._rewrite_wrapped_layer(child, is_trainable) for key, child in layer.children.items()},
            layers=[self._rewrite_wrapped_layer(sublayer, is_trainable) for sublayer in layer.layers],
        )
        try:
            return self._rule(updated_layer, self._layer_inputs.get(layer, []))
        except UnsupportedExportError as error:
            self._rejections.append((layer, str(error)))
            return [layer]

    def _rewrite_wrapped_layer(self, layer: LayerSpec, is_parent_trainable: bool) -> LayerSpec:
        replacements = self._rewrite_layer(layer, is_parent_trainable)
        if len(replacements) > 1:
            self._rejections.append((layer, "its replacement is several layers, which its wrapper cannot contain"))
        return replace(replacements[0], name=self._sanitize_name(layer.name))

    def _rewrite_network(self, network: LayerSpec, is_trainable: bool) -> LayerSpec:
        used_names = self._global_names if self._has_global_names else set()
        new_names = {layer.name: reserve_name(self._sanitize_name(layer.name), used_names) for layer in network.layers}

        def rename_ref(ref: TensorRef) -> TensorRef:
            return replace(ref, layer=new_names[ref.layer])

        sublayers: list[LayerSpec] = []
        for layer in network.layers:
            replacements = self._rewrite_layer(layer, is_trainable)
            calls = [
                CallSpec(*map_structure([call.args, call.kwargs], TensorRef, rename_ref))
                for call in replacements[0].calls
            ]
            for replacement in replacements:
                # The last replacement takes the name of the layer, so that the layer's consumers read its output.
                name = new_names[layer.name]
                if replacement is not replacements[-1]:
                    name = reserve_name(f"{name}_part", used_names)
                sublayers.append(replace(replacement, name=name, calls=calls))
                calls = [CallSpec((TensorRef(name, call_index),)) for call_index in range(len(calls))]
        inputs, outputs = map_structure([network.inputs, network.outputs], TensorRef, rename_ref)
        return replace(network, trainable=True, layers=sublayers, inputs=inputs, outputs=outputs)


def create_replacement(layer: LayerSpec, class_name: str, **config: object) -> LayerSpec:
    """Return a layer of `class_name` with the name and calls of `layer`, and no weights."""
    return LayerSpec(class_name, layer.name, dict(config), layer.calls)


def override_config(layer: LayerSpec, **overrides: object) -> LayerSpec:
    """Return a copy of `layer` with `overrides` in its config."""
    return replace(layer, config=layer.config | overrides)


def select_keys(config: Config, keys: Sequence[str]) -> Config:
    return {key: config[key] for key in keys if key in config}


def split_activation_layer(layer: LayerSpec) -> list[LayerSpec]:
    """If the activation of an affine `layer` is itself a layer, return the two in sequence. Else return `[layer]`."""
    if layer.children.keys() != {"activation"} or not _is_affine_layer(layer):
        return [layer]
    return [replace(override_config(layer, activation="linear"), children={}), layer.children["activation"]]


def _is_affine_layer(layer: LayerSpec) -> bool:
    """Return whether `layer` computes an affine function and then applies its activation."""
    return layer.class_name.startswith(_AFFINE_CLASS_PREFIXES) and "LSTM" not in layer.class_name


def convert_hard_sigmoid(
    layer: LayerSpec, source_activation: str, target_activation: str, input_scale: float
) -> list[LayerSpec]:
    """Replace `source_activation` with `target_activation`, whose input must be multiplied by `input_scale`."""
    if layer.config.get("recurrent_activation") == source_activation:
        # The third block of the weights is the candidate state, which does not use recurrent_activation.
        gate_scales = [input_scale, input_scale, 1]
        if "GRU" not in layer.class_name:
            gate_scales.append(input_scale)
        layer = _scale_weights(override_config(layer, recurrent_activation=target_activation), gate_scales)
    if layer.config.get("activation") != source_activation:
        return [layer]
    converted_layer = override_config(layer, activation=target_activation)
    if layer.class_name == "Activation":
        return [create_replacement(layer, "Rescaling", scale=input_scale, offset=0.0), converted_layer]
    if not _is_affine_layer(layer):
        raise UnsupportedExportError("hard_sigmoid has a different slope in the target")
    return [_scale_weights(converted_layer, [input_scale])]


def _scale_weights(layer: LayerSpec, block_scales: Sequence[float]) -> LayerSpec:
    """Divide the last axis of each weight into equal blocks, and multiply each block by its item of `block_scales`."""

    def scale_array(array: Array) -> Array:
        return np.asarray(array * np.repeat(block_scales, array.shape[-1] // len(block_scales)), np.float32)

    weights = {name: replace(weight, array=scale_array(weight.array)) for name, weight in layer.weights.items()}
    return replace(layer, weights=weights)


def convert_to_scalar_axis(layer: LayerSpec) -> LayerSpec:
    """Return a BatchNormalization `layer` with an integer `axis`. Keras 2 saves a list, which may have several axes."""
    axis = layer.config.get("axis", -1)
    if not isinstance(axis, list | tuple):
        return layer
    if len(axis) > 1:
        raise UnsupportedExportError(f"the target supports a single axis, got axis={list(axis)}")
    return override_config(layer, axis=axis[0])
