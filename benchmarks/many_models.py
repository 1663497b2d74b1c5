"""Measures a server with many models: its startup, its idle CPU use, and the effect of listings on predictions."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import layerserve
from benchmarks.contenders import THIS_CHECKOUT, create_parser
from benchmarks.management import ManagementClient, build_upload_request
from benchmarks.servers import Server, build_json_request, start_server
from benchmarks.tables import format_duration, print_header, print_row

IDLE_SECONDS = 60  # covers a full turn of the periodic rereading of records
SAMPLE_COUNT = 9


def read_cpu_seconds(server: Server) -> float:
    return time.clock_gettime((~server.process.pid << 3) | 2)  # the id that clock_getcpuclockid returns on Linux


def write_model(directory: Path, files: dict[str, bytes]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)


def report_idle_cpu(server: Server, seconds: float) -> None:
    time.sleep(3)
    start_seconds = read_cpu_seconds(server)
    time.sleep(seconds)
    print_row("Idle", f"{(read_cpu_seconds(server) - start_seconds) / seconds:.1%} of a core")


def report_listings(server: Server, model_count: int) -> None:
    """Print the duration of each call that covers all models, and the slowest prediction during it, as medians."""
    requests = [build_json_request(f"/v1/models/m{index}:predict", {"inputs": [[1]]}) for index in range(model_count)]
    with (
        closing(ManagementClient(server.port)) as predictor,
        closing(ManagementClient(server.port)) as lister,
        ThreadPoolExecutor(1) as executor,
    ):
        for request in requests:
            predictor.send_post(request)
        calls = {path: partial(lister.send_get, path) for path in ("/metrics", "/v1/models", "/v2/health/ready")}
        calls["/v2/repository/index"] = partial(lister.send_post, build_json_request("/v2/repository/index", {}))
        for path, call in calls.items():
            durations = []
            max_latencies = []
            for _ in range(SAMPLE_COUNT):
                times = [time.perf_counter()]
                future = executor.submit(call)
                while not future.done() or len(times) == 1:
                    predictor.send_post(requests[0])
                    times.append(time.perf_counter())
                future.result()
                durations.append(times[-1] - times[0])
                max_latencies.append(max(end - start for start, end in pairwise(times)))
            print_row(f"`{path}`", format_duration(median(durations)))
            print_row("The slowest prediction meanwhile", format_duration(median(max_latencies)))


def report_detection(server: Server, description: str, directory: Path, files: dict[str, bytes]) -> None:
    """Print the time from writing `files` to `directory` until their model's versions change."""
    url = f"/v1/models/{directory.parent.name}/versions"
    previous_versions = server.client.get(url).json()["versions"]
    write_model(directory, files)
    start_time = time.perf_counter()
    while server.client.get(url).json()["versions"] == previous_versions:
        time.sleep(0.05)
    print_row(description, format_duration(time.perf_counter() - start_time))


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--count", type=int, default=1000, help="the number of models")
    parser.add_argument("--idle-seconds", type=float, default=IDLE_SECONDS)
    options = parser.parse_args()
    dense = {"class_name": "Dense", "config": {"units": 1, "input_shape": [1]}}
    files = layerserve.Model.from_config({"class_name": "Sequential", "config": {"layers": [dense]}}).export("tfjs")

    with tempfile.TemporaryDirectory() as directory:
        models_directory = Path(directory, "models")
        for index in range(options.count):
            write_model(models_directory / f"m{index}/1", files)
        command = ["layerserve", "serve", "--store", Path(directory, "store"), "--log-level", "warning"]
        for source, paths in (("watched", [models_directory]), ("stored", [])):
            if not paths:
                with start_server(THIS_CHECKOUT, command) as server:
                    server.wait_for_success("GET", "/v2/health/ready")
                    for index in range(options.count):
                        server.send_request(build_upload_request(f"m{index}", files))
            print_header(f"{options.count:,} {source} models", "Result")
            start_time = time.perf_counter()
            with start_server(THIS_CHECKOUT, [*command, *paths]) as server:
                server.wait_for_success("GET", "/v2/health/ready")
                print_row("Until ready", format_duration(time.perf_counter() - start_time))
                report_idle_cpu(server, options.idle_seconds)
                report_listings(server, options.count)
                if paths:
                    report_detection(server, "Until a new version serves", models_directory / "m1/2", files)
                    report_detection(server, "Until rewritten files serve", models_directory / "m2/1", files)


if __name__ == "__main__":
    main()
