"""The names that a Lambda function can use: module aliases, constants, and the objects that plugins register."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from layerserve.layers.registry import Function

MAX_NAME_LENGTH = 1000
# A file does not contain the globals of a function. These names are modules by a convention that has no competitor.
MODULE_ALIASES = {
    **dict.fromkeys(("tf", "tensorflow", "ktf"), "tf"),
    **dict.fromkeys(("keras", "tf_keras"), "keras"),
    **dict.fromkeys(("K", "k", "KB", "kb", "backend", "keras_backend"), "keras.backend"),
    **dict.fromkeys(("ops", "kops"), "keras.ops"),
    **dict.fromkeys(("np", "numpy", "jnp"), "np"),
    **{name: f"keras.{name}" for name in ("activations", "applications")},
    "imagenet_utils": "keras.applications.imagenet_utils",
    "math": "math",
}
BUILTIN_NAMES = (
    *("abs", "bool", "float", "int", "len", "list", "max", "min", "pow", "print", "range", "slice", "sum", "tuple"),
)
# Applied in order, these give each function one name.
_NAME_SUBSTITUTIONS = (
    (r"^tensorflow\b", "tf"),
    (r"^(jax\.)?numpy\b", "np"),
    (r"^keras\.backend\.tf\.", "tf."),
    (r"^tf\.compat\.v2\.", "tf."),
    (r"^(tf(\.python|\.compat\.v1)?\.|tf_)keras\b", "keras"),
    (r"^keras_applications\.", "keras.applications."),
    (
        r"^keras\.(src\.(legacy\.)?|backend\.(?=(backend|ops|applications|activations)\.))",
        "keras.",
    ),  # import keras as K
    (r"^keras\.backend\.tensorflow_backend\.", "keras.backend."),
    (r"^keras\.ops\.(core|linalg|math|nn|numpy)\.", "keras.ops."),
    (r"^keras\.activations\.activations\.", "keras.activations."),
)
_CONSTANTS = {
    **{f"{module}.{name}": getattr(math, name) for module in ("np", "math") for name in ("pi", "e", "inf", "nan")},
    **dict.fromkeys(("np.newaxis", "tf.newaxis"), None),
    **{
        f"tf.{version}image.ResizeMethod.{name.upper()}": name.removesuffix("_neighbor")
        for version in ("", "compat.v1.")
        for name in ("area", "bicubic", "bilinear", "gaussian", "lanczos3", "lanczos5", "nearest_neighbor")
    },
}
_DTYPE_PATTERN = re.compile(r"(?:tf|tf\.dtypes|tf\.compat\.v1|np)\.(b?float\d\d|u?int\d\d?|bool)_?|(float|int|bool)")

# The functions and constants of plugins, by name.
PLUGIN_FUNCTIONS: dict[str, Callable[..., Any]] = {}
PLUGIN_CONSTANTS: dict[str, Any] = {}


@dataclass(frozen=True)
class Symbol:
    """A module, a function or a dtype, by its canonical name. A method has its object in `bound_args`."""

    name: str
    bound_args: tuple[Any, ...] = ()
    global_name: str = ""  # the alias through which the function refers to a module

    @property
    def dtype(self) -> str | None:
        match = _DTYPE_PATTERN.fullmatch(self.name)
        return match and (match[1] or {"float": "float32", "int": "int32"}.get(match[2], "bool"))


def resolve_name(name: str) -> Any:
    """Return the constant or the Symbol that the dotted `name` refers to."""
    if len(name) > MAX_NAME_LENGTH:
        raise NotImplementedError(f"a name of more than {MAX_NAME_LENGTH} characters")
    for pattern, replacement in _NAME_SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    return _CONSTANTS.get(name, Symbol(name))


def lambda_function(*names: str) -> Callable[[Function], Function]:
    """Register `function(layer, *args, **kwargs)` as the Python function `names` of Lambda layers.

        @lambda_function("l1_distance")
        def l1_distance(layer: Layer, inputs: list[Value]) -> Value:
            return g.absolute(inputs[0] - inputs[1])

    It applies to a layer whose function was saved by that name or cannot be translated, and to a global of that name.
    """

    def register_function(function: Function) -> Function:
        PLUGIN_FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register_function


def register_lambda_constants(**constants: Any) -> None:
    """Define global variables for the functions of Lambda layers: numbers, strings, arrays, or lists of them."""
    PLUGIN_CONSTANTS.update(constants)
