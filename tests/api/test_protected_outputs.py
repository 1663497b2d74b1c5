"""A vocabulary or an embedding row needs the management key, unless the layer is in `exposed_outputs`."""

import gzip
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from layerserve.examples import DIGITS_FILES, DIGITS_MODEL
from tests.api.wire import assert_error_response
from tests.server import ServerProcess

TEXT_MODEL_PATH = Path(__file__).parents[1] / "fixtures/outputs/text.keras"
MANAGEMENT_HEADERS = {"authorization": "Bearer manage"}
IMAGE = np.zeros((1, 8, 8), "f")


@pytest.fixture(scope="module", params=["--fast-path", "--no-fast-path"])
def secured_server(request, tmp_path_factory):
    paths = f"digits={DIGITS_MODEL}", f"text={TEXT_MODEL_PATH}"
    with ServerProcess(tmp_path_factory.mktemp("secured"), *paths, "--api-key", "manage", request.param) as server:
        yield server


def build_requests(server, layer_name):
    """Return the URL, body and headers of a request for `layer_name` of the digits model, in each body format."""
    input_name = server.client.get("/v2/models/digits").json()["inputs"][0]["name"]
    png = (DIGITS_FILES / "seven.png").read_bytes()
    np.save(npy := io.BytesIO(), IMAGE)
    np.savez(npz := io.BytesIO(), **{input_name: IMAGE})
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zip_file:
        zip_file.writestr("seven.png", png)
    form = b'--b\r\nContent-Disposition: form-data; name="f"; filename="a.png"\r\n\r\n%b\r\n--b--\r\n' % png
    bodies = {
        "application/json": json.dumps({"instances": IMAGE.tolist()}),
        "application/x-ndjson": json.dumps(IMAGE[0].tolist()),
        "text/csv": ",".join(["0"] * IMAGE.size),
        "application/x-npy": npy.getvalue(),
        "application/x-npz": npz.getvalue(),
        "image/png": png,
        "application/zip": archive.getvalue(),
        "multipart/form-data; boundary=b": form,
    }
    url = "/v1/models/digits:predict"
    requests = [(f"{url}?outputs={layer_name}", body, {"content-type": key}) for key, body in bodies.items()]
    body = json.dumps({"inputs": IMAGE.tolist(), "outputs": [layer_name]}).encode()
    requests += [(url, body, {}), (url, gzip.compress(body), {"content-encoding": "gzip"})]
    tensor = {"name": input_name, "datatype": "FP32", "shape": IMAGE.shape}
    outputs = [{"name": layer_name, "parameters": {"binary_data": True}}]
    json_body = json.dumps({"inputs": [tensor | {"data": IMAGE.tolist()}], "outputs": outputs})
    binary_tensor = tensor | {"parameters": {"binary_data_size": IMAGE.nbytes}}
    json_part = json.dumps({"inputs": [binary_tensor], "outputs": outputs}).encode()
    binary_headers = {"inference-header-content-length": str(len(json_part))}
    url = "/v2/models/digits/infer"
    return [*requests, (url, json_body, {}), (url, json_part + IMAGE.tobytes(), binary_headers)]


def collect_status_codes(server, layer_name, extra_headers=None):
    return {
        server.client.post(url, content=body, headers=headers | (extra_headers or {})).status_code
        for url, body, headers in build_requests(server, layer_name)
        for _ in range(2)  # the second request finds its head in the fast path's cache
    }


def set_exposed_outputs(server, names):
    settings = {"exposed_outputs": names}
    server.client.put("/v1/models/digits/settings", json=settings, headers=MANAGEMENT_HEADERS).raise_for_status()


def test_predict_layer_output_in_any_format_requires_management_key(secured_server):
    assert collect_status_codes(secured_server, "hidden", MANAGEMENT_HEADERS) == {200}
    assert collect_status_codes(secured_server, "hidden") == {401}
    assert collect_status_codes(secured_server, "hidden", {"authorization": "Bearer other"}) == {401}


def test_predict_model_output_by_name_requires_no_key(secured_server):
    output_name = secured_server.client.get("/v2/models/digits").json()["outputs"][0]["name"]
    assert collect_status_codes(secured_server, output_name) == {200}


def test_predict_exposed_output_requires_no_key_until_setting_is_removed(secured_server):
    other_name = secured_server.client.get("/v1/models/digits/summary").json()["layers"][0]["name"]
    set_exposed_outputs(secured_server, ["hidden"])
    try:
        assert collect_status_codes(secured_server, "hidden") == {200}
        url = f"/v1/models/digits:predict?outputs=hidden,{other_name}"
        message = assert_error_response(secured_server.client.post(url, json={"instances": IMAGE.tolist()}), 401)
        assert f'"{other_name}" is not in the model\'s setting exposed_outputs' in message
        assert_error_response(secured_server.client.get("/v1/models/digits/config"), 401)
    finally:
        set_exposed_outputs(secured_server, None)
    assert collect_status_codes(secured_server, "hidden") == {401}


def test_get_routes_without_key_return_no_vocabulary(secured_server):
    client = secured_server.client
    assert "plot" in client.get("/v1/models/text/config", headers=MANAGEMENT_HEADERS).text
    paths = [
        template.format(name="text", version=1, label="stable", id="j", shard="s")
        for template, methods in client.get("/openapi.json").json()["paths"].items()
        if "get" in methods
    ]
    assert "/v1/models/text/config" in paths
    assert [path for path in [*paths, "/v1/models/text/summary?format=text"] if "plot" in client.get(path).text] == []


def test_layer_output_and_config_without_api_key_reject_foreign_host(server):
    assert collect_status_codes(server, "hidden") == {200}
    assert collect_status_codes(server, "hidden", {"host": "other.example"}) == {403}
    assert_error_response(server.client.get("/v1/models/digits/config", headers={"host": "other.example"}), 403)
