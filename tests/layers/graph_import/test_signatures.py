"""The importer, against the results that TensorFlow recorded for the signatures in tests/fixtures/graph_models."""

from collections import Counter

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.errors import InputError, UnsupportedError
from layerserve.graph.passes import optimize_graph
from tests.fixtures.graph_models import DIRECTORY, assert_outputs_match, load_calls, load_signature, predict_by_name

REJECTIONS = {
    "unsupported_ops": "MatrixInverse .*; Svd ",
    "loop_until_converged": r"\(StatelessWhile\): a loop whose condition depends on the results of its body",
    "no_inputs": "expected at least one input",
}
# Their results differ between calls, so they have tests of their own.
UNREPEATABLE_CASES = {
    ("control_flow", "random_walk"),
    ("autoencoder", "serving_default"),
    ("stateful_rnn", "serving_default"),
}
CASES = [
    (path.stem, signature_name)
    for path in sorted(DIRECTORY.glob("*.npz"))
    for signature_name in load_calls(path.stem)
    if signature_name not in REJECTIONS and (path.stem, signature_name) not in UNREPEATABLE_CASES
]
KERAS_MODELS = ("keras2", "keras3")
CONVERTED_MODELS = [f"{prefix}_{name}_rnn" for prefix in ("frozen", "tfjs") for name in KERAS_MODELS]


def build_optimized_graph(name, signature_name):
    model, calls = load_signature(name, signature_name)
    lowered = model.compiled.definition.lower_to_graph([x.shape for x in calls[0].inputs.values()])
    return optimize_graph(g.Graph(lowered.inputs, lowered.outputs))


def count_ops(graph):
    """Count the ops of `graph` that run a kernel."""
    values = [x for x in graph.non_constant_values if x.inputs and x.op not in ("reshape", "transpose", "slice")]
    return Counter(x.attrs.get("function", x.op) for x in values)


@pytest.mark.parametrize(("name", "signature_name"), CASES)
def test_predict_recorded_calls_matches_tensorflow(name, signature_name):
    model, calls = load_signature(name, signature_name)
    for inputs, expected in calls:
        actual = predict_by_name(model, inputs)
        assert_outputs_match(actual, expected)
        assert [spec.dtype for spec in model.outputs] == [y.dtype.name for y in expected.values()]
        for spec, y in zip(model.outputs, actual.values(), strict=True):
            if signature_name != "any_rank":
                assert all(size in (None, actual_size) for size, actual_size in zip(spec.shape, y.shape, strict=True))


@pytest.mark.parametrize(("signature_name", "message"), REJECTIONS.items())
def test_select_signature_unsupported_feature_raises_with_its_name(signature_name, message):
    for _ in range(2):  # the second error is cached
        with pytest.raises(UnsupportedError, match=message):
            load_signature("control_flow", signature_name)


@pytest.mark.parametrize(
    ("name", "signature_name"),
    [
        *((name, signature_name) for name in KERAS_MODELS for signature_name in load_calls(name)),
        *(
            (name, "serving_default")
            for name in ("transformer", "recommender", "bert", "tensorflow1", *CONVERTED_MODELS)
        ),
        *(("control_flow", name) for name in ("static_if", "scale_by_length", "scan", "reverse_scan", "growing_list")),
    ],
)
def test_predict_independent_rows_gives_same_bits_in_any_batch(name, signature_name):
    model, calls = load_signature(name, signature_name)
    inputs = calls[0].inputs
    assert model.compiled.has_independent_rows(model.compiled.validate_inputs(inputs))
    outputs = predict_by_name(model, inputs)
    row_indices = np.random.default_rng(0).integers(len(next(iter(inputs.values()))), size=500)
    for indices in (row_indices[:1], row_indices):
        for key, y in predict_by_name(model, {key: x[indices] for key, x in inputs.items()}).items():
            np.testing.assert_array_equal(y, outputs[key][indices])


@pytest.mark.parametrize(
    "signature_name",
    ["divide_by_batch_size", "branch_on_batch_size", "sum_ones_over_batch", "center_on_batch", "selecting_if"],
)
def test_has_independent_rows_graph_that_uses_its_batch_returns_false(signature_name):
    model, calls = load_signature("control_flow", signature_name)
    assert not model.compiled.has_independent_rows(list(calls[0].inputs.values()))


@pytest.mark.parametrize("name", KERAS_MODELS)
def test_lower_bidirectional_lstm_gives_two_scans_with_fused_gates(name):
    graph = build_optimized_graph(name, "serving_default")
    scans = [x for x in graph.non_constant_values if x.op == "scan"]
    assert sorted(x.attrs["reverse"] for x in scans) == [False, True]
    assert count_ops(graph)["matmul"] == 1  # the input projections are folded into the embedding
    for scan in scans:
        body = scan.attrs["body"]
        ops = count_ops(optimize_graph(g.Graph(body.inputs, body.outputs[: scan.attrs["states"]])))
        assert ops == {"matmul": 1, "gated_add": 1, "gated_tanh": 2}


@pytest.mark.parametrize("name", KERAS_MODELS)
@pytest.mark.parametrize(
    ("signature_name", "expected"),
    [
        ("feed_forward", {"matmul": 2, "gelu": 1, "layer_norm": 1, "silu": 1}),
        ("convolution", {"conv": 1}),
        ("attention", {"matmul": 6, "softmax": 1}),
    ],
)
def test_lower_keras_layers_gives_only_fused_ops(name, signature_name, expected):
    assert count_ops(build_optimized_graph(name, signature_name)) == expected


@pytest.mark.parametrize(
    ("name", "signature_name"),
    [
        *(("control_flow", name) for name in ("scan", "reverse_scan", "counter_as_data", "growing_list")),
        ("tensorflow1", "serving_default"),
        *((name, "conv_lstm") for name in KERAS_MODELS),
    ],
)
def test_lower_counted_loop_gives_one_scan(name, signature_name):
    assert count_ops(build_optimized_graph(name, signature_name))["scan"] == 1


@pytest.mark.parametrize("name", CONVERTED_MODELS)
def test_lower_converted_rnns_gives_one_scan_each(name):
    assert count_ops(build_optimized_graph(name, "serving_default"))["scan"] == 3


def test_predict_failed_assertion_raises_with_its_message():
    model, calls = load_signature("control_flow", "assertion")
    x = calls[0].inputs["x0"].copy()
    assert model.compiled.has_independent_rows([x])
    x[1, 2] = -1
    with pytest.raises(InputError, match="an assertion failed: x is negative"):
        model.predict(x)


def test_predict_random_op_in_loop_samples_in_each_iteration():
    model, _ = load_signature("control_flow", "random_walk")
    # With one sample for both iterations, they would cancel.
    assert np.std(model.predict(np.zeros((1000, 3), "float32"))) == pytest.approx(2**0.5, rel=0.1)


def test_predict_autoencoder_matches_tensorflow_and_samples_latent_vector():
    model, [(inputs, expected)] = load_signature("autoencoder")
    first, second = (predict_by_name(model, {"pixels": np.tile(inputs["pixels"], (300, 1, 1, 1))}) for _ in range(2))
    keys = ("image", "log_variance", "mean")
    assert_outputs_match({key: first[key][:3] for key in keys}, {key: expected[key] for key in keys})
    noise = (first["sample"] - first["mean"]) / np.exp(0.5 * first["log_variance"])
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.15)
    assert not np.array_equal(first["sample"], second["sample"])


def test_predict_stateful_rnn_continues_only_from_given_state():
    model, (first, second) = load_signature("stateful_rnn")
    for _ in range(2):
        y, state = model.predict(first.inputs, return_state=True)
        assert_outputs_match({"output_0": y}, first.outputs)
    assert_outputs_match({"output_0": model.predict(second.inputs, state=state)}, second.outputs)
