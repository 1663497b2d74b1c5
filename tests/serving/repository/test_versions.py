"""Loading, versions, labels, settings and deletion, on the shared server."""

import base64
import io
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.fixtures import get_fixture_case
from tests.server import build_linear_model
from tests.serving.calls import assert_error_response, get_model_details, get_versions, parse_response, predict_scale
from tests.soak import version_swaps


def build_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["tfjs-mlp", "keras2-mlp", "keras3-mlp"])
def test_upload_gives_framework_predictions_and_summary(server, name):
    case = get_fixture_case(name)
    model_url = f"/v1/models/uploaded-{name}"
    loaded = parse_response(
        server.upload_model(f"uploaded-{name}", {key: path.read_bytes() for key, path in case.files.items()})
    )
    assert (loaded["version"], loaded["default"]) == (1, True)
    response = server.client.post(f"{model_url}:predict", json={"inputs": case.inputs[0].tolist()})
    outputs = parse_response(response)["outputs"]
    np.testing.assert_allclose(outputs, case.outputs[0], atol=1e-5)
    assert parse_response(server.client.get(f"{model_url}/summary"))["params"] == case.metadata["params"]
    table = server.client.get(f"{model_url}/summary?format=text&line_length=80&positions=0.4,0.8,1").text
    assert "Total params: 67" in table
    assert "=" * 80 in table
    assert f"uploaded-{name}" in parse_response(server.client.get("/v1/models"))["models"]


def test_upload_zip_raw_body_and_inline_weights_all_load(server):
    files = build_linear_model(3)
    parse_response(server.upload_model("encodings", {"directory/model.zip": build_zip(files)}))
    parse_response(server.client.post("/v1/models/encodings", content=build_zip(files)))
    document = json.loads(files["model.json"])
    specs = document["weightsManifest"][0]["weights"]
    data = base64.b64encode(files["weights.bin"]).decode()
    inline = {"modelTopology": document["modelTopology"], "weightSpecs": specs, "weightData": data}
    parse_response(server.client.post("/v1/models/encodings", json=inline))
    assert [predict_scale(server, f"encodings/versions/{number}") for number in (1, 2, 3)] == [3, 3, 3]


def test_upload_failure_leaves_store_unchanged(server):
    parse_response(server.upload_model("unchanged", build_linear_model(1)))
    original_paths = sorted(server.store.glob("models/unchanged/**/*"))
    response = server.upload_model("unchanged", {"model.json": build_linear_model(2)["model.json"]})
    assert_error_response(response, 400, "weights.bin", "missing")
    assert_error_response(server.upload_model("unchanged", build_linear_model(2), stirct="false"), 400, "stirct")
    assert_error_response(server.client.post("/v1/models/unchanged"), 400, "empty")
    truncated_body = b'--x\r\nContent-Disposition: form-data; name="a"; filename="model.json"\r\n\r\n{'
    headers = {"content-type": "multipart/form-data; boundary=x"}
    response = server.client.post("/v1/models/unchanged", content=truncated_body, headers=headers)
    assert_error_response(response, 400, "closing boundary")
    assert predict_scale(server, "unchanged") == 1
    assert sorted(server.store.glob("models/unchanged/**/*")) == original_paths
    assert parse_response(server.upload_model("unchanged", build_linear_model(2)))["version"] == 2


def test_routing_follows_staging_promotion_labels_and_rollback(server):
    client = server.client
    model_url = "/v1/models/routed"
    parse_response(server.upload_model("routed", build_linear_model(1)))
    assert not parse_response(server.upload_model("routed", build_linear_model(2), promote=False))["default"]
    assert (predict_scale(server, "routed"), predict_scale(server, "routed/versions/2")) == (1, 2)
    parse_response(client.put(f"{model_url}/labels/canary", json={"version": 2}))
    parse_response(client.post(f"{model_url}/versions/2:promote"))
    assert (predict_scale(server, "routed"), predict_scale(server, "routed/labels/canary")) == (2, 2)
    parse_response(client.post(f"{model_url}/versions/1:promote"))
    assert predict_scale(server, "routed") == 1
    assert_error_response(client.post(f"{model_url}/versions/9:promote"), 404, "no version 9")
    assert_error_response(client.put(f"{model_url}/labels/a b", json={"version": 1}), 400, "label")
    assert parse_response(client.delete(f"{model_url}/labels/canary"))["labels"] == {}
    assert (predict_scale(server, "routed/labels/canary"), predict_scale(server, "routed/versions/2")) == (400, 2)


def test_delete_removes_files_and_does_not_reuse_version_numbers(server):
    for number in (1, 2):
        parse_response(server.upload_model("deleted-model", build_linear_model(number)))
    parse_response(server.upload_model("deleted-model", build_linear_model(3), promote=False))
    parse_response(server.client.put("/v1/models/deleted-model/labels/stable", json={"version": 2}))
    assert parse_response(server.client.delete("/v1/models/deleted-model/versions/2"))["deleted"] == [2]
    assert predict_scale(server, "deleted-model") == 1  # a staged version does not become the default
    assert get_model_details(server, "deleted-model")["labels"] == {}
    assert parse_response(server.client.delete("/v1/models/deleted-model"))["deleted"] == [1, 3]
    assert predict_scale(server, "deleted-model") == 404
    assert {path.name for path in (server.store / "models/deleted-model").iterdir()} == {"record.json", "next-version"}
    assert_error_response(server.client.delete("/v1/models/deleted-model"), 404)
    assert parse_response(server.upload_model("deleted-model", build_linear_model(4)))["version"] == 4


def test_upload_with_initialize_seeds_weights_and_stages_version(server):
    topology = {"modelTopology": json.loads(build_linear_model(1)["model.json"])["modelTopology"]}
    assert_error_response(server.client.post("/v1/models/initialized", json=topology), 400, "initialize")
    first, *others = (
        parse_response(server.client.post(f"/v1/models/initialized?initialize=true&seed={seed}", json=topology))
        for seed in (1, 1, 2)
    )
    assert [loaded["default"] for loaded in (first, *others)] == [True, False, False]
    assert first["missing_weights"] == ["dense/kernel"]
    assert (
        predict_scale(server, "initialized")
        == predict_scale(server, "initialized/versions/2")
        != predict_scale(server, "initialized/versions/3")
    )


def test_settings_invalid_values_are_rejected(server):
    parse_response(server.upload_model("set", build_linear_model(1)))
    url = "/v1/models/set/settings"
    assert_error_response(server.client.put(url, json={"class_labels": ["a"]}), 400, "one for each class")
    assert_error_response(server.client.put(url, json={"pixel_scaling": "0..2"}), 400, "0..255")
    assert_error_response(server.client.put(url, json={"colour": 1}), 400, "colour")
    parse_response(server.client.put(url, json={"class_labels": list("abcd")}))
    assert parse_response(server.client.get("/v1/models/set/summary"))["labels"] == list("abcd")


@pytest.mark.parametrize("name", ["%2E%2E", ".hidden", "a%5Cb", "a%00b", "a%0Ab", "n" * 129, "a:b"])
def test_upload_path_like_model_name_is_rejected(server, name):
    assert_error_response(server.upload_model(name, build_linear_model(1)), 400, "model name")


def test_upload_names_are_not_used_as_paths(server, tmp_path):
    files = build_linear_model(5)
    response = server.upload_model(
        "Ünï <b>", {f"../../..{tmp_path}/{name}": content for name, content in files.items()}
    )
    parse_response(response)
    response = server.upload_model(
        "ünï <B>", {"m.zip": build_zip({f"{tmp_path}/{name}": content for name, content in files.items()})}
    )
    parse_response(response)
    assert predict_scale(server, "Ünï <b>") == predict_scale(server, "ünï <B>") == 5
    assert {"Ünï <b>", "ünï <B>"} <= set(parse_response(server.client.get("/v1/models"))["models"])
    assert not list(tmp_path.iterdir())
    directory_names = [path.name for path in (server.store / "models").iterdir()]
    assert len({name.lower() for name in directory_names}) == len(directory_names)


def test_upload_concurrent_requests_get_distinct_version_numbers(server):
    def upload_version(scale):
        return parse_response(server.upload_model("concurrent", build_linear_model(scale)))["version"]

    with ThreadPoolExecutor(6) as executor:
        numbers = list(executor.map(upload_version, range(6)))
    assert sorted(numbers) == sorted(get_versions(server, "concurrent")) == [1, 2, 3, 4, 5, 6]
    assert [predict_scale(server, f"concurrent/versions/{number}") for number in numbers] == list(range(6))


def test_version_swaps_under_load_fail_no_request(server):
    assert version_swaps.run_soak_test(server, swap_count=6)["observed_version_count"] > 1


def test_get_weights_accept_header_selects_npz(server):
    parse_response(server.upload_model("npz-weights", build_linear_model(2)))
    response = server.client.get("/v1/models/npz-weights/weights", headers={"accept": "application/x-npz"})
    np.testing.assert_array_equal(np.load(io.BytesIO(response.content))["dense/kernel"], 2 * np.eye(4))
