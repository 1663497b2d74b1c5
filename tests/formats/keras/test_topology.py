"""Reading of topologies, and rejection of invalid ones with the cause."""

import io
import json
import random

import h5py
import numpy as np
import pytest

from layerserve.errors import LayerserveError, ModelError
from layerserve.formats import bind_weights, read_model
from layerserve.model.definition import KerasDefinition
from tests.fixtures import get_fixture_case
from tests.formats.model_files import DENSE_ENTRY, load_spec
from tests.soak.mutators import mutate_json
from tests.topologies import (
    build_functional_topology,
    build_initialized_spec,
    build_json_files,
    build_layer_entry,
    build_sequential_topology,
    compute_reference_outputs,
    get_weight_arrays,
)


def test_topology_camel_case_keys_without_names_builds_layers():
    config = {"units": 2, "useBias": False, "inputShape": [3], "activation": None}
    layers = [{"className": "Dense", "config": config}] * 2
    arrays = get_weight_arrays(build_initialized_spec({"className": "Sequential", "config": layers}))
    assert {name: array.shape for name, array in arrays.items()} == {"dense/kernel": (3, 2), "dense_1/kernel": (2, 2)}


@pytest.mark.parametrize(
    ("topology", "message"),
    [
        (build_layer_entry("MyModel", name="m"), "custom class MyModel"),
        (build_layer_entry("Sequential", layers=[DENSE_ENTRY]), '"dense", has no input shape'),
        (build_sequential_topology([3], DENSE_ENTRY, DENSE_ENTRY), 'two layers named "dense"'),
        (
            build_functional_topology({"x": [2]}, [(DENSE_ENTRY, ["absent"])], ["dense"]),
            '"absent", which it does not have',
        ),
        (build_functional_topology({"x": [2]}, [(build_layer_entry("Add", name="a"), ["x", "a"])], ["a"]), "cycle"),
    ],
    ids=["subclassed-model", "no-input-shape", "duplicate-name", "unknown-source", "cycle"],
)
def test_topology_invalid_structure_raises_error_with_cause(topology, message):
    with pytest.raises(ModelError, match=message):
        load_spec(build_json_files(topology))


def test_topology_several_unsupported_layers_are_listed_in_one_error():
    torch_layer = build_layer_entry("TorchModuleWrapper", name="f")
    wrapper = build_layer_entry("TimeDistributed", layer=build_layer_entry("Spline", name="curve"))
    custom_attention = build_layer_entry("Attention", name="custom") | {"module": None, "registered_name": "Attention"}
    with pytest.raises(ModelError) as error:
        build_initialized_spec(build_sequential_topology([3, 2], torch_layer, wrapper, custom_attention))
    for fragment in ('Wrapper ("f")', "never run", 'Spline ("curve")', "--plugin", 'Custom>Attention ("custom")'):
        assert fragment in str(error.value)


@pytest.mark.parametrize(
    "case_name", ["keras2-convolutions", "keras2-masks-with-states", "keras2-nested", "keras2-cnn"]
)
def test_topology_random_mutation_loads_or_raises_layerserve_error(case_name):
    with h5py.File(io.BytesIO(get_fixture_case(case_name).path.read_bytes())) as file:
        text = json.dumps(json.loads(file.attrs["model_config"]) | {"keras_version": "2.15.0"})
    rng = random.Random(case_name)
    rejected_count = 0
    for _ in range(150):
        try:
            spec = read_model({"model.json": mutate_json(text, rng)})
            KerasDefinition.from_network(bind_weights(spec, initialize=True, max_bytes=2**20).spec.network)
        except LayerserveError:
            rejected_count += 1
    assert 15 < rejected_count < 135


def build_keras3_topology(class_name, config, args, **model_config):
    """Return a functional model with no `module` keys, as in an .h5 file, that calls one layer or op with `args`."""
    inputs = [build_layer_entry("InputLayer", name=name, batch_shape=[None, 2]) for name in "ab"]
    entry = build_layer_entry(class_name, name="y", **config) | {"inbound_nodes": [{"args": args, "kwargs": {}}]}
    refs = {"input_layers": [["a", 0, 0], ["b", 0, 0]], "output_layers": [["y", 0, 0]]}
    model = build_layer_entry("Functional", name="graph", layers=[*inputs, entry], **refs, **model_config)
    return model | {"keras_version": "3.16.0"}


TENSOR_A, TENSOR_B = ({"class_name": "__keras_tensor__", "config": {"keras_history": [name, 0, 0]}} for name in "ab")
RELU_CONFIG = {"negative_slope": 0.0, "max_value": None, "threshold": 0.0}


@pytest.mark.parametrize("model_config", [{}, {"trainable": True}])
@pytest.mark.parametrize(
    ("class_name", "config", "args", "expected_shape"),
    [
        ("Concatenate", {}, [[TENSOR_A, TENSOR_B]], (3, 4)),
        ("Concatenate", {"axis": 1, "dtype": "float32"}, [[TENSOR_A, TENSOR_B]], (3, 4)),
        ("Dot", {"axes": 1}, [[TENSOR_A, TENSOR_B]], (3, 1)),
        ("Add", {}, [[TENSOR_A, TENSOR_B]], (3, 2)),
        ("Reshape", {"target_shape": [2, 1]}, [TENSOR_A], (3, 2, 1)),
        ("Softmax", {}, [TENSOR_A], (3, 2)),
        ("ReLU", {"max_value": 6}, [TENSOR_A], (3, 2)),
    ],
)
def test_read_layer_with_op_name_and_omitted_keys_is_layer(class_name, config, args, expected_shape, model_config):
    spec = build_initialized_spec(build_keras3_topology(class_name, config, args, **model_config))
    assert spec.network.layers[-1].class_name == class_name
    assert compute_reference_outputs(spec, np.ones((3, 2)), np.ones((3, 2)))[0].shape == expected_shape


@pytest.mark.parametrize(
    ("class_name", "config", "args"),
    [
        ("Concatenate", {"axis": 1}, [[TENSOR_A, TENSOR_B]]),
        ("Softmax", {"axis": -1}, [TENSOR_A]),
        ("ReLU", RELU_CONFIG, [TENSOR_A]),
    ],
)
@pytest.mark.parametrize(("model_config", "expected_prefix"), [({}, ""), ({"trainable": True}, "keras.ops.")])
def test_read_ambiguous_entry_is_op_only_in_config_from_keras(class_name, config, args, model_config, expected_prefix):
    """The layer propagates or applies a mask, and the op does not."""
    spec = build_initialized_spec(build_keras3_topology(class_name, config, args, **model_config))
    assert spec.network.layers[-1].class_name == expected_prefix + class_name
