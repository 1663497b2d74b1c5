"""Replicas over one store: on a shared volume, in S3 (MinIO, which the test starts) and under Ray Serve."""

import contextlib
import os
import secrets
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.server import ServerProcess, build_linear_model, find_free_port, wait_until
from tests.serving.calls import (
    GATE_DATA,
    LONG_FIT_BODY,
    SGD_OPTIMIZER,
    assert_error_response,
    get_job,
    get_model_details,
    list_child_pids,
    parse_response,
    predict_scale,
    run_process,
    wait_for_job,
)

pytestmark = pytest.mark.external


def check_replicas_converge(start_server, **options):
    first, second = replicas = [start_server("--poll-interval", 0.1, **options) for _ in range(2)]

    def upload_version(index):
        return parse_response(replicas[index % 2].upload_model("m", build_linear_model(index)))["version"]

    with ThreadPoolExecutor(8) as executor:
        numbers = list(executor.map(upload_version, range(8)))
    assert sorted(numbers) == list(range(1, 9))
    for replica in replicas:
        assert [predict_scale(replica, f"m/versions/{number}") for number in numbers] == list(range(8))
        wait_until(lambda replica=replica: predict_scale(replica, "m") == numbers.index(8))

    parse_response(first.client.put("/v1/models/m/labels/stable", json={"version": numbers[3]}))
    assert predict_scale(second, "m/labels/stable") == 3  # an unknown label triggers a refresh
    parse_response(second.client.post(f"/v1/models/m/versions/{numbers[3]}:promote"))
    wait_until(lambda: predict_scale(first, "m") == 3)
    parse_response(first.client.put("/v1/models/m/gate", json=GATE_DATA | {"rules": ["loss <= serving"]}))
    assert_error_response(second.upload_model("m", build_linear_model(9)), 409, "quality gate")
    accepted = parse_response(first.client.post("/v1/models/m:fit", json=LONG_FIT_BODY), 202)
    assert get_job(second, accepted)["state"] == "running"
    assert parse_response(second.client.delete(f"/v1/jobs/{accepted['job']}"))["state"] == "stopped"
    response = first.client.post("/v1/models/m:fit", json=GATE_DATA | {"optimizer": SGD_OPTIMIZER})
    fit_job = wait_for_job(second, parse_response(response, 202))
    parse_response(first.client.delete(f"/v1/models/m/versions/{numbers[0]}"))
    wait_until(lambda: predict_scale(second, f"m/versions/{numbers[0]}") == 404)

    first.kill()
    third = start_server("--poll-interval", 0.1, **options)
    models = ("m", "m/labels/stable", f"m/versions/{fit_job['version']}")
    assert [predict_scale(third, model) for model in models] == [3, 3, 2]
    assert get_model_details(third, "m")["labels"] == get_model_details(second, "m")["labels"]
    return second


def test_replicas_on_shared_volume_converge(start_server):
    check_replicas_converge(start_server)


def test_replicas_on_s3_converge_and_serve_during_outage(start_server, minio, tmp_path):
    replica = check_replicas_converge(start_server, **minio.options)
    bundles = list((tmp_path / "minio/bucket/layerserve/models/m").glob("2*"))
    assert len(bundles) == 8 + 1  # the versions and the gate's data
    assert predict_scale(replica, "m") == 3
    minio.process.kill()
    error = assert_error_response(replica.upload_model("m", build_linear_model(1)), 503, "object storage")
    assert "127.0.0.1" not in error
    assert predict_scale(replica, "m") == 3


# Two nodes with capacity for one replica each.
RAY_CLUSTER_SCRIPT = """
import signal, sys, ray
from ray import serve
from ray.cluster_utils import Cluster
from layerserve.api.ray_serve import build

port, store = sys.argv[1:]
cluster = Cluster()
cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1")
ray.init(cluster.address)
assert len(ray.nodes()) == 2
serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": int(port)})
serve.run(build({"store": store, "min_replicas": "2", "max_replicas": "2", "poll_interval": "0.1"}))
print("deployed", flush=True)
signal.pause()
"""


@pytest.fixture
def ray_cluster(tmp_path, offline_env):
    env = offline_env | {"LAYERSERVE_API_KEY": "key", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    port = find_free_port()
    log_path = tmp_path / "ray.log"
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,  # a short path, for Ray's sockets
        run_process(
            [sys.executable, "-c", RAY_CLUSTER_SCRIPT, port, tmp_path / "store"],
            env | {"RAY_TMPDIR": directory},
            log_path,
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        wait_until(lambda: process.poll() is not None or "deployed" in log_path.read_text().splitlines(), 300)
        assert process.poll() is None, "the cluster did not start"
        client.headers["authorization"] = "Bearer key"
        yield SimpleNamespace(client=client, pid=process.pid)


def list_replica_pids(pid):
    with contextlib.suppress(OSError):  # a process can exit during the traversal
        if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"ray::ServeReplica"):
            return [pid]
        return [replica_pid for child_pid in list_child_pids(pid) for replica_pid in list_replica_pids(child_pid)]
    return []


def test_ray_replica_kill_preserves_models_and_traffic(ray_cluster):
    cluster = ray_cluster
    [surviving_pid, killed_pid] = list_replica_pids(cluster.pid)
    response = ServerProcess.upload_model(
        cluster, "m", build_linear_model(2), headers={"authorization": "Bearer other"}
    )
    assert_error_response(response, 401)
    parse_response(ServerProcess.upload_model(cluster, "m", build_linear_model(2)))
    parse_response(cluster.client.put("/v1/models/m/labels/stable", json={"version": 1}))
    results = []
    stop_event = threading.Event()

    def send_requests():
        while not stop_event.wait(0.01):
            results.append(predict_scale(cluster, "m/labels/stable"))

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(send_requests)
        try:
            wait_until(lambda: len(results) > 20)
            os.kill(killed_pid, signal.SIGKILL)
            wait_until(lambda: set(list_replica_pids(cluster.pid)) - {surviving_pid, killed_pid}, 120, "a new replica")
            result_count = len(results)
            wait_until(lambda: len(results) > result_count + 50)
        finally:
            stop_event.set()
    future.result()
    assert sum(result != 2 for result in results) <= 1  # the request in progress on the killed replica
    assert parse_response(ServerProcess.upload_model(cluster, "m", build_linear_model(3)))["version"] == 2
