"""Utilities for the soak tests, which run against a server process on loopback. README.md describes each test."""

import argparse
import http.client
import inspect
import json
import re
import resource
import signal
import tempfile
from pathlib import Path

from tests.server import ServerProcess

MEMORY_LIMIT_BYTES = 2 * 10**9
MULTIPART_BOUNDARY = "b0undary"


class KeepAliveConnection:
    """A persistent HTTP connection to `server` that uses a fraction of the CPU time of httpx.

    Attributes:
        response_headers: The headers of the last response.
    """

    def __init__(self, server):
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)
        self.response_headers = None

    def send_request(self, *args, **kwargs):
        """Return the status code and body of the response to `start_request`."""
        response = self.start_request(*args, **kwargs)
        return response.status, response.read()

    def start_request(
        self, method, path, body=None, content_type="application/json", content_length=None, content_encoding=None
    ):
        """Return the response, with its body unread. `content_length` overrides the length of `body`."""
        headers = {"content-type": content_type, "content-length": content_length, "content-encoding": content_encoding}
        self._connection.request(method, path, body, {name: value for name, value in headers.items() if value})
        response = self._connection.getresponse()
        self.response_headers = response.headers
        return response

    def upload_model(self, name, files, query=""):
        """Upload `files`, a dict from file name to bytes. Return the status code and body of the response."""
        part_header = f'--{MULTIPART_BOUNDARY}\r\nContent-Disposition: form-data; name="files"; filename="{{}}"\r\n\r\n'
        parts = [part_header.format(file_name).encode() + content + b"\r\n" for file_name, content in files.items()]
        body = b"".join([*parts, f"--{MULTIPART_BOUNDARY}--\r\n".encode()])
        content_type = f"multipart/form-data; boundary={MULTIPART_BOUNDARY}"
        return self.send_request("POST", f"/v1/models/{name}{query}", body, content_type)

    def close(self):
        self._connection.close()


def limit_memory():
    """Limit the data segment of the calling process to MEMORY_LIMIT_BYTES. Pass it as a server's `preexec_fn`."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))


def get_resident_bytes(pid):
    return _read_status_bytes(pid, "VmRSS")


def get_peak_resident_bytes(pid):
    return _read_status_bytes(pid, "VmHWM")


def get_tree_proportional_bytes(pid):
    """Return the summed PSS of `pid` and its descendants, in which a shared page counts once."""
    try:
        children = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        match = re.search(r"Pss:\s*(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text())
    except OSError:  # the process or one of its threads has exited
        return 0
    return (int(match[1]) * 1024 if match else 0) + sum(map(get_tree_proportional_bytes, " ".join(children).split()))


def reset_peak_resident_bytes(pid):
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # 5 resets VmHWM; see proc(5).


def _read_status_bytes(pid, field_name):
    match = re.search(rf"{field_name}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024


def build_sequential_model(input_shape, *layers):
    """Return the files of a tfjs model without weights. Each of `layers` is a (class name, config) pair."""
    entries = [
        {"class_name": class_name, "config": {"name": f"l{index}", **config}}
        for index, (class_name, config) in enumerate(layers)
    ]
    entries[0]["config"]["batch_input_shape"] = [None, *input_shape]
    topology = {"class_name": "Sequential", "config": {"layers": entries}}
    return {"model.json": json.dumps({"modelTopology": topology}).encode()}


def run_command_line(soak_test, **server_options):
    """Call the function `soak_test` with the command-line options, and print its result as JSON.

    The first parameter of `soak_test` is either `server`, which receives a new ServerProcess created with
    `server_options`, or `directory`, which receives a temporary directory. Each other parameter is an integer option.
    """
    parser = argparse.ArgumentParser(description=inspect.getmodule(soak_test).__doc__)
    first_parameter, *option_parameters = inspect.signature(soak_test).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in option_parameters}
    needs_server = first_parameter.name == "server"
    if needs_server:
        defaults["worker_count"] = 1
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default, help="default: %(default)s")
    options = vars(parser.parse_args())

    # Raise KeyboardInterrupt on SIGTERM, so that the context managers stop the server.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as directory:
        if needs_server:
            with ServerProcess(directory, "--workers", options.pop("worker_count"), **server_options) as server:
                results = soak_test(server, **options)
        else:
            results = soak_test(Path(directory), **options)
    print(json.dumps(results, indent=1))
