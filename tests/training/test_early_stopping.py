"""The direction in which early stopping optimizes its monitored metric."""

import numpy as np
import pytest

from layerserve import Model
from layerserve.formats.keras.training_config.objective import read_objective
from layerserve.objectives.metric import METRICS
from layerserve.training.early_stopping import EarlyStopping
from tests.topologies import build_functional_topology, build_layer_entry
from tests.training.models import build_classifier
from tests.training.reference import build_config


def build_two_output_model(output_name, metric):
    """Return a model whose metric names begin with the name of their output."""
    calls = [(build_layer_entry("Dense", name=name, units=1), ["x"]) for name in (output_name, "other")]
    model = Model.from_config(build_functional_topology({"x": [2]}, calls, [output_name, "other"]))
    model.compile(loss="mse", metrics={output_name: [metric]})
    return model


def is_higher_value_better(model, monitor, **config):
    objective = read_objective(model.spec, model.outputs)
    early_stopping = EarlyStopping({"monitor": monitor, **config}, objective, has_validation=True)
    early_stopping.record_epoch(0, {monitor: 0.25})
    return early_stopping.record_epoch(1, {monitor: 0.75})


@pytest.mark.parametrize(
    ("output_name", "metric", "monitor", "expected"),
    [
        ("score", "mae", "val_score_mae", False),
        ("account", "mse", "val_account_mse", False),
        ("previous", "mae", "val_previous_mae", False),
        ("score", "mae", "score_loss", False),
        ("loss_ratio", "accuracy", "val_loss_ratio_accuracy", True),
        ("val_class", "accuracy", "val_class_accuracy", True),
        ("val_class", "accuracy", "val_val_class_accuracy", True),
    ],
)
def test_early_stopping_direction_ignores_output_name(output_name, metric, monitor, expected):
    assert is_higher_value_better(build_two_output_model(output_name, metric), monitor) == expected


@pytest.mark.parametrize(
    ("class_name", "name", "expected"),
    [
        ("AUC", "ranking_loss", True),
        ("CosineSimilarity", "alignment", True),
        ("TruePositives", "tp", True),
        ("FalseNegatives", "missed_recall", False),
        ("RootMeanSquaredError", "score", False),
        ("Hinge", "accuracy_margin", False),
    ],
)
def test_early_stopping_direction_ignores_custom_metric_name(class_name, name, expected):
    model = build_classifier(metrics=[build_config(class_name, name=name)])
    assert is_higher_value_better(model, f"val_{name}") == expected


@pytest.mark.parametrize(("monitor", "mode", "expected"), [("val_loss", "max", True), ("val_accuracy", "min", False)])
def test_early_stopping_explicit_mode_overrides_direction(monitor, mode, expected):
    assert is_higher_value_better(build_classifier(), monitor, mode=mode) == expected


def test_metric_registry_minimizes_only_errors():
    minimized = {class_name for class_name, definition in METRICS.items() if not definition.is_maximized}
    assert minimized == {"RootMeanSquaredError", "FalsePositives", "FalseNegatives"}


def test_fit_restore_best_weights_selects_epoch_with_lowest_error():
    model = build_two_output_model("score", "mae")
    x = np.random.default_rng(0).normal(size=(64, 2))
    y = [x.sum(axis=1, keepdims=True)] * 2
    early_stopping = {"monitor": "val_score_mae", "patience": 1, "restore_best_weights": True}
    history = model.fit(x, y, epochs=4, optimizer="sgd", validation_data=(x, y), early_stopping=early_stopping)
    assert not history.stopped_early
    assert model.evaluate(x, y)["score_mae"] == pytest.approx(min(history["val_score_mae"]))
