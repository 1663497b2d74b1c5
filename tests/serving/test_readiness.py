"""What server readiness and model readiness promise."""

import asyncio
import shutil
from unittest.mock import Mock

import pytest

import layerserve
from layerserve.errors import OverloadedError, StorageError
from layerserve.serving.repository import model_cache, preloading
from layerserve.serving.repository.registry import ModelRegistry, VersionStatus
from layerserve.serving.service import ModelService
from layerserve.serving.settings import Settings
from layerserve.serving.sources import watcher
from layerserve.serving.storage.filesystem import FilesystemBackend
from layerserve.serving.storage.store import ModelStore
from tests.server import ServerProcess, build_linear_model
from tests.serving.calls import get_versions, parse_response, predict_scale, write_files

LARGE_NAMES = [f"large{index}" for index in range(4)]


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    """A store in which the first model's files and the staged version of `small` are corrupt."""
    with ServerProcess(tmp_path_factory.mktemp("readiness")) as server:
        parse_response(server.client.delete("/v1/models/digits"))
        parse_response(server.upload_model("corrupt", build_linear_model(0)))
        parse_response(server.upload_model("small", build_linear_model(2)))
        parse_response(server.upload_model("small", build_linear_model(0), promote=False))
        for name in LARGE_NAMES:
            parse_response(server.upload_model(name, build_linear_model(3, 1024)))
    for path in server.store.glob("models/*/*/weights.bin"):
        if not any(path.read_bytes()):
            path.write_bytes(b"corrupt")
    return server.store


def test_ready_server_has_loaded_defaults_that_fit_and_reports_corrupt_versions(start_server, store_directory):
    server = start_server("--memory-budget", "20MB", store=store_directory)
    assert get_versions(server, "small")[1]["in_memory"]
    assert [get_versions(server, name)[1]["in_memory"] for name in LARGE_NAMES] == [True, True, False, False]
    assert get_versions(server, "corrupt")[1]["state"] == "END"
    for model, status in (("corrupt", 503), ("small/versions/2", 503), ("small", 200), ("large3", 200)):
        assert server.client.get(f"/v2/models/{model}/ready").status_code == status
    assert get_versions(server, "large3")[1]["in_memory"]
    assert (predict_scale(server, "small"), predict_scale(server, "corrupt")) == (2, 503)


@pytest.mark.parametrize(
    ("failing_prefix", "failure_count", "expected_names"),
    [
        ("models/", 18, {"small", "large0"}),  # an outage of the whole store is awaited
        ("models/small", 2, {"small", "large0"}),
        ("models/small", 1000, {"large0"}),
    ],
)
def test_preloading_retries_store_failures(
    store_directory, tmp_path, monkeypatch, failing_prefix, failure_count, expected_names
):
    class FailingBackend(FilesystemBackend):
        remaining_failures = failure_count

        def open_directory(self, key):
            if key.startswith(failing_prefix) and self.remaining_failures:
                self.remaining_failures -= 1
                raise StorageError("the store is unavailable")
            return super().open_directory(key)

    monkeypatch.setattr(preloading, "LOAD_RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr(model_cache, "_RETRY_DELAY_SECONDS", 0)
    root = shutil.copytree(store_directory, tmp_path / "store", ignore=shutil.ignore_patterns("large[1-3]"))
    (root / "models/unreadable/record.json").mkdir(parents=True)
    registry = ModelRegistry(Settings(), ModelStore(FailingBackend(root)))
    try:
        asyncio.run(preloading.preload_stored_models(registry))
    finally:
        registry.catalog.reader.fork_server.close()
    assert {loaded.name for loaded in registry.list_loaded_versions()} == expected_names


def test_watched_model_that_meets_full_memory_budget_at_startup_is_retried(tmp_path, monkeypatch):
    write_files(tmp_path / "m/1", build_linear_model(1))
    service = ModelService(Settings(paths=(str(tmp_path / "m"),), store=str(tmp_path / "store")))
    catalog = service.registry.catalog
    monkeypatch.setattr(watcher, "LOAD_RETRY_DELAY_SECONDS", 0)
    results = [OverloadedError("the memory budget is full"), layerserve.load(tmp_path / "m/1")]
    monkeypatch.setattr(catalog, "load_model", Mock(side_effect=results))

    async def load_and_get_statuses():
        await service._watcher.discover_models()
        await service._watcher.load_models()
        return await service.registry.get_statuses("m")

    assert asyncio.run(load_and_get_statuses()) == [VersionStatus(1, "AVAILABLE", "", in_memory=True)]
