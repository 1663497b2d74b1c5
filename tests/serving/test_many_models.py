"""The work of idle polls, listings and scrapes with a thousand models."""

import asyncio
import re
import threading
from functools import partial

import pytest

import layerserve
from layerserve.serving import service as service_module
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.service import ModelService
from layerserve.serving.settings import Settings
from layerserve.serving.storage.filesystem import FilesystemBackend
from layerserve.serving.storage.records import ModelRecord, VersionRecord
from layerserve.serving.storage.store import ModelStore, list_changed_models
from tests.server import build_linear_model
from tests.serving.calls import write_files

MODEL_COUNT = 1000


def write_record(store_directory, name, **fields):
    record = ModelRecord(versions={1: VersionRecord(bundle=name, origin="upload")}, default=1, **fields)
    write_files(store_directory / "models" / name, {"record.json": record.model_dump_json().encode()})


@pytest.fixture
def service(tmp_path):
    for index in range(MODEL_COUNT):
        write_record(tmp_path, f"m{index}")
    (tmp_path / "changed").write_text("0123456789ab")
    return ModelService(Settings(store=str(tmp_path)))


@pytest.fixture
def read_keys(service, monkeypatch):
    """The keys of the records that `service` reads."""
    keys = []
    read_object = service.store.backend.read_object

    def record_read(key):
        if key.endswith("record.json"):
            keys.append(key)
        return read_object(key)

    monkeypatch.setattr(service.store.backend, "read_object", record_read)
    return keys


def test_registry_reads_only_records_that_other_replica_changed(service, read_keys, tmp_path):
    registry = service.registry
    other_store = ModelStore(FilesystemBackend(tmp_path))

    async def check_reads():
        await registry.poll_store()
        assert len(await registry.list_model_names()) == len(read_keys) == MODEL_COUNT
        read_keys.clear()
        for _ in range(20):
            await registry.poll_store()
        assert len([entry async for entry in registry.list_statuses()]) == MODEL_COUNT
        assert read_keys == []

        other_store.commit_change("models/m5", lambda record: record.labels.update(stable=1))
        other_store.commit_change("models/m6", lambda record: record.versions.clear())
        assert "m6" not in await registry.list_model_names()
        await registry.poll_store()
        assert set(read_keys) == {"models/m5/record.json", "models/m6/record.json"}
        assert (await registry.get_record("m5")).labels == {"stable": 1}

    asyncio.run(check_reads())
    other_store.close()


def test_registry_detects_commit_without_change_token_in_small_steps(service, read_keys, tmp_path):
    registry = service.registry

    async def poll_until_detected():
        await registry.poll_store()
        await registry.list_model_names()
        write_record(tmp_path, "m999", labels={"stable": 1})
        for _ in range(2 * MODEL_COUNT):
            read_keys.clear()
            await registry.poll_store()
            assert len(read_keys) < MODEL_COUNT / 4
            if (await registry.get_record("m999")).labels:
                return True
        return False

    assert asyncio.run(poll_until_detected())


@pytest.mark.parametrize(
    ("previous_token", "token", "expected"),
    [
        (None, None, set()),
        (None, b"a1 models/m", None),
        (b"a1", b"a1\nb2 models/%4B\nc3 paths/p", {"K", "p"}),
        (b"a1 models/m", b"b2", None),  # an earlier release wrote it
        (b"a1 models/m", b"y8 models/m\nz9 models/n", None),  # too many commits
    ],
)
def test_list_changed_models_is_complete_or_none(previous_token, token, expected):
    assert list_changed_models(previous_token, token) == expected


def test_scrape_formats_on_one_thread_off_event_loop(service, tmp_path, monkeypatch):
    model = layerserve.load(write_files(tmp_path / "linear", build_linear_model(1)))
    threads = set()

    def record_thread(function, *args):
        threads.add(threading.current_thread())
        return function(*args)

    for name in ("index_gauges", "format_metrics"):
        monkeypatch.setattr(service_module, name, partial(record_thread, getattr(service_module, name)))

    async def scrape_concurrently():
        for index in range(MODEL_COUNT):
            service.registry.model_cache.add_version(LoadedVersion(f"m{index}", f"m{index}", model, 1))
            for operation in ("predict", "infer", "get_metadata"):
                service.request_stats[operation, f"m{index}", 1].record_request(200, 0.001)
        thread_count = threading.active_count()
        texts = await asyncio.gather(*(service.scrape_metrics() for _ in range(3)))
        assert threading.active_count() <= thread_count + 1
        selected_samples = re.findall(rb"\nlayerserve_.*", await service.scrape_metrics("m1"))
        assert {re.search(rb'model="(\w+)"', sample)[1] for sample in selected_samples} == {b"m1"}
        return texts[-1]

    text = asyncio.run(scrape_concurrently())
    assert len(threads) == 1
    assert threading.current_thread() not in threads
    assert text.count(b"\nlayerserve_requests_total{") == 3 * MODEL_COUNT
    assert text.count(b"\nlayerserve_model_memory_bytes{") == MODEL_COUNT
