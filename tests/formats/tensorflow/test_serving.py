"""Every way of giving a SavedModel to a server: uploads, `push`, a URL and a watched PATH."""

import base64
import functools
import http.server
import shutil
import threading

import numpy as np
import pytest
from click.testing import CliRunner

from layerserve.cli.push import push
from tests.fixtures import FixtureCase
from tests.formats.model_files import H5_FILES, create_zip
from tests.formats.tensorflow.graph_files import GRAPH_DIRECTORY, read_graph_files
from tests.server import wait_until
from tests.serving.calls import assert_error_response, parse_response

CASE = FixtureCase(GRAPH_DIRECTORY / "tf1")
FILES = read_graph_files(CASE.name)


@pytest.fixture
def file_server_host():
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=GRAPH_DIRECTORY)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as file_server:
        threading.Thread(target=file_server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{file_server.server_port}"
        file_server.shutdown()


def assert_serves_case(server, model, case=CASE):
    inputs = {name: array.tolist() for name, array in zip(case.metadata["inputs"], case.inputs, strict=True)}
    outputs = parse_response(server.client.post(f"/v1/models/{model}:predict", json={"inputs": inputs}))["outputs"]
    for name, expected in zip(case.metadata["outputs"], case.outputs, strict=True):
        np.testing.assert_allclose(outputs[name] if isinstance(outputs, dict) else outputs, expected, atol=1e-5)


def test_upload_saved_model_in_any_form_is_served(server):
    parse_response(server.upload_model("graph-paths", FILES))
    parse_response(server.client.post("/v1/models/graph-zip", content=create_zip(FILES)))
    parameters = {f"file:1/model.savedmodel/{name}": base64.b64encode(data).decode() for name, data in FILES.items()}
    parse_response(server.client.post("/v2/repository/models/graph-v2/load", json={"parameters": parameters}))
    result = CliRunner().invoke(push, [str(CASE.directory / "saved_model.pb"), "--url", server.url])
    assert result.output.endswith("tf1 version 1 is the default\n")
    for name in ("graph-paths", "graph-zip", "graph-v2", "tf1"):
        assert_serves_case(server, name)
        parse_response(server.client.delete(f"/v1/models/{name}"))


def test_upload_incomplete_or_ambiguous_files_returns_400(server):
    files = {name: content for name, content in FILES.items() if not name.startswith("variables/")}
    assert_error_response(server.upload_model("graph-invalid", files), 400, 'lacks "variables/variables.index"')
    assert_error_response(server.upload_model("graph-invalid", FILES | H5_FILES), 400, "got several")


def test_saved_models_from_url_and_watched_path_are_served_after_restart(start_server, tmp_path, file_server_host):
    models_directory = tmp_path / "models"
    sharded_case = FixtureCase(GRAPH_DIRECTORY / "tf2-signatures")
    text_case = FixtureCase(GRAPH_DIRECTORY / "tf1-text")
    frozen_case = FixtureCase(GRAPH_DIRECTORY / "frozen")
    shutil.copytree(CASE.directory, models_directory / "watched/1")
    shutil.copytree(text_case.directory, models_directory / "text/1")
    shutil.copy(frozen_case.path, models_directory / "frozen.pb")
    server = start_server(models_directory, "--allowed-host", file_server_host, "--poll-interval", "0.1")
    for case in (CASE, sharded_case):
        source = f"http://{file_server_host}/{case.name}/saved_model.pb"
        parse_response(server.client.post(f"/v1/models/{case.name}", json={"source": source}))
    assert_serves_case(server, "watched")

    # A version whose variables arrive after its graph loads once it is complete.
    version_directory = models_directory / "watched/1700000000"
    version_directory.mkdir()
    shutil.copy(sharded_case.directory / "saved_model.pb", version_directory)
    wait_until(lambda: "variables.index" in server.client.get("/v1/models/watched/versions").text)
    shutil.copytree(sharded_case.directory / "variables", version_directory / "variables")
    wait_until(lambda: server.client.get("/v1/models/watched/summary").json()["version"] == 1700000000)
    server.stop()

    server = start_server(models_directory)
    cases = {
        "tf1": CASE,
        "tf2-signatures": sharded_case,
        "watched": sharded_case,
        "text": text_case,
        "frozen": frozen_case,
    }
    for name, case in cases.items():
        assert_serves_case(server, name, case)
