"""Starts servers on loopback, builds requests for them, and generates load with wrk."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np

from benchmarks import REPOSITORY_ROOT
from benchmarks.contenders import THIS_CHECKOUT, Contender
from benchmarks.models import get_model_path

HOST = "127.0.0.1"
INFERENCE_KEY = "benchmark"
AUTH_HEADERS = {"Authorization": f"Bearer {INFERENCE_KEY}"}
JSON_HEADERS = {"Content-Type": "application/json"}
STARTUP_TIMEOUT_SECONDS = 180
SHUTDOWN_TIMEOUT_SECONDS = 2
POLL_INTERVAL_SECONDS = 0.02

_WRK_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open([[{body_path}]], "rb"):read("*a")
done = function(summary, latency)
  local errors = summary.errors
  print(string.format('{{"rate": %f, "failure_count": %d}}', summary.requests / summary.duration * 1e6,
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
"""


@dataclass(frozen=True)
class PostRequest:
    path: str
    body: bytes
    headers: Mapping[str, str]


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    port: int
    client: httpx.Client

    def send_request(self, request: PostRequest) -> httpx.Response:
        """Raise httpx.HTTPStatusError unless the request succeeds."""
        return self.client.post(request.path, content=request.body, headers=request.headers).raise_for_status()

    def wait_for_success(self, method: str, path: str, body: bytes | None = None) -> httpx.Response:
        """Repeat a request until it succeeds, for up to STARTUP_TIMEOUT_SECONDS, and return the response."""
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if self.process.poll() is not None:
                raise RuntimeError(f"server {self.process.args} exited with status {self.process.returncode}")
            with contextlib.suppress(httpx.TransportError):
                response = self.client.request(method, path, content=body)
                if response.is_success:
                    return response
            time.sleep(POLL_INTERVAL_SECONDS)
        raise TimeoutError(f"{method} {path} on port {self.port} did not succeed within {STARTUP_TIMEOUT_SECONDS} s")

    def measure_request_rate(
        self, request: PostRequest, connection_count: int, seconds: int, load_cores: Sequence[int] = ()
    ) -> float:
        """Send `request` with wrk and return the requests per second. Raise RuntimeError if any request fails.

        wrk is pinned to `load_cores`, with up to one thread for each. Without them, it has one thread on any core.
        """
        if shutil.which("wrk") is None:
            sys.exit("wrk is not on PATH; install it with the system's package manager")
        url = f"{self.client.base_url}{request.path}"
        with tempfile.TemporaryDirectory() as directory:
            body_path = Path(directory, "body")
            body_path.write_bytes(request.body)
            script_path = Path(directory, "post.lua")
            script_path.write_text(_WRK_SCRIPT.format(body_path=body_path))
            # wrk rounds the connection count down to a multiple of its thread count.
            thread_count = max(n for n in range(1, max(len(load_cores), 1) + 1) if connection_count % n == 0)
            command = ["taskset", "--cpu-list", ",".join(map(str, load_cores))] if load_cores else []
            command += ["wrk", f"-t{thread_count}", f"-c{connection_count}", f"-d{seconds}s"]
            command += ["--timeout", "20s", "-s", script_path]
            command += format_header_options(request.headers)
            report = json.loads(subprocess.check_output([*command, url]).splitlines()[-1])
        if report["failure_count"]:
            raise RuntimeError(f"{report['failure_count']} requests to {url} failed")
        return report["rate"]

    def read_resident_bytes(self) -> float:
        """Return layerserve's resident memory over all workers, from its metrics."""
        lines = self.client.get("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith("layerserve_resident_memory_bytes"))

    def build_binary_request(self, model_name: str, x: np.ndarray) -> PostRequest:
        """Return a v2 request that sends `x`, of float32 or uint8, and receives the output as binary tensors."""
        (input_metadata,) = self.client.get(f"/v2/models/{model_name}").json()["inputs"]
        tensor = {
            "name": input_metadata["name"],
            "datatype": {"float32": "FP32", "uint8": "UINT8"}[x.dtype.name],
            "shape": x.shape,
            "parameters": {"binary_data_size": x.nbytes},
        }
        json_header = encode_json({"inputs": [tensor], "parameters": {"binary_data_output": True}})
        headers = {"Inference-Header-Content-Length": str(len(json_header))}
        return PostRequest(f"/v2/models/{model_name}/infer", json_header + x.tobytes(), headers)


def encode_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def build_json_request(path: str, value: object) -> PostRequest:
    return PostRequest(path, encode_json(value), JSON_HEADERS)


def format_header_options(headers: Mapping[str, str]) -> list[str]:
    """Return `headers` and the inference key as command-line options of wrk or curl."""
    return [f"-H{name}: {value}" for name, value in {**AUTH_HEADERS, **headers}.items()]


def format_model_arguments(*model_names: str) -> list[str]:
    """Return the arguments of `layerserve serve` that serve these benchmark models under their names."""
    return [f"{name}={get_model_path(name)}" for name in model_names]


@contextlib.contextmanager
def start_server(contender: Contender, module_arguments: Sequence[object], **variables: str) -> Iterator[Server]:
    """Run `python -m MODULE_ARGUMENTS --port PORT` with extra environment `variables`. It may not be listening yet."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that SIGTERM also runs the cleanup below
    output = subprocess.DEVNULL if contender.is_peer else None
    process = subprocess.Popen(
        [str(argument) for argument in (contender.python, "-m", *module_arguments, "--port", port)],
        cwd=REPOSITORY_ROOT,
        env=contender.environment | variables,
        stdout=output,
        stderr=output,
        process_group=0,
    )
    try:
        with httpx.Client(
            base_url=f"http://{HOST}:{port}", headers=AUTH_HEADERS, timeout=600, trust_env=False
        ) as client:
            yield Server(process, port, client)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(SHUTDOWN_TIMEOUT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def start_layerserve(*arguments: object, contender: Contender = THIS_CHECKOUT, **variables: str) -> Iterator[Server]:
    """Run `layerserve serve ARGUMENTS` with an inference key and an empty store, and wait until it is ready."""
    with tempfile.TemporaryDirectory() as store_directory:
        command = ["layerserve", "serve", *arguments, "--host", HOST, "--store", store_directory]
        command += ["--inference-key", INFERENCE_KEY, "--log-level", "warning"]
        with start_server(contender, command, **variables) as server:
            server.wait_for_success("GET", "/v2/health/ready")
            yield server
