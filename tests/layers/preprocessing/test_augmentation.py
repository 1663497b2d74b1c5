"""The augmentation layers in training mode."""

import numpy as np
import pytest

import layerserve
from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.errors import UnsupportedError
from layerserve.layers import lower_model
from layerserve.model import Model
from tests.conformance import assert_arrays_close
from tests.fixtures import get_fixture_case

IMAGES = np.random.default_rng(0).uniform(50, 200, (64, 4, 5, 3)).astype(np.float32)


def run_in_training_mode(model, images, seed=1):
    lowered = lower_model(model.spec.network, [images.shape], training=True)
    graph = g.Graph([*lowered.inputs, lowered.seed], lowered.outputs)
    return Engine(1).compile_graph(graph).run([images, np.array(seed, np.int32)])


def build_single_layer_model(class_name, **config):
    entry = {"class_name": class_name, "config": {"batch_shape": [None, 4, 5, 3], **config}}
    return Model.from_config({"layers": [entry], "keras_version": "3.16.0"})


@pytest.mark.parametrize("dialect", ["keras2", "keras3"])
def test_augmentation_warps_and_brightness_match_framework(dialect):
    case = get_fixture_case(f"{dialect}-augmentation-in-training")
    outputs = run_in_training_mode(layerserve.load(case.path), case.inputs[0])
    for name, actual, expected in zip(case.metadata["outputs"], outputs, case.load_arrays("a"), strict=True):
        assert_arrays_close(actual, expected, 1e-4, name)


def test_random_flip_horizontal_mode_flips_about_half_of_images():
    (y,) = run_in_training_mode(build_single_layer_model("RandomFlip", mode="horizontal"), IMAGES)
    is_flipped, is_unchanged = ((y == x).all((1, 2, 3)) for x in (IMAGES[:, :, ::-1], IMAGES))
    assert (is_flipped ^ is_unchanged).all()
    assert 16 < is_flipped.sum() < 48


def test_random_contrast_factor_range_scales_around_channel_mean():
    (y,) = run_in_training_mode(build_single_layer_model("RandomContrast", factor=[0.3, 0.1]), IMAGES)
    np.testing.assert_allclose(y.mean((1, 2)), IMAGES.mean((1, 2)), rtol=1e-5)
    factors = y.std((1, 2)) / IMAGES.std((1, 2))
    assert 0.7 <= factors.min() < 0.75 and 1.05 < factors.max() <= 1.1


def test_random_crop_many_seeds_selects_every_offset():
    model = build_single_layer_model("RandomCrop", height=3, width=4)
    windows = {IMAGES[:, top : top + 3, left : left + 4].tobytes() for top in (0, 1) for left in (0, 1)}
    assert {run_in_training_mode(model, IMAGES, seed)[0].tobytes() for seed in range(20)} == windows


@pytest.mark.parametrize(
    ("class_name", "config", "message"),
    [("RandomHue", {"factor": 0.2}, "RandomHue"), ("RandomZoom", {"height_factor": 0.2, "fill_mode": "wrap"}, "wrap")],
)
def test_augmentation_unsupported_in_training_raises_error_naming_feature(class_name, config, message):
    model = build_single_layer_model(class_name, **config)
    np.testing.assert_array_equal(model.predict(IMAGES), IMAGES)
    with pytest.raises(UnsupportedError, match=message):
        run_in_training_mode(model, IMAGES)
