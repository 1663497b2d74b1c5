"""Measures other request types: binary tensors, images, large requests, evaluate and a streamed CSV file."""

import io
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.contenders import create_parser
from benchmarks.models import HTTP_MODELS, build_missing_models, load_examples
from benchmarks.servers import (
    PostRequest,
    Server,
    build_json_request,
    format_header_options,
    format_model_arguments,
    start_layerserve,
)
from benchmarks.tables import format_duration, format_megabytes, format_rate, print_header, print_row
from benchmarks.timing import measure_median_seconds

WORKLOADS = ("rates", "latencies", "csv")
FEATURE_COUNT = 30  # of mlp
LARGE_ROW_COUNT = 10_000
CSV_QUERIES = {"predict": "target=label", "evaluate": "target=label&loss=binary_crossentropy&metrics=accuracy"}


def build_single_row_requests(server: Server) -> Iterator[tuple[str, PostRequest]]:
    for model_name in HTTP_MODELS:
        x, _ = load_examples(model_name)
        yield f"v2 binary, {model_name}", server.build_binary_request(model_name, x)
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    jpeg_file = io.BytesIO()
    Image.fromarray(noise).filter(ImageFilter.GaussianBlur(1)).save(jpeg_file, "JPEG", quality=90)
    path = "/v1/models/mobilenet:predict?scaling=-1..1&top_k=5"
    yield "640x480 JPEG, mobilenet, top 5", PostRequest(path, jpeg_file.getvalue(), {"Content-Type": "image/jpeg"})


def build_multi_row_requests() -> Iterator[tuple[str, PostRequest]]:
    x = np.random.default_rng(0).normal(size=(LARGE_ROW_COUNT, FEATURE_COUNT)).astype(np.float32)
    path = "/v1/models/mlp:predict"
    yield f"Predict {len(x):,} rows of JSON", build_json_request(path, {"instances": x.tolist()})
    npy_file = io.BytesIO()
    np.save(npy_file, x)
    yield f"Predict {len(x):,} rows of npy", PostRequest(path, npy_file.getvalue(), {})
    for row_count in (32, LARGE_ROW_COUNT):
        body = {
            "inputs": x[:row_count].tolist(),
            "targets": (x[:row_count, :1] > 0).astype(int).tolist(),
            "loss": "binary_crossentropy",
            "metrics": ["accuracy"],
        }
        yield f"Evaluate {row_count:,} rows of JSON", build_json_request("/v1/models/mlp:evaluate", body)


def report_rates(server: Server, seconds: int) -> None:
    print_header("Requests per second", "32 connections", "1 connection")
    for description, request in build_single_row_requests(server):
        server.send_request(request)
        rates = [server.measure_request_rate(request, connection_count, seconds) for connection_count in (32, 1)]
        print_row(description, *map(format_rate, rates))


def report_latencies(server: Server) -> None:
    print_header("One request to mlp", "Body", "Time")
    for description, request in build_multi_row_requests():
        seconds = measure_median_seconds(partial(server.send_request, request), sample_count=12)
        print_row(description, f"{len(request.body) / 1e6:.2f} MB", format_duration(seconds))


def stream_csv_file(server: Server, request_path: str, file_path: str) -> tuple[float, float]:
    """Upload the file with curl. Return the seconds taken, and the peak growth of the server's memory in bytes."""
    command = ["curl", "-sSf", "--noproxy", "*", "-X", "POST", "-T", file_path, "-o", os.devnull]
    command += [*format_header_options({"Content-Type": "text/csv"}), f"{server.client.base_url}{request_path}"]
    initial_bytes = peak_bytes = server.read_resident_bytes()
    start = time.perf_counter()
    with subprocess.Popen(command) as curl:
        while curl.poll() is None:
            time.sleep(0.1)
            peak_bytes = max(peak_bytes, server.read_resident_bytes())
    seconds = time.perf_counter() - start
    if curl.returncode:
        raise RuntimeError(f"POST {request_path}: curl exited with status {curl.returncode}")
    return seconds, peak_bytes - initial_bytes


def report_csv_streaming(server: Server, size_bytes: float) -> None:
    x = np.random.default_rng(0).normal(size=(LARGE_ROW_COUNT, FEATURE_COUNT))
    block = io.BytesIO()
    np.savetxt(block, np.column_stack([x, x[:, 0] > 0]), [*["%.6f"] * FEATURE_COUNT, "%d"], ",")
    block_count = max(1, round(size_bytes / block.tell()))
    with tempfile.NamedTemporaryFile() as file:
        file.write(",".join([*(f"x{index}" for index in range(FEATURE_COUNT)), "label\n"]).encode())
        file.writelines([block.getvalue()] * block_count)
        file.flush()
        print_header(f"{format_megabytes(file.tell())} of CSV, {block_count * len(x):,} rows", "Time", "Memory growth")
        for operation, query in CSV_QUERIES.items():
            seconds, growth_bytes = stream_csv_file(server, f"/v1/models/mlp:{operation}?{query}", file.name)
            print_row(operation, format_duration(seconds), format_megabytes(growth_bytes))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="default: all")
    parser.add_argument("--workers", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=2, help="the duration of each rate test; default: %(default)s")
    parser.add_argument("--csv-megabytes", type=int, default=1000, help="default: %(default)s")
    options = parser.parse_args()
    build_missing_models(*HTTP_MODELS)

    with start_layerserve(*format_model_arguments(*HTTP_MODELS), "--workers", options.workers) as server:
        if "rates" in options.workloads:
            report_rates(server, options.seconds)
        if "latencies" in options.workloads:
            report_latencies(server)
        if "csv" in options.workloads:
            report_csv_streaming(server, options.csv_megabytes * 1e6)


if __name__ == "__main__":
    main()
