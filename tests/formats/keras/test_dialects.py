"""A config has the semantics of the framework and release that wrote it."""

import pytest

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.layers.regularizers import compute_penalty
from tests.reference_ops import evaluate_graph
from tests.topologies import (
    build_functional_topology,
    build_initialized_spec,
    build_layer_entry,
    build_sequential_topology,
    compute_reference_outputs,
)

KERAS3_DTYPE_POLICY = build_layer_entry("DTypePolicy", name="float32")


@pytest.mark.parametrize(
    ("version", "dtype", "expected_output"),
    [
        ("tfjs-layers 4.22.0", None, 0.7),
        ("2.15.0", None, 0.7),
        ("3.3.0", None, 4 / 6),
        ("2.15.0", KERAS3_DTYPE_POLICY, 4 / 6),
        (None, None, 0.7),
    ],
)
@pytest.mark.parametrize("activation", ["hard_sigmoid", "hardSigmoid", build_layer_entry("hardSigmoid")])
def test_hard_sigmoid_each_producer_uses_its_slope(version, dtype, expected_output, activation):
    layer = build_layer_entry("Activation", activation=activation, dtype=dtype)
    spec = build_initialized_spec(build_sequential_topology([1], layer, version=version))
    assert compute_reference_outputs(spec, [[1.0]])[0].item() == pytest.approx(expected_output)


@pytest.mark.parametrize(
    ("version", "expected_mean"), [("2.15.0", 2), ("3.3.3", 8 / 3), ("3.4.0", 4), ("3.16.0", 4), ("3", 4)]
)
def test_merge_mask_each_release_uses_its_rule(version, expected_mean):
    """The sums are 2, 6 and 0. Both masks keep the first timestep, and one keeps the second."""
    calls = [
        (build_layer_entry("Masking", name="masked_a"), ["a"]),
        (build_layer_entry("Masking", name="masked_b"), ["b"]),
        (build_layer_entry("Add", name="add"), ["masked_a", "masked_b"]),
        (build_layer_entry("GlobalAveragePooling1D", name="mean"), ["add"]),
    ]
    topology = build_functional_topology({"a": [3, 1], "b": [3, 1]}, calls, ["mean"])
    spec = build_initialized_spec(topology | {"keras_version": version})
    (output,) = compute_reference_outputs(spec, [[[1], [6], [0]]], [[[1], [0], [0]]])
    assert output.item() == pytest.approx(expected_mean)


@pytest.mark.parametrize(
    ("version", "regularizer", "expected_penalty"),
    [
        ("tfjs-layers 4.22.0", "l1l2", 0.06),
        ("tfjs-layers 4.22.0", build_layer_entry("L1L2", l1=0.5), 1.04),
        ("2.15.0", "l1_l2", 0.06),
        ("2.15.0", build_layer_entry("L1L2", l1=0.5), 1),
        ("3.16.0", "l1_l2", 0),
    ],
)
def test_l1_l2_omitted_factors_match_producer_defaults(version, regularizer, expected_penalty):
    layer = build_layer_entry("Dense", units=1, kernel_regularizer=regularizer)
    config = build_initialized_spec(build_sequential_topology([1], layer, version=version)).network.layers[1].config
    penalty = compute_penalty(ConfigReader(config, "dense"), "kernel_regularizer", g.constant([2.0], "float32"), 1e-12)
    assert evaluate_graph(g.Graph([], [penalty]), [])[0] == pytest.approx(expected_penalty)
