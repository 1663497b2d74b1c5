"""The `op` decorator, which registers one function under an op's Keras 3, Keras 2 and raw TensorFlow names."""

import base64
import inspect
import reprlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias, get_args

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Operand, Value
from layerserve.layers.framework_ops.dtypes import convert_op_arguments
from layerserve.layers.framework_ops.static import evaluate_constants, evaluate_static
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import Function, layer
from layerserve.spec import Array, Config, DType, LayerSpec
from layerserve.utils.nest import flatten_structure

COMMON_ARGUMENT_ALIASES = {"x1": "x", "x2": "y", "keep_dims": "keepdims", "reduction_indices": "axis", "dim": "axis"}
# Arguments that change where or how an op runs, and never its result.
IGNORED_ARGUMENTS = {
    "name",
    "validate_indices",
    "use_cudnn_on_gpu",
    "synchronized",
    "flash_attention",
    "optimize",
    "sparse",
    "sparse_gradient",
    "grad_a",
    "grad_b",
    "grad_x",
    "grad_y",
}
# TensorFlow 1 functions that have the name of a TensorFlow 2 function but compute something else.
INCOMPATIBLE_V1_FUNCTIONS = {"tf.compat.v1.image.resize", "tf.compat.v1.where"}
INTEGER_DTYPES: tuple[DType, ...] = ("int32", "int64")
NUMBER_DTYPES: tuple[DType, ...] = (*INTEGER_DTYPES, "float32", "float64")
TENSOR_ANNOTATIONS = (Value, Value | None, Operand, Operand | None, list[Value])

# Takes the index of a sample, the operands and the attributes, and returns other operands. See `dynamic.py`.
SampleFunction: TypeAlias = Callable[[int, list[Array], Config], list[Array]]

OP_DEFINITIONS: dict[str, "OpDefinition"] = {}
# The raw ops by their names in a TensorFlow graph.
GRAPH_OPS: dict[str, "OpDefinition"] = {}


def op(keras: str = "", tf: str = "", raw: str = "", **argument_aliases: str) -> Callable[[Function], Function]:
    """Register a function as the ops in `keras`, `tf` and `raw`, each a space-separated list of names.

    `argument_aliases` maps a framework's argument name to the function's. The function's annotations determine how
    arguments are converted: Value and list[Value] are tensors, an Operand may also remain a Python number, and any
    other type is a Python value, computed from shapes if the node passes a tensor.

    The function raises NotImplementedError, with the name of the feature, for arguments that it does not support.
    """

    def register_function(function: Function) -> Function:
        definition = OpDefinition(function, COMMON_ARGUMENT_ALIASES | argument_aliases, keras.partition(" ")[0])
        # Keras 2 records the name of the API version that implements the function, which varies by release.
        tf_names = [f"tf.{version}{name}" for name in tf.split() for version in ("", "compat.v1.")]
        for names in (
            [f"keras.ops.{name}" for name in keras.split()],
            [name for name in tf_names if name not in INCOMPATIBLE_V1_FUNCTIONS],
            [f"tf.raw_ops.{name}" for name in raw.split()],
        ):
            OP_DEFINITIONS.update(dict.fromkeys(names, definition))
            layer(*names)(definition.lower_call)
        for name in raw.split():
            GRAPH_OPS.setdefault(name, definition)
        return function

    return register_function


def graph_op(
    names: str, create_sample: SampleFunction | None = None, **argument_aliases: str
) -> Callable[[Function], Function]:
    """Register a function as the raw ops `names` for imported graphs only, in preference to a definition by `op`.

    A parameter named `context` receives the NodeContext. A function whose result has a data-dependent shape annotates
    its operands as Array and returns arrays; it is then called at run time.
    """

    def register_function(function: Function) -> Function:
        definition = OpDefinition(function, COMMON_ARGUMENT_ALIASES | argument_aliases, "", create_sample)
        GRAPH_OPS.update(dict.fromkeys(names.split(), definition))
        return function

    return register_function


class OpDefinition:
    """An op function, with the rules that bind a node's arguments to its parameters."""

    def __init__(
        self,
        function: Callable[..., Any],
        argument_aliases: dict[str, str],
        keras_class: str,
        create_sample: SampleFunction | None = None,
    ) -> None:
        self.function = function
        self.argument_aliases = argument_aliases
        self.keras_class = keras_class
        self.create_sample = create_sample
        self.signature = inspect.signature(function)

    def lower_call(self, layer: Layer, /, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
        layer.ignore_keys(*layer.config)
        (args, kwargs), float_dtype = convert_op_arguments(layer.spec, (args, kwargs))
        try:
            return self._call_function(self.bind_arguments(layer.spec, args, kwargs | {"mask": mask}), float_dtype)
        except NotImplementedError as error:
            layer.raise_unsupported(str(error))

    def lower_node(self, context: object, inputs: Sequence[Any], attributes: Config) -> Any:
        """Apply the function to the inputs and the decoded attributes of a graph node."""
        options = self._select_attributes(attributes)
        if self._has_parameter("context"):
            options["context"] = context
        return self._call_function(self._bind_options(inputs, options), "float32")

    def bind_arguments(self, spec: LayerSpec, args: Sequence[Any], kwargs: Config) -> inspect.BoundArguments:
        """Bind the arguments of a call and the config of `spec` to the function's parameters."""
        return self._bind_options(args, self._read_config_arguments(spec) | kwargs)

    def get_parameter_annotation(self, key: str) -> Any:
        parameter = self.signature.parameters[key]
        if parameter.kind == parameter.VAR_POSITIONAL:
            return list[Array] if parameter.annotation == Array else list[Value]
        return parameter.annotation

    def _bind_options(self, args: Sequence[Any], arguments: Config) -> inspect.BoundArguments:
        options = {}
        for key, value in arguments.items():
            if value is not None and self._has_parameter(key):
                options[self.argument_aliases.get(key, key)] = value
            elif key not in IGNORED_ARGUMENTS and not _is_unset(value):
                raise NotImplementedError(f"the argument {key}")
        return self.signature.bind(*args, **options)

    def _call_function(self, bound: inspect.BoundArguments, float_dtype: DType) -> Any:
        for key, value in bound.arguments.items():
            bound.arguments[key] = _convert_argument(key, value, self.get_parameter_annotation(key), float_dtype)
        return self.function(*bound.args, **bound.kwargs)

    def _read_config_arguments(self, spec: LayerSpec) -> Config:
        if spec.class_name.startswith("keras."):
            return {
                key: value
                for key, value in spec.config.items()
                if key not in ("dtype", "promotes_int64") or self._has_parameter(key)
            }
        return {key: _parse_attribute(value) for key, value in self._select_attributes(spec.config).items()}

    def _select_attributes(self, attributes: Config) -> Config:
        """Omit empty lists, and the capitalized attributes, which describe the types and the count of the operands."""
        return {
            key: value
            for key, value in attributes.items()
            if (self._has_parameter(key) or key[:1].islower()) and not (isinstance(value, list) and not value)
        }

    def _has_parameter(self, key: str) -> bool:
        return self.argument_aliases.get(key, key) in self.signature.parameters


def _is_unset(value: Any) -> bool:
    return value is None or value is False or (isinstance(value, str) and not value)


def _convert_argument(key: str, value: Any, annotation: Any, float_dtype: DType) -> Any:
    if value is None or (annotation in (Operand, Operand | None) and isinstance(value, int | float)):
        return value
    if annotation == list[Value]:
        return [convert_to_tensor(item, float_dtype) for item in value]
    if annotation in TENSOR_ANNOTATIONS:
        return convert_to_tensor(value, float_dtype)
    if annotation == Array:
        return evaluate_constants([value])[0]
    if annotation == list[Array]:
        return evaluate_constants(value)
    static_value = evaluate_static(value)
    allowed_types = _get_leaf_types(annotation)
    if Any not in allowed_types and not all(
        isinstance(leaf, allowed_types) for leaf in flatten_structure(static_value)
    ):
        raise ShapeError(f"expected {key} to be of type {allowed_types[0].__name__}, got {reprlib.repr(static_value)}")
    return static_value


@cache
def _get_leaf_types(annotation: Any) -> tuple[Any, ...]:
    """Return the leaf types of an annotation such as Sequence[int] | None. float and bool also accept an int."""
    if parts := get_args(annotation):
        return tuple(leaf for part in parts for leaf in _get_leaf_types(part))
    return (annotation, int) if annotation in (float, bool) else (annotation,)


def convert_to_tensor(value: Any, float_dtype: DType = "float32") -> Value:
    """Convert nested lists of numbers, arrays and Values to a Value. Python integers are int32, as in TensorFlow."""
    if isinstance(value, Value):
        return value
    items = flatten_structure(value)
    if any(isinstance(item, Value) for item in items):
        return g.stack([convert_to_tensor(item, float_dtype) for item in value])
    constant = g.constant(value, "int32" if all(type(item) is int and abs(item) < 2**31 for item in items) else None)
    if constant.dtype == "string":
        raise ShapeError(f"expected a tensor or numbers, got {reprlib.repr(value)}")
    return g.constant(value, "float64") if (constant.dtype, float_dtype) == ("float32", "float64") else constant


def _parse_attribute(attribute: Config) -> Any:
    """Return the value of a TensorFlow node attribute in protobuf's JSON encoding."""
    match attribute:
        case {"i": number}:
            return int(number)
        case {"s": text}:
            return base64.b64decode(text).decode()
        case {"type": name}:
            return str(name).removeprefix("DT_").lower()
        case {"list": items}:
            return [int(number) for number in items.get("i", [])] or None
    return attribute.get("b", attribute.get("f"))


def get_storage_dtype(name: str) -> DType:
    """Return the run-time dtype for a framework's dtype `name`: narrow floats and integers have 32 bits."""
    if name in ("float64", "double"):
        return "float64"
    if "float" in name or name == "half":
        return "float32"
    if "int" in name:
        return "int64" if name.endswith("64") else "int32"
    if name != "bool":
        raise ShapeError(f"expected a numeric or boolean dtype, got {name!r}")
    return "bool"


def cast_if_specified(x: Value, dtype: str | None) -> Value:
    return x if dtype is None else g.cast(x, get_storage_dtype(dtype))


def require_dtype(dtypes: Sequence[DType], *operands: Value) -> None:
    """Raise ShapeError unless each of `operands` has one of `dtypes`. A host callback would fail only at run time."""
    for x in operands:
        if x.dtype not in dtypes:
            raise ShapeError(f"expected a tensor of {' or '.join(dtypes)}, got {x.dtype}")
