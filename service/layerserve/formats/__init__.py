"""Conversion between model files and ModelSpec. All differences between tfjs, Keras 2 and Keras 3 are resolved here."""

from layerserve.formats.containers.directories import SAVED_MODEL_FILE_NAMES, find_model_files
from layerserve.formats.containers.files import MissingFilesError
from layerserve.formats.containers.limits import LoadLimits
from layerserve.formats.keras.reader import read_layer
from layerserve.formats.keras.weights.binding import WeightBinding, bind_weights
from layerserve.formats.reader import read_inline_model, read_model

__all__ = [
    "SAVED_MODEL_FILE_NAMES",
    "LoadLimits",
    "MissingFilesError",
    "WeightBinding",
    "bind_weights",
    "find_model_files",
    "read_inline_model",
    "read_layer",
    "read_model",
]
