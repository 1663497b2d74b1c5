"""Run every kind of heavy client at once against a server with a 1 GB memory limit. Linux only."""

import contextlib
import multiprocessing
import os
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from tests.soak import KeepAliveConnection, get_resident_bytes, get_tree_proportional_bytes, run_command_line
from tests.soak.mixed_clients import CLIENT_GROUPS, upload_models

MEMORY_LIMIT_BYTES = 10**9
MAX_GROWTH_FACTOR = 1.2
RETRYABLE_STATUSES = (429, 503, 504)
RETRY_DELAY_SECONDS = 1
SETTLE_SECONDS = 10  # for the server to release its idle workspaces and trim its heap
MAX_RECOVERY_SECONDS = 70  # plans expire after 60 s
HEALTH_INTERVAL_SECONDS = 0.05
MEMORY_INTERVAL_SECONDS = 0.2


def limit_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))


def run_soak_test(server, duration_seconds=600, max_health_milliseconds=100, seed=0):
    """Return the status counts of each client function, the health check latencies, and the memory sizes."""
    pid = server.process.pid
    upload_models(server)
    warm_up_groups = [dict.fromkeys(group, 1) for group in CLIENT_GROUPS]
    _run_client_groups(server, warm_up_groups, 0, seed)
    time.sleep(SETTLE_SECONDS)
    warm_bytes = get_resident_bytes(pid)

    status_counts, health_seconds, peak_bytes = _run_client_groups(server, CLIENT_GROUPS, duration_seconds, seed + 1)
    end_time = time.monotonic()
    while (final_bytes := get_resident_bytes(pid)) >= MAX_GROWTH_FACTOR * warm_bytes:
        if time.monotonic() - end_time > MAX_RECOVERY_SECONDS:
            break
        time.sleep(1)
    results = {
        "status_counts": status_counts,
        "health_milliseconds": {
            name: round(1e3 * float(np.percentile(health_seconds, percentile)), 1)
            for name, percentile in (("median", 50), ("p99", 99), ("max", 100))
        },
        "warm_megabytes": warm_bytes // 10**6,
        "peak_tree_pss_megabytes": peak_bytes // 10**6,
        "recovery_seconds": round(time.monotonic() - end_time),
        "final_megabytes": final_bytes // 10**6,
    }
    assert server.is_ready(), results
    assert "Traceback" not in server.read_log(), server.read_log()
    assert all({200} <= counts.keys() <= {200, *RETRYABLE_STATUSES} for counts in status_counts.values()), results
    assert peak_bytes < MEMORY_LIMIT_BYTES, results
    assert final_bytes < MAX_GROWTH_FACTOR * warm_bytes, results
    assert 1e3 * max(health_seconds) < max_health_milliseconds, results
    return results


def _run_client_groups(server, groups, duration_seconds, seed):
    """Run each group in its own process. Return the status counts, the health check latencies and the peak PSS."""
    end_time = time.monotonic() + duration_seconds
    address = SimpleNamespace(port=server.port)
    with (
        ProcessPoolExecutor(len(groups), multiprocessing.get_context("spawn")) as processes,
        ThreadPoolExecutor(1) as threads,
    ):
        futures = [
            processes.submit(_run_client_group, address, group, end_time, (seed, index))
            for index, group in enumerate(groups)
        ]

        def sample_until_done(measure, interval_seconds):
            samples = []
            while not all(future.done() for future in futures):
                samples.append(measure())
                time.sleep(interval_seconds)
            return samples

        def measure_health_seconds():
            start_time = time.monotonic()
            with contextlib.closing(KeepAliveConnection(server)) as connection:
                assert connection.send_request("GET", "/v2/health/ready")[0] == 200
            return time.monotonic() - start_time

        memory_samples = threads.submit(
            sample_until_done, lambda: get_tree_proportional_bytes(server.process.pid), MEMORY_INTERVAL_SECONDS
        )
        health_seconds = sample_until_done(measure_health_seconds, HEALTH_INTERVAL_SECONDS)
    status_counts = {name: counts for future in futures for name, counts in future.result().items()}
    return status_counts, health_seconds, max(memory_samples.result())


def _run_client_group(server, group, end_time, seed):
    """Repeat each client function until `end_time`, and at least once. Return the status counts by function name."""
    # The clients stand for other machines, so they never preempt the server.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    functions = [function for function, thread_count in group.items() for _ in range(thread_count)]

    def run_client(index):
        rng = np.random.default_rng([*seed, index])
        statuses = []
        while not statuses or time.monotonic() < end_time:
            with contextlib.closing(KeepAliveConnection(server)) as connection:
                statuses.append(functions[index](server, connection, rng))
            if statuses[-1] != 200:
                time.sleep(RETRY_DELAY_SECONDS)
        return statuses

    status_counts = {function.__name__: Counter() for function in group}
    with ThreadPoolExecutor(len(functions)) as threads:
        for function, statuses in zip(functions, threads.map(run_client, range(len(functions))), strict=True):
            status_counts[function.__name__].update(statuses)
    return status_counts


if __name__ == "__main__":
    run_command_line(run_soak_test, preexec_fn=limit_memory)
