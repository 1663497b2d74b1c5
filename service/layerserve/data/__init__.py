"""Reading of CSV, JSON, NDJSON, NumPy and image files as batches of arrays, and writing of predictions."""

from layerserve.data.batches import Batch, concatenate_batches, resize_batches
from layerserve.data.dataset import DataFormat, Dataset, get_format_by_filename, get_format_by_media_type
from layerserve.data.images.decoding import decode_images, is_image
from layerserve.data.images.image_sets import list_image_names
from layerserve.data.options import (
    CLASS_ORDERS,
    INTERPOLATION_MODES,
    RESIZE_MODES,
    SCALING_MODES,
    ModelInfo,
    ReadOptions,
)
from layerserve.data.readers.numpy_files import read_npy, read_npz, write_npy, write_npz

__all__ = [
    "CLASS_ORDERS",
    "INTERPOLATION_MODES",
    "RESIZE_MODES",
    "SCALING_MODES",
    "Batch",
    "DataFormat",
    "Dataset",
    "ModelInfo",
    "ReadOptions",
    "concatenate_batches",
    "decode_images",
    "get_format_by_filename",
    "get_format_by_media_type",
    "is_image",
    "list_image_names",
    "read_npy",
    "read_npz",
    "resize_batches",
    "write_npy",
    "write_npz",
]
