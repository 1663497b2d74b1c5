"""Calls and attributes in a Lambda function: the dispatch by name, Python's built-ins, `math` and NumPy."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from layerserve.graph import Value
from layerserve.layers.lambdas.frameworks import FUNCTIONS, add_terms, cast, get_shape
from layerserve.layers.lambdas.names import PLUGIN_FUNCTIONS, Symbol, resolve_name
from layerserve.layers.lambdas.nodes import NodeBuilder, get_canonical_name
from layerserve.layers.lambdas.operators import apply_operator, check_static_size, has_tensor
from layerserve.spec import FLOAT_DTYPES, Config

# NumPy computes these in float64 if the arguments are constants. No result is larger than the broadcast arguments.
_ELEMENTWISE_NUMPY_NAMES = (
    "abs ceil cos exp floor log log10 log1p log2 maximum minimum power round sin sqrt square tan tanh"
)
_OTHER_NUMPY_NAMES = "array asarray expand_dims max mean min prod reshape squeeze std sum transpose"
_NUMPY_FUNCTIONS = {name: getattr(np, name) for name in f"{_ELEMENTWISE_NUMPY_NAMES} {_OTHER_NUMPY_NAMES}".split()}
# The input dtypes for which the result differs among NumPy, jax.numpy and keras.ops.
_AMBIGUOUS_NUMPY_DTYPES = {
    **dict.fromkeys(("ceil", "floor", "reciprocal"), ("bool", "int32", "int64")),
    **dict.fromkeys(("left_shift", "right_shift", "bitwise_left_shift", "bitwise_right_shift"), ("int32", "int64")),
    **dict.fromkeys(("conjugate", "round"), ("bool",)),
}
_NUMPY_ACCUMULATION_NAMES = ("cumprod", "cumsum", "mean", "std", "sum", "var")
_MATH_NAMES = ("ceil", "cos", "exp", "floor", "log", "log10", "log2", "pow", "sin", "sqrt", "tan", "tanh")
_ARRAY_METHODS = ("max", "mean", "min", "squeeze", "std", "sum")


def get_items(builder: NodeBuilder, sequence: Any) -> list[Any]:
    """Return the items of a list or a tuple, or of a vector such as the result of tf.shape."""
    if isinstance(sequence, Value | np.ndarray) and len(sequence.shape) == 1:
        builder.count_values(sequence.shape[0])
        return [apply_operator(builder, "[]", sequence, index) for index in range(sequence.shape[0])]
    if not isinstance(sequence, list | tuple):
        raise TypeError(f"expected a list, a tuple or a vector, got {type(sequence).__name__}")
    builder.count_values(len(sequence))
    return list(sequence)


def get_attribute(builder: NodeBuilder, owner: Any, name: str) -> Any:
    match owner, name:
        case Symbol(), _ if owner.dtype is None:
            return resolve_name(f"{owner.name}.{name}")
        case Value() | np.ndarray(), "shape" | "_keras_shape":
            return get_shape(builder, owner)
        case Value() | np.ndarray(), "ndim":
            return len(owner.shape)
        case Value() | np.ndarray(), "dtype":
            return str(owner.dtype)
        case Value() | np.ndarray(), "T":
            return call_function(builder, Symbol("np.transpose"), [owner], {})
        case Value() | np.ndarray(), _ if name in _ARRAY_METHODS:
            return Symbol(f"np.{name}", (owner,))
        case (Value() | np.ndarray(), "astype" | "get_shape" | "reshape" | "set_shape") | (tuple(), "as_list"):
            return Symbol(f"method.{name}", (owner,))
        case tuple(), "rank" | "ndims":
            return len(owner)
        case (int(), "value") | (str(), "name" | "base_dtype"):  # of a TensorFlow 1 dimension, and of a dtype
            return owner
    raise NotImplementedError(f"the attribute {name!r} of a {'tensor' if has_tensor([owner]) else 'Python value'}")


def is_function_defined(name: str) -> bool:
    if name.startswith("plugin."):
        return name.removeprefix("plugin.") in PLUGIN_FUNCTIONS
    return name in FUNCTIONS or name in _BUILTINS or get_canonical_name(name) is not None


def call_function(builder: NodeBuilder, function: Symbol, args: list[Any], kwargs: Config) -> Any:
    """Call `function`. Raises NotImplementedError, with its name, if it is not defined."""
    args = [*function.bound_args, *args]
    module, _, base_name = function.name.rpartition(".")
    if module == "plugin" and base_name in PLUGIN_FUNCTIONS:
        return PLUGIN_FUNCTIONS[base_name](builder.layer, *args, **kwargs)
    kwargs = {key: value for key, value in kwargs.items() if key != "name"}
    if function.dtype and module == "np":
        return _convert_array(builder, args[0], function.dtype)
    if not has_tensor([args, kwargs]):
        if module == "math" and base_name in _MATH_NAMES:
            return getattr(math, base_name)(*args, **kwargs)
        if module in ("np", "math") and base_name in _NUMPY_FUNCTIONS:
            return _call_numpy(base_name, args, kwargs)
    if module == "np" and (tensors := [x for x in args if isinstance(x, Value)]):
        _check_numpy_dtypes(base_name, tensors[0].dtype, kwargs.get("dtype"))
    for name in _list_candidate_names(builder, function.name):
        if definition := _BUILTINS.get(name) or FUNCTIONS.get(name) or FUNCTIONS.get(get_canonical_name(name) or ""):
            return definition(builder, *args, **kwargs)
        if get_canonical_name(name):
            return builder.call_op(name, *args, **kwargs)
    raise NotImplementedError(f"the function {function.name.removeprefix('plugin.')}")


def _check_numpy_dtypes(name: str, input_dtype: str, result_dtype: str | None) -> None:
    """Reject the dtypes for which the NumPy function `name` differs from that of keras.ops."""
    if input_dtype in _AMBIGUOUS_NUMPY_DTYPES.get(name, ()):
        raise NotImplementedError(f"np.{name} of a tensor of {input_dtype}")
    is_truncated = input_dtype in FLOAT_DTYPES and "int" in (result_dtype or "") and not name.startswith("cum")
    if name in _NUMPY_ACCUMULATION_NAMES and (result_dtype == "bool" or is_truncated):
        raise NotImplementedError(f"np.{name} of a tensor of {input_dtype} with dtype={result_dtype}")


def _list_candidate_names(builder: NodeBuilder, name: str) -> list[str]:
    """Return `name`, followed by the names of the functions that compute the same on tensors."""
    module, _, base_name = name.rpartition(".")
    if module == "math":
        return [f"tf.math.{base_name}"]
    # keras.ops follows NumPy. Keras 3 has no such functions in keras.backend, and programs import keras.ops as K.
    if module in ("np", "np.linalg") or (module == "keras.backend" and builder.origin["keras_version"] == 3):
        return [name, f"keras.ops.{base_name}"]
    return [name, name.replace("tf.compat.v1.", "tf.")]


def _call_numpy(name: str, args: list[Any], kwargs: Config) -> Any:
    if unsupported_keys := kwargs.keys() - {"axis", "axes", "dtype", "keepdims", "newshape", "shape"}:
        raise NotImplementedError(f"the argument {min(unsupported_keys)} of np.{name}")
    options = [*args[1:], *kwargs.values()]
    dtypes = [option for option in options if isinstance(option, str)]
    if np.asarray(args[0]).dtype.kind not in "biuf" or any(Symbol(f"np.{dtype}").dtype is None for dtype in dtypes):
        raise TypeError("expected numbers and a numeric dtype")
    # A further array would be the parameter `out`, and a list or a dict would be a structured dtype.
    if name in _ELEMENTWISE_NUMPY_NAMES.split():
        is_valid = len(args) <= getattr(_NUMPY_FUNCTIONS[name], "nin", 2) and not kwargs
        check_static_size(*args)
    else:
        dtype = args[1] if name.endswith("array") and len(args) > 1 else kwargs.get("dtype")
        is_valid = len(args) <= 2 and isinstance(dtype, str | None)
    if not is_valid:
        raise NotImplementedError(f"np.{name} with these arguments")
    with np.errstate(all="ignore"):
        return _NUMPY_FUNCTIONS[name](*args, **kwargs)


def _convert_array(builder: NodeBuilder, x: Any, dtype: str) -> Any:
    return cast(builder, x, dtype) if has_tensor(x) else _call_numpy("array", [x, dtype], {})[()]


def _reshape_array(builder: NodeBuilder, x: Any, *sizes: Any) -> Any:
    return call_function(builder, Symbol("np.reshape"), [x, sizes[0] if len(sizes) == 1 else sizes], {})


def _define_conversion(python_type: type, dtype: str) -> Callable[..., Any]:
    return lambda builder, x: cast(builder, x, dtype) if isinstance(x, Value) else python_type(x)


def _define_extremum(function: Callable[..., Any], op_name: str) -> Callable[..., Any]:
    def compute_extremum(builder: NodeBuilder, *args: Any) -> Any:
        items = get_items(builder, args[0]) if len(args) == 1 else args
        return reduce(lambda x, y: builder.call_op(op_name, x, y), items) if has_tensor(items) else function(items)

    return compute_extremum


def _list_range(builder: NodeBuilder, *bounds: int) -> list[int]:
    builder.count_values(len(range(*bounds)))
    return list(range(*bounds))


_BUILTINS: dict[str, Callable[..., Any]] = {
    "abs": lambda builder, x: builder.call_op("keras.ops.absolute", x) if isinstance(x, Value) else abs(x),
    "float": _define_conversion(float, "float32"),
    "int": _define_conversion(int, "int32"),
    "len": lambda builder, x: get_shape(builder, x)[0] if isinstance(x, Value) else len(x),
    "list": get_items,
    "max": _define_extremum(max, "keras.ops.maximum"),
    "min": _define_extremum(min, "keras.ops.minimum"),
    "pow": lambda builder, x, y: apply_operator(builder, "**", x, y),
    "print": lambda builder, *args, **kwargs: None,
    "range": _list_range,
    "slice": lambda builder, *bounds: slice(*bounds),
    "sum": add_terms,
    "tuple": lambda builder, sequence: tuple(get_items(builder, sequence)),
    "method.as_list": get_items,
    "method.astype": _convert_array,
    "method.get_shape": get_shape,
    "method.reshape": _reshape_array,
    "method.set_shape": lambda builder, x, shape: None,
}
