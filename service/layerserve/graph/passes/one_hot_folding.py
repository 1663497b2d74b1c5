"""The pass that replaces a dense layer on one-hot vectors by lookups in its weights."""

import operator
from functools import reduce

import numpy as np

from layerserve.graph.interpreter import evaluate_op
from layerserve.graph.ops.elementwise import clip, maximum, minimum
from layerserve.graph.ops.epilogue import Epilogue
from layerserve.graph.ops.linalg import matmul
from layerserve.graph.ops.shape import concatenate, gather, pad, reshape
from layerserve.graph.value import Graph, Value, name_scope, topological_sort


def fold_one_hot(graph: Graph) -> Graph:
    """Replace concatenate(x, one_hot(ids)) @ weights with x @ some rows of weights + a gather from its other rows."""
    if not any(map(_is_one_hot, graph.non_constant_values)):
        return graph
    return graph.rewrite_values(_fold_matmul)


def _is_one_hot(x: Value) -> bool:
    return x.attrs.get("is_one_hot", False) and x.inputs[0].dtype == "int32"


def _list_column_parts(x: Value) -> list[Value]:
    """Return the values whose concatenation on the last axis is `x`."""
    parts = []
    pending = [x]
    while pending:
        part = pending.pop()
        if part.op == "concatenate" and part.attrs["axis"] == part.rank - 1:
            pending += [source for source in reversed(part.inputs) if source.shape[-1]]
        else:
            parts.append(part)
    return parts


def _has_finite_sources(weights: Value) -> bool:
    arrays = [evaluate_op(x) for x in topological_sort([weights]) if not x.inputs]
    with np.errstate(all="ignore"):
        return all(np.isfinite(array.sum()) for array in arrays if array.dtype.kind == "f")


def _fold_matmul(original: Value, x: Value) -> Value:
    if x.op != "matmul" or x.inputs[1].rank != 2 or not x.inputs[1].is_constant:
        return x
    weights = x.inputs[1]
    parts = _list_column_parts(x.inputs[0])
    if not any(map(_is_one_hot, parts)) or not _has_finite_sources(weights):  # zero times infinity is NaN
        return x
    epilogue = Epilogue.from_value(x)
    with name_scope(x.layer_name):
        dense_parts = []
        dense_weights = []
        lookups = []
        start = 0
        for part in parts:
            depth = part.shape[-1]
            rows = weights[start : start + depth]
            start += depth
            if _is_one_hot(part):
                # An id outside [0, depth) selects a row of zeros.
                ids = maximum(minimum(reshape(part.inputs[0], part.shape[:-1]), depth), -1) + 1
                lookups.append(gather(pad(rows, [(1, 1), (0, 0)]), ids))
            else:
                dense_parts.append(part)
                dense_weights.append(rows)
        first_term = epilogue.bias
        if dense_parts:
            product = matmul(concatenate(dense_parts), concatenate(dense_weights, 0))
            first_term = Epilogue(epilogue.bias).attach_to_op(product)
        total: Value = reduce(operator.add, [y for y in (first_term, *lookups, epilogue.addend) if y is not None])
        return clip(total, epilogue.low, epilogue.high) if epilogue.has_bounds else total
