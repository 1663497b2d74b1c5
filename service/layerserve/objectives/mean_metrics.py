"""Metrics that average over rows: accuracies, correlations and regression scores."""

from typing import NamedTuple

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.objectives.distance_losses import create_cosine_similarity, create_mean_loss
from layerserve.objectives.loss import LossFunction, create_shape_dispatcher
from layerserve.objectives.loss_inputs import EPSILON, LossInputs, divide_or_zero
from layerserve.objectives.metric import (
    MetricFunction,
    MetricSums,
    MetricWeighting,
    create_mean_metric,
    divide_no_nan,
    register_metric,
)
from layerserve.objectives.settings import read_axis
from layerserve.spec import Array


def _create_binary_matcher(threshold: float) -> LossFunction:
    def compute_binary_matches(inputs: LossInputs) -> Value:
        targets, predictions = inputs.align_one_hot()
        return g.reduce_mean(g.equal(targets, g.cast(predictions > threshold, "float32")), -1)

    return compute_binary_matches


def get_true_class_ids(inputs: LossInputs) -> Value:
    """Return the class ids of the targets, which are either class ids or one-hot rows."""
    return inputs.get_class_ids() if inputs.has_class_ids() else g.argmax(inputs.align_shapes()[0])


def _compute_categorical_matches(inputs: LossInputs) -> Value:
    return g.equal(get_true_class_ids(inputs), g.argmax(inputs.predictions))


def _compute_sparse_matches(inputs: LossInputs) -> Value:
    return g.equal(inputs.get_class_ids(), g.argmax(inputs.predictions))


@register_metric("AccuracyByShape", "accuracy")
def accuracy_by_shape(options: ConfigReader) -> MetricFunction:
    return create_mean_metric(
        create_shape_dispatcher(_create_binary_matcher(0.5), _compute_sparse_matches, _compute_categorical_matches)
    )


@register_metric("Accuracy", "accuracy")
def accuracy(options: ConfigReader) -> MetricFunction:
    return create_mean_metric(create_mean_loss(g.equal))


@register_metric("BinaryAccuracy", "binary_accuracy")
def binary_accuracy(options: ConfigReader) -> MetricFunction:
    return create_mean_metric(_create_binary_matcher(options.number("threshold", 0.5)))


@register_metric("CategoricalAccuracy", "categorical_accuracy")
def categorical_accuracy(options: ConfigReader) -> MetricFunction:
    return create_mean_metric(_compute_categorical_matches)


@register_metric("SparseCategoricalAccuracy", "sparse_categorical_accuracy")
def sparse_categorical_accuracy(options: ConfigReader) -> MetricFunction:
    return create_mean_metric(_compute_sparse_matches)


def _is_in_top_k(class_ids: Value, scores: Value, k: int) -> Value:
    """Return whether the score of each class id is among the `k` highest.

    The result is true for a tie with the k-th score, and false for an out-of-range id or a NaN score.
    """
    is_valid = (class_ids >= 0) & (class_ids < scores.shape[-1])
    target_scores = g.take_along_axis(scores, g.expand_dims(g.where(is_valid, class_ids, 0), -1))
    return is_valid & (g.reduce_sum(g.cast(~(scores <= target_scores), "float32"), -1) < min(k, scores.shape[-1]))


@register_metric("TopKCategoricalAccuracy", "top_k_categorical_accuracy")
def top_k_categorical_accuracy(options: ConfigReader) -> MetricFunction:
    k = options.integer("k", 5)
    return create_mean_metric(lambda inputs: _is_in_top_k(get_true_class_ids(inputs), inputs.predictions, k))


@register_metric("SparseTopKCategoricalAccuracy", "sparse_top_k_categorical_accuracy")
def sparse_top_k_categorical_accuracy(options: ConfigReader) -> MetricFunction:
    k = options.integer("k", 5)
    if options.flag("from_sorted_ids"):
        return create_mean_metric(
            lambda inputs: g.reduce_max(g.equal(inputs.get_class_ids()[..., None], inputs.predictions[..., :k]), -1)
        )
    return create_mean_metric(lambda inputs: _is_in_top_k(inputs.get_class_ids(), inputs.predictions, k))


@register_metric("CosineSimilarity", "cosine_similarity")
def cosine_similarity(options: ConfigReader) -> MetricFunction:
    return create_mean_metric(create_cosine_similarity(options, 1.0))


class _SampleMoments(NamedTuple):
    deviations: Value  # from the mean
    mean: Value
    variance: Value


def _compute_moments(x: Value, axis: int) -> _SampleMoments:
    mean = g.reduce_mean(x, axis, keep_dims=True)
    return _SampleMoments(x - mean, mean, g.reduce_mean((x - mean) ** 2, axis, keep_dims=True))


@register_metric("PearsonCorrelation", "pearson_correlation")
def pearson_correlation(options: ConfigReader) -> MetricFunction:
    axis = read_axis(options)

    def compute_correlation(inputs: LossInputs) -> Value:
        target, prediction = (_compute_moments(x, axis) for x in inputs.align_shapes())
        # Each side is standardized separately, because the product of the variances can overflow or underflow.
        target_scores, prediction_scores = (x.deviations / g.sqrt(x.variance) for x in (target, prediction))
        return g.reduce_mean(target_scores * prediction_scores, axis)

    return create_mean_metric(compute_correlation)


@register_metric("ConcordanceCorrelation", "concordance_correlation")
def concordance_correlation(options: ConfigReader) -> MetricFunction:
    axis = read_axis(options)

    def compute_correlation(inputs: LossInputs) -> Value:
        target, prediction = (_compute_moments(x, axis) for x in inputs.align_shapes())
        numerator = 2.0 * target.deviations * prediction.deviations
        denominator = target.variance + prediction.variance + (target.mean - prediction.mean) ** 2 + EPSILON
        return g.reduce_mean(numerator / denominator, axis)

    return create_mean_metric(compute_correlation)


@register_metric("RootMeanSquaredError", "root_mean_squared_error", is_maximized=False)
def root_mean_squared_error(options: ConfigReader) -> MetricFunction:
    def compute_sums(inputs: LossInputs, weighting: MetricWeighting) -> MetricSums:
        targets, predictions = inputs.align_shapes()
        weights = weighting.compute_element_weights(inputs, targets)
        sums = [g.reduce_sum((predictions - targets) ** 2 * weights), g.reduce_sum(weights)]
        return MetricSums(sums, lambda error_sum, weight_sum: np.sqrt(divide_no_nan(error_sum, weight_sum)))

    return compute_sums


@register_metric("R2Score", "r2_score")
def r2_score(options: ConfigReader) -> MetricFunction:
    regressor_count = options.integer("num_regressors", 0, low=0)
    counts_elements_as_samples = options.flag("samples_are_cells")
    aggregation = None
    if options.config.get("class_aggregation", True) is not None:  # an explicit null selects one score per column
        choices = ("uniform_average", "variance_weighted_average")
        aggregation = options.choice("class_aggregation", choices, choices[0])

    def compute_result(
        weight_sum: Array, target_sum: Array, squared_target_sum: Array, residual_squares: Array, sample_count: Array
    ) -> Array:
        total_squares = squared_target_sum - target_sum * divide_no_nan(target_sum, weight_sum)
        scores = np.where(total_squares == 0, 0.0, 1 - divide_no_nan(residual_squares, total_squares))
        scores = np.where(residual_squares == 0, 1.0, scores)
        if aggregation == "uniform_average":
            scores = scores.mean()
        elif aggregation == "variance_weighted_average":
            scores = divide_no_nan(total_squares @ scores, total_squares.sum())
        if 0 < regressor_count < sample_count - 1:  # adjusted R2
            scores = 1 - (1 - scores) * (sample_count - 1) / (sample_count - regressor_count - 1)
        return scores

    def compute_sums(inputs: LossInputs, weighting: MetricWeighting) -> MetricSums:
        targets, predictions = inputs.align_shapes()
        weights = weighting.compute_element_weights(inputs, targets)
        terms = [weights, targets * weights, targets * targets * weights, (targets - predictions) ** 2 * weights]
        row_count = g.reduce_sum(g.cast(g.reduce_max(g.not_equal(weights, 0.0), -1), "float32"))
        sample_count = g.constant(targets.size, "float32") if counts_elements_as_samples else row_count
        return MetricSums([*(g.reduce_sum(term, range(term.rank - 1)) for term in terms), sample_count], compute_result)

    return compute_sums


# tfjs computes the following three metrics per batch, on the raw predictions, and then averages over the batches.


def _compute_true_positive_ratio(inputs: LossInputs, error_target: float) -> Value:
    """Return each batch's precision if `error_target` is 0, or its recall if `error_target` is 1."""
    targets, predictions = inputs.align_one_hot()

    def count_pairs(target: float, prediction: float) -> Value:
        return inputs.sum_batches(g.cast(g.equal(targets, target) & g.equal(predictions, prediction), "float32"))

    true_positives = count_pairs(1.0, 1.0)
    errors = count_pairs(error_target, 1.0 - error_target)
    return inputs.broadcast_to_rows(divide_or_zero(true_positives, true_positives + errors))


@register_metric("BatchPrecision", "precision")
def batch_precision(options: ConfigReader) -> MetricFunction:
    return create_mean_metric(lambda inputs: _compute_true_positive_ratio(inputs, 0.0))


@register_metric("BatchRecall", "recall")
def batch_recall(options: ConfigReader) -> MetricFunction:
    return create_mean_metric(lambda inputs: _compute_true_positive_ratio(inputs, 1.0))


@register_metric("BatchR2Score", "r2Score")
def batch_r2_score(options: ConfigReader) -> MetricFunction:
    def compute_score(inputs: LossInputs) -> Value:
        targets, predictions = (g.reshape(x, (inputs.batch_count, -1)) for x in inputs.align_shapes())
        variance = g.squeeze(_compute_moments(targets, 1).variance, 1)
        return inputs.broadcast_to_rows(1.0 - g.reduce_mean((targets - predictions) ** 2, 1) / variance)

    return create_mean_metric(compute_score)
