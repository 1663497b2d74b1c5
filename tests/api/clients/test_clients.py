"""Third-party clients against a server process. install.sh installs them in the LAYERSERVE_TEST_CLIENTS directory."""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.api.wire import assert_close
from tests.fixtures import get_fixture_case

pytestmark = pytest.mark.external

SCRIPT_DIRECTORY = Path(__file__).parent
OPENAPI_PATH = SCRIPT_DIRECTORY.parents[2] / "openapi.yaml"
MLP_CASE = get_fixture_case("keras3-mlp")
CLIENT_INPUT = {
    "file": str(MLP_CASE.path),
    "inputs": MLP_CASE.inputs[0].tolist(),
    "targets": MLP_CASE.targets[0].tolist(),
}


@pytest.fixture
def run_command(tmp_path):
    """A function that runs a command with the clients on PATH and CLIENT_INPUT on stdin, and returns its stdout.

    The working directory is a copy of this one.
    """
    clients_directory = Path(os.environ["LAYERSERVE_TEST_CLIENTS"]).resolve()
    shutil.copytree(SCRIPT_DIRECTORY, tmp_path, dirs_exist_ok=True)
    (tmp_path / "node_modules").symlink_to(clients_directory / "node_modules")
    search_path = os.pathsep.join(
        [str(clients_directory / "venv/bin"), str(clients_directory / "node_modules/.bin"), os.environ["PATH"]]
    )

    def run_with_clients(*command):
        options = {
            "cwd": tmp_path,
            "env": os.environ | {"PATH": search_path, "NO_PROXY": "*"},
            "text": True,
            "timeout": 300,
        }
        process = subprocess.run(
            list(map(str, command)), input=json.dumps(CLIENT_INPUT), capture_output=True, **options
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return run_with_clients


def assert_generated_client_result(result):
    assert result["version"] == 1
    assert result["inputs"] == ["features"]
    assert result["params"] == MLP_CASE.metadata["params"]["total"]
    assert_close(result["predictions"], MLP_CASE.outputs[0])
    assert result["results"] == pytest.approx(MLP_CASE.metadata["evaluate"]["expected"], rel=1e-4)
    assert "[1, 1]" in result["error"]


def test_generated_python_client_loads_predicts_and_evaluates(server, run_command):
    run_command("openapi-python-client", "generate", "--path", OPENAPI_PATH, "--meta", "none")
    assert_generated_client_result(json.loads(run_command("python", "generated_client.py", server.url)))


def test_generated_typescript_client_loads_predicts_and_evaluates(server, run_command):
    run_command("openapi-typescript", OPENAPI_PATH, "--output", "schema.d.ts")
    run_command(
        "tsc", "--strict", "--skipLibCheck", "--module", "nodenext", "--target", "es2022", "generated_client.mts"
    )
    assert_generated_client_result(json.loads(run_command("node", "generated_client.mjs", server.url)))


@pytest.mark.parametrize(
    "command",
    [("java", "PostFile.java"), ("sh", "post_file.sh"), ("node", "post_file.mjs"), ("python", "post_file.py")],
    ids=["JDK HttpClient", "curl --http2", "Node fetch", "requests"],
)
def test_http_client_with_defaults_uploads_and_predicts(server, run_command, tmp_path, command):
    name = f"api-defaults-{command[0]}"
    model_bytes = MLP_CASE.path.read_bytes()
    repeat_count = 20_000  # above 1 MB, curl sends Expect: 100-continue
    documents = {
        "load.json": {"parameters": {"file:1/model.keras": base64.b64encode(model_bytes).decode()}},
        "small.json": {"instances": CLIENT_INPUT["inputs"]},
        "large.json": {"instances": CLIENT_INPUT["inputs"] * repeat_count},
    }
    for file_name, document in documents.items():
        (tmp_path / file_name).write_text(json.dumps(document))
    model_url = f"{server.url}/v1/models/{name}"
    output = run_command(
        *command,
        *(model_url, MLP_CASE.path, "application/octet-stream"),
        *(f"{server.url}/v2/repository/models/{name}/load", "load.json", "application/json"),
        *(f"{model_url}/versions/1:predict", "small.json", "application/json"),
        *(f"{model_url}/versions/2:predict", "large.json", "application/json"),
    )
    upload, load, small, large = map(json.loads, output.splitlines())
    assert (upload["version"], load) == (1, {})
    assert_close(small["predictions"], MLP_CASE.outputs[0])
    assert_close(large["predictions"], np.tile(MLP_CASE.outputs[0], (repeat_count, 1)))


def test_tritonclient_each_encoding_matches_keras(server, run_command):
    result = json.loads(run_command("python", "triton_client.py", f"127.0.0.1:{server.port}"))
    for encoding in ("binary", "json", "gzip", "float16"):
        np.testing.assert_allclose(result[encoding], MLP_CASE.outputs[0], atol=1e-2 if encoding == "float16" else 1e-5)
    assert result["top_classes"] == MLP_CASE.outputs[0].argmax(axis=1).tolist()
    assert result["ready"] == [True, True, True, False, True]
    assert result["index"] == [{"name": "api-triton", "version": "1", "state": "READY", "reason": ""}]
    assert "[37, 3]" in result["error"]


def test_tfjs_model_save_to_url_deploys_model(server, run_command):
    result = json.loads(run_command("node", "tfjs_save.mjs", f"{server.url}/v1/models/api-tfjs").splitlines()[-1])
    response = server.client.post("/v1/models/api-tfjs:predict", json={"instances": CLIENT_INPUT["inputs"]})
    assert_close(response.json()["predictions"], result["predictions"])
    response = server.client.post(
        "/v1/models/api-tfjs:evaluate", json={key: CLIENT_INPUT[key] for key in ("inputs", "targets")}
    )
    assert response.json()["results"]["loss"] == pytest.approx(result["loss"], rel=1e-4)


def test_schemathesis_generated_requests_cause_no_5xx_or_schema_violation(start_server, run_command):
    server = start_server()  # a separate server, because the generated requests modify and delete models
    server.client.put("/v1/models/digits/labels/stable", json={"version": 1}).raise_for_status()
    example_count = int(os.environ.get("LAYERSERVE_TEST_EXAMPLES", 4))
    command = ["schemathesis", "run", OPENAPI_PATH, "--url", server.url, "--max-examples", example_count]
    if example_count < 10:  # a short run skips boundary values, and the version and label variants of each URL
        command += ["--phases", "examples,fuzzing", "--exclude-name-regex", r"/(versions|labels)/\{\w+\}[/:]"]
    deletion_pattern = "^(delete|unload)"  # these run last, so that the model exists for the other operations
    assert "passed" in run_command(*command, "--exclude-operation-id-regex", deletion_pattern)
    assert "passed" in run_command(*command, "--include-operation-id-regex", deletion_pattern)
