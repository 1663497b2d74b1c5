"""The metric registry, and the partial sums through which a metric accumulates over a dataset."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.objectives.loss import LossFunction, combine_masks, compute_unreduced_loss
from layerserve.objectives.loss_inputs import LossInputs, multiply_weights
from layerserve.spec import Array


class MetricSums(NamedTuple):
    """Sums over the rows of one run. They are accumulated over the dataset in float64, then passed to `result_fn`."""

    sums: list[Value]
    result_fn: Callable[..., Any]


class MetricWeighting(NamedTuple):
    sample_weights: Value | None
    mask: Value | None
    # Keras 3 differs from Keras 2 in two ways: only its mean metrics apply the mask, and each row has a total weight
    # of 1 in a mean, regardless of its timestep count.
    masks_mean_metrics_only: bool
    counts_rows_once: bool

    def compute_element_weights(self, inputs: LossInputs, values: Value) -> Value:
        """Return the weight of each element of `values`, for a metric that is not a mean metric."""
        factors = [self.sample_weights, None if self.masks_mean_metrics_only else self.mask]
        aligned_factors = [None if factor is None else inputs.align_weights(factor, values) for factor in factors]
        weights = multiply_weights(*aligned_factors)
        return g.broadcast(1.0 if weights is None else weights, values.shape)


MetricFunction: TypeAlias = Callable[[LossInputs, MetricWeighting], MetricSums]
MetricFactory: TypeAlias = Callable[[ConfigReader], MetricFunction]


class MetricDefinition(NamedTuple):
    factory: MetricFactory
    default_name: str
    is_maximized: bool  # higher values are better


METRICS: dict[str, MetricDefinition] = {}


def register_metric(
    class_name: str, default_name: str, *, is_maximized: bool = True
) -> Callable[[MetricFactory], MetricFactory]:
    """Return a decorator that adds a factory to METRICS under `class_name`."""

    def register_factory(factory: MetricFactory) -> MetricFactory:
        METRICS[class_name] = MetricDefinition(factory, default_name, is_maximized)
        return factory

    return register_factory


def divide_no_nan(numerator: Array, denominator: Array) -> Array:
    """Return `numerator / denominator`, or 0 where `denominator` is 0."""
    return np.where(denominator == 0, 0.0, numerator / np.where(denominator == 0, 1.0, denominator))


def create_mean_metric(function: LossFunction) -> MetricFunction:
    """Return a metric that computes the weighted mean of the values of `function`."""

    def compute_sums(inputs: LossInputs, weighting: MetricWeighting) -> MetricSums:
        loss = compute_unreduced_loss(function, inputs)
        values = g.cast(loss.values, "float32")
        sample_weights = weighting.sample_weights
        if weighting.masks_mean_metrics_only and sample_weights is None and weighting.mask is None:
            loss = loss._replace(mask=None)  # in this case Keras 3 counts an ignored class as a value of 0
        aligned_weights = None if sample_weights is None else inputs.align_weights(sample_weights, values)
        weights = multiply_weights(aligned_weights, combine_masks(inputs, loss, weighting.mask))
        if weights is None:
            sums = [g.reduce_sum(values), g.constant(values.size, "float32")]
        else:
            sums = [g.reduce_sum(values * weights), g.reduce_sum(g.broadcast(weights, values.shape))]
        values_per_row = values.size // values.shape[0]
        if weighting.counts_rows_once and values_per_row > 1:
            sums = [total / float(values_per_row) for total in sums]
        return MetricSums(sums, divide_no_nan)

    return compute_sums
