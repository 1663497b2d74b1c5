"""Swap versions under load. No request may fail, and each response must come from a single, current version."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.server import build_linear_model
from tests.soak import KeepAliveConnection, run_command_line

REQUEST_BODY = json.dumps({"instances": [[1, 1, 1, 1]] * 3}).encode()


def run_soak_test(server, swap_count=200, connection_count=32):
    """Upload `swap_count` versions while `connection_count` clients predict, and return the request statistics."""
    name = f"swapped-{time.time_ns()}"
    # Version n has the scale n, so each output value identifies the version that computed it.
    acknowledged_version = server.upload_model(name, build_linear_model(1)).json()["version"]
    stop_event = threading.Event()

    def send_requests_until_stopped():
        """Return the observed versions, the request count and the maximum latency in seconds."""
        observed_versions = set()
        request_count = 0
        max_latency_seconds = 0
        with contextlib.closing(KeepAliveConnection(server)) as connection:
            while not stop_event.is_set():
                min_version = acknowledged_version
                start_time = time.monotonic()
                status, response_body = connection.send_request("POST", f"/v1/models/{name}:predict", REQUEST_BODY)
                max_latency_seconds = max(max_latency_seconds, time.monotonic() - start_time)
                assert status == 200, response_body
                [observed_version] = {value for row in json.loads(response_body)["predictions"] for value in row}
                assert observed_version >= min_version
                observed_versions.add(observed_version)
                request_count += 1
        return observed_versions, request_count, max_latency_seconds

    with ThreadPoolExecutor(connection_count) as executor:
        futures = [executor.submit(send_requests_until_stopped) for _ in range(connection_count)]
        try:
            for version in range(2, swap_count + 2):
                response = server.upload_model(name, build_linear_model(version))
                assert response.json()["version"] == version, response.text
                acknowledged_version = version
        finally:
            stop_event.set()
    version_sets, request_counts, max_latencies = zip(*(future.result() for future in futures), strict=True)
    return {
        "swap_count": swap_count,
        "request_count": sum(request_counts),
        "observed_version_count": len(set().union(*version_sets)),
        "max_latency_milliseconds": round(max(max_latencies) * 1e3),
    }


if __name__ == "__main__":
    run_command_line(run_soak_test)
