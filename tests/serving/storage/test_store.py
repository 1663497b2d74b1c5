"""The store after a kill, with corrupt files, on a full disk and under a memory budget."""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from layerserve.errors import StorageError
from layerserve.serving.storage.filesystem import FilesystemBackend
from layerserve.serving.storage.records import VersionRecord
from layerserve.serving.storage.store import ModelStore
from tests.server import build_linear_model, wait_until
from tests.serving.calls import (
    GATE_DATA,
    LONG_FIT_BODY,
    assert_error_response,
    get_job,
    get_model_details,
    get_versions,
    parse_response,
    predict_scale,
    wait_for_job,
)
from tests.soak import crash_recovery


def test_restart_after_kill_preserves_commits_and_reports_corruption(start_server):
    server = start_server()
    for name in ("intact", "intact", "modified", "unreadable"):
        parse_response(server.upload_model(name, build_linear_model(2)))
    parse_response(server.client.post("/v1/models/intact/versions/1:promote"))
    parse_response(server.client.put("/v1/models/intact/labels/next", json={"version": 2}))
    parse_response(server.client.put("/v1/models/intact/settings", json={"class_labels": list("abcd")}))
    parse_response(server.client.put("/v1/models/intact/gate", json=GATE_DATA | {"rules": ["loss <= 1"]}))
    parse_response(server.client.post("/v1/models/intact:set_weights", json={"weights": [[[1] * 4] * 4]}))
    before = get_model_details(server, "intact")
    accepted = parse_response(server.client.post("/v1/models/intact:fit", json=LONG_FIT_BODY), 202)
    assert get_job(server, accepted)["state"] == "running"
    server.kill()

    [shard] = server.store.glob("models/modified/*/weights.bin")
    shard.write_bytes(b"\x01" + shard.read_bytes()[1:])
    (server.store / "models/unreadable/record.json").write_text('{"versions": ')
    server = start_server()
    after = get_model_details(server, "intact")
    for version in (*before["versions"], *after["versions"]):
        del version["in_memory"], version["state"]
    assert after == before
    assert (predict_scale(server, "intact/labels/next"), predict_scale(server, "intact/versions/3")) == (2, 4)
    assert_error_response(server.upload_model("intact", build_linear_model(3)), 409, "quality gate")
    finished_job = wait_for_job(server, accepted)
    assert finished_job["state"] == "failed"
    assert "restarted" in finished_job["error"]

    assert parse_response(server.client.get("/v1/models"))["models"] == ["digits", "intact", "modified", "unreadable"]
    for name in ("modified", "unreadable"):
        error = assert_error_response(server.client.get(f"/v1/models/{name}/summary"), 503, "corrupt")
        assert str(server.store) not in error
        wait_until(lambda name=name: any(name in line and "corrupt" in line for line in server.read_log().splitlines()))
    assert "weights.bin" in get_versions(server, "modified")[1]["error"]
    assert shard.exists()
    assert len(list(server.store.glob("models/unreadable/*/weights.bin"))) == 1


def test_delete_corrupt_record_does_not_reuse_version_numbers(server):
    model_directory = server.store / "models/renumbered"
    highest_number = 0
    for deleted_indices in ([], [-1], [0, -1], [0, 1, 2]):
        numbers = [
            parse_response(server.upload_model("renumbered", build_linear_model(1)))["version"] for _ in range(3)
        ]
        assert numbers[0] > highest_number
        highest_number = numbers[-1]
        for index in deleted_indices:
            parse_response(server.client.delete(f"/v1/models/renumbered/versions/{numbers[index]}"))
        (model_directory / "record.json").write_text('{"next_ver')
        assert_error_response(server.upload_model("renumbered", build_linear_model(1)), 503, "corrupt")
        parse_response(server.upload_model("unaffected", build_linear_model(1)))
        parse_response(server.client.delete("/v1/models/renumbered"))
        assert not list(model_directory.glob("*/*"))
    assert parse_response(server.upload_model("renumbered", build_linear_model(1)))["version"] == highest_number + 1


@pytest.fixture
def short_directory():
    """A directory that can hold the server's sockets. `tmp_path` can be too long for that."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory)


def test_startup_removes_temporary_directory_of_killed_server(short_directory, start_server):
    (short_directory / "layerserve-notes").mkdir()
    env = {"TMPDIR": str(short_directory)}
    start_server(env=env)
    expected_paths = set(short_directory.iterdir())
    start_server(env=env).kill()
    assert set(short_directory.iterdir()) > expected_paths
    start_server(env=env).stop()
    assert set(short_directory.iterdir()) == expected_paths


def test_startup_with_tmpdir_longer_than_socket_path_limit_serves(start_server, tmp_path):
    (long_directory := tmp_path / ("d" * 120)).mkdir()
    server = start_server(env={"TMPDIR": str(long_directory)})
    parse_response(server.upload_model("m", build_linear_model(2)))
    assert predict_scale(server, "m") == 2


def test_kills_during_uploads_preserve_commits(tmp_path):
    assert crash_recovery.run_soak_test(tmp_path, kill_count=2)["kill_count"] == 2


def test_server_enforces_memory_budget_and_reports_full_disk(start_server):
    # RLIMIT_FSIZE makes writes fail like a full disk, and needs no privileges.
    server = start_server(
        "--memory-budget", "20MB", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30 << 20, 30 << 20))
    )
    for number in range(1, 6):  # each model has 4 MB of weights, and 4 MB of packed weights
        parse_response(server.upload_model(f"m{number}", build_linear_model(number, 1024)))
    files = sorted(server.store.glob("models/**/*"))
    assert [get_versions(server, name)[1]["in_memory"] for name in ("m1", "m5")] == [False, True]
    response = parse_response(server.client.post("/v1/models/m1:predict", json={"instances": [[1] * 1024]}))
    assert response["predictions"] == [[1] * 1024]
    assert [get_versions(server, name)[1]["in_memory"] for name in ("m1", "m2")] == [True, False]

    assert_error_response(server.upload_model("m1", build_linear_model(1, 2500)), 413, "--memory-budget")
    assert_error_response(server.upload_model("m1", build_linear_model(1, 3000)), 507, "disk is full")
    assert sorted(server.store.glob("models/**/*")) == files
    assert [path.name for path in server.store.glob("work/*/*")] == ["alive"]
    assert parse_response(server.upload_model("m1", build_linear_model(7)))["version"] == 2

    # The first change to the example model copies it into the store.
    parse_response(server.client.put("/v1/models/digits/labels/stable", json={"version": 1}))
    assert list(server.store.glob("models/digits/*/digits.keras"))
    assert parse_response(server.upload_model("digits", build_linear_model(1)))["version"] == 2


def test_startup_newer_store_format_is_rejected(tmp_path):
    (tmp_path / "store.json").write_text(json.dumps({"format": 2}))
    command = [sys.executable, "-m", "layerserve", "serve", "--store", tmp_path, "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "format as 2" in result.stderr


class SimulatedKill(BaseException):
    pass


class KilledBackend(FilesystemBackend):
    """Fails every write and removal after the first `step_count`, as if its process had been killed."""

    def __init__(self, root, step_count):
        super().__init__(root)
        self.remaining_steps = step_count

    def count_step(self):
        self.remaining_steps -= 1
        if self.remaining_steps < 0:
            raise SimulatedKill

    def _move_path(self, source, destination):
        self.count_step()
        super()._move_path(source, destination)

    def remove_tree(self, key):
        self.count_step()
        super().remove_tree(key)


@pytest.mark.parametrize("step_count", range(10))
def test_commit_killed_at_each_step_leaves_one_intact_version(tmp_path, step_count):
    def replace_version(store, content):
        staging = store.create_staging_directory(100)
        staging.add_files({"file": content})
        pending_key = store.put_bundle("models/m", staging)
        version = VersionRecord(bundle=staging.id, origin="upload")
        store.commit_change("models/m", lambda record: record.versions.update({1: version}))
        store.remove_orphan_bundles(pending_key)

    unrelated_directory = tmp_path / "work/notes"
    unrelated_directory.mkdir(parents=True)
    store = ModelStore(FilesystemBackend(tmp_path))
    killed_store = ModelStore(KilledBackend(tmp_path, step_count))
    replace_version(store, b"old")
    allowed_contents = {b"old", b"new"}
    try:
        replace_version(killed_store, b"new")
        allowed_contents = {b"new"}
    except SimulatedKill:
        pass
    store.collect_garbage()
    assert (tmp_path / "work" / killed_store.backend.owner_id).exists()  # it still holds its lock
    killed_store.backend.close()
    store.collect_garbage()
    store.close()
    [bundle] = store.read_record("models/m").get_bundles()
    with store.open_bundle("models/m", bundle) as files:
        assert files["file"].read_bytes() in allowed_contents
    assert {path.name for path in (tmp_path / "models/m").iterdir()} == {bundle, "record.json"}
    assert list((tmp_path / "work").iterdir()) == [unrelated_directory]


def test_commit_retried_after_lost_response_is_applied_once(tmp_path):
    class RetryingBackend(FilesystemBackend):
        def update_object(self, key, transform):
            super().update_object(key, transform)
            super().update_object(key, transform)

    store = ModelStore(RetryingBackend(tmp_path))
    store.commit_change("models/m", lambda record: setattr(record, "next_version", record.next_version + 1))
    assert store.read_record("models/m").next_version == 2
    store.close()


def test_storage_error_message_omits_path(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError) as raised:
        ModelStore(FilesystemBackend(tmp_path / "file/store")).create_staging_directory(1)
    assert str(tmp_path) not in str(raised.value)
