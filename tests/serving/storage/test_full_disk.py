"""The store on a full file system: a small tmpfs, which requires root to mount."""

import contextlib
import subprocess

import pytest

from tests.server import ServerProcess, build_linear_model
from tests.serving.calls import (
    GATE_DATA,
    assert_error_response,
    get_model_details,
    parse_response,
    predict_scale,
    wait_for_job,
)

pytestmark = pytest.mark.external


@pytest.fixture
def disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", directory], check=False).returncode != 0:
        pytest.skip("no permission to mount a file system")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


def fill_disk(disk):
    with (disk / "other-program").open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))


def test_store_full_disk_rejects_changes_and_allows_deletion(tmp_path, disk):
    with ServerProcess(tmp_path, store=disk / "store") as server:
        for name, width in (("m", 4), ("large", 768), ("larger", 800)):
            parse_response(server.upload_model(name, build_linear_model(2, width)))
        assert_error_response(server.upload_model("m", build_linear_model(3, 1024)), 507, "disk is full")
        original_details = get_model_details(server, "m")
        fill_disk(disk)
        assert_error_response(server.upload_model("m", build_linear_model(3)), 507, "disk is full")
        assert_error_response(server.client.put("/v1/models/m/labels/l", json={"version": 1}), 507, "disk is full")
        response = server.client.post("/v1/models/m:fit", json=GATE_DATA | {"optimizer": "sgd"})
        assert_error_response(response, 507, "disk is full")
        assert (get_model_details(server, "m"), predict_scale(server, "m")) == (original_details, 2)
        parse_response(server.client.delete("/v1/models/large"))
        assert parse_response(server.upload_model("m", build_linear_model(3)))["version"] == 2
    fill_disk(disk)
    with ServerProcess(tmp_path, store=disk / "store") as server:
        assert predict_scale(server, "m") == 3
        parse_response(server.client.delete("/v1/models/larger"))
        accepted = parse_response(server.client.post("/v1/models/m:fit", json=GATE_DATA | {"optimizer": "sgd"}), 202)
        assert wait_for_job(server, accepted)["version"] == 3
