"""Metrics computed from per-class counts: F-scores, intersection over union (IoU), and the confusion matrix."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.errors import LimitError
from layerserve.graph import Value
from layerserve.objectives.loss_inputs import EPSILON, LossInputs, multiply_weights, validate_class_ids
from layerserve.objectives.mean_metrics import get_true_class_ids
from layerserve.objectives.metric import MetricFunction, MetricSums, MetricWeighting, divide_no_nan, register_metric
from layerserve.objectives.settings import read_axis, read_ignored_class
from layerserve.spec import Array

MAX_CONFUSION_MATRIX_CLASSES = 2048  # the size of the matrix is quadratic in the class count
MAX_IOU_CLASSES = 2**20


@register_metric("FBetaScore", "fbeta_score")
@register_metric("F1Score", "f1_score")
def fbeta_score(options: ConfigReader) -> MetricFunction:
    beta_squared = options.number("beta", 1.0, low=0, high=1e6) ** 2
    threshold = options.number("threshold", low=0, high=1) if options.has_value("threshold") else None
    average = options.choice("average", ("micro", "macro", "weighted")) if options.has_value("average") else None

    def compute_result(*counts: Array) -> Array:
        true_positives, predicted_positives, support = (x.sum() if average == "micro" else x for x in counts)
        precision = true_positives / (predicted_positives + EPSILON)
        recall = true_positives / (support + EPSILON)
        scores: Array = (1 + beta_squared) * precision * recall / (beta_squared * precision + recall + EPSILON)
        if average == "weighted":
            return divide_no_nan(scores @ support, support.sum())
        return scores.mean() if average else scores

    def compute_sums(inputs: LossInputs, weighting: MetricWeighting) -> MetricSums:
        targets, scores = inputs.align_one_hot()
        if threshold is None:
            is_predicted = (scores >= g.reduce_max(scores, -1, keep_dims=True)) & (g.absolute(scores) > 1e-9)
        else:
            is_predicted = scores > threshold
        weights = weighting.compute_element_weights(inputs, scores)
        terms = [is_predicted * targets * weights, is_predicted * weights, targets * weights]
        return MetricSums([g.reduce_sum(term, range(term.rank - 1)) for term in terms], compute_result)

    return compute_sums


def _create_iou_metric(
    options: ConfigReader,
    class_count: int,
    target_class_ids: Sequence[int],
    get_class_ids: Callable[[LossInputs], tuple[Value, Value]],
) -> MetricFunction:
    """Return the mean IoU over `target_class_ids`. `get_class_ids` returns (true ids, predicted ids)."""
    ignored_class = read_ignored_class(options)

    def compute_result(intersection: Array, true_counts: Array, predicted_counts: Array) -> Array:
        union = (true_counts + predicted_counts - intersection)[list(target_class_ids)]
        class_ious = divide_no_nan(intersection[list(target_class_ids)], union)
        return divide_no_nan(class_ious.sum(), np.count_nonzero(union) * np.ones(()))

    def compute_sums(inputs: LossInputs, weighting: MetricWeighting) -> MetricSums:
        true_ids, predicted_ids = (g.cast(ids, "int32") for ids in get_class_ids(inputs))
        if true_ids.size != predicted_ids.size:
            ids_per_row = predicted_ids.size // predicted_ids.shape[0]
            inputs.raise_shape_mismatch(f"{ids_per_row} class ids per row, one for each prediction")
        true_ids = g.reshape(true_ids, predicted_ids.shape)
        is_valid = (true_ids >= 0) & (true_ids < class_count) & (predicted_ids >= 0) & (predicted_ids < class_count)
        if ignored_class is not None:
            is_valid = is_valid & g.not_equal(true_ids, ignored_class)
        weights = g.where(is_valid, weighting.compute_element_weights(inputs, predicted_ids), 0.0)
        true_ids = g.where(is_valid, true_ids, 0)
        predicted_ids = g.where(is_valid, predicted_ids, 0)
        match_weights = g.where(g.equal(true_ids, predicted_ids), weights, 0.0)
        sums = [
            g.scatter_add(match_weights, true_ids, class_count),
            g.scatter_add(weights, true_ids, class_count),
            g.scatter_add(weights, predicted_ids, class_count),
        ]
        return MetricSums(sums, compute_result)

    return compute_sums


def _create_multiclass_iou(options: ConfigReader, *, is_one_hot: bool, includes_all_classes: bool) -> MetricFunction:
    class_count = options.integer("num_classes", high=MAX_IOU_CLASSES)
    axis = read_axis(options)
    has_sparse_targets = options.flag("sparse_y_true", not is_one_hot)
    has_sparse_predictions = options.flag("sparse_y_pred", not is_one_hot)
    default_class_ids = list(range(class_count)) if includes_all_classes else None
    target_class_ids = options.integers("target_class_ids", default_class_ids, low=0, high=class_count - 1)

    def get_class_ids(inputs: LossInputs) -> tuple[Value, Value]:
        true_ids = inputs.targets if has_sparse_targets else g.argmax(inputs.align_one_hot(axis)[0], axis)
        predicted_ids = inputs.predictions if has_sparse_predictions else g.argmax(inputs.predictions, axis)
        return true_ids, predicted_ids

    return _create_iou_metric(options, class_count, target_class_ids, get_class_ids)


register_metric("IoU", "io_u")(partial(_create_multiclass_iou, is_one_hot=False, includes_all_classes=False))
register_metric("MeanIoU", "mean_io_u")(partial(_create_multiclass_iou, is_one_hot=False, includes_all_classes=True))
register_metric("OneHotIoU", "one_hot_io_u")(
    partial(_create_multiclass_iou, is_one_hot=True, includes_all_classes=False)
)
register_metric("OneHotMeanIoU", "one_hot_mean_io_u")(
    partial(_create_multiclass_iou, is_one_hot=True, includes_all_classes=True)
)


@register_metric("BinaryIoU", "binary_io_u")
def binary_iou(options: ConfigReader) -> MetricFunction:
    threshold = options.number("threshold", 0.5)
    target_class_ids = options.integers("target_class_ids", [0, 1], low=0, high=1)
    return _create_iou_metric(
        options, 2, target_class_ids, lambda inputs: (inputs.targets, inputs.predictions >= threshold)
    )


def compute_confusion_matrix(
    inputs: LossInputs, mask: Value | None, threshold: float, ignored_class: int | None
) -> Value:
    """Return the counts indexed by [true class, predicted class], with a last column for scores that are all NaN.

    An output with a single score is binary, and predicts class 1 above `threshold`. Raise LimitError if the output has
    more than MAX_CONFUSION_MATRIX_CLASSES classes.
    """
    class_count = inputs.predictions.shape[-1] if inputs.predictions.rank > 1 else 1
    if class_count > MAX_CONFUSION_MATRIX_CLASSES:
        raise LimitError(
            f'output "{inputs.output_name}" has {class_count} classes; '
            f"the limit for a confusion matrix is {MAX_CONFUSION_MATRIX_CLASSES}"
        )
    if class_count == 1:
        targets, scores = inputs.align_shapes()
        true_ids = g.cast(targets > 0.5, "int32")
        predicted_ids = g.cast(scores > threshold, "int32")
        has_prediction = g.equal(scores, scores)
        class_count = 2
    else:
        true_ids = get_true_class_ids(inputs)
        is_number = g.equal(inputs.predictions, inputs.predictions)
        predicted_ids = g.argmax(g.where(is_number, inputs.predictions, -np.inf))
        has_prediction = g.reduce_max(is_number, -1)
    predicted_ids = g.where(has_prediction, predicted_ids, class_count)
    column_count = class_count + 1
    weights = None if mask is None else inputs.align_weights(mask, true_ids)
    if ignored_class is not None:
        weights = multiply_weights(weights, g.cast(g.not_equal(true_ids, ignored_class), "float32"))
        true_ids = g.where(g.equal(true_ids, ignored_class), 0, true_ids)
    flat_indices = validate_class_ids(true_ids, class_count) * column_count + predicted_ids
    increments = g.broadcast(1.0 if weights is None else weights, true_ids.shape)
    counts = g.scatter_add(increments, flat_indices, class_count * column_count)
    return g.reshape(counts, (class_count, column_count))
