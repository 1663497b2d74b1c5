"""Losses on the distance between predictions and targets: regression, hinge, overlap and metric learning losses."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.objectives.loss import LossFunction, UnreducedLoss, register_loss
from layerserve.objectives.loss_inputs import EPSILON, LossInputs
from layerserve.objectives.settings import read_axis

ElementwiseLoss: TypeAlias = Callable[[Value, Value], Value]  # takes (y_true, y_pred)


def create_mean_loss(function: ElementwiseLoss) -> LossFunction:
    """Return a loss function that averages `function(y_true, y_pred)` over the last axis."""
    return lambda inputs: g.reduce_mean(function(*inputs.align_shapes()), -1)


@register_loss("MeanSquaredError")
def mean_squared_error(options: ConfigReader) -> LossFunction:
    return create_mean_loss(lambda y_true, y_pred: (y_pred - y_true) ** 2)


@register_loss("MeanAbsoluteError")
def mean_absolute_error(options: ConfigReader) -> LossFunction:
    return create_mean_loss(lambda y_true, y_pred: g.absolute(y_pred - y_true))


@register_loss("MeanAbsolutePercentageError")
def mean_absolute_percentage_error(options: ConfigReader) -> LossFunction:
    return create_mean_loss(
        lambda y_true, y_pred: 100.0 * g.absolute(y_pred - y_true) / g.maximum(g.absolute(y_true), EPSILON)
    )


@register_loss("MeanSquaredLogarithmicError")
def mean_squared_logarithmic_error(options: ConfigReader) -> LossFunction:
    return create_mean_loss(
        lambda y_true, y_pred: (g.log1p(g.maximum(y_pred, EPSILON)) - g.log1p(g.maximum(y_true, EPSILON))) ** 2
    )


@register_loss("Huber")
def huber(options: ConfigReader) -> LossFunction:
    delta = options.number("delta", 1.0, low=0)

    def compute_elementwise_loss(y_true: Value, y_pred: Value) -> Value:
        error = g.absolute(y_pred - y_true)
        return g.where(error <= delta, 0.5 * error**2, delta * error - 0.5 * delta * delta)

    return create_mean_loss(compute_elementwise_loss)


@register_loss("LogCosh")
def log_cosh(options: ConfigReader) -> LossFunction:
    def compute_elementwise_loss(y_true: Value, y_pred: Value) -> Value:
        error = y_pred - y_true
        return error + g.softplus(error * -2.0) - math.log(2)

    return create_mean_loss(compute_elementwise_loss)


@register_loss("Poisson")
def poisson(options: ConfigReader) -> LossFunction:
    return create_mean_loss(lambda y_true, y_pred: y_pred - y_true * g.log(y_pred + EPSILON))


def create_cosine_similarity(options: ConfigReader, sign: float) -> LossFunction:
    """Return a function that computes the cosine similarity times `sign`: -1 for the loss and 1 for the metric."""
    axis = read_axis(options)
    min_squared_norm = options.number("smallest_squared_norm", EPSILON**2, low=0)

    def compute_similarity(inputs: LossInputs) -> Value:
        targets, predictions = (
            x / g.sqrt(g.maximum(g.reduce_sum(x * x, axis, keep_dims=True), min_squared_norm))
            for x in inputs.align_shapes()
        )
        return g.reduce_sum(targets * predictions, axis) * sign

    return compute_similarity


@register_loss("CosineSimilarity")
def cosine_similarity(options: ConfigReader) -> LossFunction:
    return create_cosine_similarity(options, -1.0)


def _create_hinge_loss(options: ConfigReader, is_squared: bool) -> LossFunction:
    converts_binary_targets = options.flag("zero_means_minus_one", True)

    def compute_loss(inputs: LossInputs) -> Value:
        targets, predictions = inputs.align_one_hot()
        if converts_binary_targets:  # 0 becomes -1, but only in a batch whose targets are all 0 or 1
            is_non_binary = g.not_equal(targets, 0.0) & g.not_equal(targets, 1.0)
            non_binary_counts = inputs.sum_batches(g.cast(is_non_binary, "float32"))
            skips_conversion = inputs.align_weights(inputs.broadcast_to_rows(non_binary_counts), targets)
            targets = g.where(skips_conversion, targets, 2.0 * targets - 1.0)
        margin_violation = g.maximum(1.0 - targets * predictions, 0.0)
        return g.reduce_mean(margin_violation**2 if is_squared else margin_violation, -1)

    return compute_loss


@register_loss("Hinge")
def hinge(options: ConfigReader) -> LossFunction:
    return _create_hinge_loss(options, is_squared=False)


@register_loss("SquaredHinge")
def squared_hinge(options: ConfigReader) -> LossFunction:
    return _create_hinge_loss(options, is_squared=True)


@register_loss("CategoricalHinge", "one_hot")
def categorical_hinge(options: ConfigReader) -> LossFunction:
    def compute_loss(inputs: LossInputs) -> Value:
        targets, predictions = inputs.align_one_hot()
        positive_score = g.reduce_sum(targets * predictions, -1)
        max_negative_score = g.reduce_max((1.0 - targets) * predictions, -1)
        return g.maximum(max_negative_score - positive_score + 1.0, 0.0)

    return compute_loss


def _create_tversky_loss(options: ConfigReader, alpha: float, beta: float, epsilon: float) -> LossFunction:
    """Return 1 - intersection / (intersection + alpha * false positives + beta * false negatives + epsilon)."""
    requested_axes = options.integers("axis", low=-32, high=32) if options.has_value("axis") else None

    def compute_loss(inputs: LossInputs) -> UnreducedLoss:
        targets, predictions = inputs.align_one_hot()
        axes = g.normalize_axes(requested_axes, targets.rank)

        def sum_over_axes(x: Value) -> Value:
            if 0 not in axes:
                return g.reduce_sum(x, axes)
            return inputs.broadcast_to_rows(g.reduce_sum(inputs.split_batches(x), [axis + 1 for axis in axes]))

        intersection = sum_over_axes(targets * predictions)
        false_positive_term = alpha * sum_over_axes((1.0 - targets) * predictions)
        false_negative_term = beta * sum_over_axes(targets * (1.0 - predictions))
        errors = false_positive_term + false_negative_term
        return UnreducedLoss(1.0 - intersection / (intersection + errors + epsilon), is_per_batch=0 in axes)

    return compute_loss


@register_loss("Dice", "binary")
def dice(options: ConfigReader) -> LossFunction:
    return _create_tversky_loss(options, 0.5, 0.5, EPSILON / 2)


@register_loss("Tversky", "binary")
def tversky(options: ConfigReader) -> LossFunction:
    return _create_tversky_loss(options, options.number("alpha", 0.5), options.number("beta", 0.5), EPSILON)


@register_loss("Circle", "other")
def circle(options: ConfigReader) -> LossFunction:
    """Within a batch, minimize the distance between embeddings with equal labels and maximize it between the others."""
    gamma = options.number("gamma", 80.0)
    margin = options.number("margin", 0.4)
    removes_diagonal = options.flag("remove_diagonal", True)

    def compute_masked_logsumexp(terms: Value, mask: Value) -> Value:
        terms = g.where(mask, terms, -1e30)
        maximum = g.stop_gradient(g.reduce_max(terms, -1, keep_dims=True))
        return g.squeeze(maximum, -1) + g.log(g.reduce_sum(g.exp(terms - maximum), -1))

    def compute_loss(inputs: LossInputs) -> UnreducedLoss:
        if inputs.predictions.rank != 2:
            options.raise_error(f"expected one embedding per row, got an output of rank {inputs.predictions.rank}")
        labels = inputs.split_batches(inputs.get_class_ids())
        embeddings = inputs.split_batches(inputs.predictions)
        distance = g.maximum(1.0 - embeddings @ g.swap_axes(embeddings), 0.0)
        is_same_label = g.equal(labels[:, :, None], labels[:, None, :])
        row_indices = g.constant(np.arange(labels.shape[1], dtype=np.int32))
        is_positive_pair = is_same_label
        if removes_diagonal:
            is_positive_pair = is_same_label & g.not_equal(row_indices[:, None], row_indices)
        positive_logits = gamma * g.maximum(margin + distance, 0.0) * (distance - margin)
        positive_loss = compute_masked_logsumexp(positive_logits, is_positive_pair)
        negative_logits = gamma * g.maximum(1.0 + margin - distance, 0.0) * (1.0 - margin - distance)
        negative_loss = compute_masked_logsumexp(negative_logits, ~is_same_label)
        values = g.reshape(g.softplus(positive_loss + negative_loss), [-1])
        return UnreducedLoss(values, values > 0.0)

    return compute_loss
