"""Conversion of an opened image to the channels of a model's input. Only 4 channels include transparency."""

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from layerserve.spec import Array

if TYPE_CHECKING:
    from PIL.Image import Image

MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}
MAX_16_BIT_VALUE = 65535
# TensorFlow's PNG decoder, libpng, has the luma weights 0.299, 0.587 and 0.114 as 15-bit fractions.
PNG_LUMA_WEIGHTS = (9797 / 32768, 19234 / 32768, 3737 / 32768)
SRGB_GAMMA = 0.45455
GAMMA_THRESHOLD = 0.05  # libpng treats a gamma this close to 1 as linear

# Pillow keeps only the high bytes of a 16-bit PNG with several channels. For the raw mode of each: a raw mode of the
# same pixel size that decodes the low bytes, and the bands of that result that hold them.
LOW_BYTE_RAW_MODES = {
    "RGB;16B": ("RGB;16L", [0, 1, 2]),
    "RGBA;16B": ("RGBA;16L", [0, 1, 2, 3]),
    "LA;16B": ("RGBA", [1, 1, 1, 3]),
}


def is_16_bit_png(content: bytes) -> bool:
    return content.startswith(b"\x89PNG") and content[12:16] == b"IHDR" and content[24:25] == b"\x10"


def convert_8_bit_image(image: "Image", channel_count: int, is_tensorflow_decoder: bool) -> "Image":
    """Return `image` with `channel_count` channels, as tf.io.decode_image or else keras.utils.load_img converts it."""
    from PIL import Image

    mode = MODES_BY_CHANNEL_COUNT[channel_count]
    if image.mode.startswith("I"):  # 16-bit grayscale, which Pillow would clip instead of rescaling
        image = Image.fromarray(np.rint(np.asarray(image) / np.float32(257)).astype(np.uint8))
    if image.mode == "P" and mode != "RGBA":
        image.info.pop("transparency", None)  # Pillow warns when a conversion drops it
    if mode == "L" and is_tensorflow_decoder and image.format == "PNG" and image.mode in ("RGB", "RGBA", "P"):
        return _convert_png_to_grayscale(image)
    return image if image.mode == mode else image.convert(mode)


def _convert_png_to_grayscale(image: "Image") -> "Image":
    """Return the luma as libpng computes it: truncated, or in linear light if the file declares a gamma."""
    from PIL import Image

    gamma = SRGB_GAMMA if "srgb" in image.info else image.info.get("gamma") or 1
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    if abs(gamma - 1) <= GAMMA_THRESHOLD:
        return rgb.convert("L", (*PNG_LUMA_WEIGHTS, -0.5))

    def build_power_table(exponent: float) -> list[int]:
        return [int(255 * (value / 255) ** exponent + 0.5) for value in range(256)]

    linear_luma = rgb.point(build_power_table(1 / gamma) * 3).convert("L", (*PNG_LUMA_WEIGHTS, 0))
    red, green, blue = map(np.asarray, rgb.split())
    is_gray = (red == green) & (red == blue)
    return Image.fromarray(np.where(is_gray, red, np.asarray(linear_luma.point(build_power_table(gamma)))))


def read_16_bit_channels(content: bytes, image: "Image", channel_count: int) -> Iterator["Image"]:
    """Yield each channel of the 16-bit PNG `content` as a float image. `image` is `content`, decoded and oriented."""
    from PIL import Image

    pixels = np.asarray(image)[..., None] if image.mode.startswith("I") else _merge_low_bytes(content, image)
    colors = pixels[..., :3]
    channels = [colors[..., index % colors.shape[2]] for index in range(min(channel_count, 3))]
    if channel_count == 1 and colors.shape[2] == 3:
        channels = [np.floor(sum(colors[..., index] * PNG_LUMA_WEIGHTS[index] for index in range(3)) + np.float64(0.5))]
    if channel_count == 4 and pixels.shape[2] == 4:
        channels.append(pixels[..., 3])
    elif channel_count == 4:
        is_transparent = (colors == np.array(image.info.get("transparency", -1))).all(axis=2)
        channels.append(np.where(is_transparent, np.uint16(0), np.uint16(MAX_16_BIT_VALUE)))
    return (Image.fromarray(channel.astype(np.float32)) for channel in channels)


def _merge_low_bytes(content: bytes, high_bytes: "Image") -> Array:
    """Decode the low bytes of `content`, and return its uint16 pixels."""
    from PIL import Image, ImageOps

    low_bytes: Any = Image.open(io.BytesIO(content), formats=("PNG",))
    tile = low_bytes.tile[0]
    if tile.args not in LOW_BYTE_RAW_MODES:
        raise ValueError("its IHDR chunks declare different bit depths")
    raw_mode, band_indices = LOW_BYTE_RAW_MODES[tile.args]
    low_bytes.tile = [tile._replace(args=raw_mode)]
    ImageOps.exif_transpose(low_bytes, in_place=True)
    pixels = np.asarray(high_bytes).astype(np.uint16)
    pixels <<= 8
    pixels |= np.asarray(low_bytes)[..., band_indices]
    return pixels
