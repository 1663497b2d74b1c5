"""Resizing of decoded images, as Keras's loaders do it.

bilinear, bicubic   keras.utils.image_dataset_from_directory: tf.image.resize, smart_resize and resize_with_pad
nearest             keras.utils.load_img, which cannot pad; padding is resize_with_pad's
antialias           Pillow's bilinear filter
"""

from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from layerserve.data.images.interpolation import interpolate_rows
from layerserve.layers.preprocessing.resampling import build_resample_table
from layerserve.spec import Array

if TYPE_CHECKING:
    from PIL.Image import Image

Size: TypeAlias = tuple[int, int]  # width, height
Box: TypeAlias = tuple[int, int, int, int]  # left, top, right, bottom

TENSORFLOW_INTERPOLATIONS = ("bilinear", "bicubic")
# Source rows are copied out of Pillow in strips that stay in cache. A large reduction skips the rows between strips.
STRIP_PIXELS = 12_000


def resize_image(image: "Image", size: Size, resize_mode: str, interpolation: str) -> Array:
    """Return the pixels of `image` at `size`, with shape [height, width, channels]."""
    from PIL import Image, ImageOps

    if image.size == size:
        return _convert_to_array(image)
    if interpolation == "antialias":
        resize = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}[resize_mode]
        return _convert_to_array(resize(image, size, Image.Resampling.BILINEAR))  # type: ignore[operator]
    if resize_mode == "pad":
        return _resize_with_padding(image, size, interpolation)
    box = _compute_crop_box(image.size, size) if resize_mode == "crop" else (0, 0, *image.size)
    if interpolation == "nearest":  # Pillow and TensorFlow differ where an output pixel is between two source pixels
        return _convert_to_array(image.resize(size, Image.Resampling.NEAREST, box))
    return _resample_box(image, box, size, interpolation)


def _convert_to_array(image: "Image") -> Array:
    return np.asarray(image).reshape(image.height, image.width, -1)


def _compute_crop_box(source_size: Size, size: Size) -> Box:
    """Return the largest centered box with the aspect ratio of `size`."""
    source_width, source_height = source_size
    width = min(source_width, max(1, source_height * size[0] // size[1]))
    height = min(source_height, max(1, source_width * size[1] // size[0]))
    left = (source_width - width) // 2
    top = (source_height - height) // 2
    return left, top, left + width, top + height


def _resize_with_padding(image: "Image", size: Size, interpolation: str) -> Array:
    # The sizes are float32, as in TensorFlow: their rounding can cost a row or a column.
    source_size = np.array(image.size, np.float32)
    padded_size = np.array(size, np.float32)
    exact_size = source_size / (source_size / padded_size).max()
    width, height = (max(1, int(length)) for length in exact_size)
    left, top = (max(0, int(margin)) for margin in (padded_size - exact_size) / 2)
    pixels = _resample_box(image, (0, 0, *image.size), (width, height), interpolation)
    padded = np.zeros((size[1], size[0], pixels.shape[2]), np.float32)
    padded[top : top + height, left : left + width] = pixels
    return padded


def _resample_box(image: "Image", box: Box, size: Size, method: str) -> Array:
    """Return tf.image.resize of the `box` of `image`."""
    left, top, right, bottom = box
    width, height = size
    channel_count = len(image.getbands())
    # Pillow stores an RGB pixel in 4 bytes, and copies them faster than it packs 3.
    raw_mode, pixel_stride = ("RGBX", 4) if image.mode == "RGB" else (image.mode, channel_count)
    dtype = np.float32 if image.mode == "F" else np.uint8
    value_tables = _build_value_tables(right - left, width, method, channel_count, pixel_stride)
    row_indices, row_weights = build_resample_table(bottom - top, height, method, False, "centres")
    output = np.empty((height, width * channel_count), np.float32)
    strip_height = max(1, STRIP_PIXELS * height // ((right - left) * (bottom - top)))
    for start in range(0, height, strip_height):
        rows = slice(start, start + strip_height)
        indices = row_indices[rows]
        first_row = int(indices[0, 0])
        strip = image.crop((left, top + first_row, right, top + int(indices[-1, -1]) + 1))
        source = np.frombuffer(strip.tobytes("raw", raw_mode), dtype).reshape(strip.height, -1)
        interpolate_rows(source, indices - first_row, row_weights[rows], *value_tables, output[rows])
    return output.reshape(height, width, channel_count)


@lru_cache(maxsize=16)
def _build_value_tables(
    source_width: int, width: int, method: str, channel_count: int, pixel_stride: int
) -> tuple[Array, Array]:
    """Return the source index and the weight of each tap for each value of an output row."""
    indices, weights = build_resample_table(source_width, width, method, False, "centres")
    value_indices = (indices.T[:, :, None] * pixel_stride + np.arange(channel_count)).reshape(indices.shape[1], -1)
    value_weights = weights.T.repeat(channel_count, axis=1)
    return np.ascontiguousarray(value_indices, np.uint32), np.ascontiguousarray(value_weights)


def warm_image_resizing() -> None:
    """Compile the resizing of 8-bit and of 16-bit images."""
    from PIL import Image

    for mode in ("L", "F"):
        resize_image(Image.new(mode, (3, 3)), (2, 2), "stretch", "bilinear")
