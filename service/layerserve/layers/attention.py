"""Attention layers: dot-product (Luong), additive (Bahdanau), multi-head and grouped-query."""

import math
import operator
from functools import reduce

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Shape, Value
from layerserve.layers.activations import MASKED_SCORE
from layerserve.layers.layer_context import Layer
from layerserve.layers.noise import apply_dropout
from layerserve.layers.registry import layer

# Keras 2 saves the build shapes. The other keys select between implementations with the same result.
_IGNORED_KEYS = ("query_shape", "key_shape", "value_shape", "softmax_robust_masking", "flash_attention")


def _combine_masks(masks: list[Value | None]) -> Value | None:
    present_masks = [g.cast(mask, "bool") for mask in masks if mask is not None]
    return reduce(operator.and_, present_masks) if present_masks else None


def _expand_mask(mask: Value | None, axis: int) -> Value | None:
    return None if mask is None else g.expand_dims(mask, axis)


def _compute_offsets(layer: Layer, query_count: int, key_count: int) -> Value:
    """Return the query index minus the key index, with shape [1, query_count, key_count]."""
    return layer.build_positions(query_count)[None, :, None] - layer.build_positions(key_count)


def _build_causal_mask(layer: Layer, query_count: int, key_count: int) -> Value:
    return layer.build_positions(query_count)[None, :, None] >= layer.build_positions(key_count)


def _compute_attention_weights(scores: Value, mask: Value | None, *, zero_masked: bool) -> Value:
    """Return the masked softmax of `scores`. A fully masked row is uniform, or zero with `zero_masked`."""
    if mask is None:
        return g.softmax(scores)
    weights = g.softmax(g.where(mask, scores, MASKED_SCORE))
    return g.where(mask, weights, 0.0) if zero_masked else weights


@layer("Attention", "AdditiveAttention")
def attention(
    layer: Layer, inputs: list[Value], return_attention_scores: bool = False, use_causal_mask: bool = False
) -> Value | list[Value]:
    if len(inputs) not in (2, 3):
        layer.raise_error(f"expected [query, value] or [query, value, key], got {len(inputs)} inputs")
    query = inputs[0]
    value = inputs[1]
    key = inputs[-1]
    scores = _compute_scores(layer, query, key)
    is_causal = layer.flag("causal") or use_causal_mask
    causal_mask = _build_causal_mask(layer, *scores.shape[-2:]) if is_causal else None
    mask = _combine_masks([_expand_mask(layer.mask_of(value), -2), causal_mask])
    weights = _compute_attention_weights(scores, mask, zero_masked=layer.flag("zero_masked", True))
    weights = apply_dropout(layer, "dropout", weights)
    y = weights @ value
    if layer.mask is not None:
        y = layer.masked(g.where(g.expand_dims(layer.mask, -1), y, 0.0), layer.mask)
    return [y, weights] if return_attention_scores else y


def _compute_scores(layer: Layer, query: Value, key: Value) -> Value:
    if layer.spec.class_name == "AdditiveAttention":
        sums = g.tanh(g.expand_dims(query, -2) + g.expand_dims(key, -3))
        return g.reduce_sum(sums * layer.weight("scale", key.shape[-1:]) if layer.flag("use_scale", True) else sums, -1)
    scale = layer.weight("scale", (), initializer="ones") if layer.flag("use_scale") else None
    if layer.choice("score_mode", ("dot", "concat"), "dot") == "dot":
        scores = query @ g.swap_axes(key)
        return scores if scale is None else scores * scale
    sums = g.expand_dims(query, -2) + g.expand_dims(key, -3)
    total = g.reduce_sum(g.tanh(sums if scale is None else sums * scale), -1)
    return total * layer.weight("concat_score_weight", (), initializer="ones")


def _apply_projection(layer: Layer, sublayer_name: str, x: Value, output_shape: Shape, input_rank: int = 1) -> Value:
    """Apply the dense sublayer `sublayer_name`, which maps the last `input_rank` axes of `x` to `output_shape`."""
    leading_shape = x.shape[:-input_rank]
    input_shape = x.shape[-input_rank:]
    kernel = layer.weight(f"{sublayer_name}/kernel", (*input_shape, *output_shape), option_prefix="kernel")
    y = g.reshape(x, (*leading_shape, math.prod(input_shape))) @ g.reshape(kernel, (math.prod(input_shape), -1))
    if layer.flag("use_bias", True):
        bias = layer.weight(f"{sublayer_name}/bias", output_shape, initializer="zeros", option_prefix="bias")
        y = y + g.reshape(bias, (-1,))
    return g.reshape(y, (*leading_shape, *output_shape))


@layer("MultiHeadAttention", "GroupedQueryAttention", keeps_mask=True, ignores=_IGNORED_KEYS)
def multi_head_attention(
    layer: Layer,
    query: Value,
    value: Value,
    key: Value | None = None,
    query_mask: Value | None = None,
    value_mask: Value | None = None,
    key_mask: Value | None = None,
    attention_mask: Value | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Value | list[Value]:
    if layer.spec.class_name == "GroupedQueryAttention":
        head_count = layer.integer("num_query_heads")
        key_head_count = layer.integer("num_key_value_heads")
        key_size = value_size = layer.integer("head_dim")
    else:
        head_count = key_head_count = layer.integer("num_heads")
        key_size = layer.integer("key_dim")
        value_size = layer.integer("value_dim", key_size)

    def resolve_mask(explicit_mask: Value | None, x: Value | None) -> Value | None:
        return layer.mask_of(x) if explicit_mask is None and x is not None else explicit_mask

    query_mask = resolve_mask(query_mask, query)
    masks = [
        _expand_mask(query_mask, -1),
        _expand_mask(resolve_mask(value_mask, value), -2),
        _expand_mask(resolve_mask(key_mask, key), -2),
    ]
    if use_causal_mask:
        masks.append(_build_causal_mask(layer, query.shape[1], value.shape[1]))
    if layer.has_value("sliding_window"):
        distances = g.absolute(_compute_offsets(layer, query.shape[1], value.shape[1]))
        masks.append(distances < layer.integer("sliding_window"))
    key = value if key is None else key
    if layer.flag("strips_masks"):
        layer.lowered.unmasked_values.update((query, key, value))

    queries = _apply_projection(layer, "query_dense", query, (head_count, key_size))
    keys = _apply_projection(layer, "key_dense", key, (key_head_count, key_size))
    gate = None
    if layer.flag("use_gate"):
        gate = g.sigmoid(_apply_projection(layer, "gate_dense", query, (head_count, value_size)))
    values = _apply_projection(layer, "value_dense", value, (key_head_count, value_size))
    keys = _repeat_heads(keys, head_count)
    values = _repeat_heads(values, head_count)
    mask = _combine_masks([*masks, attention_mask])
    attended, weights = _compute_attention(layer, queries, keys, values, mask, return_attention_scores)
    if gate is not None:
        attended = attended * gate
    output_shape = layer.integers("output_shape", query.shape[-1])
    y = _apply_projection(layer, "output_dense", attended, output_shape, input_rank=2)
    y = layer.masked(y, query_mask)
    return [y, layer.masked(weights, None)] if return_attention_scores else y


def _repeat_heads(x: Value, head_count: int) -> Value:
    *leading_shape, input_head_count, size = x.shape
    if input_head_count == head_count:
        return x
    grouped_shape = (*leading_shape, input_head_count, head_count // input_head_count, size)
    return g.reshape(g.broadcast(g.expand_dims(x, -2), grouped_shape), (*leading_shape, head_count, size))


def _compute_attention(
    layer: Layer, queries: Value, keys: Value, values: Value, mask: Value | None, returns_weights: bool
) -> tuple[Value, Value]:
    """Return the attention output and weights for inputs of shape [batch, ..., head, size].

    The weights have shape [batch, *other axes, head, *query axes, *key axes].
    """
    rank = queries.rank
    if rank < 4 or keys.rank != rank or keys.shape[:-1] != values.shape[:-1]:
        raise ShapeError(
            "expected query, key and value of shape [batch, steps, ..., features], with equal ranks, "
            "and with key and value differing only in features"
        )
    axes = layer.axes("attention_axes", rank - 1, list(range(1, rank - 2)))
    order = [*(axis for axis in range(rank - 1) if axis not in axes), *axes, rank - 1]
    batch_rank = rank - 1 - len(axes)
    queries, keys, values = (g.transpose(x, order) for x in (queries, keys, values))
    batch_shape = queries.shape[:batch_rank]
    query_shape = queries.shape[batch_rank:-1]
    key_shape = keys.shape[batch_rank:-1]

    def flatten_attention_axes(x: Value) -> Value:
        return g.reshape(x, (*x.shape[:batch_rank], -1, x.shape[-1]))

    scaled_queries = flatten_attention_axes(queries) * (1 / math.sqrt(queries.shape[-1]))
    scores = scaled_queries @ g.swap_axes(flatten_attention_axes(keys))
    full_shape = (*batch_shape, *query_shape, *key_shape)
    if mask is not None:
        for _ in range(len(full_shape) - mask.rank):
            mask = g.expand_dims(mask, -2 * len(axes) - 1)
        if len(axes) > 1:
            mask = g.reshape(g.broadcast(mask, full_shape), scores.shape)
    # Keras 3 zeroes masked weights only where it cannot use its fused attention.
    is_fused = rank == 4 and not returns_weights and not layer.number("dropout", 0.0)
    weights = _compute_attention_weights(scores, mask, zero_masked=layer.flag("zero_masked", True) and not is_fused)
    attended = apply_dropout(layer, "dropout", weights) @ flatten_attention_axes(values)
    attended = g.reshape(attended, (*batch_shape, *query_shape, values.shape[-1]))
    return g.transpose(attended, [order.index(axis) for axis in range(rank)]), g.reshape(weights, full_shape)
