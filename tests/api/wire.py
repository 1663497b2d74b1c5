"""Assertions, request builders and a raw socket client for the tests of the HTTP API."""

import http.client
import json
import socket

import numpy as np
from prometheus_client.parser import text_string_to_metric_families


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def assert_error_response(response, status_code=400):
    """Assert that `response` is a JSON error with `status_code`, and return its message."""
    assert (response.status_code, response.headers["content-type"]) == (status_code, "application/json"), response.text
    return response.json()["error"]


def get_metric_value(server, name, headers=None, **labels):
    """Return the sum of the samples of metric `name` that have all of `labels`."""
    families = text_string_to_metric_families(server.client.get("/metrics", headers=headers).text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"layerserve_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def build_slow_model(step_count):
    """Return a load request for initialize=true. Each row has 4 values and takes `step_count` LSTM steps."""
    layers = [
        {"class_name": "RepeatVector", "config": {"name": "repeat", "n": step_count, "batch_input_shape": [None, 4]}},
        {"class_name": "LSTM", "config": {"name": "lstm", "units": 128}},
        {"class_name": "Dense", "config": {"name": "score", "units": 1}},
    ]
    return {"modelTopology": {"class_name": "Sequential", "config": {"name": "slow", "layers": layers}}}


def build_raw_request(path, body, *headers, chunk_size=None, trailers=b""):
    """Return the bytes of a POST request. With `chunk_size`, its body has the chunked transfer coding."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    framing = f"Content-Length: {len(body)}"
    if chunk_size:
        framing = "Transfer-Encoding: chunked"
        chunks = [body[offset : offset + chunk_size] for offset in range(0, len(body), chunk_size)]
        body = b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\n%b\r\n" % trailers
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", framing, *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


class RawClient:
    """A TCP connection on which a test controls the exact bytes and how they are segmented."""

    def __init__(self, server, host="127.0.0.1"):
        self.socket = socket.create_connection((host, server.port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = self.socket.sendall
        self._file = self.socket.makefile("rb")

    def read_raw_response(self):
        """Return the status code, the headers and the body, without its transfer coding."""
        version, status_code, _ = self._file.readline().split(b" ", 2)
        assert version == b"HTTP/1.1"
        headers = http.client.parse_headers(self._file)
        if "transfer-encoding" not in headers:
            return int(status_code), headers, self._file.read(int(headers.get("content-length", 0)))
        chunks = []
        while size := int(self._file.readline(), 16):
            chunks.append(self._file.read(size + 2)[:size])
        assert self._file.readline() == b"\r\n"
        return int(status_code), headers, b"".join(chunks)

    def read_response(self):
        """Return the status code, the headers and the parsed JSON. Store any bytes after the JSON in `binary_data`."""
        status_code, headers, body = self.read_raw_response()
        json_bytes = int(headers.get("inference-header-content-length", len(body)))
        self.binary_data = body[json_bytes:]
        return status_code, headers, json.loads(body[:json_bytes])

    def is_closed(self):
        return self._file.read(1) == b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()
