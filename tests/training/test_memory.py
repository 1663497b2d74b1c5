"""Training of large weights, which a step updates in place or hands to the model without a copy."""

import tracemalloc

import numpy as np
import pytest

from layerserve import Callback, DivergedError
from layerserve.engine import workspaces
from layerserve.training import variables
from tests.engine.models import create_sequential_model

OPTIMIZERS = [
    *("sgd", "adam", "adamw", "nadam", "lamb", "adamax", "adagrad", "adadelta", "rmsprop", "lion"),
    {"class_name": "SGD", "config": {"momentum": 0.9, "nesterov": True, "global_clipnorm": 0.1}},
    {"class_name": "Adam", "config": {"amsgrad": True, "clipvalue": 0.1}},
    {"class_name": "Adadelta", "config": {"divides_by_previous_squares": True}},
    {"class_name": "RMSprop", "config": {"momentum": 0.5, "centered": True}},
]
IDS = np.random.default_rng(0).integers(20, size=(11, 4))
TARGETS = np.random.default_rng(1).standard_normal((11, 1), np.float32)


def create_model(optimizer, row_count, *hidden_layers, dtype="int32"):
    embedding = ("Embedding", {"input_dim": row_count, "output_dim": 16})
    model = create_sequential_model([4], dtype, embedding, *hidden_layers, ("Flatten", {}), ("Dense", {"units": 1}))
    model.compile(optimizer, "mse")
    return model


def get_state(model):
    return [*model.get_weights(), *(array.copy() for array in model.spec.optimizer_state.values())]


@pytest.mark.parametrize(("index", "optimizer"), list(enumerate(OPTIMIZERS)), ids=str)
def test_training_large_variables_give_same_bits_as_double_buffered(monkeypatch, index, optimizer):
    hidden_layers = [
        ("Dense", {"units": 7, "kernel_regularizer": "l2", "bias_constraint": "non_neg"}),
        ("BatchNormalization", {}),
        ("GRU", {"units": 5, "return_sequences": True}),
    ]

    def train_model():
        model = create_model(optimizer, 20, *hidden_layers, dtype=("int32", "int64")[index % 2])
        early_stopping = {"patience": 3, "restore_best_weights": True}
        history = model.fit(IDS, TARGETS, batch_size=4, epochs=3, validation_split=0.2, early_stopping=early_stopping)
        snapshots = [model.copy()]
        for _ in range(2):
            model.train_on_batch(IDS[:4], TARGETS[:4])
            snapshots.append(model.copy())
        model.fit(IDS[:4], TARGETS[:4])
        return [dict(history), *map(get_state, [*snapshots, model])]

    expected = train_model()
    monkeypatch.setattr(variables, "MIN_LARGE_ITEMS", 1)
    np.testing.assert_equal(train_model(), expected)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("method_name", "max_ratio"), [("fit", 5.3), ("train_on_batch", 6.3)])
def test_training_adam_on_large_table_has_bounded_peak_memory(monkeypatch, method_name, max_ratio, dtype):
    monkeypatch.setattr(workspaces, "allocate_aligned", lambda shape: np.empty(shape, np.float32))  # so it is traced
    getattr(create_model("adam", 2**14, dtype=dtype), method_name)(IDS, TARGETS)  # loads the kernels
    row_count = 2**17
    tracemalloc.start()
    model = create_model("adam", row_count, dtype=dtype)
    if method_name == "fit":
        model.fit(IDS, TARGETS, batch_size=4, epochs=2, validation_split=0.2)
    else:
        for _ in range(3):
            model.train_on_batch(IDS, TARGETS)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes / (row_count * 16 * 4) < max_ratio


def test_training_large_table_failure_leaves_model_unchanged():
    class FailingCallback(Callback):
        def on_epoch_end(self, epoch, logs):
            raise KeyboardInterrupt

    model = create_model("adam", 2**14)
    model.train_on_batch(IDS, TARGETS)
    reference = model.copy()
    expected = get_state(model)
    with pytest.raises(DivergedError):
        model.train_on_batch(IDS, TARGETS * 1e30)
    with pytest.raises(KeyboardInterrupt):
        model.fit(IDS, TARGETS, callbacks=[FailingCallback()])
    np.testing.assert_equal(get_state(model), expected)
    assert model.train_on_batch(IDS, TARGETS) == reference.train_on_batch(IDS, TARGETS)
    np.testing.assert_equal(get_state(model), get_state(reference))
