"""Compares the latency of each model as a SavedModel with that of its .keras file, and of TensorFlow's signature call.

The method is that of engine.py.
"""

import itertools
from dataclasses import replace

from benchmarks.contenders import LAYERSERVE, SAVED_MODEL, THIS_CHECKOUT, add_models_option, create_parser, create_peer
from benchmarks.engine import add_case_options, measure_call_rates
from benchmarks.engine_worker import TENSORFLOW
from benchmarks.models import MAIN_MODELS, build_missing_models
from benchmarks.tables import format_duration, print_header, print_row, print_speedups

REFERENCES = {LAYERSERVE: "the .keras file", TENSORFLOW: "TensorFlow"}


def main() -> None:
    parser = create_parser(__doc__)
    add_models_option(parser, MAIN_MODELS)
    parser.add_argument("--turns", type=int, default=5, help="per contender; default: %(default)s")
    add_case_options(parser)
    options = parser.parse_args()
    contenders = [replace(THIS_CHECKOUT, name=SAVED_MODEL), THIS_CHECKOUT, create_peer(TENSORFLOW)]
    build_missing_models(*options.models)

    speedup_columns = [f"Speedup over {description}" for description in REFERENCES.values()]
    print_header("Model", "Threads", "Batch", SAVED_MODEL, ".keras", TENSORFLOW, *speedup_columns)
    speedups: list[list[float]] = []
    for case in itertools.product(options.models, options.threads, options.batch_sizes):
        rates = measure_call_rates(contenders, *case, options)
        speedups.append([rates[SAVED_MODEL] / rates[name] for name in REFERENCES])
        durations = [format_duration(1 / rates[name]) for name in (SAVED_MODEL, *REFERENCES)]
        print_row(*case, *durations, *(f"{speedup:.2f}x" for speedup in speedups[-1]))
    for column, values in zip(speedup_columns, zip(*speedups, strict=True), strict=True):
        print_speedups(column, values)


if __name__ == "__main__":
    main()
