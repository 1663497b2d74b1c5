"""The interpretation of an output with one number per row, in rankings and in the confusion matrix."""

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.model.score_types import infer_score_types
from tests.training.models import build_classifier, build_sequential_model, generate_blobs
from tests.training.reference import build_config

LOGITS_LOSS = build_config("BinaryCrossentropy", from_logits=True)


@pytest.mark.parametrize(
    ("build_value", "expected"),
    [
        (lambda x: x, "logit"),
        (g.tanh, "logit"),
        (lambda x: g.sigmoid(x) - 0.5, "logit"),
        (lambda x: g.reshape(g.sigmoid(x), (2,)), "probability"),
        (lambda x: 1.0 - g.sigmoid(x), "probability"),
        (lambda x: g.sigmoid(x) * 0.3 + g.sigmoid(-x) * 0.7, "probability"),
        (lambda x: g.reduce_mean(g.sigmoid(g.concatenate([x, x, x], 1)), 1), "probability"),
        (lambda x: g.softmax(g.concatenate([x, -x], 1))[:, 1], "probability"),
        (lambda x: g.sigmoid(x) * 5.0, "value"),
        (g.relu, "value"),
        (g.argmax, "value"),
    ],
)
def test_infer_score_types_follows_range_of_ops(build_value, expected):
    value = build_value(g.placeholder((2, 1)))
    assert infer_score_types([value]) == {value: expected}


@pytest.mark.parametrize(
    ("loss", "labels", "expected"),
    [
        (None, None, "logit"),
        (LOGITS_LOSS, None, "logit"),
        ("hinge", None, "logit"),
        ("binary_crossentropy", None, "probability"),
        ("mse", ["no", "yes"], "probability"),
        ("mse", None, "value"),
    ],
)
def test_create_ranker_linear_output_follows_loss(loss, labels, expected):
    model = build_sequential_model([2], build_config("Dense", units=1), loss=loss)
    model.set_labels(labels)
    assert model.create_ranker(1).score_types == [expected]


def test_create_ranker_selected_layers_have_own_score_types():
    layers = build_config("Dense", name="raw", units=1), build_config("Activation", name="p", activation="sigmoid")
    model = build_sequential_model([2], *layers, loss="binary_crossentropy")
    assert model.create_ranker(1, ["p", "raw", "x"]).score_types == ["probability", "logit", "classes"]


@pytest.mark.parametrize("class_count", [2, 3])
def test_confusion_matrix_nan_scores_count_as_no_class(class_count):
    x, y = generate_blobs(50)
    y %= class_count
    x[::7] = np.nan
    has_scores = ~np.isnan(x[:, 0])
    if class_count == 2:
        model = build_sequential_model([4], build_config("Dense", name="head", units=1), loss=LOGITS_LOSS)
        predicted = (model.predict(x)[:, 0] > 0).astype(int)
    else:
        model = build_classifier()
        predicted = model.predict(x).argmax(1)
    expected = np.zeros((class_count, class_count), int)
    np.add.at(expected, (y[has_scores], predicted[has_scores]), 1)
    report = model.evaluate(x, y, confusion_matrix=True).confusion["head"]
    assert report["matrix"] == expected.tolist()
    assert report["nan_count"] == np.sum(~has_scores)
    assert [metrics["support"] for metrics in report["classes"]] == np.bincount(y).tolist()
