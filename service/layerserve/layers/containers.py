"""Sequential and Functional models, at the top level or nested, and their input layers."""

from graphlib import CycleError, TopologicalSorter
from typing import Any

from layerserve import graph as g
from layerserve.config_reader import MAX_INT32, ConfigReader
from layerserve.errors import ModelError
from layerserve.graph import Value
from layerserve.layers.framework_ops.dtypes import requires_float64
from layerserve.layers.layer_context import MAX_RANK, Layer
from layerserve.layers.lowered_model import MaskedValue
from layerserve.layers.registry import layer
from layerserve.spec import (
    NUMPY_TYPES,
    CallSpec,
    DType,
    LayerSpec,
    NarrowInputSpec,
    RoundedInputSpec,
    TensorRef,
    TensorSpec,
)
from layerserve.utils.nest import flatten_structure, map_structure

# The dtype used at run time for each dtype that an InputLayer can declare.
STORAGE_DTYPES: dict[str, DType] = {
    **{dtype: dtype for dtype in NUMPY_TYPES},
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32"),
    **dict.fromkeys(("uint32", "uint64"), "int64"),
}


def create_input_spec(name: str, shape: tuple[int | None, ...], dtype_name: str) -> TensorSpec:
    """Return the spec of an input whose declared dtype is `dtype_name`, a key of STORAGE_DTYPES."""
    dtype = STORAGE_DTYPES[dtype_name]
    if dtype_name in (dtype, "bfloat16"):  # NumPy has no bfloat16, so that input is float32 in every interface
        return TensorSpec(name, shape, dtype)
    return NarrowInputSpec(name, shape, dtype, dtype_name)


def get_input_specs(network: LayerSpec) -> list[TensorSpec]:
    """Return the name, shape and dtype of each input of `network`. Raises ModelError if a shape is missing."""
    if network.class_name == "Functional":
        layers_by_name = {sublayer.name: sublayer for sublayer in network.layers}
        return [_read_model_input(network, name, layers_by_name[ref.layer]) for name, ref in network.inputs.items()]
    if not network.layers:
        raise ModelError("the model has no layers")
    first = network.layers[0]
    if first.class_name != "InputLayer":
        raise ModelError(f'the first layer, "{first.name}", has no input shape: set its batch_input_shape')
    return [_read_model_input(network, first.name, first)]


def _read_model_input(network: LayerSpec, name: str, source: LayerSpec) -> TensorSpec:
    spec = _read_input_spec(name, source)
    is_rounded = spec.dtype == "float64" and not requires_float64(network, source.name)
    return RoundedInputSpec(spec.name, spec.shape, spec.dtype) if is_rounded else spec


def _read_input_spec(name: str, source: LayerSpec) -> TensorSpec:
    options = ConfigReader(source.config, f'input "{name}"')
    shape = options.get("batch_shape")
    has_valid_rank = isinstance(shape, list | tuple) and 0 < len(shape) <= MAX_RANK
    if not has_valid_rank or not all(size is None or (type(size) is int and 0 < size <= MAX_INT32) for size in shape):
        options.raise_invalid_value("batch_shape", f"1 to {MAX_RANK} sizes, each null or positive")
    if options.flag("ragged"):
        options.raise_unsupported("a ragged input")
    return create_input_spec(name, tuple(shape), options.choice("dtype", STORAGE_DTYPES, "float32"))


@layer("InputLayer", keeps_mask=True, ignores=("optional",))
def input_layer(layer: Layer, x: Value) -> Value:
    """Convert the input of a nested model to the declared dtype and rank."""
    input_spec = _read_input_spec(layer.spec.name, layer.spec)
    if x.rank == len(input_spec.shape) + 1 and x.shape[-1] == 1:
        x = g.squeeze(x, -1)
    elif x.rank == len(input_spec.shape) - 1 and input_spec.shape[-1] == 1:
        x = g.expand_dims(x, -1)
    if (x.dtype, input_spec.dtype) == ("float32", "float64"):
        return x  # a cast cannot restore any digits, and would move the following layers from kernels to the host
    return x if "string" in (x.dtype, input_spec.dtype) else g.cast(x, input_spec.dtype)


@layer("Sequential", "Pipeline")
def sequential(layer: Layer, x: Any) -> Any:
    current = map_structure(x, Value, lambda value: MaskedValue(value, layer.mask_of(value)))
    for sublayer in layer.spec.layers:
        current = layer.create_sublayer(sublayer).lower_call([current], {})
    return map_structure(current, MaskedValue, lambda y: layer.masked(y.value, y.mask))


@layer("Functional")
def functional(layer: Layer, inputs: Any) -> Any:
    network = layer.spec
    if isinstance(inputs, dict):
        inputs = [inputs[name] for name in (network.inputs if set(network.inputs) <= set(inputs) else sorted(inputs))]
    values = flatten_structure(inputs)
    if len(values) != len(network.inputs) or not all(isinstance(x, Value) for x in values):
        layer.raise_error(f"expected {len(network.inputs)} input tensor(s), got {len(values)} argument(s)")
    layers_by_name = {sublayer.name: sublayer for sublayer in network.layers}
    outputs_by_call: dict[tuple[str, int], list[Any]] = {}
    for source, x in zip(network.inputs.values(), values, strict=True):
        input_context = layer.create_sublayer(layers_by_name[source.layer])
        outputs_by_call[source.layer, 0] = [input_context.lower_call([MaskedValue(x, layer.mask_of(x))], {})]

    def resolve_reference(source: TensorRef) -> Any:
        outputs = outputs_by_call[source.layer, source.call]
        if not 0 <= source.index < len(outputs):
            layer.raise_error(f'"{source.layer}" has {len(outputs)} output(s), got output index {source.index}')
        return outputs[source.index]

    for sublayer, call_index, call in layer.get_cached("order", lambda: sort_calls(network)):
        args, kwargs = map_structure([call.args, call.kwargs], TensorRef, resolve_reference)
        outputs_by_call[sublayer.name, call_index] = flatten_structure(
            layer.create_sublayer(sublayer).lower_call(args, kwargs)
        )
    results = map(resolve_reference, network.outputs.values())
    outputs = [layer.masked(y.value, y.mask) if isinstance(y, MaskedValue) else g.convert_to_value(y) for y in results]
    if network.output_structure == "dict":
        return dict(zip(network.outputs, outputs, strict=True))
    return outputs if len(outputs) > 1 else outputs[0]


def sort_calls(network: LayerSpec) -> list[tuple[LayerSpec, int, CallSpec]]:
    """Return (layer, call index, call) for every call of a Functional model, in Keras's execution order.

    Raises ModelError if a call or an output refers to a call that does not exist, or if the calls form a cycle.
    """
    calls = {
        (spec.name, index): (spec, index, call) for spec in network.layers for index, call in enumerate(spec.calls)
    }
    input_keys = {(source.layer, 0) for source in network.inputs.values()}
    consumers: dict[tuple[str, int], list[tuple[str, int]]] = {key: [] for key in calls}
    for key, (_, _, call) in calls.items():
        for source in call.sources:
            if (source.layer, source.call) not in input_keys:
                consumers.setdefault((source.layer, source.call), []).append(key)
    for name, index in [*consumers, *((source.layer, source.call) for source in network.outputs.values())]:
        if (name, index) not in calls and (name, index) not in input_keys:
            raise ModelError(f'model "{network.name}" reads call {index} of layer "{name}", which it does not have')
    try:
        consumers_first = list(TopologicalSorter(consumers).static_order())
    except CycleError as error:
        name, _ = error.args[1][0]
        raise ModelError(f'model "{network.name}" has a cycle that includes layer "{name}"') from None
    # Keras runs each call as late as possible. The order determines the random streams, and the result of layers
    # that modify a mask in place.
    depths: dict[tuple[str, int], int] = {}
    for key in consumers_first:
        depths[key] = 1 + max((depths[consumer] for consumer in consumers[key]), default=0)
    return [calls[key] for key in sorted(calls, key=lambda key: -depths[key])]
