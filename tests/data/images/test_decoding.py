"""Image decoding: orientation, resizing, channels, limits and corrupt files."""

import random

import numpy as np
import pytest

from layerserve import data
from layerserve.errors import InputError, LayerserveError, LimitError
from tests.data.images.samples import PIXELS, RGB_MODEL, encode_image, read_image
from tests.data.stubs import create_spec, create_stub_model


@pytest.mark.parametrize(("orientation", "rotation_count"), [(3, 2), (6, 1), (8, -1)])
def test_decode_images_exif_orientation_is_applied(orientation, rotation_count):
    content = encode_image(np.rot90(PIXELS, rotation_count).copy(), orientation=orientation)
    assert np.array_equal(
        read_image(content, create_stub_model(create_spec("image", None, None, 3)), scaling="0..255"), PIXELS
    )


@pytest.mark.parametrize("interpolation", ["bilinear", "antialias"])
def test_decode_images_large_rotated_jpeg_is_oriented_and_downscaled(interpolation):
    upright = np.zeros((800, 1200, 3), np.uint8)
    upright[:400, :600] = 255
    pixels = read_image(
        encode_image(np.rot90(upright).copy(), "JPEG", 6), RGB_MODEL, scaling="0..1", interpolation=interpolation
    )
    np.testing.assert_allclose(pixels[[0, 0, 3, 3], [0, 5, 0, 5], 0], [1, 0, 0, 0], atol=0.02)


def test_decode_images_each_resize_mode_preserves_expected_region():
    wide_image = np.tile(np.repeat(np.uint8([0, 200, 0]), 20), (20, 1))
    model = create_stub_model(create_spec("image", 6, 6))
    stretched, cropped, padded = (
        read_image(encode_image(wide_image), model, scaling="0..255", resize=mode) for mode in data.RESIZE_MODES
    )
    assert stretched[0, 0] == 0 < stretched[0, 3]
    assert cropped[:, 1:-1].min() == 200
    assert padded[0, 3] == 0 < padded[3, 3]


def test_decode_images_channels_match_input_layout():
    channels_first = read_image(
        encode_image(PIXELS), create_stub_model(create_spec("image", 3, 4, 6)), scaling="0..255"
    )
    assert np.array_equal(channels_first, PIXELS.transpose(2, 0, 1))
    png_16_bit = encode_image(PIXELS[..., 0].astype(np.uint16) * 257)
    assert np.array_equal(
        read_image(png_16_bit, create_stub_model(create_spec("image", 4, 6, 1)), scaling="0..255"),
        PIXELS[..., :1] * 257.0,
    )
    with pytest.raises(InputError, match="not an image"):
        read_image(png_16_bit, create_stub_model(create_spec("flat", 24)), scaling="0..1")


def test_decode_images_exceeded_limit_raises_before_decoding():
    header_only = encode_image(np.zeros((3000, 3000), np.uint8))[:120]
    with pytest.raises(LimitError, match="3000 x 3000"):
        read_image(header_only, RGB_MODEL, scaling="0..1", max_pixels=10**6)
    with pytest.raises(LimitError, match="decoding 100 images"):
        data.decode_images(
            [encode_image(PIXELS)] * 100,
            RGB_MODEL,
            RGB_MODEL.inputs[0],
            data.ReadOptions(scaling="0..1", max_bytes=9999),
        )


@pytest.mark.filterwarnings("ignore::UserWarning:PIL", "ignore::RuntimeWarning:PIL")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "BMP", "GIF"])
def test_decode_images_corrupt_file_is_decoded_or_raises_layerserve_error(format):
    rng = random.Random(0)
    content = encode_image(PIXELS, format, 6)
    rejected_count = 0
    for _ in range(300):
        corrupt = bytearray(content)
        corrupt[rng.randrange(min(250, len(content)))] = rng.randrange(256)
        try:
            read_image(bytes(corrupt), RGB_MODEL, scaling="0..1", max_pixels=10**5)
        except LayerserveError:
            rejected_count += 1
    assert rejected_count > 20
