"""Summation of the gradient terms that a value receives from its uses."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from layerserve import graph as g
from layerserve.graph import Shape, Value


class SliceGradient(NamedTuple):
    """The input gradient of a slice: `gradient` at the indices `ranges`, and zero elsewhere."""

    ranges: tuple[range, ...]
    gradient: Value


GradientTerm: TypeAlias = Value | SliceGradient


def sum_values(values: Iterable[Value]) -> Value:
    """Return the sum of one or more values, added from left to right."""
    return functools.reduce(operator.add, values)


def sum_terms(terms: Sequence[GradientTerm], shape: Shape) -> Value:
    """Return the gradient of a value of `shape` from one or more terms."""
    dense_terms = [term for term in terms if isinstance(term, Value)]
    slices: dict[tuple[range, ...], Value] = {}
    for ranges, gradient in (term for term in terms if isinstance(term, SliceGradient)):
        slices[ranges] = slices[ranges] + gradient if ranges in slices else gradient
    if (concatenated := _try_concatenate_slices(slices, shape)) is not None:
        return sum_values([*dense_terms, concatenated])
    return sum_values([*dense_terms, *(_pad_slice(ranges, gradient, shape) for ranges, gradient in slices.items())])


def _try_concatenate_slices(slices: dict[tuple[range, ...], Value], shape: Shape) -> Value | None:
    """Concatenate slices that tile one axis, as a cell's gates do, so that each element is written once."""
    sliced_axes = {axis for ranges in slices for axis, indices in enumerate(ranges) if indices != range(shape[axis])}
    if len(sliced_axes) != 1:
        return None
    axis = sliced_axes.pop()
    parts = []
    end = 0
    for ranges in sorted(slices, key=lambda ranges: ranges[axis].start):
        if ranges[axis] != range(end, end + len(ranges[axis])):
            return None
        parts.append(slices[ranges])
        end += len(ranges[axis])
    return g.concatenate(parts, axis) if end == shape[axis] else None


def _pad_slice(ranges: tuple[range, ...], gradient: Value, shape: Shape) -> Value:
    if not gradient.size:
        return g.full(shape)
    for axis, indices in enumerate(ranges):
        if indices.step < 0:
            gradient = g.flip(gradient, axis)
    ascending_ranges = [indices[::-1] if indices.step < 0 else indices for indices in ranges]
    widths = [(indices[0], size - 1 - indices[-1]) for indices, size in zip(ascending_ranges, shape, strict=True)]
    return g.pad(gradient, widths, steps=[indices.step for indices in ascending_ranges])


def sum_to_shape(gradient: Value, shape: Shape) -> Value:
    """Sum `gradient` over the axes along which an operand of `shape` was broadcast."""
    aligned_shape = (1,) * (gradient.rank - len(shape)) + shape
    broadcast_axes = [axis for axis, size in enumerate(aligned_shape) if size != gradient.shape[axis]]
    if broadcast_axes and gradient.op == "map" and gradient.attrs["function"] == "negative":
        return -sum_to_shape(gradient.inputs[0], shape)  # there are fewer sums than terms to negate
    if gradient.op == "pool_gradient" and set(broadcast_axes) >= set(range(1, gradient.rank - 1)):
        return sum_to_shape(gradient.inputs[1], shape)  # the op only distributes this input over the spatial axes
    return g.reshape(g.reduce_sum(gradient, broadcast_axes, keep_dims=True), shape)
