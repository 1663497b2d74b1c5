"""Sends a server ten times the load that it can serve, and measures its memory, its health check and its recovery.

The load is open-loop: requests are sent on a schedule, whether or not earlier ones have a response. They are v2 binary
tensors of uint8, so that the load generator, which shares the cores, can keep the schedule.
"""

import asyncio
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import httpx
import numpy as np
import uvloop

from benchmarks.contenders import create_parser
from benchmarks.models import build_missing_models, get_model_path, load_examples
from benchmarks.servers import (
    AUTH_HEADERS,
    HOST,
    PostRequest,
    build_json_request,
    format_model_arguments,
    start_layerserve,
)
from benchmarks.tables import format_duration, format_megabytes, format_rate, print_header, print_row

OVERLOAD_FACTOR = 10
MAX_CONNECTIONS = 900
PROBE_INTERVAL_SECONDS = 0.02
PROBES_PER_MEMORY_SAMPLE = 10


def serialize_request(request: PostRequest) -> bytes:
    headers = {"Host": "localhost", "Content-Length": len(request.body), **AUTH_HEADERS, **request.headers}
    lines = [f"POST {request.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "\r\n"]
    return "\r\n".join(lines).encode() + request.body


async def send_on_schedule(
    port: int, message: bytes, rate: float, seconds: float
) -> tuple[dict[int, list[float]], int]:
    """Send `message` `rate` times per second.

    Return the latencies by status code, and the number of requests skipped because MAX_CONNECTIONS were in use.
    """
    latencies: dict[int, list[float]] = defaultdict(list)
    idle_connections: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send_message() -> None:
        start = time.perf_counter()
        reader, writer = idle_connections.pop() if idle_connections else await asyncio.open_connection(HOST, port)
        writer.write(message)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.split(b"\r\ncontent-length: ")[1].split()[0]))
        latencies[int(head.split()[1])].append(time.perf_counter() - start)
        idle_connections.append((reader, writer))

    pending_tasks: set[asyncio.Task[None]] = set()
    skipped_count = 0
    schedule_start = time.perf_counter()
    for request_index in range(int(rate * seconds)):
        delay_seconds = schedule_start + request_index / rate - time.perf_counter()
        if delay_seconds > 0:
            await asyncio.sleep(delay_seconds)
        if len(pending_tasks) < MAX_CONNECTIONS:
            task = asyncio.create_task(send_message())
            pending_tasks.add(task)
            task.add_done_callback(pending_tasks.discard)
        else:
            skipped_count += 1
    await asyncio.gather(*pending_tasks)
    return latencies, skipped_count


def generate_load(port: int, request: PostRequest, rate: float, seconds: float) -> tuple[dict[int, list[float]], int]:
    return uvloop.run(send_on_schedule(port, serialize_request(request), rate, seconds))


def get_latency(response: httpx.Response) -> float:
    return response.raise_for_status().elapsed.total_seconds()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--model", default="mobilenet", help="the model to overload; default: %(default)s")
    parser.add_argument("--workers", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=10, help="the duration of the load; default: %(default)s")
    options = parser.parse_args()
    build_missing_models(options.model, "mlp")

    input_shape = load_examples(options.model)[0].shape
    x = np.random.default_rng(0).integers(0, 256, input_shape, np.uint8)
    other_request = build_json_request("/v1/models/mlp:predict", {"instances": load_examples("mlp")[0].tolist()})
    model_arguments = [f"overloaded={get_model_path(options.model)}", *format_model_arguments("mlp")]
    with start_layerserve(*model_arguments, "--workers", options.workers) as server, ProcessPoolExecutor(1) as executor:
        request = server.build_binary_request("overloaded", x)
        capacity = server.measure_request_rate(request, connection_count=16, seconds=3)
        latencies_before = [get_latency(server.send_request(request)) for _ in range(9)]
        resident_bytes = [server.read_resident_bytes()]

        load = executor.submit(generate_load, server.port, request, OVERLOAD_FACTOR * capacity, options.seconds)
        health_latencies = []
        other_model_latencies = []
        while not load.done():
            health_latencies.append(get_latency(server.client.get("/v2/health/ready")))
            other_model_latencies.append(get_latency(server.send_request(other_request)))
            if len(health_latencies) % PROBES_PER_MEMORY_SAMPLE == 0:
                resident_bytes.append(server.read_resident_bytes())
            time.sleep(PROBE_INTERVAL_SECONDS)
        latency_after = get_latency(server.send_request(request))
        resident_bytes.append(server.read_resident_bytes())
        latencies_by_status, skipped_count = load.result()

    print(
        f"\nThe capacity is {format_rate(capacity)} requests per second, and the load is {OVERLOAD_FACTOR} times that "
        f"for {options.seconds:g} s. {skipped_count:,} requests were skipped for lack of a connection."
    )
    rows = {f"Status {status}": latencies for status, latencies in sorted(latencies_by_status.items())}
    rows["The health check"] = health_latencies
    rows["A prediction from another model"] = other_model_latencies
    rows["A single request before the load"] = latencies_before
    rows["A single request immediately after the load"] = [latency_after]
    print_header("Requests", "Count", "Median", "Maximum")
    for description, latencies in rows.items():
        median_and_maximum = map(format_duration, (statistics.median(latencies), max(latencies)))
        print_row(description, f"{len(latencies):,}", *median_and_maximum)

    middle_index = len(resident_bytes) // 2
    print_header("Resident memory", "Size")
    print_row("Before the load", format_megabytes(resident_bytes[0]))
    print_row("Peak in its first half", format_megabytes(max(resident_bytes[:middle_index])))
    print_row("Peak in its second half", format_megabytes(max(resident_bytes[middle_index:])))


if __name__ == "__main__":
    main()
