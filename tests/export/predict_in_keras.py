"""For each directory listed on stdin, load model.keras in Keras 3, predict on inputs.json, and write outputs.json."""

import json
import sys
import warnings
from pathlib import Path

import keras
import tensorflow as tf


def compute_outputs(directory):
    model = keras.models.load_model(directory / "model.keras")
    input_values = json.loads((directory / "inputs.json").read_text())
    inputs = [tf.constant(value, tensor.dtype) for value, tensor in zip(input_values, model.inputs, strict=True)]
    structure = None if isinstance(model, keras.Sequential) else model.input
    outputs = model(keras.tree.pack_sequence_as(structure, inputs), training=False)
    return [output.numpy().tolist() for output in keras.tree.flatten(outputs)]


warnings.simplefilter("ignore")  # Keras warns about most models, which would make failures hard to find in the log
for directory in map(Path, sys.stdin.read().splitlines()):
    try:
        result = {"outputs": compute_outputs(directory)}
    except Exception as error:  # any exception from Keras is reported as the result
        result = {"error": f"{type(error).__name__}: {error}"}
    (directory / "outputs.json").write_text(json.dumps(result, default=bytes.decode))
