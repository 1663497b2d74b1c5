"""Decoded and resized pixels, against those that reference/generate.py recorded from Keras and TensorFlow."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from layerserve.data.images import resizing
from layerserve.errors import InputError
from layerserve.layers.containers import create_input_spec
from layerserve.spec import LayerSpec
from tests.data.images.samples import PIXELS, RGB_MODEL, encode_image, read_image
from tests.data.stubs import create_spec, create_stub_model

with np.load(Path(__file__).parent / "reference/expected.npz") as archive:
    REFERENCE = dict(archive)
# TensorFlow gives an opaque 1-bit PNG an alpha of 1. It is 255 here, as in load_img.
CASES = [key for key in REFERENCE if not key.startswith("file/") and key != "bilevel/4/5/6/stretch/bilinear"]
BICUBIC_TOLERANCE = 2e-4  # TensorFlow sums the taps in another order
# TensorFlow decodes a JPEG with libjpeg's fast DCT, and Pillow with its accurate one.
JPEG_TOLERANCE = 3
DEPTH_PIXELS = np.array([[0, 200, 1000, 4095, 65535]], np.uint16)


def read_case(key, **options):
    name, channels, height, width, resize, _ = key.split("/")
    model = create_stub_model(create_spec("image", int(height), int(width), int(channels)))
    return read_image(REFERENCE[f"file/{name}"].tobytes(), model, scaling="0..255", resize=resize, **options)


@pytest.mark.parametrize("key", CASES)
def test_decode_images_each_file_and_filter_matches_keras(key):
    interpolation = key.rpartition("/")[2]
    tolerance = BICUBIC_TOLERANCE if interpolation == "bicubic" else 0
    if key.startswith("jpeg") and interpolation == "bilinear":
        tolerance = JPEG_TOLERANCE
    np.testing.assert_allclose(read_case(key, interpolation=interpolation), REFERENCE[key], rtol=0, atol=tolerance)


@pytest.mark.parametrize("strip_pixels", [1, 400, 10**6])
def test_decode_images_default_filter_matches_keras_at_any_strip_size(monkeypatch, strip_pixels):
    monkeypatch.setattr(resizing, "STRIP_PIXELS", strip_pixels)
    for resize in ("stretch", "crop", "pad"):
        key = f"41x23/3/6/6/{resize}/bilinear"
        assert np.array_equal(read_case(key), REFERENCE[key])


def test_decode_images_interpolation_option_overrides_metadata():
    content = REFERENCE["file/41x23"].tobytes()
    model = create_stub_model(create_spec("image", 6, 6, 3), metadata={"interpolation": "antialias"})
    expected = np.asarray(Image.open(io.BytesIO(content)).resize((6, 6), Image.Resampling.BILINEAR))
    assert np.array_equal(read_image(content, model, scaling="0..255"), expected)
    pixels = read_image(content, model, scaling="0..255", interpolation="nearest")
    assert np.array_equal(pixels, REFERENCE["41x23/3/6/6/stretch/nearest"])


def test_decode_images_unknown_interpolation_in_metadata_raises_input_error():
    model = create_stub_model(*RGB_MODEL.inputs, metadata={"interpolation": "lanczos3"})
    with pytest.raises(InputError, match=r"interpolation in the model's metadata: .*lanczos3"):
        read_image(encode_image(PIXELS), model, scaling="0..1")


@pytest.mark.parametrize(
    ("scaling", "model_attributes", "expected"),
    [
        ("0..255", {}, DEPTH_PIXELS),
        ("0..1", {}, DEPTH_PIXELS / 65535),
        ("-1..1", {}, DEPTH_PIXELS / 32767.5 - 1),
        (None, {"layers": [LayerSpec("Rescaling", "scale", {"scale": 1 / 255})]}, DEPTH_PIXELS / 257),
        ("0..255", {"metadata": {"image_bit_depth": 8}}, np.rint(DEPTH_PIXELS / 257)),
    ],
)
def test_decode_images_16_bit_png_has_range_of_scaling(scaling, model_attributes, expected):
    model = create_stub_model(create_spec("image", 1, 5), **model_attributes)
    pixels = read_image(encode_image(DEPTH_PIXELS), model, scaling=scaling)
    np.testing.assert_allclose(pixels, expected, rtol=1e-6)


@pytest.mark.parametrize("resize", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("interpolation", ["bilinear", "nearest", "bicubic", "antialias"])
def test_decode_images_flat_16_bit_png_keeps_value(interpolation, resize):
    content = encode_image(np.full((9, 14), 40001, np.uint16))
    pixels = read_image(content, RGB_MODEL, scaling="0..255", interpolation=interpolation, resize=resize)
    assert pixels[2, 3].tolist() == [40001] * 3


def test_decode_images_uint8_input_stays_within_byte_range():
    def create_uint8_model(width):
        return create_stub_model(create_input_spec("image", create_spec("image", 1, width).shape, "uint8"))

    assert read_image(encode_image(DEPTH_PIXELS), create_uint8_model(5)).tolist() == (DEPTH_PIXELS // 257).tolist()
    pixels = read_image(encode_image(np.uint8([[0, 0, 255, 255]])), create_uint8_model(16), interpolation="bicubic")
    assert (pixels.min(), pixels.max()) == (0, 255)
