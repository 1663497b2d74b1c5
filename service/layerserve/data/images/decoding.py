"""Decoding of image files to a model's input: oriented, resized and scaled."""

import io
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerserve.data.images.pixels import (
    is_byte_range_expected,
    resolve_interpolation,
    resolve_resize_mode,
    resolve_scaling_mode,
    scale_pixels,
)
from layerserve.data.images.resizing import TENSORFLOW_INTERPOLATIONS, resize_image
from layerserve.data.options import ModelInfo, ReadOptions
from layerserve.data.validation import format_spec_shape
from layerserve.errors import InputError, LayerserveError, LimitError
from layerserve.layers.preprocessing.colors import (
    MAX_16_BIT_VALUE,
    MODES_BY_CHANNEL_COUNT,
    convert_8_bit_image,
    is_16_bit_png,
    read_16_bit_channels,
)
from layerserve.spec import FLOAT_DTYPES, NUMPY_TYPES, Array, TensorSpec
from layerserve.utils.working_memory import require_working_bytes

IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "GIF")  # those of keras.utils.image_dataset_from_directory
EXIF_ORIENTATION_TAG = 0x0112
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height


class ImageLayout(NamedTuple):
    """The image axes of a model input. A height or width of None is variable."""

    height: int | None
    width: int | None
    channels: int
    channel_axis: int | None  # within one example; None for grayscale without a channel axis


def get_image_layout(spec: TensorSpec) -> ImageLayout | None:
    """Return the layout of `spec`, or None if its shape or dtype is not that of an image."""
    if spec.dtype not in (*FLOAT_DTYPES, "int32", "int64"):
        return None
    match spec.shape[1:]:
        case (height, width):
            return ImageLayout(height, width, 1, None)
        case (height, width, int(channels)) if channels in MODES_BY_CHANNEL_COUNT:
            return ImageLayout(height, width, channels, 2)
        case (int(channels), height, width) if channels in MODES_BY_CHANNEL_COUNT:
            return ImageLayout(height, width, channels, 0)
    return None


def is_image(content: bytes) -> bool:
    """Return whether `content` starts with the PNG or JPEG signature."""
    return content.startswith((b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"))


def decode_images(
    files: Sequence[bytes], model: ModelInfo, spec: TensorSpec, options: ReadOptions | None = None
) -> Array:
    """Decode `files` to a batch for the input `spec`, with one row per file.

    Raises InputError for an invalid file, and LimitError if `options.max_pixels` or `options.max_bytes` is exceeded.
    """
    options = options or ReadOptions()
    layout = get_image_layout(spec)
    if layout is None:
        raise InputError(f'input "{spec.name}" is {format_spec_shape(spec)} of {spec.dtype}, which is not an image')
    if not files:
        raise InputError(f'input "{spec.name}": expected one or more images, got none')
    scaling = resolve_scaling_mode(model, spec, options)
    batch: Array | None = None
    for index, content in enumerate(files):
        error_context = f"image {index + 1}" if len(files) > 1 else "the image"
        is_16_bit = is_16_bit_png(content) and model.metadata.get("image_bit_depth") != 8
        pixels = _decode_image(content, error_context, is_16_bit, layout, model, options, len(files))
        if is_16_bit and is_byte_range_expected(model, spec, scaling):
            pixels = pixels / np.float32(MAX_16_BIT_VALUE / 255)
        if batch is None:
            batch = np.empty((len(files), *pixels.shape), np.float32)
        if pixels.shape != batch.shape[1:]:
            raise InputError(
                f"{error_context}: expected shape {list(batch.shape[1:])} as in image 1, got {list(pixels.shape)}; "
                "the model accepts any size, but all images of one request must have the same size"
            )
        batch[index] = pixels
    assert batch is not None
    if spec.declared_dtype == "uint8":
        batch.clip(0, 255, out=batch)  # the bicubic filter overshoots at edges
    batch = scale_pixels(batch, scaling, spec)
    batch = batch[..., 0] if layout.channel_axis is None else np.moveaxis(batch, 3, layout.channel_axis + 1)
    return np.ascontiguousarray(batch, NUMPY_TYPES[spec.storage_dtype])


def _decode_image(
    content: bytes,
    error_context: str,
    is_16_bit: bool,
    layout: ImageLayout,
    model: ModelInfo,
    options: ReadOptions,
    image_count: int,
) -> Array:
    """Return pixels [height, width, channels] up to 255, or 65535 if `is_16_bit`.

    The memory check covers all `image_count` images.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    resize_mode = resolve_resize_mode(model, options)
    interpolation = resolve_interpolation(model, options)
    is_tensorflow_decoder = interpolation in TENSORFLOW_INTERPOLATIONS
    try:
        image = Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)
        if image.width * image.height > options.max_pixels:
            raise LimitError(
                f"{error_context}: {image.width} x {image.height} exceeds the limit of {options.max_pixels:,} pixels"
            )
        pixel_bytes = _estimate_pixel_bytes(image.mode, layout.channels, is_16_bit)
        require_working_bytes(pixel_bytes * image.width * image.height, "decoding an image")
        # Reading a PNG's EXIF data may decode its pixels, so this comes after the check.
        is_transposed = image.getexif().get(EXIF_ORIENTATION_TAG) in TRANSPOSED_ORIENTATIONS
        width, height = _compute_target_size(image.size[::-1] if is_transposed else image.size, layout)
        options.check_size(4 * image_count * width * height * layout.channels, f"decoding {image_count} images")
        if interpolation == "antialias":
            # A JPEG decodes much faster at a fraction of its size, which averages pixels, as only this filter does.
            image.draft(None, (2 * height, 2 * width) if is_transposed else (2 * width, 2 * height))
        elif is_tensorflow_decoder and layout.channels == 1:
            image.draft("L", None)  # TensorFlow reads a JPEG's luma channel
        ImageOps.exif_transpose(image, in_place=True)
        if not is_16_bit:
            converted = convert_8_bit_image(image, layout.channels, is_tensorflow_decoder)
            return resize_image(converted, (width, height), resize_mode, interpolation)
        channels = read_16_bit_channels(content, image, layout.channels)
        return np.dstack([resize_image(channel, (width, height), resize_mode, interpolation) for channel in channels])
    except Image.DecompressionBombError:  # Pillow's own limit, which Image.open checks
        raise LimitError(f"{error_context} exceeds the limit of {options.max_pixels:,} pixels") from None
    except LayerserveError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{error_context}: expected a PNG, JPEG, BMP or GIF file, got other bytes") from None
    except (OSError, ValueError, SyntaxError, TypeError, struct.error, EOFError, ZeroDivisionError) as error:
        raise InputError(f"{error_context} is corrupt: {error}") from None


def _estimate_pixel_bytes(mode: str, channel_count: int, is_16_bit: bool) -> int:
    """Return the peak memory per source pixel. Pillow stores a pixel with several channels in 4 bytes."""
    if is_16_bit:
        return 32  # two decoded images, their uint16 array, and a float channel
    converted_bytes = 0 if mode == MODES_BY_CHANNEL_COUNT[channel_count] else 1 if channel_count == 1 else 4
    return (1 if mode == "L" else 4) + converted_bytes + 1


def _compute_target_size(size: tuple[int, int], layout: ImageLayout) -> tuple[int, int]:
    """Return the (width, height) to resize to. A variable axis keeps the aspect ratio of `size`."""
    width, height = size
    if layout.width and layout.height:
        return layout.width, layout.height
    if layout.width:
        return layout.width, max(1, round(height * layout.width / width))
    if layout.height:
        return max(1, round(width * layout.height / height)), layout.height
    return size
