"""Load and delete models, then predict. Resident memory must grow by less than 5% after warm-up. Linux only."""

import contextlib
import json
import socket
import time

from tests.fixtures import FixtureCase, get_fixture_case
from tests.server import build_linear_model
from tests.soak import KeepAliveConnection, get_resident_bytes, run_command_line

CASE_NAMES = ("tfjs-mlp", "keras3-cnn", "keras2-masked-bilstm", "keras2-two-inputs")
CONNECTION_COUNT = 50
LARGE_MODEL_WIDTH = 1024  # 4 MB of weights, so that a leak of weights is measurable.
MAX_GROWTH_FACTOR = 1.05
RELEASE_DELAY_SECONDS = 0.5  # The server returns memory to the system shortly after an unload.


def run_soak_test(server, cycle_count=500, request_count=1_000_000):
    """Run `cycle_count` upload-predict-delete cycles and `request_count` predictions. Return the resident sizes."""
    connection = KeepAliveConnection(server)
    models = [_load_files_and_request(get_fixture_case(name)) for name in CASE_NAMES]
    models.append((build_linear_model(2, LARGE_MODEL_WIDTH), json.dumps({"inputs": [[1] * LARGE_MODEL_WIDTH]})))
    assert connection.upload_model("persistent", build_linear_model(2))[0] == 200

    def run_cycles(cycle_indices):
        for cycle_index in cycle_indices:
            files, request_body = models[cycle_index % len(models)]
            name = f"temporary-{cycle_index}"
            assert connection.upload_model(name, files)[0] == 200
            assert connection.send_request("POST", f"/v1/models/{name}:predict", request_body)[0] == 200
            assert connection.send_request("DELETE", f"/v1/models/{name}")[0] == 200

    def measure_resident_bytes():
        time.sleep(RELEASE_DELAY_SECONDS)
        return get_resident_bytes(server.process.pid)

    with contextlib.closing(connection):
        run_cycles(range(-2 * len(models), 0))
        _send_predict_requests(server, 1000)
        baseline_bytes = measure_resident_bytes()
        run_cycles(range(cycle_count))
    bytes_after_cycles = measure_resident_bytes()
    _send_predict_requests(server, request_count)
    bytes_after_requests = measure_resident_bytes()
    results = {
        "megabytes_after_warm_up": round(baseline_bytes / 1e6, 1),
        "megabytes_after_cycles": round(bytes_after_cycles / 1e6, 1),
        "megabytes_after_requests": round(bytes_after_requests / 1e6, 1),
    }
    assert max(bytes_after_cycles, bytes_after_requests) < MAX_GROWTH_FACTOR * baseline_bytes, results
    return results


def _load_files_and_request(case: FixtureCase):
    """Return the model files of `case`, and the body of a predict request with its inputs."""
    inputs = [array.tolist() for array in case.inputs]
    request = {"inputs": dict(zip(case.metadata["inputs"], inputs, strict=True)) if len(inputs) > 1 else inputs[0]}
    return {name: path.read_bytes() for name, path in case.files.items()}, json.dumps(request)


def _send_predict_requests(server, request_count):
    """Send `request_count` requests over raw sockets. An HTTP client would need many minutes for a million."""
    body = b'{"instances":[[1,2,3,4]]}'
    head = b"POST /v1/models/persistent:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port))) for _ in range(CONNECTION_COUNT)
        ]
        for _ in range(request_count // CONNECTION_COUNT):
            for connection in connections:
                connection.sendall(head + body)
            for connection in connections:
                response = b""
                while not response.endswith(b"]]}"):
                    chunk = connection.recv(4096)
                    response += chunk
                    assert chunk and b'"error"' not in response, response


if __name__ == "__main__":
    run_command_line(run_soak_test)
