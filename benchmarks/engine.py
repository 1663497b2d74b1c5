"""Compares the latency of `model.predict` with that of ONNX Runtime, OpenVINO and LiteRT, in float32.

Each engine runs in a process of its own, and the engines alternate. An engine's time is the median of its turns'
medians. A peer is left out of a row if it cannot run the model or its outputs differ from Keras's.
"""

import argparse
import itertools
import statistics
from collections.abc import Sequence
from contextlib import ExitStack

from benchmarks.contenders import Contender, create_comparison_parser, select_contenders
from benchmarks.engine_worker import PEER_LOADERS
from benchmarks.models import MAIN_MODELS, build_missing_models
from benchmarks.tables import ComparisonTable, format_duration
from benchmarks.timing import alternate_turns
from benchmarks.workers import SPIN_WAIT_SECONDS, WorkerExitedError, WorkerProcess

MAX_PEER_SLOWDOWN = 1.5  # a peer this much slower than the fastest peer in the first turn gets no more turns


def measure_call_rates(
    contenders: Sequence[Contender], model_name: str, thread_count: int, batch_size: int, options: argparse.Namespace
) -> dict[str, float]:
    """Return the calls per second of each contender that computes the expected outputs."""
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                WorkerProcess(
                    contender,
                    "benchmarks.engine_worker",
                    engine_name=contender.name,
                    model_name=model_name,
                    thread_count=thread_count,
                    batch_size=batch_size,
                    turn_seconds=options.seconds,
                )
            )
            for contender in contenders
        ]
        turn_functions = {}
        for worker in workers:
            try:
                worker.wait_until_ready()
                turn_functions[worker.contender.name] = worker.run_turn
            except WorkerExitedError:
                if not worker.contender.is_peer:
                    raise

        pause_seconds = SPIN_WAIT_SECONDS if thread_count > 1 else 0
        durations = alternate_turns(turn_functions, 1, pause_seconds)
        peer_durations = {name: durations[name][0] for name in durations if name in PEER_LOADERS}
        for name, seconds in peer_durations.items():
            if seconds >= MAX_PEER_SLOWDOWN * min(peer_durations.values()):
                del turn_functions[name]
        for name, later_durations in alternate_turns(turn_functions, options.turns - 1, pause_seconds).items():
            durations[name] += later_durations
    return {name: 1 / statistics.median(samples) for name, samples in durations.items()}


def add_turn_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 32], help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.06, help="the duration of a turn; default: %(default)s")


def add_case_options(parser: argparse.ArgumentParser) -> None:
    add_turn_options(parser)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="default: %(default)s")


def main() -> None:
    parser = create_comparison_parser(__doc__, MAIN_MODELS, turn_count=5)
    add_case_options(parser)
    options = parser.parse_args()
    contenders = select_contenders(options, list(PEER_LOADERS))
    build_missing_models(*options.models)

    table = ComparisonTable(["Model", "Threads", "Batch"], contenders, lambda rate: format_duration(1 / rate))
    for case in itertools.product(options.models, options.threads, options.batch_sizes):
        table.add_row(case, measure_call_rates(contenders, *case, options))
    table.print_summary()


if __name__ == "__main__":
    main()
