"""Verification that an exported topology, read with the target's semantics, computes the same graph as the model."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from layerserve.errors import ModelError, UnsupportedError
from layerserve.formats.containers.limits import LimitTracker, LoadLimits
from layerserve.formats.keras.dialects import Producer
from layerserve.formats.keras.export.rewriting import has_masked_input, raise_export_error, trace_network
from layerserve.formats.keras.topology import TopologyReader
from layerserve.graph import Graph, Value, placeholder, topological_sort
from layerserve.layers.layer_context import METADATA_KEYS, WEIGHT_OPTION_SUFFIXES, Layer
from layerserve.layers.lowered_model import LoweredModel, MaskedValue
from layerserve.spec import Config, LayerSpec, TensorRef
from layerserve.utils.nest import flatten_structure, map_structure


def check_equivalence(network: LayerSpec, topology: Config, producer: Producer, target: str) -> None:
    """Check that `topology`, read as a file of `producer`, lowers to the same graph as `network`.

    Raises an UnsupportedError that names `target` and the first layer whose output differs.
    """
    try:
        exported_network = TopologyReader(producer, LimitTracker(LoadLimits())).read_network(topology)
        exported = trace_network(exported_network)
    except ModelError as error:
        raise UnsupportedError(f"the model cannot be exported to {target}, where {error}") from None
    original = trace_network(network)
    numbering = _ValueNumbering()
    if numbering.assign_ids(original.outputs) == numbering.assign_ids(exported.outputs):
        return

    differing_paths = (
        path
        for path, outputs in original.layer_outputs.items()
        if path in exported.layer_outputs
        and numbering.assign_ids(outputs) != numbering.assign_ids(exported.layer_outputs[path])
    )
    path = next(differing_paths, ())
    layer = _find_layer(network, path)
    exported_layer = _find_layer(exported_network, path)
    if has_masked_input([*original.layer_inputs.get(layer, []), *exported.layer_inputs.get(exported_layer, [])]):
        raise_export_error(target, [(layer, "the target treats masked steps differently")])
    omitted_keys = [
        key
        for key, value in layer.config.items()
        if key not in exported_layer.config and _is_significant_option(key, value)
    ]
    reason = "the target computes different outputs"
    if omitted_keys:
        reason += f" without {', '.join(omitted_keys)}"
    raise_export_error(target, [(layer, reason)])


def is_equivalent_op(original: LayerSpec, converted: LayerSpec, inputs: list[MaskedValue]) -> bool:
    """Return whether two ops, each with one call, compute the same graph from `inputs`, the inputs of `original`."""
    placeholders = [MaskedValue(placeholder(x.value.shape, x.value.dtype)) for x in inputs]
    placeholders_by_ref = dict(zip(original.calls[0].sources, placeholders, strict=True))
    numbering = _ValueNumbering()

    def compute_output_ids(op: LayerSpec) -> tuple[int, ...]:
        call = op.calls[0]
        args, kwargs = map_structure([call.args, call.kwargs], TensorRef, placeholders_by_ref.__getitem__)
        outputs = Layer(op, LoweredModel()).lower_call(args, kwargs)
        return numbering.assign_ids([output.value for output in flatten_structure(outputs)])

    try:
        return compute_output_ids(original) == compute_output_ids(converted)
    except ModelError:
        return False


def _find_layer(layer: LayerSpec, path: tuple[str, ...]) -> LayerSpec:
    """Return the sublayer at `path`. A name in `path` that matches no sublayer is skipped."""
    for name in path:
        layer = next((sublayer for sublayer in layer.sublayers if sublayer.name == name), layer)
    return layer


def _is_significant_option(key: str, value: Any) -> bool:
    """Return whether omitting this config item is a likely cause of different outputs. Used only for the message."""
    if key in (*METADATA_KEYS, "implementation") or "mask" in key or key.endswith(WEIGHT_OPTION_SUFFIXES):
        return False
    return any(repr(leaf) not in ("None", "False", "0", "0.0", "1") for leaf in flatten_structure(value))


def _get_dtype_family(value: Value) -> str:
    """Return a key that is equal for int32 and int64, and distinct for all other dtypes."""
    return value.dtype.rstrip("0123456789")


class _ValueNumbering:
    """Assigns one id to values that apply the same ops to the same shapes. Weights of equal shape count as equal."""

    def __init__(self) -> None:
        self._ids_by_value: dict[Value, int] = {}
        self._ids_by_expression: dict[Hashable, int] = {}

    def assign_ids(self, structure: Any) -> tuple[int, ...]:
        """Return the id of each value in the nested `structure`."""
        values = flatten_structure(structure)
        for value in topological_sort(values, stop=self._ids_by_value):
            is_cast = value.attrs.get("function") == "cast"
            if is_cast and _get_dtype_family(value) == _get_dtype_family(value.inputs[0]):
                self._ids_by_value[value] = self._ids_by_value[value.inputs[0]]
            elif value not in self._ids_by_value:
                attributes = (
                    () if value.op == "placeholder" else tuple(map(self._encode_attribute, value.attrs.values()))
                )
                input_ids = tuple(self._ids_by_value[source] for source in value.inputs)
                expression = (value.op, value.shape, _get_dtype_family(value), attributes, input_ids)
                self._ids_by_value[value] = self._ids_by_expression.setdefault(expression, len(self._ids_by_expression))
        return tuple(self._ids_by_value[value] for value in values)

    def _encode_attribute(self, attribute: Any) -> Hashable:
        if isinstance(attribute, Graph):
            return self.assign_ids(attribute.outputs)
        if isinstance(attribute, np.ndarray):
            return attribute.astype(np.float64).tobytes()
        return attribute.__qualname__ if callable(attribute) else repr(attribute)
