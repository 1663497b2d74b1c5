"""A real server process for tests and soak scripts, and a model whose outputs are easy to verify."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=60, description="the condition"):
    """Poll `condition` for up to `timeout` seconds, and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(0.02)
    return value


def build_linear_model(scale, width=4):
    """Return the tfjs files of the model y = scale * x, as a dict from name to bytes."""
    config = {"name": "dense", "units": width, "use_bias": False, "batch_input_shape": [None, width]}
    layers = [{"class_name": "Dense", "config": config}]
    weight = {"name": "dense/kernel", "shape": [width, width], "dtype": "float32"}
    model = {
        "format": "layers-model",
        "modelTopology": {
            "class_name": "Sequential",
            "config": {"name": "linear", "layers": layers},
            "keras_version": "tfjs-layers 4.22.0",
            "backend": "tensor_flow.js",
        },
        "weightsManifest": [{"paths": ["weights.bin"], "weights": [weight]}],
    }
    return {"model.json": json.dumps(model).encode(), "weights.bin": (np.eye(width) * scale).astype("<f4").tobytes()}


class ServerProcess:
    """`layerserve serve ARGS` on a free loopback port, with its store and log in `directory`."""

    def __init__(self, directory, *args, store=None, env=None, wait=True, preexec_fn=None, python=sys.executable):
        Path(directory).mkdir(parents=True, exist_ok=True)
        self.store = store or Path(directory) / "store"
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False, verify=False)
        self._log_path = Path(directory) / f"server-{self.port}.log"
        command = [python, "-m", "layerserve", "serve", "--store", self.store, "--port", self.port, *args]
        with self._log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                [str(argument) for argument in command],
                env={**os.environ, **(env or {})},
                stdout=log_file,
                stderr=log_file,
                process_group=0,
                preexec_fn=preexec_fn,
            )
        if wait:
            try:
                wait_until(self.is_ready, 120, "readiness")
            except BaseException:
                self.kill()
                raise

    def is_ready(self):
        assert self.process.poll() is None, f"the server exited:\n{self.read_log()}"
        try:
            return self.client.get("/v2/health/ready").status_code == 200
        except httpx.TransportError:
            return False

    def read_log(self):
        return self._log_path.read_text()

    def upload_model(self, name, files, headers=None, **query):
        """Upload `files`: the path of a model file or directory, or a dict from file name to bytes."""
        if isinstance(files, Path):
            paths = sorted(files.iterdir()) if files.is_dir() else [files]
            files = {path.name: path.read_bytes() for path in paths if path.is_file()}
        parts = [("files", item) for item in files.items()]
        return self.client.post(f"/v1/models/{name}", files=parts, params=query, headers=headers)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.client.close()
        self.process.terminate()
        try:
            return self.process.wait(40)
        finally:
            self.kill()

    def kill(self):
        """Send SIGKILL to the server's process group."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
