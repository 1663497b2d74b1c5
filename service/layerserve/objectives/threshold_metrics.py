"""Metrics computed from the true and false positives and negatives at one or more thresholds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import NamedTuple

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.errors import LimitError
from layerserve.graph import Value
from layerserve.objectives.loss_inputs import EPSILON, LossInputs
from layerserve.objectives.metric import MetricFunction, MetricSums, MetricWeighting, divide_no_nan, register_metric
from layerserve.objectives.settings import MAX_LIST_LENGTH, read_numbers
from layerserve.spec import Array

MAX_HISTOGRAM_SIZE = 2**24
_EXCLUDED_SCORE = -1e10  # replaces the scores outside the top k


class ConfusionCounts(NamedTuple):
    """Counts of shape [label_count, threshold_count]. `label_count` is 1 unless the metric is multi-label."""

    true_positives: Array
    false_positives: Array
    true_negatives: Array
    false_negatives: Array

    @property
    def precision(self) -> Array:
        return divide_no_nan(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> Array:
        return divide_no_nan(self.true_positives, self.true_positives + self.false_negatives)

    @property
    def sensitivity(self) -> Array:
        return self.recall

    @property
    def specificity(self) -> Array:
        return divide_no_nan(self.true_negatives, self.true_negatives + self.false_positives)

    @property
    def false_positive_rate(self) -> Array:
        return divide_no_nan(self.false_positives, self.true_negatives + self.false_positives)


@dataclass(frozen=True)
class _ThresholdMetric:
    """A metric that accumulates a histogram of the number of thresholds that each score exceeds.

    The ConfusionCounts at all thresholds are derived from the final histogram and passed to `result_fn`.
    """

    thresholds: Sequence[float]
    result_fn: Callable[[ConfusionCounts], Array]
    is_evenly_spaced: bool = False
    top_k: int | None = None
    class_id: int | None = None
    from_logits: bool = False
    is_multi_label: bool = False
    label_weights: Sequence[float] = ()

    def __call__(self, inputs: LossInputs, weighting: MetricWeighting) -> MetricSums:
        targets, scores = inputs.align_one_hot()
        weights = weighting.compute_element_weights(inputs, scores)
        label_count = scores.shape[-1] if self.is_multi_label else 1
        if self.from_logits:
            scores = g.sigmoid(scores)
        if self.top_k:
            scores = g.where(g.argsort(g.argsort(-scores)) < self.top_k, scores, _EXCLUDED_SCORE)
        if self.label_weights and not self.is_multi_label:
            weights = weights * np.array(self.label_weights, np.float32)
        if self.class_id is not None:
            targets, scores, weights = (x[..., self.class_id, None] for x in (targets, scores, weights))
        bin_count = len(self.thresholds) + 1
        histogram_size = label_count * 2 * bin_count
        if histogram_size > MAX_HISTOGRAM_SIZE:
            raise LimitError(
                f"{label_count} labels at {len(self.thresholds)} thresholds require {histogram_size} histogram bins; "
                f"the limit is {MAX_HISTOGRAM_SIZE}"
            )
        flat_indices = self._compute_bin_indices(scores) + g.where(g.not_equal(targets, 0.0), float(bin_count), 0.0)
        if self.is_multi_label:
            flat_indices = flat_indices + np.arange(label_count, dtype=np.float32) * (2 * bin_count)
        histogram = g.reshape(g.scatter_add(weights, flat_indices, histogram_size), (label_count, 2, bin_count))
        return MetricSums([histogram], self._compute_result)

    def _compute_bin_indices(self, scores: Value) -> Value:
        if not self.is_evenly_spaced:
            return _count_exceeded_thresholds(scores, sorted(self.thresholds))
        clipped_scores = g.where(scores > 0.0, g.minimum(scores, 1.0), 0.0)
        min_index = 1.0 if self.thresholds[0] < 0 else 0.0
        return g.maximum(g.elementwise("ceil", clipped_scores * float(len(self.thresholds) - 1)), min_index)

    def _compute_result(self, histogram: Array) -> Array:
        ranks = np.searchsorted(np.sort(self.thresholds), self.thresholds, side="right") - 1
        predicted_negatives = histogram.cumsum(-1)[..., ranks]
        predicted_positives = histogram[..., ::-1].cumsum(-1)[..., ::-1][..., ranks + 1]
        counts = ConfusionCounts(
            true_positives=predicted_positives[:, 1],
            false_positives=predicted_positives[:, 0],
            true_negatives=predicted_negatives[:, 0],
            false_negatives=predicted_negatives[:, 1],
        )
        return self.result_fn(counts)


def _count_exceeded_thresholds(scores: Value, thresholds: list[float]) -> Value:
    """Return the number of the ascending `thresholds` that are less than each score, by binary search."""
    stride = 1 << (len(thresholds).bit_length() - 1)
    padded_thresholds = g.constant(thresholds + [np.inf] * (2 * stride - len(thresholds)), "float32")
    counts = g.where(scores > thresholds[stride - 1], float(stride), 0.0)
    while stride := stride // 2:
        counts = counts + g.where(scores > g.gather(padded_thresholds, counts + (stride - 1.0)), float(stride), 0.0)
    return counts


def _read_class_id(options: ConfigReader) -> int | None:
    return options.integer("class_id", low=0) if options.has_value("class_id") else None


def _create_confusion_metric(metric_name: str, options: ConfigReader) -> MetricFunction:
    """Return a metric that reports attribute `metric_name` of the ConfusionCounts at each threshold."""
    top_k = options.integer("top_k") if options.has_value("top_k") else None
    thresholds = read_numbers(options, "thresholds", _EXCLUDED_SCORE if top_k else 0.5)
    return _ThresholdMetric(
        thresholds, lambda counts: getattr(counts, metric_name).squeeze(), top_k=top_k, class_id=_read_class_id(options)
    )


def _read_uniform_thresholds(options: ConfigReader, min_count: int) -> list[float]:
    threshold_count = options.integer("num_thresholds", 200, low=min_count, high=MAX_LIST_LENGTH)
    return [0.5] if threshold_count == 1 else [index / (threshold_count - 1) for index in range(threshold_count)]


def _create_constrained_metric(metric_name: str, constraint_name: str, options: ConfigReader) -> MetricFunction:
    """Return the maximum of `metric_name` over the thresholds where `constraint_name` is at least its option value."""
    min_value = np.float32(options.number(constraint_name, low=0, high=1))
    thresholds = _read_uniform_thresholds(options, 1)

    def compute_result(counts: ConfusionCounts) -> Array:
        is_feasible = getattr(counts, constraint_name).astype(np.float32) >= min_value
        return np.array(getattr(counts, metric_name).max(where=is_feasible, initial=0))

    return _ThresholdMetric(
        thresholds, compute_result, is_evenly_spaced=len(thresholds) > 1, class_id=_read_class_id(options)
    )


for _name in (*ConfusionCounts._fields, "precision", "recall"):
    _is_maximized = _name not in ("false_positives", "false_negatives")
    _factory = partial(_create_confusion_metric, _name)
    register_metric(_name.title().replace("_", ""), _name, is_maximized=_is_maximized)(_factory)
for _name, _constraint in (*permutations(["sensitivity", "specificity"]), *permutations(["precision", "recall"])):
    _factory = partial(_create_constrained_metric, _name, _constraint)
    register_metric(f"{_name.title()}At{_constraint.title()}", f"{_name}_at_{_constraint}")(_factory)


def _interpolate_pr_areas(counts: ConfusionCounts) -> Array:
    """Return the area under the precision-recall curve between each pair of adjacent thresholds.

    As in Davis and Goadrich (2006), the true positives, not the precision, are linear in the predicted positives.
    """
    true_positives = counts.true_positives
    positives = true_positives + counts.false_positives
    true_positive_deltas = -np.diff(true_positives)
    slope = divide_no_nan(true_positive_deltas, -np.diff(positives))
    intercept = true_positives[:, 1:] - slope * positives[:, 1:]
    positive_ratio = np.where(positives[:, 1:] > 0, divide_no_nan(positives[:, :-1], positives[:, 1:]), 1.0)
    support = (true_positives + counts.false_negatives)[:, 1:]
    return divide_no_nan(slope * (true_positive_deltas + intercept * np.log(positive_ratio)), support)


@register_metric("AUC", "auc")
def auc(options: ConfigReader) -> MetricFunction:
    curve = options.choice("curve", ("ROC", "roc", "PR", "pr"), "ROC").upper()
    method = options.choice("summation_method", ("interpolation", "minoring", "majoring"), "interpolation")
    interior_thresholds = _read_uniform_thresholds(options, 2)[1:-1]
    is_multi_label = options.flag("multi_label")
    if options.has_value("thresholds"):
        interior_thresholds = sorted(read_numbers(options, "thresholds"))
    label_weights = read_numbers(options, "label_weights") if options.has_value("label_weights") else []
    options.ignore_keys("num_labels")

    def compute_result(counts: ConfusionCounts) -> Array:
        if curve == "PR" and method == "interpolation":
            areas = _interpolate_pr_areas(counts)
        else:
            x, y = (counts.false_positive_rate, counts.recall) if curve == "ROC" else (counts.recall, counts.precision)
            endpoints = np.stack([y[:, :-1], y[:, 1:]])
            heights = {"interpolation": endpoints.mean(0), "minoring": endpoints.min(0), "majoring": endpoints.max(0)}
            areas = -np.diff(x) * heights[method]
        weights = np.array(label_weights if is_multi_label and label_weights else [1.0] * len(areas))
        return divide_no_nan(areas.sum(-1) @ weights, weights.sum())

    threshold_metric = _ThresholdMetric(
        [-EPSILON, *interior_thresholds, 1 + EPSILON],
        compute_result,
        is_evenly_spaced=not options.has_value("thresholds"),
        from_logits=options.flag("from_logits"),
        is_multi_label=is_multi_label,
        label_weights=label_weights,
    )

    def compute_sums(inputs: LossInputs, weighting: MetricWeighting) -> MetricSums:
        if label_weights and len(label_weights) != inputs.predictions.shape[-1]:
            options.raise_invalid_value("label_weights", f"{inputs.predictions.shape[-1]} numbers")
        return threshold_metric(inputs, weighting)

    return compute_sums
