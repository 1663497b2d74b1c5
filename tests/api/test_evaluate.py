"""Labeled data and options over HTTP, for evaluate and the routes that share its parsing."""

import json

import pytest

import layerserve
from tests.fixtures import get_fixture_case
from tests.serving.calls import assert_error_response, parse_response, wait_for_job

CASE = get_fixture_case("tfjs-mlp")  # its labels are red, green and blue
INPUTS = [[1, 2, 3, 4], [4, 3, 2, 1], [0, 1, 0, 1]]
LABELS = ["red", "Green", "BLUE"]
CLASS_IDS = [0, 1, 2]
LOSS = "sparse_categorical_crossentropy"
CSV_REQUEST = {
    "content": "a,b,c,d,label,sample_weight\n1,2,3,4,red,1\n4,3,2,1,Green,2\n0,1,0,1,BLUE,5\n",
    "headers": {"content-type": "text/csv"},
}
SAMPLE_WEIGHTS = [1, 2, 5]


@pytest.fixture(scope="module")
def model_url(server):
    parse_response(server.upload_model("labeled-data", {name: path.read_bytes() for name, path in CASE.files.items()}))
    return "/v1/models/labeled-data"


def evaluate_in_process():
    return dict(layerserve.load(CASE.path).evaluate(INPUTS, CLASS_IDS, loss=LOSS))


@pytest.mark.parametrize("is_named", [False, True], ids=["tensor", "by_output_name"])
def test_evaluate_json_label_targets_match_class_ids(server, model_url, is_named):
    targets = {layerserve.load(CASE.path).outputs[0].name: LABELS} if is_named else LABELS
    response = server.client.post(f"{model_url}:evaluate", json={"inputs": INPUTS, "targets": targets, "loss": LOSS})
    assert parse_response(response)["results"] == pytest.approx(evaluate_in_process())


def test_training_routes_json_label_targets_match_class_ids(server, model_url):
    body = {"inputs": INPUTS, "targets": LABELS, "loss": LOSS}
    expected = pytest.approx(evaluate_in_process()["loss"], rel=1e-5)
    step = parse_response(server.client.post(f"{model_url}:train_on_batch", json=body | {"optimizer": "sgd"}))
    assert step["results"]["loss"] == expected
    fit_body = body | {"optimizer": "sgd", "validation_data": {"inputs": INPUTS, "targets": LABELS}}
    job = wait_for_job(server, parse_response(server.client.post(f"{model_url}:fit", json=fit_body), 202))
    assert job["history"]["loss"][0] == expected
    assert "val_loss" in job["history"]
    gate = parse_response(server.client.put(f"{model_url}/gate", json=body | {"rules": ["loss <= serving"]}))
    assert gate["current"]["candidate"]["results"]["loss"] == expected


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ({"targets": ["red", "pink", "blue"]}, 'one of the labels "red", "green", "blue", got "pink"'),
        ({"targets": ["red", 1, "blue"]}, "targets at [1]"),
        ({"sample_weight": LABELS}, "sample_weight at [0]: expected a number"),
    ],
)
def test_evaluate_json_invalid_strings_return_400(server, model_url, overrides, fragment):
    body = {"inputs": INPUTS, "targets": LABELS, "loss": LOSS} | overrides
    assert_error_response(server.client.post(f"{model_url}:evaluate", json=body), 400, fragment)


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ({"weighted_metrics": "mae", "loss_weights": "5"}, {"weighted_metrics": ["mae"], "loss_weights": 5}),
        ({"loss_weights": "[0.5]"}, {"loss_weights": [0.5]}),
        ({"metrics": "mae,mse"}, {"metrics": ["mae", "mse"]}),
        ({"metrics": ["mae", json.dumps({"class_name": "Huber"})]}, {"metrics": ["mae", {"class_name": "Huber"}]}),
        ({"metrics": "[]"}, {"metrics": []}),
        ({"metrics": ""}, {}),
    ],
)
def test_evaluate_csv_query_options_match_python(server, model_url, query, options):
    # With one-hot targets, which a categorical loss derives from the class ids, regression metrics apply too.
    loss = "categorical_crossentropy"
    response = server.client.post(f"{model_url}:evaluate", params={"loss": loss} | query, **CSV_REQUEST)
    expected = layerserve.load(CASE.path).evaluate(INPUTS, CLASS_IDS, SAMPLE_WEIGHTS, loss=loss, **options)
    assert parse_response(response)["results"] == pytest.approx(dict(expected))


@pytest.mark.parametrize(
    ("method", "suffix", "parameter", "fragment"),
    [
        ("POST", ":evaluate", "batchsize", 'did you mean "batch_size"'),
        ("POST", ":fit", "epoch", 'did you mean "epochs"'),
        ("POST", ":train_on_batch", "promote", "no query parameters"),
        ("PUT", "/gate", "rule", 'did you mean "rules"'),
        ("GET", "/gate", "rules", "no query parameters"),
        ("DELETE", "/gate", "force", "no query parameters"),
    ],
)
def test_labeled_data_routes_unknown_query_parameter_returns_400(
    server, model_url, method, suffix, parameter, fragment
):
    response = server.client.request(method, model_url + suffix, params={parameter: "1"}, **CSV_REQUEST)
    assert_error_response(response, 400, f'unknown query parameter "{parameter}"', fragment)


@pytest.mark.parametrize(("name", "value"), [("steps", "0"), ("loss_weights", "[1,"), ("scaling", "0..2")])
def test_evaluate_invalid_query_value_names_parameter(server, model_url, name, value):
    assert_error_response(server.client.post(f"{model_url}:evaluate", params={name: value}, **CSV_REQUEST), 400, name)


def test_evaluate_json_multiple_of_fixed_batch_size_matches_python(server, served_case):
    name, case = served_case("keras3-stateful")
    inputs = case.inputs[0].tolist() * 2
    targets = case.outputs[0].tolist() * 2
    body = {"inputs": inputs, "targets": targets, "loss": "mse"}
    response = server.client.post(f"/v1/models/{name}:evaluate", json=body)
    expected = layerserve.load(case.path).evaluate(inputs, targets, loss="mse")
    assert parse_response(response)["results"] == pytest.approx(dict(expected))
    response = server.client.post(
        f"/v1/models/{name}:evaluate", json=body | {"inputs": inputs[:4], "targets": targets[:4]}
    )
    assert_error_response(response, 400, "expected 3 rows, got 1")
