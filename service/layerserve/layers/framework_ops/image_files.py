"""The raw ops that decode an image file."""

import io
import struct
from functools import cache
from typing import Any

import numpy as np

from layerserve.errors import ShapeError
from layerserve.layers.framework_ops.definition import graph_op
from layerserve.layers.framework_ops.static import check_host_size
from layerserve.layers.framework_ops.strings import build_string_array
from layerserve.layers.preprocessing.byte_strings import encode_tokens
from layerserve.layers.preprocessing.colors import convert_8_bit_image, is_16_bit_png, read_16_bit_channels
from layerserve.spec import Array, Config

# Large enough for a usual crop. The aspect ratios differ, so that a resize that keeps them has no static shape.
_SAMPLE_SIZES = ((256, 320), (320, 256), (300, 300))
_FAST_DCT_CONFIG = (1, True)  # the scale and the draft flag of Pillow's JPEG decoder


@cache
def _encode_sample_image(index: int) -> Array:
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", _SAMPLE_SIZES[index]).save(file, "PNG")
    return build_string_array([file.getvalue()]).reshape(())


def _sample_image(index: int, operands: list[Array], attributes: Config) -> list[Array]:
    return [_encode_sample_image(index)]


def _interpolate_chroma(plane: Array, axis: int) -> Any:
    """Return `plane` at twice the size along `axis`, times 4: each sample is 3 parts a pixel and 1 its neighbor."""
    indices = np.arange(2 * plane.shape[axis])
    neighbors = np.clip(indices // 2 + indices % 2 * 2 - 1, 0, plane.shape[axis] - 1)
    return 3 * plane.take(indices // 2, axis) + plane.take(neighbors, axis)


def _upsample_chroma(plane: Array, factors: tuple[int, int]) -> Any:
    """Redo the upsampling of `plane`, whose samples are repeated `factors` times, with libjpeg's "fancy" filter."""
    height, width = plane.shape
    if factors == (2, 1):
        return (_interpolate_chroma(plane[::2], 0)[:height] + 1 + np.arange(height, dtype=np.int32)[:, None] % 2) >> 2
    parity = np.arange(width, dtype=np.int32) % 2
    if factors == (1, 2) and width > 4:
        return (_interpolate_chroma(plane[:, ::2], 1)[:, :width] + 1 + parity) >> 2
    if factors == (2, 2) and width > 4:
        return (_interpolate_chroma(_interpolate_chroma(plane[::2, ::2], 0), 1)[:height, :width] + 8 - parity) >> 4
    return plane


def _decode_jpeg_fast(image: Any) -> Array:
    """Return the RGB pixels of a YCbCr JPEG by the fast inverse DCT, which is TensorFlow's default.

    Pillow offers it only without the filter for chroma, so that filter and the conversion to RGB are applied here.
    """
    image.draft("YCbCr", None)
    image.decoderconfig = _FAST_DCT_CONFIG
    luma, *chroma = np.asarray(image).transpose(2, 0, 1).astype(np.int32)
    _, horizontal_factors, vertical_factors, _ = zip(*image.layer, strict=True)
    blue, red = (
        _upsample_chroma(plane, (max(vertical_factors) // vertical, max(horizontal_factors) // horizontal)) - 128
        for plane, horizontal, vertical in zip(chroma, horizontal_factors[1:], vertical_factors[1:], strict=True)
    )
    offsets = (91881 * red, -22554 * blue - 46802 * red, 116130 * blue)  # libjpeg's 16-bit fractions
    return np.dstack([np.clip(luma + ((offset + 2**15) >> 16), 0, 255) for offset in offsets])


def _decode_pixels(content: bytes, channel_count: int, expands_animations: bool, uses_fast_dct: bool) -> Array:
    from PIL import Image

    image: Any = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "BMP", "GIF"))
    if image.format == "GIF" and expands_animations:
        raise ShapeError("expected a PNG, JPEG or BMP file, got a GIF")
    if not channel_count:
        is_gray = image.mode in ("1", "L", "LA", "I;16")
        channel_count = (1 if is_gray else 3) + (image.format == "PNG" and image.has_transparency_data)
    if channel_count == 2:
        raise ShapeError("expected a grayscale, RGB or RGBA image, got grayscale with transparency")
    shape = (image.height, image.width, channel_count)
    check_host_size(shape)
    if is_16_bit_png(content):
        image.getexif().clear()  # TensorFlow ignores the orientation
        channels = read_16_bit_channels(content, image, channel_count)
        return np.dstack([np.asarray(channel) // 256 for channel in channels])
    if channel_count == 1:
        image.draft("L", None)  # a JPEG's luma channel
    if uses_fast_dct and image.format in ("JPEG", "MPO"):
        if image.mode == "RGB" and channel_count == 3 and image.info.get("adobe_transform") != 0:
            return _decode_jpeg_fast(image)
        if image.mode == "L":
            image.decoderconfig = _FAST_DCT_CONFIG
    return np.asarray(convert_8_bit_image(image, channel_count, is_tensorflow_decoder=True)).reshape(shape)


@graph_op("DecodeJpeg DecodePng DecodeBmp DecodeImage", _sample_image)
def decode_image(
    content: Array,
    channels: int = 0,
    dtype: str = "uint8",
    expand_animations: bool = False,
    ratio: int = 1,
    fancy_upscaling: bool = True,
    dct_method: str = "",
    acceptable_fraction: float = 1.0,  # an option of try_recover_truncated, which is rejected
) -> Array:
    """Return the pixels [height, width, channels]. As in TensorFlow, each op decodes every format."""
    from PIL import Image, UnidentifiedImageError

    for name, value, supported_values in (
        ("channels", channels, (0, 1, 3, 4)),
        ("dtype", dtype, ("uint8", "float32")),
        ("ratio", ratio, (1,)),
        ("fancy_upscaling", fancy_upscaling, (True,)),
    ):
        if value not in supported_values:
            raise NotImplementedError(f"{name}={value}")
    try:
        pixels = _decode_pixels(
            encode_tokens([content.item()])[0], channels, expand_animations, dct_method != "INTEGER_ACCURATE"
        )
    except UnidentifiedImageError:
        raise ShapeError("expected a PNG, JPEG, BMP or GIF file, got other bytes") from None
    except (OSError, SyntaxError, EOFError, struct.error, Image.DecompressionBombError) as error:
        raise ShapeError(f"cannot decode the image: {error}") from None
    return pixels.astype(np.int32) if dtype == "uint8" else pixels.astype(np.float32) * np.float32(1 / 255)
