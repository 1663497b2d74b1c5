"""The routes that create a version from another one (fit, train_on_batch, edit, set_weights), and export."""

import io
import json
import os
import signal

import numpy as np
import pytest

import layerserve
from tests.fixtures import get_fixture_case
from tests.server import build_linear_model, wait_until
from tests.serving.calls import (
    GATE_DATA,
    LONG_FIT_BODY,
    SGD_OPTIMIZER,
    assert_error_response,
    get_job,
    get_model_details,
    get_niceness,
    list_forked_pids,
    parse_response,
    predict_scale,
    wait_for_job,
    write_files,
)

FIT_MODULE = "layerserve.serving.jobs.fit"  # in the command line of the fork server of the training processes


def upload_fixture(server, name, case):
    parse_response(server.upload_model(name, {key: path.read_bytes() for key, path in case.files.items()}))
    return f"/v1/models/{name}"


def run_fit_job(server, model_url, **request):
    return wait_for_job(server, parse_response(server.client.post(f"{model_url}:fit", **request), 202))


def request_predictions(server, model_url, x):
    return parse_response(server.client.post(f"{model_url}:predict", json={"inputs": x.tolist()}))["outputs"]


@pytest.mark.parametrize("body_format", ["json", "csv", "multipart"])
def test_fit_stages_version_that_matches_keras(server, body_format):
    case = get_fixture_case("keras3-mlp")
    model_url = upload_fixture(server, f"fit-{body_format}", case)
    [x] = case.inputs
    [y] = case.targets
    options = {key: value for key, value in case.metadata["fit"].items() if key != "history"}
    np.savetxt(csv := io.BytesIO(), np.column_stack([x, y]), delimiter=",")
    target = ",".join(str(5 + column) for column in range(y[0].size))
    request = {
        "json": {"json": {"inputs": x.tolist(), "targets": y.tolist(), **options}},
        "csv": {
            "content": csv.getvalue(),
            "headers": {"content-type": "text/csv"},
            "params": options | {"target": target},
        },
        "multipart": {
            "files": {"data": ("a.csv", csv.getvalue()), "validation_data": ("b.csv", csv.getvalue())},
            "data": {"options": json.dumps(options | {"target": target})},
        },
    }[body_format]
    job = run_fit_job(server, model_url, **request)
    assert (job["state"], job["version"], job["promoted"]) == ("succeeded", 2, False), job
    np.testing.assert_allclose(job["history"]["loss"], case.metadata["fit"]["history"]["loss"], rtol=1e-4)
    assert ("val_loss" in job["history"]) == (body_format == "multipart")
    np.testing.assert_allclose(
        request_predictions(server, f"{model_url}/versions/2", x), case.load_arrays("f")[0], atol=1e-4
    )
    np.testing.assert_allclose(request_predictions(server, model_url, x), case.outputs[0], atol=1e-5)
    listed_jobs = parse_response(server.client.get(f"/v1/jobs?model=fit-{body_format}"))["jobs"]
    assert [listed_job["id"] for listed_job in listed_jobs] == [job["id"]]


def test_fit_file_larger_than_max_body_bytes_succeeds(start_server):
    server = start_server("--max-body-bytes", "8MB")
    parse_response(server.upload_model("m", build_linear_model(2)))
    ones = np.ones((300_000, 4), "float32")
    np.savez(npz := io.BytesIO(), x=ones, y=ones)
    query = {"loss": "mse", "optimizer": "sgd", "batch_size": 256}
    response = server.client.post(
        "/v1/models/m:fit", params=query, content=npz.getvalue(), headers={"content-type": "application/x-npz"}
    )
    assert wait_for_job(server, parse_response(response, 202))["state"] == "succeeded"
    assert predict_scale(server, "m/versions/2") == pytest.approx(1, abs=1e-3)


def test_fit_with_promote_requires_passing_gate(server):
    parse_response(server.upload_model("tuned", build_linear_model(3)))
    parse_response(server.client.put("/v1/models/tuned/gate", json=GATE_DATA | {"rules": ["loss <= serving"]}))
    body = GATE_DATA | {"optimizer": SGD_OPTIMIZER, "promote": True}
    rejected_job = run_fit_job(server, "/v1/models/tuned", json=body | {"targets": [[7] * 4] * 2})
    assert rejected_job["state"] == "succeeded"
    assert (rejected_job["promoted"], rejected_job["gate"]["passed"]) == (False, False)
    assert (predict_scale(server, "tuned"), predict_scale(server, "tuned/versions/2")) == (3, 5)
    assert run_fit_job(server, "/v1/models/tuned", json=body)["promoted"]
    assert predict_scale(server, "tuned") == 2


def test_fit_divergence_stop_or_kill_is_reported_and_leaves_model_unchanged(server):
    parse_response(server.upload_model("fit-failures", build_linear_model(2)))
    url = "/v1/models/fit-failures:fit"
    diverging_body = GATE_DATA | {"epochs": 99, "optimizer": {"class_name": "SGD", "config": {"learning_rate": 1e6}}}
    diverged = wait_for_job(server, parse_response(server.client.post(url, json=diverging_body), 202))
    assert (diverged["state"], diverged["history"]["loss"][0]) == ("failed", 1)
    assert "epoch" in diverged["error"]

    accepted = parse_response(server.client.post(url, json=LONG_FIT_BODY), 202)
    wait_until(lambda: get_job(server, accepted)["history"])
    assert get_job(server, accepted)["progress"]["epochs"] == 100_000
    [training_pid] = list_forked_pids(server, FIT_MODULE)
    assert get_niceness(training_pid) > get_niceness(server.process.pid) or get_niceness(training_pid) == 19
    stopped = parse_response(server.client.delete(f"/v1/jobs/{accepted['job']}"))
    assert (stopped["state"], stopped["version"], stopped["history"]["loss"][0] > 0) == ("stopped", None, True)
    wait_until(lambda: not list_forked_pids(server, FIT_MODULE))

    accepted = parse_response(server.client.post(url, json=LONG_FIT_BODY), 202)
    os.kill(wait_until(lambda: list_forked_pids(server, FIT_MODULE))[0], signal.SIGKILL)
    assert "killed" in wait_for_job(server, accepted)["error"]
    assert (predict_scale(server, "fit-failures"), len(get_model_details(server, "fit-failures")["versions"])) == (2, 1)


def test_fit_of_deleted_model_fails_without_recreating_it(server):
    parse_response(server.upload_model("fit-deleted", build_linear_model(2)))
    accepted = parse_response(
        server.client.post("/v1/models/fit-deleted:fit", json=LONG_FIT_BODY | {"epochs": 100}), 202
    )
    [training_pid] = wait_until(lambda: list_forked_pids(server, FIT_MODULE))
    os.kill(training_pid, signal.SIGSTOP)
    parse_response(server.client.delete("/v1/models/fit-deleted"))
    os.kill(training_pid, signal.SIGCONT)
    assert "deleted" in wait_for_job(server, accepted)["error"]
    assert predict_scale(server, "fit-deleted") == 404


@pytest.mark.parametrize(
    ("overrides", "fragment"),
    [
        ({"epochs": 0}, "epochs"),
        ({"epoch": 2}, "epoch"),
        ({"optimizer": "adom"}, "adom"),
        ({"loss": None}, "loss"),
        ({"targets": [[1] * 4]}, "target"),
        ({"validation_data": [1]}, "inputs"),
    ],
)
def test_fit_invalid_request_is_rejected_before_job_starts(server, overrides, fragment):
    parse_response(server.upload_model("fit-invalid", build_linear_model(2)))
    assert_error_response(
        server.client.post("/v1/models/fit-invalid:fit", json=GATE_DATA | {"optimizer": "sgd"} | overrides),
        400,
        fragment,
    )
    assert_error_response(server.client.get("/v1/jobs/..%2Fstore"), 404)


def test_train_on_batch_carries_optimizer_state_between_versions(server):
    """The gradient is (scale - 1) / 2 for each of the four weights of an output."""
    parse_response(server.upload_model("stepped", build_linear_model(3)))
    momentum = {"class_name": "SGD", "config": {"learning_rate": 0.25, "momentum": 0.5}}
    first = parse_response(
        server.client.post("/v1/models/stepped:train_on_batch", json=GATE_DATA | {"optimizer": momentum})
    )
    batch = {key: GATE_DATA[key] for key in ("inputs", "targets")}
    second = parse_response(server.client.post("/v1/models/stepped/versions/2:train_on_batch", json=batch))
    assert (first["results"]["loss"], second["results"]["loss"]) == (4, 1)
    assert [
        predict_scale(server, model_url) for model_url in ("stepped", "stepped/versions/2", "stepped/versions/3")
    ] == [
        3,
        2,
        1,
    ]


def test_edit_is_atomic(server):
    model_url = upload_fixture(server, "edited", get_fixture_case("keras3-mlp"))
    head = {"op": "add", "layer": {"class_name": "Dense", "config": {"name": "head", "units": 2}}}
    assert_error_response(server.client.post(f"{model_url}:edit", json={"edits": [{"op": "pop"}] * 9}), 400, "(pop)")
    assert_error_response(server.client.post(f"{model_url}:edit", json={"edits": [{"op": "add"}]}), 400, "layer")
    edited = parse_response(
        server.client.post(f"{model_url}:edit", json={"edits": [{"op": "pop"}, {"op": "freeze"}, head]})
    )
    assert (edited["version"], edited["default"]) == (2, False)
    summary = parse_response(server.client.get(f"{model_url}/versions/2/summary"))
    assert summary["params"] == {"total": 58, "trainable": 18, "non_trainable": 40}
    assert "head" in server.client.get(f"{model_url}/versions/2/config").text
    assert parse_response(server.client.get(f"{model_url}/summary"))["params"]["total"] == 67


def test_weights_round_trip_through_get_and_set(server):
    parse_response(server.upload_model("weights-round-trip", build_linear_model(2)))
    parse_response(server.upload_model("weights-round-trip", build_linear_model(3)))
    model_url = "/v1/models/weights-round-trip"
    [kernel] = parse_response(server.client.get(f"{model_url}/weights"))["weights"]
    assert (kernel["name"], kernel["data"]) == ("dense/kernel", (3 * np.eye(4)).tolist())
    npz = server.client.get(f"{model_url}/versions/1/weights?format=npz")
    parse_response(
        server.client.post(f"{model_url}:set_weights?promote=true", content=npz.content, headers=npz.headers)
    )
    assert predict_scale(server, "weights-round-trip") == 2
    parse_response(server.client.post(f"{model_url}:set_weights", json={"weights": {"dense/kernel": [[1] * 4] * 4}}))
    assert predict_scale(server, "weights-round-trip/versions/4") == 4
    assert_error_response(
        server.client.post(f"{model_url}:set_weights", json={"weights": [[1, 2]]}), 400, "dense/kernel"
    )


def test_export_loads_again_and_shards_are_pinned_to_version(server, tmp_path):
    case = get_fixture_case("keras3-mlp")
    model_url = upload_fixture(server, "exported", case)
    files = {"model.json": server.client.get(f"{model_url}/model.json").content}
    keras_directory = write_files(
        tmp_path / "keras", {"m.keras": server.client.get(f"{model_url}/model.keras").content}
    )
    parse_response(server.upload_model("exported", build_linear_model(1)))
    for group in json.loads(files["model.json"])["weightsManifest"]:
        files |= {path: server.client.get(f"{model_url}/{path}").content for path in group["paths"]}
    for directory in (keras_directory, write_files(tmp_path / "tfjs", files)):
        np.testing.assert_allclose(layerserve.load(directory).predict(case.inputs[0]), case.outputs[0], atol=1e-5)
    assert_error_response(server.client.get(f"{model_url}/v1-other.bin"), 404, "shard")
