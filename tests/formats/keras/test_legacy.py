"""Files of Keras 1 and of the CuDNN layers. These releases can no longer run, so the tests build the files."""

import io

import h5py
import numpy as np
import pytest

from layerserve.errors import ModelError
from layerserve.formats import read_model
from tests.formats.model_files import load_spec
from tests.topologies import (
    build_json_files,
    build_layer_entry,
    compute_reference_outputs,
    get_weight_arrays,
)


def build_legacy_files(layer, shape, arrays, version="1.2.2"):
    """Return the architecture and weights files of a Sequential that contains only `layer`, named "old"."""
    layer["config"] |= {"name": "old", "batch_input_shape": [None, *shape]}
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.attrs["layer_names"] = [b"old"]
        file.create_group("old").attrs["weight_names"] = [name.encode() for name in arrays]
        file["old"].update(arrays)
    topology = {"class_name": "Sequential", "config": [layer], "keras_version": version}
    return build_json_files(topology) | {"weights.h5": buffer.getvalue()}


def build_channels_first_conv_files(kernel_name):
    layer = build_layer_entry(
        "Convolution2D", nb_filter=1, nb_row=1, nb_col=2, dim_ordering="th", border_mode="valid", bias=False
    )
    return build_legacy_files(layer, [2, 1, 2], {kernel_name: np.float32([[[[1, 2]], [[3, 4]]]])})


def test_keras1_lstm_per_gate_matrices_are_concatenated_in_gate_order():
    shapes = {"W": (3, 1), "U": (1, 1), "b": (1,)}
    gate_values = {"i": 1, "c": 3, "f": 2, "o": 4}
    arrays = {
        f"old_{name}_{gate}:0": np.full(shape, value, "f")
        for gate, value in gate_values.items()
        for name, shape in shapes.items()
    }
    layer = build_layer_entry(
        "LSTM", output_dim=1, inner_activation="hard_sigmoid", consume_less="cpu", dropout_W=0.1, input_dim=3
    )
    network = load_spec(build_legacy_files(layer, [5, 3], arrays)).network
    assert [np.atleast_2d(weight.array)[0].tolist() for weight in network.list_weights()] == [[1, 2, 3, 4]] * 3
    assert network.layers[1].config["recurrent_activation"] == "hard_sigmoid_fifth"


def test_keras1_conv_channels_first_kernel_is_transposed():
    spec = load_spec(build_channels_first_conv_files("old_W:0"))
    assert compute_reference_outputs(spec, [[[[1, 10]], [[100, 1000]]]])[0].item() == 4321


def test_keras1_conv_theano_weight_names_raise_model_error():
    with pytest.raises(ModelError, match="Theano"):
        read_model(build_channels_first_conv_files("old_W"))


@pytest.mark.parametrize(
    ("class_name", "gate_count", "expected_first_gate"),
    [
        ("CuDNNLSTM", 4, [[[0, 9], [1, 16], [8, 17]], [[0, 8], [1, 9]], [8, 10]]),
        ("CuDNNGRU", 3, [[[0, 7], [1, 12], [6, 13]], [[0, 6], [1, 7]], [0, 1]]),
    ],
)
def test_cudnn_layer_converted_weights_match_keras(class_name, gate_count, expected_first_gate):
    """The expected values are those of tf_keras's preprocess_weights_for_loading."""
    shapes = {"kernel:0": (3, 2 * gate_count), "recurrent_kernel:0": (2, 2 * gate_count), "bias:0": (4 * gate_count,)}
    arrays = {name: np.arange(np.prod(shape), dtype="f").reshape(shape) for name, shape in shapes.items()}
    spec = load_spec(build_legacy_files(build_layer_entry(class_name, units=2), [4, 3], arrays, "2.2.4"))
    kernel, recurrent_kernel, bias = get_weight_arrays(spec).values()
    assert [kernel[:, :2].tolist(), recurrent_kernel[:, :2].tolist(), bias.ravel()[:2].tolist()] == expected_first_gate
