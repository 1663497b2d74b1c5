"""The gate's objective, which is the same for all versions. The data set is y = 100 x."""

import numpy as np
import pytest

from layerserve import Model
from layerserve.serving.repository.quality_gate import evaluate_gate
from layerserve.serving.storage.records import QualityGate
from tests.server import build_linear_model
from tests.serving.calls import parse_response
from tests.topologies import build_layer_entry, build_sequential_topology

LINE_CSV = "x,price\n" + "".join(f"{x},{100 * x}\n" for x in np.linspace(0, 1, 50))
# Keras 3.16's `evaluate` on LINE_CSV, for y = 100 x + 1 and for y = 50 x.
ACCURATE_RESULTS = pytest.approx({"loss": 1.0, "mae": 1.0}, rel=1e-5)
INACCURATE_RESULTS = pytest.approx({"loss": 841.8367, "mae": 25.0}, rel=1e-5)
RELATIVE_RULE = "loss <= serving + 0.01"


def build_regressor(slope, bias, name="price", regularizer=None, **compile_settings):
    layer = build_layer_entry("Dense", name=name, units=1, kernel_regularizer=regularizer)
    model = Model.from_config(build_sequential_topology([1], layer) | {"keras_version": "3"})
    model.set_weights([[[slope]], [bias]])
    model.compile(**compile_settings)
    return model


@pytest.fixture
def run_gate(tmp_path):
    """A function that evaluates a gate with no stored objective, as earlier releases wrote it."""
    (tmp_path / "data").write_text(LINE_CSV)
    gate = QualityGate(bundle="b", rules=[RELATIVE_RULE], data_format="csv")
    return lambda candidate, serving: evaluate_gate(gate, tmp_path / "data", (None, candidate), (1, serving))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "msle"},
        {"loss": "mse", "loss_weights": [1e-6]},
        {"loss": "mse", "metrics": [{"class_name": "MeanSquaredLogarithmicError", "config": {"name": "mae"}}]},
        {"loss": "msle", "name": "renamed"},
    ],
)
def test_evaluate_gate_candidate_with_other_compile_settings_is_scored_as_serving(run_gate, options):
    serving = build_regressor(100, 1, loss={"price": "mse"}, metrics={"price": ["mae"]})
    report = run_gate(build_regressor(50, 0, **options), serving)
    assert (report.candidate.results, report.serving.results) == (INACCURATE_RESULTS, ACCURATE_RESULTS)
    assert not report.passed


def test_evaluate_gate_different_regularizers_are_omitted_from_both_losses(run_gate):
    regularizer = {"class_name": "L2", "config": {"l2": 1}}
    serving = build_regressor(100, 1, regularizer=regularizer, loss="mse", metrics=["mae"])
    report = run_gate(build_regressor(50, 0), serving)
    assert (report.candidate.results, report.serving.results) == (INACCURATE_RESULTS, ACCURATE_RESULTS)
    assert run_gate(serving, serving).candidate.results["loss"] == pytest.approx(10001)


@pytest.mark.parametrize("header", ["name,area,note,price\n", ""])
def test_evaluate_gate_text_columns_are_dropped_only_for_released_gate(tmp_path, header):
    rows = "".join(f"house {index},{x},sold,{100 * x}\n" for index, x in enumerate(np.linspace(0, 1, 50)))
    (tmp_path / "data").write_text(header + rows)
    candidate = (None, build_regressor(50, 0, loss="mse", metrics=["mae"]))

    def evaluate_candidate(**read_options):
        options = {"target": ["4"], "header": bool(header), **read_options}
        gate = QualityGate(bundle="b", rules=[RELATIVE_RULE], data_format="csv", read_options=options)
        return evaluate_gate(gate, tmp_path / "data", candidate, None).candidate

    assert evaluate_candidate().results == INACCURATE_RESULTS
    assert "wrong number of input columns" in evaluate_candidate(interpolation=None).error


def test_gate_retains_objective_after_version_with_other_loss_is_promoted(server):
    def upload_regressor(*weights, **compile_settings):
        return server.upload_model("one-objective", build_regressor(*weights, **compile_settings).export("keras"))

    parse_response(upload_regressor(100, 1, loss="mse", metrics=["mae"]))
    url = "/v1/models/one-objective/gate"
    headers = {"content-type": "text/csv"}
    parse_response(server.client.put(url, params={"rules": RELATIVE_RULE}, content=LINE_CSV, headers=headers))
    assert parse_response(upload_regressor(100, 1, loss="msle"))["default"]
    report = parse_response(upload_regressor(50, 0, loss="msle"), 409)["gate"]
    assert (report["candidate"]["results"], report["serving"]["results"]) == (INACCURATE_RESULTS, ACCURATE_RESULTS)


def test_gate_candidate_from_other_framework_reports_same_metric_names(server):
    parse_response(server.upload_model("two-frameworks", build_linear_model(1, width=1)))
    body = {"inputs": [[1]], "targets": [[1]], "loss": "mse", "metrics": ["accuracy"], "rules": ["acc >= serving"]}
    parse_response(server.client.put("/v1/models/two-frameworks/gate", json=body))
    response = server.upload_model("two-frameworks", build_regressor(1, 0).export("keras"))
    assert parse_response(response)["gate"]["candidate"]["results"] == {"loss": 0, "acc": 1}
