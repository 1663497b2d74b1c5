"""Losses on probabilities: the crossentropy variants, KL divergence and CTC.

If the logits of an output are available, they are used, which is accurate even for saturated probabilities. Otherwise
the probabilities are clipped to EPSILON, which limits the crossentropy to -log(EPSILON) = 16.118.
"""

import math
from collections.abc import Callable

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.objectives.loss import LossFunction, UnreducedLoss, create_shape_dispatcher, register_loss
from layerserve.objectives.loss_inputs import EPSILON, LossInputs
from layerserve.objectives.settings import read_axis, read_ignored_class, read_numbers

_MAX_PROBABILITY = float(np.float32(1 - EPSILON))
_LOG_ZERO = -1e30  # finite, because -inf would produce NaN in sums and gradients


def _clip_probabilities(probabilities: Value) -> Value:
    return g.clip(probabilities, float(np.float32(EPSILON)), _MAX_PROBABILITY)


def _normalize_scores(scores: Value, axis: int) -> Value:
    return scores / g.reduce_sum(scores, axis, keep_dims=True)


def _gather_last_axis(x: Value, indices: Value) -> Value:
    return g.squeeze(g.take_along_axis(x, g.expand_dims(indices, -1)), -1)


def _smooth_labels(targets: Value, smoothing: float, class_count: int) -> Value:
    return targets * (1.0 - smoothing) + smoothing / class_count if smoothing else targets


def _read_label_smoothing(options: ConfigReader) -> float:
    return options.number("label_smoothing", 0.0, low=0, high=1)


def _mask_ignored_class(class_ids: Value, ignored_class: int | None) -> tuple[Value, Value | None]:
    """Return `class_ids` with `ignored_class` replaced by 0, and a mask that is false at the replaced elements."""
    if ignored_class is None:
        return class_ids, None
    mask = g.not_equal(class_ids, ignored_class)
    return g.where(mask, class_ids, 0), mask


def _create_binary_crossentropy(
    options: ConfigReader, gamma: float | None = None, alpha: float | None = None
) -> LossFunction:
    """Return the binary crossentropy, with an optional focal exponent `gamma` and positive class weight `alpha`."""
    from_logits = options.flag("from_logits")
    smoothing = _read_label_smoothing(options)
    axis = read_axis(options)
    log_offset = options.number("log_offset", 0.0, low=0)

    def compute_loss(inputs: LossInputs) -> Value:
        targets, predictions = inputs.align_one_hot()
        targets = _smooth_labels(targets, smoothing, 2)
        if inputs.logits is not None or from_logits:
            logits = predictions if inputs.logits is None else g.reshape(inputs.logits, predictions.shape)
            # `where` replaces relu and abs, whose gradients are both 0 at a logit of 0.
            is_nonnegative = logits >= 0.0
            loss = g.where(is_nonnegative, logits, 0.0) - logits * targets
            loss = loss + g.softplus(g.where(is_nonnegative, -logits, logits))
        else:
            clipped = _clip_probabilities(predictions)
            loss = -(targets * g.log(clipped + log_offset) + (1.0 - targets) * g.log(1.0 - clipped + log_offset))
        if gamma is not None:
            probabilities = g.sigmoid(predictions) if from_logits else predictions
            loss = loss * (1.0 - (targets * probabilities + (1.0 - targets) * (1.0 - probabilities))) ** gamma
        if alpha is not None:
            loss = loss * (targets * alpha + (1.0 - targets) * (1.0 - alpha))
        return g.reduce_mean(loss, axis)

    return compute_loss


@register_loss("BinaryCrossentropy", "binary")
def binary_crossentropy(options: ConfigReader) -> LossFunction:
    return _create_binary_crossentropy(options)


@register_loss("BinaryFocalCrossentropy", "binary")
def binary_focal_crossentropy(options: ConfigReader) -> LossFunction:
    alpha = options.number("alpha", 0.25)
    gamma = options.number("gamma", 2.0)
    return _create_binary_crossentropy(options, gamma, alpha if options.flag("apply_class_balancing") else None)


@register_loss("CategoricalCrossentropy", "one_hot")
def categorical_crossentropy(options: ConfigReader) -> LossFunction:
    from_logits = options.flag("from_logits")
    smoothing = _read_label_smoothing(options)
    axis = read_axis(options)

    def compute_loss(inputs: LossInputs) -> Value:
        targets, predictions = inputs.align_one_hot(axis)
        if inputs.logits is not None:
            log_probabilities = g.log_softmax(g.reshape(inputs.logits, predictions.shape), axis)
        elif from_logits:
            log_probabilities = g.log_softmax(predictions, axis)
        else:
            log_probabilities = g.log(_clip_probabilities(_normalize_scores(predictions, axis)))
        return -g.reduce_sum(_smooth_labels(targets, smoothing, targets.shape[axis]) * log_probabilities, axis)

    return compute_loss


@register_loss("SparseCategoricalCrossentropy", "class_ids")
def sparse_categorical_crossentropy(options: ConfigReader) -> LossFunction:
    from_logits = options.flag("from_logits")
    smoothing = _read_label_smoothing(options)
    axis = read_axis(options)
    ignored_class = read_ignored_class(options)
    uses_output_logits = options.flag("finds_logits", True)

    def compute_loss(inputs: LossInputs) -> UnreducedLoss:
        class_ids, mask = _mask_ignored_class(inputs.get_class_ids(axis), ignored_class)
        scores = g.move_axis(inputs.predictions, axis, -1)
        if inputs.logits is not None and uses_output_logits:
            logits = g.move_axis(inputs.logits, axis, -1)
        else:
            logits = scores if from_logits else g.log(_clip_probabilities(scores))
        shifted_logits = logits - g.stop_gradient(g.reduce_max(logits, -1, keep_dims=True))
        loss = g.log(g.reduce_sum(g.exp(shifted_logits), -1)) - _gather_last_axis(shifted_logits, class_ids)
        if smoothing:
            if from_logits:
                log_probabilities = g.log_softmax(scores)
            else:
                log_probabilities = g.log(_clip_probabilities(_normalize_scores(scores, -1)))
            loss = (1.0 - smoothing) * loss - smoothing * g.reduce_mean(log_probabilities, -1)
        return UnreducedLoss(loss if mask is None else g.where(mask, loss, 0.0), mask)

    return compute_loss


@register_loss("CrossentropyByShape", "binary")
def crossentropy(options: ConfigReader) -> LossFunction:
    return create_shape_dispatcher(
        binary_crossentropy(options), sparse_categorical_crossentropy(options), categorical_crossentropy(options)
    )


def _create_per_class_focal_loss(options: ConfigReader) -> Callable[[LossInputs], Value]:
    """Return a function that computes the focal loss for each possible true class, with classes on the last axis."""
    from_logits = options.flag("from_logits")
    axis = read_axis(options)
    gamma = options.number("gamma", 2.0)
    alphas = read_numbers(options, "alpha", 0.25)

    def compute_class_losses(inputs: LossInputs) -> Value:
        scores = g.move_axis(inputs.predictions, axis, -1)
        if len(alphas) not in (1, scores.shape[-1]):
            options.raise_invalid_value("alpha", f"one number, or one for each of {scores.shape[-1]} classes")
        probabilities = _clip_probabilities(_normalize_scores(g.softmax(scores) if from_logits else scores, -1))
        return -g.log(probabilities) * (1.0 - probabilities) ** gamma * np.array(alphas, np.float32)

    return compute_class_losses


@register_loss("CategoricalFocalCrossentropy", "one_hot")
def categorical_focal_crossentropy(options: ConfigReader) -> LossFunction:
    compute_class_losses = _create_per_class_focal_loss(options)
    smoothing = _read_label_smoothing(options)
    axis = read_axis(options)

    def compute_loss(inputs: LossInputs) -> Value:
        targets = g.move_axis(inputs.align_one_hot(axis)[0], axis, -1)
        return g.reduce_sum(_smooth_labels(targets, smoothing, targets.shape[-1]) * compute_class_losses(inputs), -1)

    return compute_loss


@register_loss("SparseCategoricalFocalCrossentropy", "class_ids")
def sparse_categorical_focal_crossentropy(options: ConfigReader) -> LossFunction:
    compute_class_losses = _create_per_class_focal_loss(options)
    ignored_class = read_ignored_class(options)
    axis = read_axis(options)

    def compute_loss(inputs: LossInputs) -> UnreducedLoss:
        class_ids, mask = _mask_ignored_class(inputs.get_class_ids(axis), ignored_class)
        return UnreducedLoss(_gather_last_axis(compute_class_losses(inputs), class_ids), mask)

    return compute_loss


@register_loss("CategoricalGeneralizedCrossEntropy", "class_ids")
def categorical_generalized_cross_entropy(options: ConfigReader) -> LossFunction:
    q = options.number("q", 0.5, low=EPSILON, high=1)
    return lambda inputs: (1.0 - _gather_last_axis(inputs.predictions, inputs.get_class_ids()) ** q) / q


@register_loss("KLDivergence", "one_hot")
def kl_divergence(options: ConfigReader) -> LossFunction:
    clips_factor = options.flag("clips_factor", True)

    def compute_loss(inputs: LossInputs) -> Value:
        targets, predictions = inputs.align_one_hot()
        # Unlike clip, maximum and minimum propagate the gradient of a prediction that is exactly 1.
        clipped_targets, clipped_predictions = (g.minimum(g.maximum(x, EPSILON), 1.0) for x in (targets, predictions))
        factor = clipped_targets if clips_factor else targets
        return g.reduce_sum(factor * g.log(clipped_targets / clipped_predictions), -1)

    return compute_loss


@register_loss("CTC", "other")
def ctc(options: ConfigReader) -> LossFunction:
    """Return the connectionist temporal classification loss.

    The targets are label sequences padded with 0, which is also the blank index. The predictions are logits.
    """

    def add_log_probabilities(*terms: Value) -> Value:
        maximum = g.stop_gradient(g.reduce_max(g.stack(terms, -1), -1))
        return maximum + g.log(g.reduce_sum(g.exp(g.stack(terms, -1) - maximum[..., None]), -1))

    def shift_columns(x: Value, offset: int, fill_value: float) -> Value:
        return g.pad(x, [(0, 0), (offset, 0)], fill_value)[:, :-offset]

    def compute_loss(inputs: LossInputs) -> Value:
        labels = inputs.targets
        logits = inputs.predictions
        if labels.rank != 2 or logits.rank != 3 or not labels.size:
            inputs.raise_shape_mismatch(
                "labels of shape [batch, length], for an output of shape [batch, time, classes]"
            )
        extended_labels = g.pad(labels, [(0, 0), (1, 1)], steps=(1, 2))  # blanks before, between and after the labels
        row_count, state_count = extended_labels.shape
        is_label = g.not_equal(extended_labels, 0.0)
        can_skip_blank = is_label & g.not_equal(extended_labels, shift_columns(extended_labels, 2, 0.0))
        log_emissions = g.take_along_axis(
            g.log_softmax(logits), g.broadcast(extended_labels[:, None], (row_count, logits.shape[1], state_count))
        )

        def advance_timestep(states: list[Value], step_inputs: list[Value]) -> tuple[list[Value], list[Value]]:
            (log_alpha,) = states  # the forward variables
            skip_term = g.where(can_skip_blank, shift_columns(log_alpha, 2, _LOG_ZERO), _LOG_ZERO)
            log_transitions = add_log_probabilities(log_alpha, shift_columns(log_alpha, 1, _LOG_ZERO), skip_term)
            return [log_transitions + step_inputs[0]], []

        initial_log_alpha = g.pad(g.full((row_count, 1)), [(0, 0), (0, state_count - 1)], _LOG_ZERO)
        (log_alpha,), _ = g.scan(advance_timestep, [initial_log_alpha], [log_emissions])
        final_index = g.cast(2.0 * g.reduce_sum(g.cast(g.not_equal(labels, 0.0), "float32"), -1), "int32")
        log_likelihood = add_log_probabilities(
            _gather_last_axis(log_alpha, final_index),
            _gather_last_axis(shift_columns(log_alpha, 1, _LOG_ZERO), final_index),
        )
        return g.where(log_likelihood < _LOG_ZERO / 2, math.inf, -log_likelihood)

    return compute_loss
