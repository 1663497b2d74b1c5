"""Compares the latency of `model.predict` with that of TensorFlow's concrete function, on models with preprocessing.

The method is that of engine.py. layerserve gets NumPy arrays, with text as Python strings. TensorFlow gets tensors
that were converted before the timing.
"""

import itertools
import statistics
from contextlib import ExitStack

from benchmarks.contenders import create_comparison_parser, select_contenders
from benchmarks.engine import add_case_options
from benchmarks.engine_worker import TENSORFLOW
from benchmarks.pipeline_models import PIPELINE_MODELS, ROW_COUNT, build_missing_pipeline_models
from benchmarks.tables import ComparisonTable, format_duration
from benchmarks.timing import alternate_turns
from benchmarks.workers import SPIN_WAIT_SECONDS, WorkerProcess


def main() -> None:
    parser = create_comparison_parser(__doc__, PIPELINE_MODELS, turn_count=5)
    add_case_options(parser)
    parser.set_defaults(batch_sizes=[1, 32, ROW_COUNT])
    options = parser.parse_args()
    contenders = select_contenders(options, [TENSORFLOW])
    build_missing_pipeline_models()

    cases = list(itertools.product(options.models, options.batch_sizes))
    table = ComparisonTable(["Model", "Threads", "Batch"], contenders, lambda rate: format_duration(1 / rate))
    for thread_count in options.threads:
        with ExitStack() as stack:
            # One worker runs every case, because TensorFlow takes longer to import than a case takes to measure.
            workers = [
                stack.enter_context(
                    WorkerProcess(
                        contender,
                        "benchmarks.pipelines_worker",
                        engine_name=contender.name,
                        cases=cases,
                        thread_count=thread_count,
                        turn_count=options.turns,
                        turn_seconds=options.seconds,
                    )
                )
                for contender in contenders
            ]
            for worker in workers:
                worker.wait_until_ready()
            turn_functions = {worker.contender.name: worker.run_turn for worker in workers}
            for model_name, batch_size in cases:
                durations = alternate_turns(turn_functions, options.turns, SPIN_WAIT_SECONDS if thread_count > 1 else 0)
                rates = {name: 1 / statistics.median(samples) for name, samples in durations.items()}
                table.add_row((model_name, thread_count, batch_size), rates)
    table.print_summary()


if __name__ == "__main__":
    main()
