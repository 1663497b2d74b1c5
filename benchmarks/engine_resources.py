"""Measures the engine's time to the first prediction, memory, planning time and behavior under CPU contention.

Linux only. Run it twice, so that the second run finds the kernels in the cache.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module

import layerserve
from benchmarks.contenders import create_parser
from benchmarks.memory import read_memory_bytes
from benchmarks.models import build_missing_models, get_model_path, load_examples
from benchmarks.tables import format_duration, format_megabytes, print_header, print_row
from benchmarks.timing import alternate_turns, sample_durations, time_call

CONTENTION_CASES = (("mnist", 1), ("mnist", 32), ("transformer", 1), ("mobilenet", 1), ("resnet50", 1))
CONTENTION_TURN_SECONDS = 0.25


def report_first_prediction() -> None:
    """Measure resnet50. This must run before anything else imports `layerserve.model`."""
    x, _ = load_examples("resnet50")
    print_row("Imports", format_duration(time_call(partial(import_module, "layerserve.model"))))

    from layerserve.engine.workspaces import workspace_pool

    pid = os.getpid()
    initial_anonymous_bytes = read_memory_bytes(pid, "RssAnon")
    initial_resident_bytes = read_memory_bytes(pid)
    start = time.perf_counter()
    model = layerserve.load(get_model_path("resnet50"), threads=1)
    model.predict(x)
    print_row("resnet50, from the file to the first prediction", format_duration(time.perf_counter() - start))

    anonymous_bytes = read_memory_bytes(pid, "RssAnon") - initial_anonymous_bytes
    resident_bytes = read_memory_bytes(pid) - initial_resident_bytes
    weight_bytes = 4 * model.describe()["params"]["total"]  # float32
    print_row("Its memory", f"{format_megabytes(anonymous_bytes)}, {anonymous_bytes / weight_bytes:.2f}x its weights")
    print_row("Its memory with library code", format_megabytes(resident_bytes))
    for batch_size in (8, 32):
        model.predict(load_examples("resnet50", batch_size)[0])
        engine_bytes = model.compiled.engine.nbytes + workspace_pool.account.nbytes
        print_row(f"Its packed weights and workspaces after a batch of {batch_size}", format_megabytes(engine_bytes))


def report_planning_time() -> None:
    model = layerserve.load(get_model_path("bilstm"), threads=1)
    model.predict(load_examples("bilstm")[0])
    for batch_size in (1, 8):
        durations = [
            time_call(partial(model.compiled.runner.get_executable, ((batch_size, sequence_length),)))
            for sequence_length in range(20 + batch_size, 200, 9)
        ]
        print_row(f"bilstm, planning a new length at batch {batch_size}", format_duration(statistics.median(durations)))


def measure_mean_seconds(predict: Callable[[], object]) -> float:
    """Return the mean duration over one turn. A median would hide the stalls."""
    return statistics.fmean(sample_durations(predict, CONTENTION_TURN_SECONDS))


def measure_two_thread_slowdown(model_name: str, batch_size: int, turn_count: int) -> float:
    """Return the mean time per call with two threads, divided by that with one."""
    x, _ = load_examples(model_name, batch_size)
    turn_functions = {}
    for name, thread_count in (("one thread", 1), ("two threads", 2)):
        model = layerserve.load(get_model_path(model_name), threads=thread_count)
        model.predict(x)
        turn_functions[name] = partial(measure_mean_seconds, partial(model.predict, x))
    durations = alternate_turns(turn_functions, turn_count)
    # The turns are equally long, so their harmonic mean is the mean over all calls.
    return statistics.harmonic_mean(durations["two threads"]) / statistics.harmonic_mean(durations["one thread"])


def report_contention(turn_count: int) -> None:
    print_header("With one core busy", "Batch", "Time with two threads / time with one")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            for model_name, batch_size in CONTENTION_CASES:
                slowdown = measure_two_thread_slowdown(model_name, batch_size, turn_count)
                print_row(model_name, batch_size, f"{slowdown:.2f}x")
        finally:
            busy_process.kill()


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--turns", type=int, default=8, help="under contention; default: %(default)s")
    options = parser.parse_args()
    build_missing_models("resnet50", "bilstm", *(model_name for model_name, _ in CONTENTION_CASES))

    print_header("Measurement", "Result")
    report_first_prediction()
    report_planning_time()
    report_contention(options.turns)


if __name__ == "__main__":
    main()
