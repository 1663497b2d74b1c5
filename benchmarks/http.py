"""Compares JSON predictions per second with those of two hand-tuned ONNX Runtime servers.

The servers alternate on the same cores, and each result is the median of its turns. Each request has one row. The
peers always have two workers.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import numpy as np

from benchmarks.contenders import ABSOLUTE_TOLERANCE, Contender, create_comparison_parser, select_contenders
from benchmarks.models import HTTP_MODELS, build_missing_models, load_examples
from benchmarks.servers import (
    HOST,
    PostRequest,
    Server,
    build_json_request,
    format_model_arguments,
    start_layerserve,
    start_server,
)
from benchmarks.tables import ComparisonTable, format_rate
from benchmarks.timing import alternate_turns

PEER_COMMANDS = {
    "FastAPI": [
        *("uvicorn", "--factory", "benchmarks.peer_servers:create_fastapi_app", "--host", HOST),
        *("--no-access-log", "--no-proxy-headers", "--no-server-header"),
    ],
    "mosec": ["benchmarks.peer_servers", "--address", HOST, "--timeout", 10_000],
}
PEER_ROUTE = "/predict"
PEER_WORKER_COUNT = 2


def start_contender(contender: Contender, model_name: str, worker_count: int) -> AbstractContextManager[Server]:
    if contender.is_peer:
        command = PEER_COMMANDS[contender.name]
        return start_server(contender, command, BENCHMARK_MODEL=model_name, WEB_CONCURRENCY=str(worker_count))
    return start_layerserve(*format_model_arguments(model_name), "--workers", worker_count, contender=contender)


def run_turn(
    server: Server, request: PostRequest, connection_count: int, seconds: int, load_cores: Sequence[int]
) -> float:
    rate = server.measure_request_rate(request, connection_count, seconds, load_cores)
    time.sleep(min(1, 2 * connection_count / rate))  # the server finishes the requests that wrk left in flight
    return rate


def measure_request_rates(
    worker_counts: Mapping[Contender, int], model_name: str, options: argparse.Namespace, load_cores: Sequence[int] = ()
) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each connection count with the requests per second of each contender in `worker_counts`."""
    x, expected = load_examples(model_name)
    with ExitStack() as stack:
        turn_functions = {}
        for contender, worker_count in worker_counts.items():
            server = stack.enter_context(start_contender(contender, model_name, worker_count))
            path = PEER_ROUTE if contender.is_peer else f"/v1/models/{model_name}:predict"
            request = build_json_request(path, {"instances": x.tolist()})
            predictions = server.wait_for_success("POST", path, request.body).json()["predictions"]
            np.testing.assert_allclose(predictions, expected, atol=ABSOLUTE_TOLERANCE)
            turn_functions[contender.name] = partial(run_turn, server, request, load_cores=load_cores)
        for function in turn_functions.values():
            function(connection_count=8, seconds=1)  # warm-up
        for connection_count in options.connections:
            rates = alternate_turns(
                {
                    name: partial(function, connection_count, options.seconds)
                    for name, function in turn_functions.items()
                },
                options.turns,
            )
            yield connection_count, {name: statistics.median(samples) for name, samples in rates.items()}


def main() -> None:
    parser = create_comparison_parser(__doc__, HTTP_MODELS, turn_count=3)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 1], help="of layerserve; default: %(default)s")
    parser.add_argument("--connections", type=int, nargs="+", default=[32, 1], help="default: %(default)s")
    parser.add_argument("--seconds", type=int, default=2, help="the duration of a turn; default: %(default)s")
    options = parser.parse_args()
    contenders = select_contenders(options, list(PEER_COMMANDS))
    build_missing_models(*options.models)

    for worker_count in options.workers:
        case_columns = [f"Requests per second, --workers {worker_count}", "Connections"]
        worker_counts = {
            contender: PEER_WORKER_COUNT if contender.is_peer else worker_count for contender in contenders
        }
        table = ComparisonTable(case_columns, contenders, format_rate)
        for model_name in options.models:
            for connection_count, rates in measure_request_rates(worker_counts, model_name, options):
                table.add_row([model_name, connection_count], rates)
        table.print_summary()


if __name__ == "__main__":
    main()
