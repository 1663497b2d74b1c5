"""Serving and polling of watched models."""

import shutil
import subprocess
import sys
import time

import pytest

from tests.server import ServerProcess, build_linear_model, wait_until
from tests.serving.calls import (
    assert_error_response,
    get_model_details,
    get_versions,
    parse_response,
    predict_scale,
    write_files,
)

POLL_INTERVAL_SECONDS = 0.05


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name in ("growing", "fixed", "fallback"):
        write_files(directory / name / "1", build_linear_model(1))
    write_files(directory / "fallback/2", {"model.json": b"{"})
    write_files(directory / "unversioned", build_linear_model(1))
    return directory


@pytest.fixture(scope="module")
def watching_server(tmp_path_factory, models_directory):
    with ServerProcess(
        tmp_path_factory.mktemp("watching"), models_directory, "--poll-interval", POLL_INTERVAL_SECONDS
    ) as server:
        yield server


def test_watcher_new_version_serves_only_when_completely_copied(watching_server, models_directory):
    files = build_linear_model(2)
    for incomplete_files in (
        {"model.json": files["model.json"][:50]},
        files | {"weights.bin": files["weights.bin"][:32]},
    ):
        write_files(models_directory / "growing/2", incomplete_files)
        time.sleep(4 * POLL_INTERVAL_SECONDS)
        assert predict_scale(watching_server, "growing") == 1
    wait_until(lambda: "weights.bin" in get_versions(watching_server, "growing").get(2, {}).get("error", ""))
    with (models_directory / "growing/2/weights.bin").open("wb") as preallocated:
        preallocated.truncate(len(files["weights.bin"]))
    time.sleep(4 * POLL_INTERVAL_SECONDS)
    assert predict_scale(watching_server, "growing") == 1
    write_files(models_directory / "growing/2", files)
    wait_until(lambda: predict_scale(watching_server, "growing") == 2)

    parse_response(watching_server.client.post("/v1/models/growing/versions/1:promote"))
    time.sleep(3 * POLL_INTERVAL_SECONDS)
    assert predict_scale(watching_server, "growing") == 1  # a rollback lasts until a newer version appears
    write_files(models_directory / "growing/3", build_linear_model(3))
    wait_until(lambda: predict_scale(watching_server, "growing") == 3)
    shutil.rmtree(models_directory / "growing/3")
    wait_until(lambda: predict_scale(watching_server, "growing") != 3)
    assert predict_scale(watching_server, "growing") == 1
    assert "'growing': traffic moved from the removed version 3 to version 1" in watching_server.read_log()


def test_watcher_rewritten_files_replace_version_only_if_they_load(watching_server, models_directory):
    write_files(models_directory / "unversioned", {"weights.bin": b"truncated"})
    wait_until(lambda: get_versions(watching_server, "unversioned")[1]["error"])
    assert predict_scale(watching_server, "unversioned") == 1
    write_files(models_directory / "unversioned", build_linear_model(2))
    wait_until(lambda: predict_scale(watching_server, "unversioned") == 2)


def test_watcher_invalid_newest_version_is_reported_and_older_version_serves(watching_server, models_directory):
    assert predict_scale(watching_server, "fallback") == 1
    failed_version = get_versions(watching_server, "fallback")[2]
    assert failed_version["state"] == "END"
    assert "model.json" in failed_version["error"]
    assert str(models_directory) not in failed_version["error"]


def test_watched_model_rejects_upload_delete_and_edit(watching_server, models_directory):
    original_paths = sorted((models_directory / "fixed").rglob("*"))
    assert_error_response(watching_server.upload_model("fixed", build_linear_model(2)), 409, "read-only")
    assert_error_response(watching_server.client.delete("/v1/models/fixed"), 409, "read-only")
    edit = {"edits": [{"op": "freeze"}]}
    assert_error_response(watching_server.client.post("/v1/models/fixed:edit", json=edit), 409, "save_as")
    parse_response(watching_server.client.post("/v1/models/fixed:edit", json=edit | {"save_as": "copy"}))
    parse_response(watching_server.client.put("/v1/models/fixed/labels/stable", json={"version": 1}))
    assert predict_scale(watching_server, "fixed/labels/stable") == predict_scale(watching_server, "copy") == 1
    assert get_model_details(watching_server, "fixed")["read_only"]
    assert sorted((models_directory / "fixed").rglob("*")) == original_paths
    assert predict_scale(watching_server, "digits") == 404


def test_watched_model_shadows_stored_model_of_same_name(watching_server, models_directory):
    parse_response(watching_server.upload_model("late", build_linear_model(7)))
    write_files(models_directory / "late/1", build_linear_model(8))
    wait_until(lambda: predict_scale(watching_server, "late") == 8)
    assert list(watching_server.store.glob("models/late/*/weights.bin"))


def test_watcher_removed_version_serves_until_successor_loads(watching_server, models_directory):
    write_files(models_directory / "swapped/1", build_linear_model(1))
    wait_until(lambda: predict_scale(watching_server, "swapped") == 1)
    write_files(models_directory / "swapped/2", {"model.json": b"{"})
    shutil.rmtree(models_directory / "swapped/1")
    wait_until(lambda: "were removed" in get_versions(watching_server, "swapped")[1]["error"])
    assert predict_scale(watching_server, "swapped") == 1
    write_files(models_directory / "swapped/2", build_linear_model(2))
    wait_until(lambda: list(get_versions(watching_server, "swapped")) == [2])
    assert predict_scale(watching_server, "swapped") == 2


def test_watcher_detects_rewrite_with_same_size_and_mtime(watching_server, models_directory):
    weights = write_files(models_directory / "same-time", build_linear_model(1)) / "weights.bin"
    wait_until(lambda: predict_scale(watching_server, "same-time") == 1)
    new_weights = write_files(models_directory / ".new", build_linear_model(2)) / "weights.bin"
    shutil.copystat(weights, new_weights)
    new_weights.replace(weights)
    wait_until(lambda: predict_scale(watching_server, "same-time") == 2)


def test_memory_budget_does_not_evict_version_with_replaced_files(start_server, tmp_path):
    directory = write_files(tmp_path / "m", build_linear_model(3, 1024))
    server = start_server(directory, "--poll-interval", POLL_INTERVAL_SECONDS, "--memory-budget", "20MB")
    write_files(directory, {"weights.bin": b"truncated"})
    wait_until(lambda: get_versions(server, "m")[1]["error"])
    for index in range(4):
        parse_response(server.upload_model(f"other{index}", build_linear_model(1, 1024)))
    assert not get_versions(server, "other0")[1]["in_memory"]
    response = server.client.post("/v1/models/m:predict", json={"instances": [[1] * 1024]})
    assert parse_response(response)["predictions"] == [[3] * 1024]


def test_startup_invalid_path_exits_with_cause(tmp_path):
    directory = write_files(tmp_path / "invalid", {"model.json": build_linear_model(1)["model.json"]})
    command = [sys.executable, "-m", "layerserve", "serve", directory, "--store", tmp_path / "store", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "weights.bin" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_version_zero_serves_has_gauges_and_is_evicted(start_server, tmp_path):
    write_files(tmp_path / "m/0", build_linear_model(3, 1024))
    server = start_server(tmp_path / "m", "--memory-budget", "20MB")
    for model in ("m", "m/versions/0"):
        response = server.client.post(f"/v1/models/{model}:predict", json={"instances": [[1] * 1024]})
        assert parse_response(response)["predictions"] == [[3] * 1024]
    metrics = server.client.get("/metrics").text
    for gauge in ("model_memory_bytes", "queue_depth"):
        assert f'layerserve_{gauge}{{model="m",version="0"}}' in metrics
    for index in range(4):
        parse_response(server.upload_model(f"other{index}", build_linear_model(1, 1024)))
    assert not get_versions(server, "m")[0]["in_memory"]


def test_version_zero_follows_settings_and_unload(start_server, tmp_path):
    write_files(tmp_path / "m/0", build_linear_model(3))
    server = start_server(tmp_path / "m")
    parse_response(server.client.put("/v1/models/m/settings", json={"class_labels": list("abcd")}))
    assert parse_response(server.client.get("/v1/models/m/summary"))["labels"] == list("abcd")
    assert server.client.post("/v2/repository/models/m/unload").is_success
    assert not get_versions(server, "m")[0]["in_memory"]
