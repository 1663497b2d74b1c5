"""Matching of saved weights to layers, and initialization of the weights that a file lacks."""

import numpy as np
import pytest

from layerserve.errors import ModelError
from layerserve.formats import bind_weights, read_model
from tests.topologies import (
    build_initialized_spec,
    build_layer_entry,
    build_sequential_topology,
    build_tfjs_files,
    get_weight_arrays,
)

TWO_DENSE_TOPOLOGY = build_sequential_topology(
    [2], build_layer_entry("Dense", name="dense", units=2), build_layer_entry("Dense", name="dense_1", units=2)
)
ARRAYS = {
    "dense/kernel": np.full((2, 2), 1),
    "dense/bias": np.full(2, 2),
    "dense_1/kernel": np.full((2, 2), 3),
    "dense_1/bias": np.full(2, 4),
}


def bind_arrays(topology, arrays, **options):
    return bind_weights(read_model(build_tfjs_files(topology, arrays)), **options)


@pytest.mark.parametrize(
    "rename_weight",
    [
        pytest.param(lambda name: f"sequential/{name}", id="model-prefix"),
        pytest.param(lambda name: f"{name}:0", id="tensor-index"),
        pytest.param(lambda name: f"{name}_3", id="numeric-suffix"),
        pytest.param(lambda name: name.replace("/", "/dense_cell_31/"), id="inner-scope"),
        pytest.param(lambda name: name.replace("dense_1/", "dense_1_2/"), id="renumbered-scope"),
        pytest.param(lambda name: name.replace("kernel", "0").replace("bias", "1"), id="positional"),
    ],
)
def test_bind_weights_converter_name_variants_match_layers(rename_weight):
    arrays = {rename_weight(name): array for name, array in reversed(ARRAYS.items())}
    np.testing.assert_equal(get_weight_arrays(bind_arrays(TWO_DENSE_TOPOLOGY, arrays).spec), ARRAYS)


def test_bind_weights_equal_shapes_match_by_scope():
    rnn = build_layer_entry("SimpleRNN", name="rnn", units=2, return_sequences=True)
    bidirectional = build_layer_entry("Bidirectional", name="bi", layer=rnn)
    attention = build_layer_entry("MultiHeadAttention", name="mha", num_heads=2, key_dim=2, use_bias=False)
    layers = [
        build_layer_entry("InputLayer", name="x", batch_input_shape=[None, 3, 2]),
        bidirectional | {"inbound_nodes": [[["x", 0, 0]]]},
        attention | {"inbound_nodes": [[["x", 0, 0, {"value": ["x", 0, 0]}]]]},
    ]
    topology = build_layer_entry(
        "Model", layers=layers, input_layers=[["x", 0, 0]], output_layers=[["bi", 0, 0], ["mha", 0, 0]]
    )
    expected = get_weight_arrays(build_initialized_spec(topology))
    saved_arrays = {}
    for name, array in sorted(expected.items()):
        name = name.replace("output_dense", "attention_output").replace("_dense", "").replace("/cell", "/rnn_cell_4")
        saved_arrays[name if name.startswith("mha") else f"bi/{name}"] = array
    np.testing.assert_equal(get_weight_arrays(bind_arrays(topology, saved_arrays).spec), expected)


def test_bind_weights_missing_and_extra_weights_are_reported_by_name():
    arrays = {name: array for name, array in ARRAYS.items() if name != "dense_1/bias"} | {"old/gamma": [1.0]}
    with pytest.raises(ModelError, match=r'"dense_1/bias".*"old/gamma".*strict=false'):
        bind_arrays(TWO_DENSE_TOPOLOGY, arrays)
    binding = bind_arrays(TWO_DENSE_TOPOLOGY, arrays, strict=False)
    assert binding.missing_weights == ["dense_1/bias"]
    assert binding.extra_weights == ["old/gamma"]
    np.testing.assert_equal(get_weight_arrays(binding.spec), ARRAYS | {"dense_1/bias": np.zeros(2)})


def test_bind_weights_other_layer_with_same_shape_does_not_match():
    arrays = {f"chain/{name.replace('dense_1', 'old_head')}": array for name, array in ARRAYS.items()}
    assert bind_arrays(TWO_DENSE_TOPOLOGY, arrays, strict=False).missing_weights == ["dense_1/kernel", "dense_1/bias"]


def test_bind_weights_wrong_shape_raises_even_when_not_strict():
    with pytest.raises(ModelError, match=r'"dense": expected .*\[2\].*"dense/bias" is float32\[3\]'):
        bind_arrays(TWO_DENSE_TOPOLOGY, ARRAYS | {"dense/bias": np.ones(3)}, strict=False)


def test_bind_weights_shape_from_unknown_axis_raises_model_error():
    topology = build_sequential_topology([None, 2], build_layer_entry("Flatten"), build_layer_entry("Dense", units=1))
    with pytest.raises(ModelError, match="unknown size"):
        build_initialized_spec(topology)


def test_initialize_same_seed_gives_same_weights():
    arrays = get_weight_arrays(build_initialized_spec(TWO_DENSE_TOPOLOGY, seed=5))
    same_seed_arrays = get_weight_arrays(build_initialized_spec(TWO_DENSE_TOPOLOGY, seed=5))
    other_seed_arrays = get_weight_arrays(build_initialized_spec(TWO_DENSE_TOPOLOGY, seed=6))
    np.testing.assert_equal(arrays, same_seed_arrays)
    assert not np.allclose(arrays["dense/kernel"], other_seed_arrays["dense/kernel"])
    assert not np.allclose(arrays["dense/kernel"], arrays["dense_1/kernel"])


@pytest.mark.parametrize(
    ("initializer", "mean", "stddev", "max_magnitude"),
    [
        (None, 0, (2 / 500) ** 0.5, (6 / 500) ** 0.5),
        ("heNormal", 0, (2 / 200) ** 0.5, 2 * (2 / 200) ** 0.5 / 0.8796),
        ("lecun_uniform", 0, (1 / 200) ** 0.5, (3 / 200) ** 0.5),
        (build_layer_entry("VarianceScaling", scale=3, mode="fanOut", distribution="uniform"), 0, 0.1, 0.03**0.5),
        (build_layer_entry("RandomNormal", mean=1, stddev=0.2), 1, 0.2, np.inf),
        (build_layer_entry("TruncatedNormal", stddev=1), 0, 0.8796, 2),
        (build_layer_entry("RandomUniform", minval=2, maxval=3), 2.5, 12**-0.5, 3),
        (build_layer_entry("Constant", value=7), 7, 0, 7),
    ],
)
def test_initialize_each_initializer_has_documented_distribution(initializer, mean, stddev, max_magnitude):
    layer = build_layer_entry("Dense", units=300, kernel_initializer=initializer)
    kernel = get_weight_arrays(build_initialized_spec(build_sequential_topology([200], layer)))["dense/kernel"]
    assert kernel.mean() == pytest.approx(mean, abs=0.02 * stddev + 1e-6)
    assert kernel.std() == pytest.approx(stddev, rel=0.02)
    assert np.abs(kernel).max() <= max_magnitude * 1.0001


def test_initialize_lstm_has_orthogonal_recurrent_kernel_and_unit_forget_bias():
    topology = build_sequential_topology([4, 2], build_layer_entry("LSTM", units=3))
    arrays = get_weight_arrays(build_initialized_spec(topology))
    recurrent_kernel = arrays["lstm/cell/recurrent_kernel"]
    np.testing.assert_allclose(recurrent_kernel @ recurrent_kernel.T, np.eye(3), atol=1e-6)
    assert arrays["lstm/cell/bias"].tolist() == [0] * 3 + [1] * 3 + [0] * 6
