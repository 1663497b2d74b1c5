"""The worker process of training.py: one call of `fit`, which pauses before each epoch."""

import os
import time
from typing import Any

import numpy as np

from benchmarks.models import get_model_path
from benchmarks.workers import ParentConnection

BATCH_SIZE = 32


def generate_training_data(model: Any, row_count: int) -> tuple[np.ndarray, np.ndarray, str]:
    """Return random inputs and targets for `model`, and the name of a loss that fits its output shape."""
    (input_spec,) = model.inputs
    (output_spec,) = model.outputs
    input_shape = (row_count, *input_spec.shape[1:])
    output_shape = (row_count, *output_spec.shape[1:])
    rng = np.random.default_rng(0)
    if input_spec.dtype == "int32":
        x = rng.integers(1, 10000, input_shape, "int32")
    else:
        x = rng.random(input_shape, "float32")
    if output_shape[-1] == 1:
        return x, rng.integers(0, 2, output_shape).astype("float32"), "binary_crossentropy"
    if len(output_shape) > 2:
        return x, rng.random(output_shape, "float32"), "mse"
    return x, rng.integers(0, output_shape[-1], row_count).astype("int32"), "sparse_categorical_crossentropy"


def serve_turns(
    parent: ParentConnection, keras_backend: str | None, model_name: str, step_count: int, epoch_count: int
) -> None:
    """Train one epoch per turn and send its samples per second. A `keras_backend` of None selects layerserve."""
    if keras_backend is None:
        from layerserve import Callback
        from layerserve import load as load_model
    else:
        os.environ["KERAS_BACKEND"] = keras_backend
        from keras.callbacks import Callback
        from keras.models import load_model

    model = load_model(get_model_path(model_name))
    x, y, loss = generate_training_data(model, BATCH_SIZE * step_count)
    model.compile(optimizer="adam", loss=loss)

    class EpochTimer(Callback):
        def on_epoch_begin(self, epoch, logs=None):
            parent.wait_for_turn()
            self.start_time = time.perf_counter()

        def on_epoch_end(self, epoch, logs=None):
            float(logs["loss"])  # blocks until JAX's asynchronous dispatch has finished
            parent.send_measurement(len(x) / (time.perf_counter() - self.start_time))

    # The extra epoch never starts. It keeps this process from shutting down during another contender's turn.
    model.fit(x, y, batch_size=BATCH_SIZE, epochs=epoch_count + 1, callbacks=[EpochTimer()], verbose=0)


if __name__ == "__main__":
    connection = ParentConnection()
    serve_turns(connection, **connection.arguments)
