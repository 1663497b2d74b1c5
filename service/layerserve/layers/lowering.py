"""Lowering of a model's layers to graph values, shape inference, and collection of weight specs."""

import secrets
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from layerserve import graph as g
from layerserve.errors import LimitError, ModelError, ShapeError, UnsupportedError
from layerserve.graph import Shape
from layerserve.layers.containers import get_input_specs
from layerserve.layers.layer_context import Layer
from layerserve.layers.lowered_model import LoweredModel, MaskedValue, WeightSpec
from layerserve.layers.registry import UNSUPPORTED_LAYERS, get_layer_definition
from layerserve.spec import Array, LayerSpec
from layerserve.utils.nest import flatten_structure

# Sizes to try for unknown axes: first those that can be halved many times, then factors that a Reshape may need.
TRIAL_SIZES = (256, 384, 1024, 2048, 5040, 15120, 65536, 131072, 257, 321, 1, 2, 3, 4, 8, 16, 32, 64, 128, 224)
TRIAL_BATCH_SIZES = (2, 3)
# Call counts multiply with each level of nesting, so a small file can describe an exponentially large graph.
MAX_LAYER_CALLS = 30_000
CUSTOM_LAYER_MESSAGE = (
    "not a built-in layer. Define it with @layerserve.layer in a module and serve with --plugin MODULE, "
    "or save the model without this custom layer"
)


def lower_model(
    network: LayerSpec,
    shapes: Sequence[Shape],
    *,
    training: bool = False,
    carry_state: bool = False,
    dynamic_sizes: tuple[int, ...] = (),
) -> LoweredModel:
    """Lower `network` for inputs of `shapes`, which include the batch axis.

    With `carry_state`, the initial states of stateful layers are placeholders instead of zeros. `dynamic_sizes` holds
    the known sizes of the model's dynamic dimensions. Raises ModelError if a layer cannot take the shapes.
    """
    return _lower_network(LoweredModel(training, carry_state, dynamic_sizes=dynamic_sizes), network, shapes)


def _lower_network(lowered: LoweredModel, network: LayerSpec, shapes: Sequence[Shape]) -> LoweredModel:
    input_specs = get_input_specs(network)
    lowered.inputs = [
        g.placeholder(shape, spec.storage_dtype, spec.name) for spec, shape in zip(input_specs, shapes, strict=True)
    ]
    if not lowered.training:
        # For layers saved with training=True (Monte Carlo dropout). The input operand prevents constant folding.
        lowered.seed = g.host_callback(_generate_seed, lowered.inputs[:1], (), "int32", rowwise=False)
    outputs = flatten_structure(Layer(network, lowered).lower_call([[MaskedValue(x) for x in lowered.inputs]], {}))
    lowered.outputs = [y.value for y in outputs]
    lowered.masks = [y.mask for y in outputs]
    return lowered


def _generate_seed(_: object) -> Array:
    return np.array(secrets.randbits(31), np.int32)


def infer_shapes(network: LayerSpec, *, collects_weight_specs: bool = False) -> list[LoweredModel]:
    """Lower `network` twice, with different trial sizes for its unknown axes, and return the results.

    An axis whose size differs between the results is variable. There is one result if only one choice of sizes is
    valid, or if `collects_weight_specs` is set and only the batch size is unknown. Raises ModelError if none is valid.
    """
    input_specs = get_input_specs(network)
    fixed_batch_size = next((spec.shape[0] for spec in input_specs if spec.shape[0]), None)

    def try_sizes(batch_size: int, trial_size: int) -> LoweredModel | ModelError:
        default_batch_size = batch_size if fixed_batch_size is None else fixed_batch_size
        shapes = [_fill_unknown_axes(spec.shape, default_batch_size, trial_size) for spec in input_specs]
        lowered = LoweredModel(trial_size=trial_size, weight_specs={} if collects_weight_specs else None)
        try:
            return _lower_network(lowered, network, shapes)
        except ModelError as error:
            if not isinstance(error.__cause__, ShapeError):
                raise
            return error

    has_unknown_axes = any(None in spec.shape[1:] for spec in input_specs)
    required_count = 1 if collects_weight_specs and not has_unknown_axes else 2
    results: list[LoweredModel] = []
    errors: list[ModelError] = []
    for trial_size in TRIAL_SIZES if has_unknown_axes else TRIAL_SIZES[:2]:
        result = try_sizes(TRIAL_BATCH_SIZES[len(results)], trial_size)
        if isinstance(result, ModelError):
            errors.append(result)
        else:
            results.append(result)
        if len(results) == required_count:
            return results
    if not results:
        raise errors[0]
    result = try_sizes(TRIAL_BATCH_SIZES[1], results[0].trial_size)
    return results if isinstance(result, ModelError) else [*results, result]


def _fill_unknown_axes(shape: Sequence[int | None], batch_size: int, trial_size: int) -> Shape:
    return (
        batch_size if shape[0] is None else shape[0],
        *(trial_size if size is None else size for size in shape[1:]),
    )


def collect_weight_specs(network: LayerSpec) -> dict[LayerSpec, dict[str, WeightSpec]]:
    """Validate the class and config of every layer, and return each layer's weight specs in Keras's order."""
    _reject_unsupported_layers(network)
    if (call_count := _count_calls(network)) > MAX_LAYER_CALLS:
        raise LimitError(
            f"the model is too large: it makes {call_count:,} layer calls, and the limit is {MAX_LAYER_CALLS:,}"
        )
    specs_by_layer, *other_results = (
        lowered.weight_specs or {} for lowered in infer_shapes(network, collects_weight_specs=True)
    )
    for other_specs in other_results:
        for layer, weight_specs in specs_by_layer.items():
            for name, weight_spec in weight_specs.items():
                if other_specs[layer][name].shape != weight_spec.shape:
                    raise ModelError(
                        f'layer "{layer.name}": the shape of weight "{name}" depends on an input axis of unknown size. '
                        "Set the size of that axis in batch_input_shape"
                    )
    return specs_by_layer


def _count_calls(layer: LayerSpec) -> int:
    return 1 + sum(max(len(sublayer.calls), 1) * _count_calls(sublayer) for sublayer in layer.sublayers)


def _reject_unsupported_layers(network: LayerSpec) -> None:
    names_by_class = defaultdict(list)
    for layer in network.iter_layers():
        if get_layer_definition(layer.class_name) is None:
            names_by_class[layer.class_name].append(f'"{layer.name}"')
    if names_by_class:
        descriptions = (
            f"{class_name} ({', '.join(names)}): {_get_rejection_reason(class_name)}"
            for class_name, names in names_by_class.items()
        )
        raise UnsupportedError(f"the model has layers that cannot be served: {'; '.join(descriptions)}")


def _get_rejection_reason(class_name: str) -> str:
    if class_name in UNSUPPORTED_LAYERS:
        return UNSUPPORTED_LAYERS[class_name]
    if class_name.startswith(("tf.", "keras.ops.")):
        return "this op is not implemented. Define it with @layerserve.layer and serve with --plugin MODULE"
    return CUSTOM_LAYER_MESSAGE
