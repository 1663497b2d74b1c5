"""Stores that earlier releases wrote. Never regenerate one: add another with `write_store.py`."""

import json
import shutil
from pathlib import Path

import pytest

from layerserve.serving.storage.filesystem import FilesystemBackend
from layerserve.serving.storage.store import ModelStore
from tests.server import build_linear_model, wait_until
from tests.serving.calls import assert_error_response, get_model_details, get_versions, predict_scale, write_files
from tests.serving.storage.write_store import query_store

STORES_DIRECTORY = Path(__file__).parent / "stores"
# float32 results differ in the last bits between processors.
RELATIVE_TOLERANCE = 1e-5


def convert_floats_to_approx(value):
    if isinstance(value, dict):
        return {key: convert_floats_to_approx(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_floats_to_approx(item) for item in value]
    if isinstance(value, float):
        return pytest.approx(value, rel=RELATIVE_TOLERANCE)
    return value


def remove_added_fields(actual, recorded):
    """Return `actual` without the fields that `recorded` lacks and that are null or empty."""
    if isinstance(actual, dict) and isinstance(recorded, dict):
        return {
            key: remove_added_fields(item, recorded.get(key))
            for key, item in actual.items()
            if key in recorded or item not in (None, [])
        }
    if isinstance(actual, list) and isinstance(recorded, list) and len(actual) == len(recorded):
        return list(map(remove_added_fields, actual, recorded))
    return actual


@pytest.fixture
def store_directory(tmp_path):
    """A copy of the store that commit 297f35a wrote."""
    return shutil.copytree(STORES_DIRECTORY / "297f35a/store", tmp_path / "store")


def test_minimal_store_serves_versions_labels_and_gate(start_server, tmp_path):
    server = start_server(store=shutil.copytree(STORES_DIRECTORY / "format-1-minimal", tmp_path / "old"))
    assert [predict_scale(server, model) for model in ("Kept", "Kept/labels/next")] == [2, 4]
    assert get_model_details(server, "Kept")["settings"]["class_labels"] == list("abcd")
    assert_error_response(server.upload_model("Kept", build_linear_model(3)), 409, "quality gate")


def test_released_store_gives_recorded_responses(start_server, store_directory, tmp_path):
    watched_directory = write_files(tmp_path / "watched", build_linear_model(3))
    server = start_server(watched_directory, store=store_directory)
    expected = json.loads((STORES_DIRECTORY / "297f35a/responses.json").read_text())
    # The tolerance must be tight enough to detect lost optimizer state.
    assert expected["resumed_fit"]["history"] != convert_floats_to_approx(expected["restarted_fit"]["history"])
    assert remove_added_fields(query_store(server), expected) == convert_floats_to_approx(expected)
    response = server.upload_model("classifier", build_linear_model(1, width=5))
    assert_error_response(response, 409, "quality gate")

    # The copied files match the stored SHA-256, so they serve without a new backup.
    assert [predict_scale(server, model) for model in ("watched", "watched/labels/stable")] == [3, 3]
    assert not get_versions(server, "watched")[1]["error"]
    assert len(list(store_directory.glob("paths/watched/*/weights.bin"))) == 1


def test_released_store_rewritten_path_serves_from_backup(start_server, store_directory, tmp_path):
    watched_directory = write_files(tmp_path / "watched", build_linear_model(4))
    server = start_server(watched_directory, "--poll-interval", 0.05, store=store_directory)
    assert [predict_scale(server, model) for model in ("watched", "watched/labels/stable")] == [3, 3]
    wait_until(lambda: "loss is 9 and must be at most 4" in get_versions(server, "watched")[1]["error"])
    write_files(watched_directory, build_linear_model(2))
    wait_until(lambda: predict_scale(server, "watched") == 2)


def test_released_store_pending_record_removes_only_orphan_bundles(store_directory):
    model_directory = store_directory / "models/imported"
    [committed_bundle] = [path for path in model_directory.iterdir() if path.is_dir()]
    orphan_bundle = write_files(model_directory / "orphan", {"file": b""})
    pending_record = {"place": "models/imported", "bundles": [committed_bundle.name, orphan_bundle.name]}
    work_directory = store_directory / "work/0123456789abcdef"
    write_files(work_directory, {"alive": b"", "pending-orphan": json.dumps(pending_record).encode()})
    ModelStore(FilesystemBackend(store_directory)).collect_garbage()
    assert committed_bundle.exists()
    assert not orphan_bundle.exists()
    assert not work_directory.exists()
