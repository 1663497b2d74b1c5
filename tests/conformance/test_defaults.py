"""A config that omits its optional keys behaves as the full config that the framework's constructor returns."""

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.formats import read_inline_model
from layerserve.formats.keras.defaults import apply_defaults
from layerserve.formats.keras.dialects import identify_producer
from layerserve.formats.keras.preprocessing_dialects import UNSUPPORTED_TFJS_LAYERS
from layerserve.layers import lower_model
from layerserve.layers.framework_ops.definition import IGNORED_ARGUMENTS, OP_DEFINITIONS
from layerserve.model import Model
from layerserve.objectives.loss import LOSSES
from layerserve.objectives.metric import METRICS
from layerserve.optimizers.schedules import SCHEDULES
from layerserve.optimizers.update_rules import UPDATE_RULES
from tests.fixtures.table_cases import DEFAULTS_PATH, LAYER_CASES, read_table
from tests.reference_ops import evaluate_graph
from tests.topologies import (
    build_initialized_spec,
    build_layer_entry,
    build_sequential_topology,
    build_single_call_topology,
    get_weight_arrays,
)

UNSUPPORTED_COMPONENTS = ("RadialConstraint", "STFT")
# The STFT initializer is not supported, so the layer needs another one to be created without a file.
STFT_INITIALIZERS = dict.fromkeys(("real_kernel_initializer", "imag_kernel_initializer"), "glorot_uniform")


def is_supported(version, name):
    return name not in UNSUPPORTED_COMPONENTS and not (version.startswith("tfjs") and name in UNSUPPORTED_TFJS_LAYERS)


def parametrize_rows(*module_names, names=None):
    rows = [row for row in read_table(DEFAULTS_PATH, *module_names) if is_supported(row[0], row[2])]
    rows = [row for row in rows if names is None or row[2] in names]
    assert rows
    ids = ["-".join(row[:3]) for row in rows]
    return pytest.mark.parametrize(("version", "module_name", "name", "data"), rows, ids=ids)


def build_inputs(case):
    rng = np.random.default_rng(0)
    if case.dtype == "string":
        return [np.array([["A b, c"], ["b"]], object)]
    if case.dtype == "int32":
        return [rng.integers(0, 5, [2, *shape], np.int32) for shape in case.shapes]
    return [rng.standard_normal([2, *shape], np.float32) * 2 for shape in case.shapes]


def compute_layer_results(version, case, config):
    """Return the initial weights, the outputs at inference and in training, and the updated moving statistics."""
    if case.class_name == "STFTSpectrogram":
        config = config | STFT_INITIALIZERS
    entry = build_layer_entry(case.class_name, **config)
    if case.class_name.endswith("Cell"):
        entry = build_layer_entry("RNN", cell=entry)
    spec = build_initialized_spec(build_single_call_topology(entry, case.shapes, version, case.dtype))
    inputs = build_inputs(case)
    results = list(get_weight_arrays(spec).values())
    for training in (False, True):
        lowered = lower_model(spec.network, [x.shape for x in inputs], training=training)
        graph = g.Graph([*lowered.inputs, lowered.seed], [*lowered.outputs, *lowered.updates.values()])
        results += evaluate_graph(graph, [*inputs, 1])
    return results


@parametrize_rows("layers")
def test_layer_omitted_keys_match_framework_defaults(version, module_name, name, data):
    case = LAYER_CASES[name]
    actual = compute_layer_results(version, case, case.arguments)
    np.testing.assert_equal(actual, compute_layer_results(version, case, data))


@parametrize_rows("ops", names=OP_DEFINITIONS)
def test_op_omitted_arguments_match_framework_defaults(version, module_name, name, data):
    definition = OP_DEFINITIONS[name]
    actual = {key: parameter.default for key, parameter in definition.signature.parameters.items()}
    implied_config = {}
    apply_defaults(name, implied_config, identify_producer(version, None, "keras3"))
    actual |= implied_config
    for key, default in data.items():
        parameter = definition.argument_aliases.get(key, key)
        # A null argument is omitted when the call is bound, so it selects the function's default by definition.
        # The sort is always stable, which is also a valid result for stable=False.
        if default is not None and parameter in actual and key not in (*IGNORED_ARGUMENTS, "stable"):
            assert normalize_argument(actual[parameter]) == normalize_argument(default), key


def normalize_argument(value):
    """Return one spelling for the values that select the same behavior."""
    value = value.lower() if isinstance(value, str) else value
    return {"nhwc": "", "nwc": "", "ndhwc": "", "channels_last": "", "euclidean": 2}.get(value, value)


def build_dense_model(version, **config):
    layer = build_layer_entry("Dense", units=8, activation="softmax", **config)
    document = {"modelTopology": build_sequential_topology([3], layer, version=version)}
    return Model(read_inline_model(document), initialize=True, threads=1)


def build_entries(name, data):
    """Return the component with its required arguments only, and with its full config."""
    return [{"class_name": name, "config": data[key]} for key in ("arguments", "config")]


FEATURES = np.random.default_rng(0).standard_normal((6, 3), np.float32) * 3
CLASS_IDS = np.array([0, 1, 1, 3, 0, 7])
ONE_HOT_TARGETS = np.eye(8, dtype=np.float32)[CLASS_IDS]


@parametrize_rows("losses", "metrics", names={*LOSSES, *METRICS})
def test_objective_omitted_keys_match_framework_defaults(version, module_name, name, data):
    model = build_dense_model(version)
    targets = ONE_HOT_TARGETS
    if name.startswith("Sparse") or name in ("Circle", "CategoricalGeneralizedCrossEntropy"):
        targets = CLASS_IDS
    features = FEATURES
    if name == "CTC":
        topology = build_sequential_topology([6, 3], build_layer_entry("Dense", units=8), version=version)
        model = Model.from_config(topology, threads=1)
        features, targets = FEATURES[None], [[1, 2]]
    results = []
    for entry in build_entries(name, data):
        settings = {"loss": entry} if module_name == "losses" else {"loss": "mse", "metrics": [entry]}
        if targets is CLASS_IDS and module_name == "metrics":
            settings["loss"] = "sparse_categorical_crossentropy"
        results.append(dict(model.evaluate(features, targets, **settings)))
    np.testing.assert_equal(*results)


def compute_fitted_weights(model, optimizer):
    model.compile(optimizer, "mse")
    model.fit(FEATURES, ONE_HOT_TARGETS, batch_size=2, shuffle=False)
    return get_weight_arrays(model.spec)


@parametrize_rows("optimizers", "optimizers.legacy", "optimizers.schedules", names={*UPDATE_RULES, *SCHEDULES})
def test_optimizer_omitted_keys_match_framework_defaults(version, module_name, name, data):
    entries = build_entries(name, data)
    if module_name == "optimizers.schedules":
        entries = [build_layer_entry("SGD", learning_rate=entry) for entry in entries]
    elif module_name == "optimizers.legacy":  # only this key identifies the family in a file
        entries = [build_layer_entry(name, **entry["config"] | {"is_legacy_optimizer": True}) for entry in entries]
    np.testing.assert_equal(*(compute_fitted_weights(build_dense_model(version), entry) for entry in entries))


@parametrize_rows("regularizers", "constraints")
def test_weight_option_omitted_keys_match_framework_defaults(version, module_name, name, data):
    initializer = build_layer_entry("RandomNormal", stddev=2.0)
    key = f"kernel_{module_name.removesuffix('s')}"
    models = [build_dense_model(version, kernel_initializer=initializer, **{key: x}) for x in build_entries(name, data)]
    np.testing.assert_equal(*(compute_fitted_weights(model, "sgd") for model in models))


@parametrize_rows("initializers")
def test_initializer_omitted_keys_match_framework_defaults(version, module_name, name, data):
    models = [build_dense_model(version, kernel_initializer=entry) for entry in build_entries(name, data)]
    np.testing.assert_equal(*(get_weight_arrays(model.spec) for model in models))
