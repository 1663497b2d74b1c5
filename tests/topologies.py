"""Builders of small model topologies and files, and reference evaluation, for the tests of readers and layers."""

import json

import numpy as np

from layerserve import graph as g
from layerserve.formats import bind_weights, read_model
from layerserve.layers import lower_model
from tests.reference_ops import evaluate_graph


def build_layer_entry(class_name, **config):
    return {"class_name": class_name, "config": config}


def build_sequential_topology(shape, *layers, version="3.15.0", batch=None):
    """Return the JSON of a Sequential whose input has `shape`, without the batch axis."""
    input_layer = build_layer_entry("InputLayer", name="x", batch_shape=[batch, *shape])
    return build_layer_entry("Sequential", name="chain", layers=[input_layer, *layers]) | {"keras_version": version}


def build_functional_topology(inputs, calls, outputs):
    """Return the JSON of a Keras 2 functional model.

    `inputs` maps names to shapes. Each item of `calls` is a layer entry, followed by a list of source layer names for
    each of its calls. `outputs` lists layer names.
    """
    layers = [
        build_layer_entry("InputLayer", name=name, batch_input_shape=[None, *shape]) for name, shape in inputs.items()
    ]
    for layer, *nodes in calls:
        layers.append(layer | {"inbound_nodes": [[[source, 0, 0, {}] for source in node] for node in nodes]})
    input_layers = [[name, 0, 0] for name in inputs]
    output_layers = [[name, 0, 0] for name in outputs]
    entry = build_layer_entry(
        "Functional", name="graph", layers=layers, input_layers=input_layers, output_layers=output_layers
    )
    return entry | {"keras_version": "2.15.0"}


def build_json_files(document):
    return {"model.json": json.dumps(document).encode()}


def build_tfjs_files(topology, arrays):
    """Return a model.json and one shard that contains `arrays`, a dict by weight name."""
    weights = [{"name": name, "shape": np.shape(array), "dtype": "float32"} for name, array in arrays.items()]
    document = {"modelTopology": topology, "weightsManifest": [{"paths": ["weights.bin"], "weights": weights}]}
    return build_json_files(document) | {
        "weights.bin": b"".join(np.float32(array).tobytes() for array in arrays.values())
    }


def build_initialized_spec(topology, **options):
    """Return the spec of `topology` with initialized weights. `options` are passed to `bind_weights`."""
    return bind_weights(read_model(build_json_files(topology)), initialize=True, **options).spec


def get_weight_arrays(spec):
    return {weight.name: weight.array for weight in spec.network.list_weights()}


def compute_reference_outputs(spec, *arrays, seed=None):
    """Return the outputs for the inputs `arrays`, computed by the reference ops. A `seed` selects training mode."""
    lowered = lower_model(spec.network, [np.shape(x) for x in arrays], training=seed is not None)
    if seed is None:
        return evaluate_graph(g.Graph(lowered.inputs, lowered.outputs), arrays)
    return evaluate_graph(g.Graph([*lowered.inputs, lowered.seed], lowered.outputs), [*arrays, seed])


def read_case_files(case):
    return {name: path.read_bytes() for name, path in case.files.items()}


def build_single_call_topology(entry, shapes, version, dtype="float32"):
    """Return the JSON of a functional model that calls the layer `entry` on inputs of `shapes`."""
    inputs = {f"x{index}": shape for index, shape in enumerate(shapes)}
    topology = build_functional_topology(inputs, [(entry | {"name": "y"}, list(inputs))], ["y"])
    *input_layers, layer = topology["config"]["layers"]
    for input_layer in input_layers:
        input_layer["config"]["dtype"] = dtype
    if entry["class_name"] in ("MultiHeadAttention", "GroupQueryAttention"):
        layer["inbound_nodes"] = [[["x0", 0, 0, {"value": ["x1", 0, 0]}]]]
    return topology | {"keras_version": version}
