"""Compares kinds of one-row requests with the simplest one, plain v1 JSON to mlp, on one worker.

The CPU time is the server's, so it depends less on the machine's load than the rate does.
"""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.contenders import ABSOLUTE_TOLERANCE, create_parser
from benchmarks.models import build_missing_models, load_examples
from benchmarks.pipeline_models import PIPELINE_MODELS, build_missing_pipeline_models, load_pipeline_examples
from benchmarks.servers import PostRequest, Server, build_json_request, format_model_arguments, start_layerserve
from benchmarks.tables import format_duration, format_rate, print_header, print_row

ORIGIN = "https://app.example"


def build_checked_request(server: Server, model_name: str, example: object, expected: np.ndarray) -> PostRequest:
    """Return a v1 request for `example`, after checking that its prediction is `expected`."""
    request = build_json_request(f"/v1/models/{model_name}:predict", {"instances": [example]})
    np.testing.assert_allclose(server.send_request(request).json()["predictions"], expected, atol=ABSOLUTE_TOLERANCE)
    return request


def build_requests(server: Server) -> dict[str, PostRequest]:
    """Return the requests by description. The first is the reference."""
    x, y = load_examples("mlp")
    plain = build_checked_request(server, "mlp", x[0].tolist(), y)
    binary = server.build_binary_request("mlp", x)
    input_name = server.client.get("/v2/models/mlp").json()["inputs"][0]["name"]
    tensor = {"name": input_name, "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    requests = {
        "mlp, v1 JSON": plain,
        "mlp, with Origin": replace(plain, headers={**plain.headers, "Origin": ORIGIN}),
        "mlp, top_k=1": replace(plain, path=f"{plain.path}?top_k=1"),
        "mlp, v2 JSON": build_json_request(binary.path, {"inputs": [tensor]}),
        "mlp, v2 binary": binary,
    }
    for model_name in PIPELINE_MODELS:
        inputs, expected = load_pipeline_examples(model_name)
        record = {name: array[0].tolist() for name, array in inputs.items()}
        requests[f"{model_name}, v1 JSON"] = build_checked_request(server, model_name, record, expected)
    return requests


def read_cpu_seconds(server: Server) -> float:
    """Return the user and system time of all threads of the server's only worker, from Linux's /proc."""
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def read_request_count(server: Server) -> float:
    lines = server.client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("layerserve_requests_total"))


def measure_request(server: Server, request: PostRequest, connection_count: int, seconds: int) -> tuple[float, float]:
    """Return the requests per second, and the server's CPU seconds per request."""
    initial_count = read_request_count(server)
    initial_seconds = read_cpu_seconds(server)
    rate = server.measure_request_rate(request, connection_count, seconds)
    cpu_seconds = read_cpu_seconds(server) - initial_seconds
    return rate, cpu_seconds / (read_request_count(server) - initial_count)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--connections", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=2, help="the duration of each turn; default: %(default)s")
    parser.add_argument("--turns", type=int, default=3, help="per request, after a warm-up; default: %(default)s")
    options = parser.parse_args()
    build_missing_models("mlp")
    build_missing_pipeline_models()

    model_arguments = format_model_arguments("mlp", *PIPELINE_MODELS)
    with start_layerserve(*model_arguments, "--workers", 1, "--cors-origin", ORIGIN) as server:
        requests = build_requests(server)
        turns = [
            [measure_request(server, request, options.connections, options.seconds) for request in requests.values()]
            for _ in range(1 + options.turns)
        ]
    medians = np.median(turns[1:], axis=0)
    reference_rate, reference_seconds = medians[0]
    print_header("Request", "Requests per second", "Relative rate", "CPU time per request", "Relative rate by CPU time")
    for description, (rate, seconds) in zip(requests, medians, strict=True):
        ratios = f"{rate / reference_rate:.2f}", f"{reference_seconds / seconds:.2f}"
        print_row(description, format_rate(rate), ratios[0], format_duration(seconds), ratios[1])


if __name__ == "__main__":
    main()
