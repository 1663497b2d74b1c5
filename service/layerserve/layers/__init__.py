"""Keras layers, implemented with graph ops. Importing the package registers the layers of all its modules."""

import importlib
import pkgutil

from layerserve.layers.containers import get_input_specs
from layerserve.layers.layer_context import Layer
from layerserve.layers.lowered_model import LoweredModel
from layerserve.layers.lowering import collect_weight_specs, infer_shapes, lower_model
from layerserve.layers.registry import LAYER_DEFINITIONS, UNSUPPORTED_LAYERS, layer

__all__ = [
    "LAYER_DEFINITIONS",
    "UNSUPPORTED_LAYERS",
    "Layer",
    "LoweredModel",
    "collect_weight_specs",
    "get_input_specs",
    "infer_shapes",
    "layer",
    "lower_model",
]

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
