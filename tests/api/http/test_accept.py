"""Content negotiation with the Accept header."""

import io

import numpy as np
import pytest

from layerserve.api.http.accept import select_media_type
from layerserve.errors import NotAcceptableError
from tests.api.wire import assert_error_response
from tests.server import build_linear_model

JSON = "application/json"
CSV = "text/csv"
NDJSON = "application/x-ndjson"
NPY = "application/x-npy"
MODEL_PATH = "/v1/models/accept"
INSTANCES = {"instances": [[1, 2, 3, 4]]}
CLIENT_DEFAULTS = {
    "curl": "*/*",
    "empty": "",
    "browser": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
    "axios": "application/json, text/plain, */*",
    "httpie": "application/json, */*;q=0.5",
    "java": "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2",
    "spring": "text/plain, application/json, application/*+json, */*",
}


@pytest.fixture(scope="module")
def client(server):
    server.upload_model("accept", build_linear_model(2)).raise_for_status()
    return server.client


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("text/*", CSV),
        ("application/*", JSON),
        ("TEXT/CSV; charset=utf-8", CSV),
        ("text/csv, */*", CSV),
        ("text/csv;q=0.5, */*", JSON),
        ("application/json;q=0, */*", CSV),
        ("application/jsonl, text/csv", NDJSON),
        ("image/png, text/csv;q=0.1", CSV),
        ("text/csv;q=0.1, */*", JSON),
    ],
)
def test_select_media_type_ranges_return_preferred_type(accept, expected):
    assert select_media_type(accept.encode(), (JSON, CSV, NDJSON)) == expected


@pytest.mark.parametrize(
    ("accept", "nearest"),
    [("text/cvs", CSV), ("text/tab-separated-values", CSV), ("application/x-numpy", NPY), ("*/*;q=0", JSON)],
)
def test_select_media_type_no_match_names_nearest_type(accept, nearest):
    with pytest.raises(NotAcceptableError, match=f'did you mean "{nearest}"'):
        select_media_type(accept.encode(), (JSON, CSV, NPY))


@pytest.mark.parametrize("accept", CLIENT_DEFAULTS.values(), ids=CLIENT_DEFAULTS)
def test_routes_default_accept_of_client_returns_json(client, accept):
    response = client.post(f"{MODEL_PATH}:predict", json=INSTANCES, headers={"accept": accept})
    assert response.json() == {"predictions": [[2, 4, 6, 8]]}
    assert client.get(f"{MODEL_PATH}/summary", headers={"accept": accept}).json()["name"] == "accept"


@pytest.mark.parametrize(
    ("method", "path", "accept"),
    [
        ("POST", f"{MODEL_PATH}:predict", "application/xml"),
        ("POST", f"{MODEL_PATH}:predict?top_k=1", NPY),
        ("POST", f"{MODEL_PATH}:evaluate", CSV),
        ("POST", "/v2/models/accept/infer", CSV),
        ("GET", f"{MODEL_PATH}/metadata", CSV),
        ("DELETE", MODEL_PATH, CSV),
    ],
)
def test_routes_unsatisfiable_accept_returns_406(client, method, path, accept):
    message = assert_error_response(client.request(method, path, json=INSTANCES, headers={"accept": accept}), 406)
    assert accept in message
    assert "did you mean" in message
    assert client.get(MODEL_PATH).status_code == 200


def test_predict_dataset_accept_selects_among_text_formats(client):
    def post_csv(accept):
        return client.post(f"{MODEL_PATH}:predict", content="1,2,3,4", headers={"content-type": CSV, "accept": accept})

    assert "for a data set" in assert_error_response(post_csv(NPY), 406)
    assert post_csv(f"{NPY}, {JSON};q=0.1").json() == {"predictions": [[2, 4, 6, 8]]}
    assert post_csv(CLIENT_DEFAULTS["browser"]).headers["content-type"].startswith(CSV)


def test_predict_npy_body_with_wildcard_returns_npy(client):
    np.save(body := io.BytesIO(), np.ones((1, 4), "f"))
    response = client.post(f"{MODEL_PATH}:predict", content=body.getvalue(), headers={"accept": "application/*"})
    assert np.load(io.BytesIO(response.content)).tolist() == [[2, 2, 2, 2]]


def test_summary_accept_of_plain_text_returns_table(client):
    assert client.get(f"{MODEL_PATH}/summary", headers={"accept": "text/plain"}).text.startswith('Model: "linear"')
