"""The quality gate. The data set is y = x, so a linear model's mean squared error is (scale - 1) ** 2."""

import json

import pytest

from layerserve.errors import InputError
from layerserve.serving.repository.quality_gate import GateRule
from tests.server import build_linear_model
from tests.serving.calls import GATE_DATA, assert_error_response, get_model_details, parse_response, predict_scale


def test_gate_failing_upload_is_rejected_with_metrics_of_both_versions(server):
    parse_response(server.upload_model("gated", build_linear_model(3)))
    gate = parse_response(server.client.put("/v1/models/gated/gate", json=GATE_DATA | {"rules": ["loss <= serving"]}))
    assert (gate["samples"], gate["current"]["candidate"]["results"]) == (2, {"loss": 4})
    rejected = server.upload_model("gated", build_linear_model(4))
    assert_error_response(rejected, 409, "loss is 9 and must be at most 4")
    report = rejected.json()["gate"]
    assert (report["candidate"]["results"], report["serving"]["results"]) == ({"loss": 9}, {"loss": 4})
    assert_error_response(server.upload_model("gated", build_linear_model(float("nan"))), 400, "NaN")
    assert_error_response(server.upload_model("gated", build_linear_model(1, width=5)), 409, "cannot be evaluated")
    assert predict_scale(server, "gated") == 3
    published = parse_response(server.upload_model("gated", build_linear_model(2)))
    assert published["version"] == 2
    assert published["gate"]["candidate"]["results"] == {"loss": 1}
    assert predict_scale(server, "gated") == 2
    parse_response(server.client.post("/v1/models/gated/versions/1:promote"))  # rollback is never blocked
    assert predict_scale(server, "gated") == 3


def test_gate_staged_version_must_pass_before_promotion_or_label(server):
    client = server.client
    model_url = "/v1/models/gated-csv"
    parse_response(server.upload_model("gated-csv", build_linear_model(1)))
    query = {"rules": "loss <= 0.5", "loss": "mse", "target": "5,6,7,8"}
    csv = "1,1,1,1,1,1,1,1\n"
    parse_response(client.put(f"{model_url}/gate", params=query, content=csv, headers={"content-type": "text/csv"}))
    options = json.dumps(query | {"rules": [query["rules"]]})
    parse_response(client.put(f"{model_url}/gate", files={"data": ("rows.csv", csv)}, data={"options": options}))
    parse_response(server.upload_model("gated-csv", build_linear_model(2), promote=False))
    assert_error_response(client.post(f"{model_url}/versions/2:promote"), 409, "quality gate")
    assert_error_response(client.put(f"{model_url}/labels/stable", json={"version": 2}), 409, "quality gate")
    assert predict_scale(server, "gated-csv") == 1
    parse_response(client.post(f"{model_url}/versions/2:promote?force=true"))
    assert predict_scale(server, "gated-csv") == 2
    parse_response(client.delete(f"{model_url}/gate"))
    assert get_model_details(server, "gated-csv")["gate"] is None
    assert len(list((server.store / "models/gated-csv").iterdir())) == 3  # two versions and the record
    parse_response(server.upload_model("gated-csv", build_linear_model(9)))


def test_set_gate_invalid_rules_are_rejected(server):
    parse_response(server.upload_model("ungated", build_linear_model(1)))
    url = "/v1/models/ungated/gate"
    response = server.client.put(url, json=GATE_DATA | {"rules": ["accuracy >= 0.9"]})
    assert_error_response(response, 400, "['loss']", "accuracy")
    assert_error_response(server.client.put(url, json=GATE_DATA | {"rules": ["loss is low"]}), 400, "accuracy >= 0.95")
    assert_error_response(server.client.put(url, json=GATE_DATA), 400, "rules")
    assert_error_response(server.client.get(url), 404)


@pytest.mark.parametrize(
    ("rule", "value", "expected_to_pass"),
    [
        ("m >= 0.95", 0.95, True),
        ("m >= 0.95", 0.9499999881, True),  # 19 of 20, in float32
        ("m>=0.95", 0.9499, False),
        ("m <= 1e-3", 0.002, False),
        ("m >= -.5", -0.4, True),
        ("m >= serving", 0.5, True),
        ("m >= serving - 0.1", 0.41, True),
        ("m >= serving + 0.1", 0.59, False),
        ("m <= serving", float("nan"), False),
    ],
)
def test_gate_rule_compares_metric_with_bound(rule, value, expected_to_pass):
    assert (GateRule.parse_text(rule).find_violation({"m": value}, {"m": 0.5}) is None) == expected_to_pass


@pytest.mark.parametrize("rule", ["m > 1", ">= 1", "m >= nan", "m >= serving * 2", "m >= 1 or true", ""])
def test_gate_rule_malformed_text_raises_input_error(rule):
    with pytest.raises(InputError):
        GateRule.parse_text(rule)
