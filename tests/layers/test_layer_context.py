"""Validation of layer configs, and custom layers."""

import numpy as np
import pytest

import layerserve
from layerserve.errors import ModelError
from layerserve.formats import bind_weights, read_model
from layerserve.layers import LAYER_DEFINITIONS
from tests.topologies import (
    build_initialized_spec,
    build_layer_entry,
    build_sequential_topology,
    build_tfjs_files,
    compute_reference_outputs,
    get_weight_arrays,
)


@pytest.mark.parametrize(
    ("shape", "layer", "message"),
    [
        ([3], build_layer_entry("Dense"), r'"dense" \(Dense\): expected units to be an integer .* got None'),
        ([3], build_layer_entry("Dense", units="3"), "expected units"),
        ([3], build_layer_entry("Dense", units=2, activation="unknown"), "the activation 'unknown' is not supported"),
        (
            [3],
            build_layer_entry("Dense", units=2, unknown_option=True),
            "the option unknown_option is not supported",
        ),
        ([3], build_layer_entry("Dense", units=2, dtype="int4_from_float32"), "int4 quantization"),
        ([3], build_layer_entry("Dense", units=2, kernel_initializer="unknown"), "kernel_initializer 'unknown'"),
        (
            [4, 2],
            build_layer_entry("RNN", cell=build_layer_entry("GRUCell", units=2, unknown_option=1)),
            "the option unknown_option",
        ),
        (
            [4, 2],
            build_layer_entry("Bidirectional", layer=build_layer_entry("GRU", units=2, unknown_option=1)),
            "the option unknown_option",
        ),
        ([4, 4, 1], build_layer_entry("Conv2D", filters=1, kernel_size=5), "negative dimension"),
        (
            [4, 4, 1],
            build_layer_entry("Conv2D", filters=1, kernel_size=1, padding="full"),
            "one of valid, same, got 'full'",
        ),
        ([4, 1], build_layer_entry("MaxPooling2D"), "expected an input with 4 axes"),
        ([6], build_layer_entry("Reshape", target_shape=[4]), r"cannot reshape \[2, 6\]"),
        ([6], build_layer_entry("Add"), "expected a list of tensors"),
        ([6], build_layer_entry("Softmax", axis=2), "expected axis"),
    ],
)
def test_layer_invalid_config_raises_error_naming_option(shape, layer, message):
    with pytest.raises(ModelError, match=message):
        build_initialized_spec(build_sequential_topology(shape, layer))


def test_layer_disabled_unknown_option_is_ignored():
    spec = build_initialized_spec(
        build_sequential_topology([1], build_layer_entry("ReLU", unknown_option=False, other=None))
    )
    assert compute_reference_outputs(spec, [[-1.0], [2.0]])[0].tolist() == [[0], [2]]


def test_predict_unknown_regularizer_succeeds():
    dense = build_layer_entry(
        "Dense", units=1, kernel_initializer="ones", kernel_regularizer=build_layer_entry("CustomRegularizer")
    )
    assert (
        compute_reference_outputs(build_initialized_spec(build_sequential_topology([2], dense)), [[1.0, 2.0]])[0].item()
        == 3
    )


@pytest.fixture
def gated_block():
    @layerserve.layer("GatedBlock")
    def gated_block(layer, x):
        y = layer.inner("projection", "Dense", {"units": layer.integer("units"), "use_bias": False}, x)
        return y * layer.weight(name="gate", shape=y.shape[-1:], initializer="ones", trainable=True)

    yield
    del LAYER_DEFINITIONS["GatedBlock"]


@pytest.mark.parametrize("registration", [{}, {"module": "my_layers", "registered_name": "shop>GatedBlock"}])
def test_custom_layer_saved_model_receives_config_and_weights(gated_block, registration):
    topology = build_sequential_topology([2], build_layer_entry("GatedBlock", name="block", units=1) | registration)
    arrays = {"block/gate": [10.0], "block/dense_3/kernel": [[1.0], [2.0]]}
    spec = bind_weights(read_model(build_tfjs_files(topology, arrays))).spec
    assert list(get_weight_arrays(spec)) == ["block/projection/kernel", "block/gate"]
    np.testing.assert_allclose(compute_reference_outputs(spec, [[1.0, 3.0]])[0], [[70]])
