"""The losses and metrics of a model, packed into one vector of sums that is accumulated over a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from layerserve import graph as g
from layerserve.errors import InputError, ShapeError
from layerserve.graph import Value
from layerserve.objectives.class_metrics import compute_confusion_matrix
from layerserve.objectives.loss import Loss
from layerserve.objectives.loss_inputs import LossInputs
from layerserve.objectives.metric import MetricFunction, MetricSums, MetricWeighting, divide_no_nan
from layerserve.spec import Array


class FrameworkConventions(NamedTuple):
    """The differences between Keras 2, Keras 3 and tfjs in how losses and metrics are computed."""

    uses_logits: bool = True
    uses_logits_of_any_axis: bool = False
    applies_masks: bool = True
    masks_mean_metrics_only: bool = False
    counts_rows_once: bool = False
    regularizes_in_evaluate: bool = True
    regularizes_frozen_weights: bool = True
    min_squared_norm: float = 1e-12  # in the L2 normalization of the orthogonal regularizer


class Metric(NamedTuple):
    name: str
    function: MetricFunction
    is_weighted: bool
    is_maximized: bool = False  # higher values are better; false for a loss that is used as a metric


class OutputObjective(NamedTuple):
    """The loss and the metrics of one model output."""

    output_index: int
    output_name: str
    loss: Loss | None
    loss_weight: float
    metrics: list[Metric]


class OutputTensors(NamedTuple):
    """The results of the forward pass for one OutputObjective."""

    predictions: Value
    logits: Value | None
    mask: Value | None
    is_probability: bool  # the output activation is softmax or sigmoid, even if `logits` is None


class PackedMetrics:
    """Named MetricSums, concatenated into `vector`. The loss is first, so `vector[0]` is the sum of the loss."""

    def __init__(
        self, training_loss: Value, metrics: dict[str, MetricSums], confusion_matrices: dict[str, MetricSums]
    ) -> None:
        self.training_loss = training_loss
        self._metric_readers: dict[str, Callable[[Array], Any]] = {}
        self._matrix_readers: dict[str, Callable[[Array], Any]] = {}
        segments: list[Value] = []
        for readers, sums_by_name in ((self._metric_readers, metrics), (self._matrix_readers, confusion_matrices)):
            for name, metric_sums in sums_by_name.items():
                readers[name] = _create_result_reader(metric_sums, sum(segment.size for segment in segments))
                segments += metric_sums.sums
        self.vector = g.concatenate([g.reshape(segment, [segment.size]) for segment in segments])

    @property
    def names(self) -> list[str]:
        return list(self._metric_readers)

    def compute_metric(self, name: str, totals: Array) -> Any:
        """Return metric `name` from the accumulated vector `totals`: a float, or a list per threshold or class."""
        return self._metric_readers[name](totals)

    def compute_confusion_matrices(self, totals: Array) -> dict[str, list[list[int]]]:
        return {name: read_result(totals) for name, read_result in self._matrix_readers.items()}


def _create_result_reader(metric_sums: MetricSums, offset: int) -> Callable[[Array], Any]:
    """Return a function that computes a metric from the accumulated vector, where its sums start at `offset`."""
    spans = []
    for segment in metric_sums.sums:
        spans.append((slice(offset, offset + segment.size), segment.shape))
        offset += segment.size
    result_fn = metric_sums.result_fn

    def read_result(totals: Array) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(result_fn(*(totals[span].reshape(shape) for span, shape in spans))).tolist()

    return read_result


@dataclass(frozen=True, eq=False)
class Objective:
    """The losses and metrics of all evaluated outputs of a model."""

    output_objectives: list[OutputObjective]
    conventions: FrameworkConventions

    @property
    def maximized_metric_names(self) -> set[str]:
        """The metrics for which higher values are better. All other metrics, and the losses, are minimized."""
        return {metric.name for output in self.output_objectives for metric in output.metrics if metric.is_maximized}

    def build_metrics(
        self,
        outputs: Sequence[OutputTensors],
        targets_and_weights: Sequence[Value],
        penalty: Value | None,
        *,
        batch_count: int = 1,
        confusion_matrix_requested: bool = False,
    ) -> PackedMetrics:
        """Build the graph of all losses and metrics. Raise InputError if the shapes are incompatible.

        `targets_and_weights` holds the targets of each OutputObjective, optionally followed by the sample weights of
        each. `penalty` is added to the loss of every batch; if it varies between batches, pass its mean.
        """
        output_count = len(self.output_objectives)
        row_count = g.constant(targets_and_weights[0].shape[0], "float32")
        all_targets = targets_and_weights[:output_count]
        all_sample_weights: Sequence[Value | None] = targets_and_weights[output_count:] or [None] * output_count
        reported_total = training_total = g.constant(0.0, "float32") if penalty is None else penalty
        losses: dict[str, MetricSums] = {}
        metrics: dict[str, MetricSums] = {}
        confusion_matrices: dict[str, MetricSums] = {}
        for objective, output, targets, sample_weights in zip(
            self.output_objectives, outputs, all_targets, all_sample_weights, strict=False
        ):
            output_name = objective.output_name
            inputs = _create_loss_inputs(objective, output, targets, batch_count)
            unweighted = MetricWeighting(
                None, output.mask, self.conventions.masks_mean_metrics_only, self.conventions.counts_rows_once
            )
            weighted = unweighted._replace(sample_weights=sample_weights)
            try:
                with g.name_scope(f"targets of {output_name}"):
                    if objective.loss is not None:
                        batch_losses = objective.loss.compute_batch_losses(inputs, sample_weights, output.mask)
                        reported_loss, training_loss = map(g.reduce_mean, batch_losses)
                        losses[f"{output_name}_loss"] = _compute_loss_sums(reported_loss, row_count)
                        reported_total = reported_total + reported_loss * objective.loss_weight
                        training_total = training_total + training_loss * objective.loss_weight
                    for metric in objective.metrics:
                        metrics[metric.name] = metric.function(inputs, weighted if metric.is_weighted else unweighted)
                    if confusion_matrix_requested and _is_classification_output(objective, output):
                        confusion_matrices[output_name] = _compute_confusion_sums(objective.loss, inputs, output)
            except ShapeError as error:
                raise InputError(f'the loss or a metric does not fit output "{output_name}": {error}') from None
        if confusion_matrix_requested and not confusion_matrices:
            raise InputError("a confusion matrix requires a classification output, but the model has none")
        total_loss = {"loss": _compute_loss_sums(reported_total, row_count)}
        output_losses = losses if len(losses) > 1 else {}
        return PackedMetrics(training_total, total_loss | output_losses | metrics, confusion_matrices)


def _create_loss_inputs(
    objective: OutputObjective, output: OutputTensors, targets: Value, batch_count: int
) -> LossInputs:
    predictions = g.cast(output.predictions, "float32")
    if predictions.shape[:1] != targets.shape[:1] or not predictions.size:
        raise InputError(
            f'output "{objective.output_name}" cannot be evaluated: expected values for each of {targets.shape[0]} '
            f"rows, got shape {list(predictions.shape)}"
        )
    inputs = LossInputs(objective.output_name, targets, predictions, output.logits, batch_count)
    # A one-hot loss also accepts class ids, such as a CSV column. The output's metrics then get one-hot targets too.
    if objective.loss is not None and objective.loss.target_type == "one_hot" and inputs.has_class_ids():
        with g.name_scope(f"targets of {objective.output_name}"):
            return LossInputs(objective.output_name, *inputs.align_one_hot(), output.logits, batch_count)
    return inputs


def _is_classification_output(objective: OutputObjective, output: OutputTensors) -> bool:
    target_type = objective.loss.target_type if objective.loss else "values"
    return target_type in ("binary", "one_hot", "class_ids") or (target_type == "values" and output.is_probability)


def _compute_loss_sums(mean_loss: Value, row_count: Value) -> MetricSums:
    return MetricSums([mean_loss * row_count, row_count], divide_no_nan)


def _compute_confusion_sums(loss: Loss | None, inputs: LossInputs, output: OutputTensors) -> MetricSums:
    threshold = 0.0 if loss and loss.from_logits and not output.is_probability else 0.5
    counts = compute_confusion_matrix(inputs, output.mask, threshold, loss.ignored_class if loss else None)
    return MetricSums([counts], lambda totals: totals.round().astype(np.int64))
