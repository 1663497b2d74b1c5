"""Measures layerserve's startup time, and the memory of an idle server with the `digits` model. Linux only."""

import statistics
import subprocess
import tempfile
import time
from functools import partial

from benchmarks.contenders import THIS_CHECKOUT, create_parser
from benchmarks.memory import list_process_tree, read_memory_bytes
from benchmarks.servers import start_layerserve
from benchmarks.tables import format_duration, format_megabytes, print_header, print_row
from benchmarks.timing import measure_median_seconds

IDLE_SECONDS = 3


def measure_startup_seconds(kernel_directory: str) -> float:
    start = time.perf_counter()
    with start_layerserve(LAYERSERVE_KERNEL_CACHE=kernel_directory):
        return time.perf_counter() - start


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--samples", type=int, default=5, help="for each median; default: %(default)s")
    sample_count = parser.parse_args().samples

    print_header("Startup", "Result")
    help_command = [THIS_CHECKOUT.python.with_name("layerserve"), "--help"]
    help_seconds = measure_median_seconds(partial(subprocess.check_output, help_command), sample_count)
    print_row("`layerserve --help`", format_duration(help_seconds))
    with tempfile.TemporaryDirectory() as kernel_directory:
        print_row("Until ready, with an empty kernel cache", format_duration(measure_startup_seconds(kernel_directory)))
        cached_seconds = statistics.median(measure_startup_seconds(kernel_directory) for _ in range(sample_count))
        print_row("Until ready, with cached kernels", format_duration(cached_seconds))
        with start_layerserve(LAYERSERVE_KERNEL_CACHE=kernel_directory) as server:
            time.sleep(IDLE_SECONDS)
            pids = list_process_tree(server.process.pid)
            resident_bytes = sum(map(read_memory_bytes, pids))  # counts shared pages once per process
    print_row(f"Resident memory of {len(pids)} idle process(es)", format_megabytes(resident_bytes))


if __name__ == "__main__":
    main()
