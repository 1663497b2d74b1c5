"""Several workers that share one store, and graceful shutdown."""

import json
import socket
import time

import pytest

from tests.server import ServerProcess, build_linear_model, wait_until
from tests.serving.calls import LONG_FIT_BODY, PREDICT_BODY, get_job, parse_response, wait_for_job
from tests.soak import KeepAliveConnection, version_swaps


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("workers"), "--workers", 2, "--poll-interval", 3600) as server_process:
        yield server_process


@pytest.fixture(scope="module")
def connections(server):
    """One connection to each worker. The prefix of a request id identifies the worker."""
    connections_by_worker = {}

    def try_connect_to_both_workers():
        connection = KeepAliveConnection(server)
        connection.send_request("GET", "/v1/models")
        worker_id = connection.response_headers["x-request-id"].partition("-")[0]
        if connections_by_worker.setdefault(worker_id, connection) is not connection:
            connection.close()
        return len(connections_by_worker) == 2

    wait_until(lambda: server.read_log().count("ready after") == 2)
    wait_until(try_connect_to_both_workers)
    return list(connections_by_worker.values())


def predict_scale(connection, model):
    status, body = connection.send_request("POST", f"/v1/models/{model}:predict", json.dumps(PREDICT_BODY))
    return json.loads(body)["predictions"][0][0] if status == 200 else status


def test_commit_in_one_worker_is_immediately_visible_in_other(connections):
    first, second = connections
    for version in range(1, 5):
        assert first.upload_model("shared", build_linear_model(version))[0] == 200
        details = json.loads(second.send_request("GET", "/v1/models/shared/versions")[1])
        assert details["versions"][0]["in_memory"]  # preloaded before the commit
        assert first.send_request("PUT", "/v1/models/shared/labels/l", json.dumps({"version": version}))[0] == 200
        assert (
            predict_scale(second, "shared")
            == predict_scale(second, "shared/labels/l")
            == predict_scale(first, "shared")
            == version
        )
        first, second = second, first
    assert first.send_request("POST", "/v1/models/shared/versions/2:promote")[0] == 200
    assert predict_scale(second, "shared") == 2
    assert first.send_request("DELETE", "/v1/models/shared")[0] == 200
    assert predict_scale(second, "shared") == 404

    assert first.upload_model("trained", build_linear_model(2))[0] == 200
    _, body = first.send_request("POST", "/v1/models/trained:fit", json.dumps(LONG_FIT_BODY))
    url = f"/v1/jobs/{json.loads(body)['job']}"
    assert json.loads(second.send_request("GET", url)[1])["state"] == "running"
    assert json.loads(second.send_request("DELETE", url)[1])["state"] == "stopped"


def test_version_swaps_under_load_fail_no_request(server):
    assert version_swaps.run_soak_test(server, swap_count=4)["observed_version_count"] > 1


def test_sigterm_finishes_active_requests_and_stops_jobs(server, start_server):
    parse_response(server.upload_model("drained", build_linear_model(2)))
    accepted = parse_response(server.client.post("/v1/models/drained:fit", json=LONG_FIT_BODY), 202)
    body = json.dumps(PREDICT_BODY).encode()
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as slow_connection:
        head = "POST /v1/models/drained:predict HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
        slow_connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        assert b" 100 " in slow_connection.recv(1000)
        assert get_job(server, accepted)["state"] == "running"
        server.process.terminate()
        time.sleep(0.8)  # the supervisor checks for signals every 0.5 s
        slow_connection.sendall(body)
        assert b"[[2" in slow_connection.makefile("rb").read()
    assert server.process.wait(30) == 0
    assert not list(server.store.glob("work/*"))
    finished_job = wait_for_job(start_server(store=server.store), accepted)
    assert (finished_job["state"], finished_job["version"]) == ("stopped", None)
    assert "shut down" in finished_job["error"]
