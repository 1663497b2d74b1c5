"""Layers that merge several inputs, and their rules for merging masks."""

import operator
from collections.abc import Callable
from functools import reduce
from string import ascii_letters

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer
from layerserve.layers.regularizers import l2_normalize, read_min_squared_norm

Masks = list[Value | None]


def _is_mask_rule_all(layer: Layer) -> bool:
    """Return whether a step is unmasked only if it is unmasked in every input.

    Otherwise it is unmasked if it is in any input, and masked values are skipped.
    """
    return layer.choice("mask_rule", ("any", "all"), "any") == "all"


def _merge_inputs(layer: Layer, inputs: list[Value], merge_values: Callable[[list[Value], Masks], Value]) -> Value:
    """Merge `inputs` and their masks. Inputs of lower rank gain axes after the batch axis.

    `merge_values` receives the inputs, and the mask that applies to the elements of each.
    """
    rank = max(x.rank for x in inputs)
    masks = [layer.mask_of(x) for x in inputs]
    present_masks = [mask for mask in masks if mask is not None]
    aligned = [g.expand_dims(x, range(1, 1 + rank - x.rank)) if 0 < x.rank < rank else x for x in inputs]
    if _is_mask_rule_all(layer):
        y = merge_values(aligned, [None] * len(inputs))
        return layer.masked(y, reduce(operator.and_, present_masks) if present_masks else None)
    element_masks = [
        None if mask is None or x.rank < rank else g.expand_dims(mask, -1)
        for mask, x in zip(masks, inputs, strict=True)
    ]
    y = merge_values(aligned, element_masks)
    return layer.masked(y, reduce(operator.or_, present_masks) if len(present_masks) == len(masks) else None)


@layer("Add")
def add(layer: Layer, inputs: list[Value]) -> Value:
    return _merge_inputs(layer, inputs, lambda values, _: reduce(operator.add, values))


@layer("Average")
def average(layer: Layer, inputs: list[Value]) -> Value:
    return _merge_inputs(layer, inputs, lambda values, _: reduce(operator.add, values) / len(values))


@layer("Subtract")
def subtract(layer: Layer, inputs: list[Value]) -> Value:
    _require_two_inputs(layer, inputs)
    return _merge_inputs(layer, inputs, lambda values, _: values[0] - values[1])


@layer("Multiply")
def multiply(layer: Layer, inputs: list[Value]) -> Value:
    def multiply_unmasked(values: list[Value], masks: Masks) -> Value:
        factors = [x if mask is None else g.where(mask, x, 1) for x, mask in zip(values, masks, strict=True)]
        y: Value = reduce(operator.mul, factors)
        present_masks = [mask for mask in masks if mask is not None]
        return g.where(reduce(operator.or_, present_masks), y, 0) if len(present_masks) == len(masks) else y

    return _merge_inputs(layer, inputs, multiply_unmasked)


@layer("Maximum", "Minimum")
def maximum_or_minimum(layer: Layer, inputs: list[Value]) -> Value:
    def select_unmasked(values: list[Value], masks: Masks) -> Value:
        y = values[0]
        combined_mask = masks[0]
        for x, mask in zip(values[1:], masks[1:], strict=True):
            x = x if mask is None else g.where(mask, x, y)
            y = y if combined_mask is None else g.where(combined_mask, y, x)
            y = g.elementwise(layer.spec.class_name.lower(), y, x)
            combined_mask = None if combined_mask is None or mask is None else combined_mask | mask
        return y

    return _merge_inputs(layer, inputs, select_unmasked)


@layer("Concatenate")
def concatenate(layer: Layer, inputs: list[Value]) -> Value:
    axis = layer.axis("axis", inputs[0].rank, -1)
    requires_all = _is_mask_rule_all(layer)
    y = g.concatenate(inputs, axis)
    if all(layer.mask_of(x) is None for x in inputs):
        return layer.masked(y, None)
    masks = []
    for x in inputs:
        mask = layer.mask_of(x)
        if mask is not None and mask.rank == x.rank:
            mask = g.reduce(mask, "min" if requires_all else "max", -1)
        masks.append(g.full(x.shape[:-1], True, "bool") if mask is None else mask)
    if axis < y.rank - 1:
        return layer.masked(y, g.concatenate(masks, axis))
    return layer.masked(y, reduce(operator.and_ if requires_all else operator.or_, masks))


@layer("Dot")
def dot(layer: Layer, inputs: list[Value]) -> Value:
    _require_two_inputs(layer, inputs)
    configured_axes = layer.integers("axes", count=2, low=-16, high=16)
    axes = [g.normalize_axis(axis, x.rank) for axis, x in zip(configured_axes, inputs, strict=True)]
    if 0 in axes or inputs[0].shape[axes[0]] != inputs[1].shape[axes[1]]:
        layer.raise_invalid_value("axes", f"non-batch axes of equal size in shapes {[list(x.shape) for x in inputs]}")
    min_squared_norm = read_min_squared_norm(layer)
    if layer.flag("normalize"):
        inputs = [l2_normalize(x, (axis,), min_squared_norm) for x, axis in zip(inputs, axes, strict=True)]
    free_labels = iter(ascii_letters[2:])
    terms = [
        "a" + "".join("b" if index == axis else next(free_labels) for index in range(1, x.rank))
        for x, axis in zip(inputs, axes, strict=True)
    ]
    y = g.einsum(f"{terms[0]},{terms[1]}->{(terms[0] + terms[1][1:]).replace('b', '')}", *inputs)
    return g.expand_dims(y, 1) if y.rank == 1 else y


def _require_two_inputs(layer: Layer, inputs: list[Value]) -> None:
    if len(inputs) != 2:
        layer.raise_error(f"expected 2 inputs, got {len(inputs)}")
