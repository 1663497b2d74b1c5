"""Rejection of unknown query parameters and methods."""

import re

import pytest

from layerserve.api.http.routing import check_query_parameters
from layerserve.errors import InputError
from tests.api.wire import assert_error_response
from tests.server import build_linear_model

MODEL_PATH = "/v1/models/api-query"


@pytest.fixture(scope="module")
def client(server):
    server.upload_model("api-query", build_linear_model(1)).raise_for_status()
    return server.client


@pytest.mark.parametrize(
    ("name", "valid_names", "hint"),
    [
        ("topk", ["outputs", "top_k"], 'did you mean "top_k"?'),
        ("TOP_K", ["outputs", "top_k"], 'did you mean "top_k"?'),
        ("zzz", ["outputs", "top_k"], "expected one of: outputs, top_k"),
        ("zzz", [], "this operation has no query parameters"),
    ],
)
def test_check_query_parameters_unknown_name_raises_with_hint(name, valid_names, hint):
    with pytest.raises(InputError, match=re.escape(f'unknown query parameter "{name}"; {hint}')):
        check_query_parameters([*valid_names, name], valid_names)


@pytest.mark.parametrize(
    ("method", "path", "expected_name"),
    [
        ("GET", f"{MODEL_PATH}/summary?linelength=80", "line_length"),
        ("GET", f"{MODEL_PATH}/versions/1/weights?value=false", "values"),
        ("GET", "/v1/jobs?models=a", "model"),
        ("POST", f"{MODEL_PATH}/versions/1:promote?forced=true", "force"),
        ("POST", f"{MODEL_PATH}:set_weights?saveas=b", "save_as"),
        ("POST", f"{MODEL_PATH}?initialise=true", "initialize"),
    ],
)
def test_route_misspelled_parameter_suggests_nearest_name(client, method, path, expected_name):
    assert f'did you mean "{expected_name}"?' in assert_error_response(client.request(method, path))


def test_delete_model_unknown_parameter_keeps_model(client):
    assert '"version"' in assert_error_response(client.delete(f"{MODEL_PATH}?version=2"))
    assert client.get(f"{MODEL_PATH}/versions").json()["default"] == 1


def test_upload_unknown_verb_with_query_reports_verb(client):
    assert ":predikt" in assert_error_response(client.post(f"{MODEL_PATH}:predikt?top_k=1"))


@pytest.mark.parametrize("path", ["/", "/v2/health/live", "/metrics", f"{MODEL_PATH}/model.json"])
def test_page_probe_or_model_file_unknown_parameter_returns_200(client, path):
    assert client.get(f"{path}?v=2", headers={"accept": "text/html"}).status_code == 200


@pytest.mark.parametrize("path", ["/v2", "/v1/models", f"{MODEL_PATH}/metadata"])
def test_route_without_parameters_any_query_returns_400(client, path):
    assert "no query parameters" in assert_error_response(client.get(f"{path}?verbose=1"))


@pytest.mark.parametrize(
    ("method", "path", "expected"),
    [
        ("PUT", MODEL_PATH, "GET, HEAD, POST, DELETE"),
        ("PUT", f"{MODEL_PATH}:predict", "POST"),
        ("GET", "/v2/models/api-query/infer", "POST"),
        ("POST", "/v2/health/live", "GET, HEAD"),
    ],
)
def test_route_other_method_returns_405_with_all_allowed_methods(client, method, path, expected):
    response = client.request(method, path)
    assert expected in assert_error_response(response, 405)
    assert response.headers["allow"] == expected
