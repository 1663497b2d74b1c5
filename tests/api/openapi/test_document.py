"""The OpenAPI documents of the server and of each model."""

import re
import runpy
from pathlib import Path

import pytest

from tests.server import build_linear_model

REPOSITORY_ROOT = Path(__file__).parents[3]


def test_openapi_yaml_committed_file_matches_generated_document():
    render_yaml = runpy.run_path(str(REPOSITORY_ROOT / "scripts/write_openapi.py"))["render_yaml"]
    committed = (REPOSITORY_ROOT / "openapi.yaml").read_text(encoding="utf-8")
    assert committed == render_yaml(), "run: python scripts/write_openapi.py"


def test_document_operations_have_unique_ids_and_typed_errors(server):
    document = server.client.get("/openapi.json").json()
    operations = [operation for path_item in document["paths"].values() for operation in path_item.values()]
    operation_ids = [operation["operationId"] for operation in operations]
    assert len(set(operation_ids)) == len(operation_ids)
    assert all(re.fullmatch(r"[a-z0-9_]{3,32}", operation_id) for operation_id in operation_ids)
    for operation in operations:
        assert "422" not in operation["responses"]
        assert operation["responses"]["default"] == {"$ref": "#/components/responses/Error"}


@pytest.mark.parametrize(
    ("path", "schema_name"),
    [
        ("/v1/models/digits:predict", "PredictRequest"),
        ("/v1/models/digits:evaluate", "EvaluateRequest"),
        ("/v2/models/digits/infer", "InferRequest"),
    ],
)
def test_document_example_request_returns_200(server, path, schema_name):
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
    assert server.client.post(path, json=schemas[schema_name]["examples"][0]).status_code == 200


def test_model_document_multiple_inputs_has_names_and_shapes(server, served_case):
    name, _ = served_case("keras3-two-inputs")
    document = server.client.get(f"/v1/models/{name}/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert schemas["Instance"]["required"] == ["left", "right"]
    assert schemas["Instance"]["properties"]["left"]["maxItems"] == 3
    response = server.client.post(next(iter(document["paths"])), json=schemas["PredictRequest"]["examples"][0])
    assert list(response.json()["predictions"][0]) == schemas["Prediction"]["required"]


def test_model_document_version_zero_keeps_version_in_paths(start_server, tmp_path):
    version_directory = tmp_path / "linear" / "0"
    version_directory.mkdir(parents=True)
    for file_name, content in build_linear_model(1).items():
        (version_directory / file_name).write_bytes(content)
    server = start_server(version_directory.parent)
    document = server.client.get("/v1/models/linear/versions/0/openapi.json").json()
    assert "/v1/models/linear/versions/0:predict" in document["paths"]
