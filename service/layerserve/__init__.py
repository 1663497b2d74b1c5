"""Serve TensorFlow.js and Keras models with no TensorFlow.

    model = layerserve.load("model.keras")
    model.predict(x)

The exported names are imported on first use, so importing the package is fast and starts no server.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from layerserve.errors import DivergedError as DivergedError
    from layerserve.errors import InputError as InputError
    from layerserve.errors import LayerserveError as LayerserveError
    from layerserve.errors import LimitError as LimitError
    from layerserve.errors import ModelError as ModelError
    from layerserve.errors import UnsupportedError as UnsupportedError
    from layerserve.layers import Layer as Layer
    from layerserve.layers import layer as layer
    from layerserve.layers.lambdas.names import lambda_function as lambda_function
    from layerserve.layers.lambdas.names import register_lambda_constants as register_lambda_constants
    from layerserve.model import Model as Model
    from layerserve.model import load as load
    from layerserve.training import Callback as Callback

_NAMES_BY_MODULE = {
    "errors": ("DivergedError", "InputError", "LayerserveError", "LimitError", "ModelError", "UnsupportedError"),
    "layers": ("Layer", "layer"),
    "layers.lambdas.names": ("lambda_function", "register_lambda_constants"),
    "model": ("Model", "load"),
    "training": ("Callback",),
}


def __getattr__(name: str) -> object:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(name for names in _NAMES_BY_MODULE.values() for name in names)
