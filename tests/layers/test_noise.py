"""The statistics of the random layers. Their random numbers differ from Keras's, so outputs cannot be compared."""

import numpy as np
import pytest

from tests.topologies import (
    build_functional_topology,
    build_initialized_spec,
    build_layer_entry,
    build_sequential_topology,
    compute_reference_outputs,
)

ONES = np.ones((200, 10, 20))


def run_in_training_mode(layer, x, seed=0):
    spec = build_initialized_spec(build_sequential_topology(x.shape[1:], layer))
    return compute_reference_outputs(spec, x, seed=seed)[0]


@pytest.mark.parametrize(
    ("layer", "variance"),
    [
        (build_layer_entry("Dropout", rate=0.25), 0.25 / 0.75),
        (build_layer_entry("SpatialDropout1D", rate=0.25), 0.25 / 0.75),
        (build_layer_entry("GaussianDropout", rate=0.2), 0.2 / 0.8),
        (build_layer_entry("GaussianNoise", stddev=0.5), 0.25),
    ],
)
def test_noise_layer_in_training_preserves_mean_and_depends_on_seed(layer, variance):
    y = run_in_training_mode(layer, ONES)
    assert (y.mean(), y.var()) == pytest.approx((1, variance), abs=0.03)
    assert np.array_equal(y, run_in_training_mode(layer, ONES))
    assert not np.array_equal(y, run_in_training_mode(layer, ONES, seed=1))


def test_alpha_dropout_standard_normal_input_preserves_mean_and_variance():
    x = np.random.default_rng(0).standard_normal(ONES.shape)
    y = run_in_training_mode(build_layer_entry("AlphaDropout", rate=0.3), x)
    assert (y.mean(), y.var(), (y == np.median(y[y < -0.5])).mean()) == pytest.approx((0, 1, 0.3), abs=0.03)


@pytest.mark.parametrize(
    "layer",
    [
        build_layer_entry("SpatialDropout1D", rate=0.5),
        build_layer_entry("Dropout", rate=0.5, noise_shape=[None, 1, 20]),
    ],
)
def test_dropout_broadcast_noise_shape_drops_entire_channels(layer):
    y = run_in_training_mode(layer, ONES)
    assert (y == y[:, :1]).all()
    assert set(y.ravel()) == {0, 2}


def test_rnn_dropout_in_training_drops_same_features_at_every_step():
    config = {"units": 20, "activation": "linear", "kernel_initializer": "identity", "return_sequences": True}
    y = run_in_training_mode(build_layer_entry("SimpleRNN", dropout=0.5, recurrent_initializer="zeros", **config), ONES)
    assert (y == y[:, :1]).all()
    assert y.mean() == pytest.approx(1, abs=0.05)
    y = run_in_training_mode(
        build_layer_entry("SimpleRNN", recurrent_dropout=0.5, recurrent_initializer="identity", **config), ONES
    )
    assert set(y[:, -1].ravel()) == {1, 2**10 - 1}


@pytest.mark.parametrize("saved_training_flag", [True, False])
def test_dropout_saved_training_argument_overrides_mode(saved_training_flag):
    topology = build_functional_topology(
        {"x": [10, 20]}, [(build_layer_entry("Dropout", name="drop", rate=0.5), ["x"])], ["drop"]
    )
    topology["config"]["layers"][1]["inbound_nodes"][0][0][3] = {"training": saved_training_flag}
    spec = build_initialized_spec(topology)
    first, second = (
        compute_reference_outputs(spec, ONES, seed=None if saved_training_flag else seed)[0] for seed in (0, 1)
    )
    assert np.array_equal(first, second) != saved_training_flag
