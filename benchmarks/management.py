"""Times the management calls over HTTP, the equivalent work in Python, and the effect of a fit job on predictions."""

import json
import os
import tempfile
import time
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import httpx
import numpy as np

import layerserve
from benchmarks.contenders import add_models_option, create_parser
from benchmarks.models import build_missing_models, get_model_path
from benchmarks.servers import AUTH_HEADERS, HOST, PostRequest, build_json_request, start_layerserve
from benchmarks.tables import format_duration, print_header, print_row
from benchmarks.timing import measure_median_seconds

SAMPLE_COUNT = 3
PREDICTION_COUNT = 1000
LINEAR_MODEL_WIDTH = 512


class ManagementClient(HTTPConnection):
    """A keep-alive connection. It uses a fraction of httpx's CPU time, which would otherwise distort the results."""

    def __init__(self, port: int) -> None:
        super().__init__(HOST, port, timeout=300)

    def send_get(self, path: str) -> bytes:
        self.request("GET", path, headers=AUTH_HEADERS)
        return self._read_response(path)

    def send_post(self, request: PostRequest) -> bytes:
        self.request("POST", request.path, request.body, {**AUTH_HEADERS, **request.headers})
        return self._read_response(request.path)

    def _read_response(self, path: str) -> bytes:
        response = self.getresponse()
        body = response.read()
        if response.status >= 300:
            raise RuntimeError(f"{path}: expected a 2xx status, got {response.status}: {body.decode()}")
        return body


def build_upload_request(model_name: str, files: dict[str, bytes]) -> PostRequest:
    request = httpx.Request("POST", f"/v1/models/{model_name}", files=[("files", item) for item in files.items()])
    return PostRequest(request.url.path, request.read(), {"Content-Type": request.headers["Content-Type"]})


def write_and_flush_file(content: bytes) -> None:
    with tempfile.TemporaryFile() as file:  # on the same file system as the server's store
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def report_model_operations(client: ManagementClient, path: Path) -> None:
    content = path.read_bytes()
    edit_request = build_json_request("/v1/models/uploaded:edit", {"edits": [{"op": "pop"}]})
    operations = {
        "Load in Python": lambda: layerserve.load(path).warm(),
        "Write and flush the file": partial(write_and_flush_file, content),
        "Upload": partial(client.send_post, build_upload_request("uploaded", {path.name: content})),
        "Edit": partial(client.send_post, edit_request),
        "Export": partial(client.send_get, "/v1/models/uploaded/model.keras"),
    }
    print_header(f"{path.stem} ({len(content) / 1e6:.2f} MB)", "Time")
    for description, operation in operations.items():
        print_row(description, format_duration(measure_median_seconds(operation, SAMPLE_COUNT)))


def report_fit_overhead(client: ManagementClient) -> None:
    """Measure a job's fixed cost with a minimal fit, and its effect on predictions with a long one."""
    dense_config = {"units": LINEAR_MODEL_WIDTH, "use_bias": False, "input_shape": [LINEAR_MODEL_WIDTH]}
    topology = {"class_name": "Sequential", "config": {"layers": [{"class_name": "Dense", "config": dense_config}]}}
    client.send_post(build_upload_request("linear", layerserve.Model.from_config(topology).export("tfjs")))
    rows = np.ones((64, LINEAR_MODEL_WIDTH)).tolist()
    predict_request = build_json_request("/v1/models/linear:predict", {"inputs": rows[:1]})

    def start_fit(epoch_count: int) -> str:
        body = {"inputs": rows, "targets": rows, "loss": "mse", "optimizer": "sgd", "epochs": epoch_count}
        return json.loads(client.send_post(build_json_request("/v1/models/linear:fit", body)))["job"]

    def wait_for_job(job_id: str, *, until_first_epoch: bool = False) -> None:
        while (job := json.loads(client.send_get(f"/v1/jobs/{job_id}")))["state"] == "running":
            if until_first_epoch and job["history"]:
                return
            time.sleep(0.01)
        if job["state"] != "succeeded":
            raise RuntimeError(f'job {job_id}: expected state "succeeded", got "{job["state"]}": {job["error"]}')

    def send_predictions() -> None:
        for _ in range(PREDICTION_COUNT):
            client.send_post(predict_request)

    print_header("Fit jobs", "Time")
    fit_seconds = measure_median_seconds(lambda: wait_for_job(start_fit(epoch_count=1)), SAMPLE_COUNT)
    print_row("A minimal fit", format_duration(fit_seconds))
    idle_seconds = measure_median_seconds(send_predictions, SAMPLE_COUNT)
    print_row(f"{PREDICTION_COUNT:,} predictions", format_duration(idle_seconds))
    wait_for_job(start_fit(epoch_count=100_000), until_first_epoch=True)
    busy_seconds = measure_median_seconds(send_predictions, SAMPLE_COUNT)
    print_row(f"{PREDICTION_COUNT:,} predictions during a fit", format_duration(busy_seconds))


def main() -> None:
    parser = create_parser(__doc__)
    add_models_option(parser, ("mlp", "resnet50"))
    options = parser.parse_args()
    build_missing_models(*options.models)

    with start_layerserve() as server:
        # Each report has its own connection, because the server would close one that idles during the work in Python.
        for model_name in options.models:
            with closing(ManagementClient(server.port)) as client:
                report_model_operations(client, get_model_path(model_name))
        with closing(ManagementClient(server.port)) as client:
            report_fit_overhead(client)


if __name__ == "__main__":
    main()
