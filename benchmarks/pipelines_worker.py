"""The worker process of pipelines.py. Each loader returns a function that predicts `x`."""

import statistics
from functools import partial

import numpy as np

from benchmarks.contenders import ABSOLUTE_TOLERANCE
from benchmarks.engine_worker import TENSORFLOW, PredictFunction
from benchmarks.models import get_model_path
from benchmarks.pipeline_models import load_pipeline_examples
from benchmarks.timing import sample_durations
from benchmarks.workers import ParentConnection


def load_layerserve(model_name: str, x: dict[str, np.ndarray], thread_count: int) -> PredictFunction:
    import layerserve

    return partial(layerserve.load(get_model_path(model_name), threads=thread_count).predict, x)


def load_tensorflow(model_name: str, x: dict[str, np.ndarray], thread_count: int) -> PredictFunction:
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(thread_count)
    tf.config.threading.set_inter_op_parallelism_threads(thread_count)
    model = keras.saving.load_model(get_model_path(model_name))
    tensors = {name: tf.constant(array) for name, array in x.items()}
    function = tf.function(model).get_concrete_function(tensors)
    return lambda model=model: function(tensors).numpy()  # the function holds only weak references to the weights


def serve_turns(
    parent: ParentConnection,
    engine_name: str,
    cases: list[tuple[str, int]],
    thread_count: int,
    turn_count: int,
    turn_seconds: float,
) -> None:
    """For each (model name, batch size), verify the outputs, then send the median seconds per call for each turn."""
    load_model = load_tensorflow if engine_name == TENSORFLOW else load_layerserve
    for model_name, batch_size in cases:
        arrays, expected = load_pipeline_examples(model_name, batch_size)
        x = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in arrays.items()}
        predict = load_model(model_name, x, thread_count)
        np.testing.assert_allclose(predict(), expected, rtol=1e-5, atol=ABSOLUTE_TOLERANCE)
        for _ in range(turn_count):
            parent.wait_for_turn()
            parent.send_measurement(statistics.median(sample_durations(predict, turn_seconds)))
    parent.wait_for_turn()


if __name__ == "__main__":
    connection = ParentConnection()
    serve_turns(connection, **connection.arguments)
