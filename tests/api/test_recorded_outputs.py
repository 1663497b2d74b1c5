"""Ranked classes and padded text over HTTP and on the command line, against results that Keras recorded."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from layerserve.cli import main
from tests.api.wire import assert_close, assert_error_response

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/outputs"
KERAS_EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
LABELS = ["cat", "dog"]


def upload_fixture(server, fixture_name, labels=None):
    name = f"recorded-{fixture_name}-{bool(labels)}"
    server.upload_model(name, FIXTURE_DIRECTORY / f"{fixture_name}.keras").raise_for_status()
    server.client.put(f"/v1/models/{name}/settings", json={"class_labels": labels}).raise_for_status()
    return name


def encode_bodies(column_name, values):
    """Return a body for each Content-Type, with one of `values` per row."""
    return {
        "application/json": json.dumps({"instances": [[value] for value in values]}),
        "application/x-ndjson": "".join(f"{json.dumps([value])}\n" for value in values),
        "text/csv": "".join(f"{value}\n" for value in [column_name, *values]),
    }


def predict_json(server, name, content_type, body, **query):
    headers = {"content-type": content_type, "accept": "application/json"}
    response = server.client.post(f"/v1/models/{name}:predict", content=body, headers=headers, params=query)
    return response.raise_for_status().json()["predictions"]


def classify_over_v2(server, name, values):
    document = {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [len(values), 1], "data": values}],
        "outputs": [{"name": "score", "parameters": {"classification": 1}}],
    }
    response = server.client.post(f"/v2/models/{name}/infer", content=json.dumps(document))
    return [text.split(":") for text in response.raise_for_status().json()["outputs"][0]["data"]]


def assert_top_classes(rows, fixture_name, labels=None):
    probabilities = np.array(KERAS_EXPECTED["probabilities"][fixture_name])
    expected_indices = (probabilities > 0.5).astype(int).tolist()
    assert [row[0]["index"] for row in rows] == expected_indices
    assert [row[0].get("label") for row in rows] == [labels and labels[index] for index in expected_indices]
    assert_close([row[0]["score"] for row in rows], np.maximum(probabilities, 1 - probabilities))


@pytest.mark.parametrize("labels", [None, LABELS])
@pytest.mark.parametrize("fixture_name", KERAS_EXPECTED["probabilities"])
def test_top_k_single_score_over_http_returns_keras_class(server, fixture_name, labels):
    name = upload_fixture(server, fixture_name, labels)
    values = KERAS_EXPECTED["input_values"]
    for content_type, body in encode_bodies("x", values).items():
        assert_top_classes(predict_json(server, name, content_type, body, top_k=1), fixture_name, labels)
    rows = [
        [{"score": float(score), "index": int(index), "label": label[0] if label else None}]
        for score, index, *label in classify_over_v2(server, name, values)
    ]
    assert_top_classes(rows, fixture_name, labels)


@pytest.mark.parametrize("fixture_name", KERAS_EXPECTED["probabilities"])
def test_top_k_single_score_in_cli_returns_keras_class(fixture_name, tmp_path, capfd):
    data_path = tmp_path / "data.csv"
    data_path.write_text(encode_bodies("x", KERAS_EXPECTED["input_values"])["text/csv"])
    main(["predict", str(FIXTURE_DIRECTORY / f"{fixture_name}.keras"), str(data_path), "--top-k", "1", "--json"])
    assert_top_classes(json.loads(capfd.readouterr().out)["predictions"], fixture_name)


def test_top_k_nan_score_names_no_class(server):
    name = upload_fixture(server, "logit", LABELS)
    bodies = encode_bodies("x", [math.nan, 3.0])
    for content_type in ("application/json", "application/x-ndjson"):
        [nan_entry], [entry] = predict_json(server, name, content_type, bodies[content_type], top_k=1)
        assert (nan_entry["index"], nan_entry["label"], entry["label"]) == (None, None, "dog")
        assert math.isnan(nan_entry["score"])
    url = f"/v1/models/{name}:predict?top_k=1"
    response = server.client.post(url, content=bodies["application/json"], headers={"accept": "text/csv"})
    assert response.text.lower().splitlines()[:2] == ["index_1,label_1,score_1", ",,nan"]
    assert classify_over_v2(server, name, [math.nan]) == [["nan", "-1"]]


@pytest.mark.parametrize("batch_size", KERAS_EXPECTED["text"]["predictions"])
def test_predict_text_without_fixed_length_matches_keras_in_every_format(server, batch_size):
    name = upload_fixture(server, "text")
    predictions = KERAS_EXPECTED["text"]["predictions"]
    assert not np.allclose(predictions["default"], predictions["100"], atol=0.01)  # the batches matter
    query = {} if batch_size == "default" else {"batch_size": batch_size}
    for content_type, body in encode_bodies("text", KERAS_EXPECTED["text"]["rows"]).items():
        assert_close(predict_json(server, name, content_type, body, **query), predictions[batch_size])


@pytest.mark.parametrize(
    ("field", "suggestion"),
    [("topk", '"top_k"'), ("output", '"outputs"'), ("batch_size", 'the query parameter "batch_size"')],
)
def test_predict_misplaced_or_misspelled_option_in_body_returns_400(server, field, suggestion):
    url = f"/v1/models/{upload_fixture(server, 'logit')}:predict"
    response = server.client.post(url, json={"instances": [[3]], field: 1})
    assert f"did you mean {suggestion}?" in assert_error_response(response)
    assert server.client.post(url, json={"instances": [[3]], "id": 1, "targets": [1]}).json() == {"predictions": [[3]]}


def test_top_k_in_body_of_records_returns_keras_class(server):
    url = f"/v1/models/{upload_fixture(server, 'logit')}:predict?columns=feature"
    records = [{"feature": value, "id": index} for index, value in enumerate(KERAS_EXPECTED["input_values"])]
    response = server.client.post(url, json={"instances": records, "top_k": 1})
    assert_top_classes(response.raise_for_status().json()["predictions"], "logit")
