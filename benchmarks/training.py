"""Compares the samples per second of `fit` with those of Keras on JAX and on TensorFlow.

Each contender runs in a process of its own, on the same data, with Adam and batches of 32. The contenders alternate,
one epoch per turn. The result is the median over all epochs but the first, which plans or compiles.
"""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack

from benchmarks.contenders import Contender, create_comparison_parser, select_contenders
from benchmarks.models import MAIN_MODELS, build_missing_models
from benchmarks.tables import ComparisonTable, format_rate
from benchmarks.timing import alternate_turns
from benchmarks.workers import SPIN_WAIT_SECONDS, WorkerProcess

KERAS_BACKENDS = {"Keras on JAX": "jax", "Keras on TensorFlow": "tensorflow"}
# Enough steps that the fixed cost of an epoch is a small part of its duration.
STEPS_PER_EPOCH = {
    "mlp": 2000,
    "wide_mlp": 150,
    "mnist": 50,
    "bilstm": 4,
    "transformer": 4,
    "tabular": 500,
    "demand": 200,
    "wakeword": 100,
    "turbofan": 20,
    "odd_channels": 20,
    "acoustic": 10,
    "emotion": 10,
    "gru": 10,
    "autoencoder": 10,
    "text_cnn": 10,
    "audio_cnn": 10,
    "lane_segmentation": 2,
}
LARGE_MODEL_STEPS_PER_EPOCH = 1


def measure_training_rates(contenders: Sequence[Contender], model_name: str, turn_count: int) -> dict[str, float]:
    """Return each contender's samples per second."""
    with ExitStack() as stack:
        turn_functions = {}
        for contender in contenders:
            worker = WorkerProcess(
                contender,
                "benchmarks.training_worker",
                keras_backend=KERAS_BACKENDS.get(contender.name),
                model_name=model_name,
                step_count=STEPS_PER_EPOCH.get(model_name, LARGE_MODEL_STEPS_PER_EPOCH),
                epoch_count=1 + turn_count,
            )
            stack.enter_context(worker).wait_until_ready()
            turn_functions[contender.name] = worker.run_turn
        rates = alternate_turns(turn_functions, 1 + turn_count, SPIN_WAIT_SECONDS)
    return {name: statistics.median(epoch_rates[1:]) for name, epoch_rates in rates.items()}


def main() -> None:
    options = create_comparison_parser(__doc__, MAIN_MODELS, turn_count=7).parse_args()
    contenders = select_contenders(options, list(KERAS_BACKENDS))
    build_missing_models(*options.models)

    table = ComparisonTable(["Samples per second"], contenders, format_rate)
    for model_name in options.models:
        table.add_row([model_name], measure_training_rates(contenders, model_name, options.turns))
    table.print_summary()


if __name__ == "__main__":
    main()
