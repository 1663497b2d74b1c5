"""Request statistics and their Prometheus exposition."""

import errno
import os
import signal
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from layerserve.serving.metrics import RequestStatsRegistry, format_metrics, index_gauges, open_counter_table
from layerserve.serving.processes import counter_table
from layerserve.serving.settings import Settings
from tests.server import build_linear_model, wait_until
from tests.serving.calls import list_child_pids, parse_response, predict_scale

COUNTER_SUFFIXES = ("_total", "_bucket", "_count", "_sum")


def parse_samples(text):
    """Return the value of each sample, by its name without the prefix followed by its label values."""
    return {
        (sample.name.removeprefix("layerserve_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def read_samples(table, *worker_gauges):
    return parse_samples(format_metrics(table, worker_gauges).decode())


def test_format_metrics_is_parsed_by_prometheus_client():
    table = open_counter_table(Settings())
    name = 'a "model" {ü}'
    stats = RequestStatsRegistry(table)["predict", name, 0]
    for status, seconds in ((200, 0.001), (200, 0.0011), (499, 1000)):
        stats.record_request(status, seconds)
    gauges = index_gauges([("queue_depth", (name, "0"), [2]), ("workers", (), [1])])
    samples = read_samples(table, gauges, gauges)
    labels = name, "predict", "0"
    assert [samples["requests_total", code, *labels] for code in ("200", "499")] == [2, 1]
    bounds = ("0.0005", "0.001", "0.0025", "120.0", "+Inf")
    assert [samples["request_seconds_bucket", bound, *labels] for bound in bounds] == [0, 1, 2, 2, 3]
    assert samples["request_seconds_count", *labels] == 3
    assert samples["request_seconds_sum", *labels] == pytest.approx(1000.0021)
    assert (samples["queue_depth", name, "0"], samples["workers",]) == (4, 2)


def test_full_counter_table_drops_least_recently_used_series_in_all_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(counter_table, "MAX_ROW_COUNT", 3)
    tables = [open_counter_table(Settings(run_directory=tmp_path, workers=2)) for _ in range(2)]
    first, second = map(RequestStatsRegistry, tables)

    def count_requests():
        return {key[-1]: value for key, value in read_samples(tables[0]).items() if key[0] == "requests_total"}

    for registry, version in ((first, 1), (second, 2), (first, 3), (second, 1), (first, 4)):
        registry["predict", "m", version].record_request(200, 0.001)
        count_requests()  # a scrape records which series are in use
    assert count_requests() == {"1": 2, "3": 1, "4": 1}
    second["predict", "m", 2].record_request(200, 0.001)  # its row now belongs to version 4
    assert count_requests() == {"1": 2, "2": 1, "4": 1}


def test_counter_table_on_full_disk_keeps_existing_series(tmp_path, monkeypatch):
    def fail_write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    table = open_counter_table(Settings(run_directory=tmp_path, workers=2))
    registry = RequestStatsRegistry(table)
    registry["predict", "m", 1].record_request(200, 0.001)
    monkeypatch.setattr(os, "pwrite", fail_write)
    for version in (1, 2):
        registry["predict", "m", version].record_request(200, 0.001)
    assert [value for key, value in read_samples(table).items() if key[0] == "requests_total"] == [2]


def test_counters_never_fall_when_worker_is_killed_or_version_is_unloaded(start_server):
    server = start_server("--workers", 2)
    server.client.headers["connection"] = "close"  # so that both workers get requests
    parse_response(server.upload_model("m", build_linear_model(2)))
    previous_samples = {}

    def scrape_request_count():
        samples = parse_samples(server.client.get("/metrics").text)
        assert all(samples[key] >= value for key, value in previous_samples.items())
        previous_samples.update(item for item in samples.items() if item[0][0].endswith(COUNTER_SUFFIXES))
        return samples["requests_total", "200", "m", "predict", "1"], samples["workers",]

    def list_worker_pids():
        pids = list_child_pids(server.process.pid)
        return [pid for pid in pids if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    assert [predict_scale(server, "m") for _ in range(30)] == [2] * 30
    wait_until(lambda: scrape_request_count() == (30, 2))
    killed_pid = list_worker_pids()[0]
    os.kill(killed_pid, signal.SIGKILL)
    wait_until(lambda: killed_pid not in list_child_pids(server.process.pid))
    assert scrape_request_count()[0] == 30
    wait_until(lambda: scrape_request_count() == (30, 2))
    assert all(server.is_ready() for _ in range(10))
    assert [predict_scale(server, "m") for _ in range(30)] == [2] * 30
    wait_until(lambda: scrape_request_count() == (60, 2))
    parse_response(server.client.post("/v2/repository/models/m/unload"))
    parse_response(server.client.post("/v2/repository/models/m/load"))
    assert scrape_request_count() == (60, 2)
    assert previous_samples["batch_rows_sum", "m", "1"] == 60
