"""Small models and data sets for the tests of evaluate and fit."""

import numpy as np

from layerserve import Model
from tests.training.reference import build_config


def build_sequential_model(input_shape, *layers, seed=0, **compile_settings):
    input_layer = build_config("InputLayer", name="x", batch_shape=[None, *input_shape])
    named_layers = [
        layer | {"config": {"name": f"layer{index}"} | layer["config"]} for index, layer in enumerate(layers)
    ]
    model = Model.from_config(build_config("Sequential", layers=[input_layer, *named_layers]), seed=seed)
    model.compile(**compile_settings)
    return model


def build_classifier(*extra_layers, **compile_settings):
    """Return a model with 4 features and 3 classes, with `extra_layers` between its two Dense layers."""
    defaults = {"optimizer": "adam", "loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    hidden = build_config("Dense", units=8, activation="tanh")
    head = build_config("Dense", name="head", units=3, activation="softmax")
    return build_sequential_model([4], hidden, *extra_layers, head, **defaults | compile_settings)


def generate_blobs(row_count, seed=0):
    """Return the inputs and class ids of three Gaussian clusters, for `build_classifier`."""
    rng = np.random.default_rng(seed)
    class_ids = rng.integers(0, 3, row_count)
    return (np.eye(4)[class_ids] * 3 + rng.normal(size=(row_count, 4))).astype("float32"), class_ids


def split_into_chunks(x, y, sizes):
    """Return (x, y) chunks with the row counts `sizes`, and a last chunk with the remaining rows."""
    offsets = np.cumsum([0, *sizes])
    return [(x[start:stop], y[start:stop]) for start, stop in zip(offsets, [*offsets[1:], None], strict=True)]


def has_same_weights(model, other_model):
    pairs = zip(model.spec.network.list_weights(), other_model.spec.network.list_weights(), strict=True)
    return all(np.array_equal(weight.array, other_weight.array) for weight, other_weight in pairs)
