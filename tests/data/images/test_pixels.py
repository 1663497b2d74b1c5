"""Pixel scaling, and its inference from the model."""

import numpy as np
import pytest

from layerserve.errors import InputError
from layerserve.spec import CallSpec, LayerSpec, ModelSpec, TensorRef
from tests.data.images.samples import PIXELS, RGB_MODEL, encode_image, read_image
from tests.data.stubs import create_stub_model


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ("0..255", PIXELS),
        ("0..1", PIXELS / 255),
        ("-1..1", PIXELS / 127.5 - 1),
        ("torch", (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("caffe", PIXELS[..., ::-1] - np.array([103.939, 116.779, 123.68])),
    ],
)
def test_scale_pixels_each_mode_matches_keras_formula(scaling, expected):
    np.testing.assert_allclose(
        read_image(encode_image(PIXELS), RGB_MODEL, scaling=scaling), expected, rtol=1e-6, atol=1e-5
    )


def test_resolve_scaling_mode_without_metadata_or_rescaling_raises_input_error():
    def decode_white_pixel(**model_attributes):
        return read_image(
            encode_image(np.full_like(PIXELS, 255)), create_stub_model(*RGB_MODEL.inputs, **model_attributes)
        ).max()

    def create_rescaling(scale):
        return LayerSpec("Rescaling", "scale", {"scale": scale})

    assert decode_white_pixel(layers=[LayerSpec("RandomFlip", "flip"), create_rescaling(1 / 255)]) == 255
    assert decode_white_pixel(metadata={"pixel_scaling": "0..1"}) == 1
    assert decode_white_pixel(metadata={"packageName": "@teachablemachine/image"}) == 1
    for layers in ([], [create_rescaling(2.0)], [LayerSpec("Conv2D", "conv"), create_rescaling(1 / 255)]):
        with pytest.raises(InputError, match=r'set scaling to "0\.\.255"'):
            decode_white_pixel(layers=layers)


def test_resolve_scaling_mode_graph_requires_rescaling_on_every_path():
    def create_node(class_name, name, source, *constants):
        return LayerSpec(class_name, name, calls=[CallSpec((TensorRef(source), *constants))])

    def decode_white_pixel(*layers):
        model = create_stub_model(*RGB_MODEL.inputs)
        sublayers = [LayerSpec("InputLayer", "image"), create_node("RandomFlip", "flip", "image"), *layers]
        model.spec = ModelSpec(
            "keras3", LayerSpec("Functional", "net", layers=sublayers, inputs={"image": TensorRef("image")})
        )
        return read_image(encode_image(np.full_like(PIXELS, 255)), model).max()

    division = create_node("keras.ops.TrueDivide", "divide", "flip", 127.5)
    assert decode_white_pixel(division, create_node("Conv2D", "conv", "divide")) == 255
    with pytest.raises(InputError, match="set scaling"):
        decode_white_pixel(division, create_node("Conv2D", "conv", "flip"))
