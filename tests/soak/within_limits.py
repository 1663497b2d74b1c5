"""Send input just within each default limit to a server with a 2 GB memory limit. Every request must succeed."""

import contextlib
import io
import json
import re
import time

import numpy as np
from PIL import Image

from tests.server import build_linear_model
from tests.soak import (
    KeepAliveConnection,
    build_sequential_model,
    get_peak_resident_bytes,
    limit_memory,
    reset_peak_resident_bytes,
    run_command_line,
)

LIMIT_FRACTION = 0.97
FLOAT32_BYTES = 4


def run_soak_test(server):
    """Return the duration and the server's peak resident memory for each request, by case name."""
    results = {}

    def measure_request(case_name, send_function, *arguments):
        reset_peak_resident_bytes(server.process.pid)
        start_time = time.monotonic()
        status, response_body = send_function(*arguments)
        assert status == 200, (case_name, status, response_body[:300])
        results[case_name] = {
            "duration_seconds": round(time.monotonic() - start_time, 1),
            "peak_megabytes": get_peak_resident_bytes(server.process.pid) // 10**6,
        }

    with contextlib.closing(KeepAliveConnection(server)) as connection:

        def measure_post(case_name, path, body, content_type="application/json"):
            measure_request(case_name, connection.send_request, "POST", path, body, content_type)

        body_bytes = int(LIMIT_FRACTION * _query_body_limit(server, "/v1/models/digits:predict"))
        assert connection.upload_model("narrow", build_linear_model(1, 4))[0] == 200
        instances = _build_json_array(b"[0.5,0.5,0.5,0.5]", body_bytes)
        measure_post("JSON predict", "/v1/models/narrow:predict", b'{"instances":%b}' % instances)
        rows = _build_json_array(b"[0,0,0,0]", body_bytes // 2)
        evaluate_body = b'{"loss":"mse","inputs":%b,"targets":%b}' % (rows, rows)
        measure_post("JSON evaluate", "/v1/models/narrow:evaluate", evaluate_body)
        np.save(npy_file := io.BytesIO(), np.ones((body_bytes // (4 * FLOAT32_BYTES), 4), "float32"))
        measure_post("npy predict", "/v1/models/narrow:predict", npy_file.getvalue(), "application/x-npy")
        Image.new("RGB", (8000, 8000)).save(png_file := io.BytesIO(), "png")
        measure_post("image predict", "/v1/models/digits:predict?scaling=0..255", png_file.getvalue(), "image/png")

        width = int((LIMIT_FRACTION * _query_body_limit(server, "/v1/models/m") / FLOAT32_BYTES) ** 0.5)
        for case_name in ("large model upload", "large model second version upload"):
            measure_request(case_name, connection.upload_model, "wide", build_linear_model(2, width))
        measure_post("large model predict", "/v1/models/wide:predict", json.dumps({"instances": [[1] * width]}))
        assert connection.send_request("DELETE", "/v1/models/wide")[0] == 200

        # The workspace holds two float32 images: the input and the output of Softmax.
        workspace_limit = _parse_limit(connection.upload_model("upsampling", _build_upsampling_model(20_000))[1])
        image_size = int((LIMIT_FRACTION * workspace_limit / (2 * FLOAT32_BYTES)) ** 0.5)
        measure_request("activations", connection.upload_model, "upsampling", _build_upsampling_model(image_size))
    return results


def _build_upsampling_model(image_size):
    return build_sequential_model(
        [1, 1, 1],
        ("UpSampling2D", {"size": [image_size, image_size]}),
        ("Softmax", {"axis": 1}),
        ("GlobalMaxPooling2D", {}),
    )


def _build_json_array(item, total_bytes):
    """Return a JSON array of about `total_bytes` bytes that repeats the serialized `item`."""
    return b"[%b]" % b",".join([item] * (total_bytes // (len(item) + 1)))


def _query_body_limit(server, path):
    """Return the maximum body size of POST `path` in bytes, from the error for an excessive Content-Length."""
    with contextlib.closing(KeepAliveConnection(server)) as connection:
        return _parse_limit(connection.send_request("POST", path, b"", content_length=10**12)[1])


def _parse_limit(error_body):
    """Return the limit in an error response, which is the last number with thousands separators in its message."""
    message = json.loads(error_body)["error"]
    return int(re.findall(r"\d{1,3}(?:,\d{3})+", message)[-1].replace(",", ""))


if __name__ == "__main__":
    run_command_line(run_soak_test, preexec_fn=limit_memory)
