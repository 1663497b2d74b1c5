"""Dense and embedding layers, including their LoRA and quantized variants."""

import re
from collections.abc import Sequence

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Shape, Value
from layerserve.layers.activations import get_activation
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer

LORA_KEYS = ("lora_rank", "lora_alpha")
MAX_INT8 = 127.0


def add_bias(layer: Layer, y: Value) -> Value:
    """Add the layer's bias along the last axis of `y`, if use_bias is set."""
    if not layer.flag("use_bias", True):
        return y
    return y + layer.weight("bias", y.shape[-1:], initializer="zeros")


def get_lora_weight(layer: Layer, name: str, shape: Sequence[int], initializer: str = "glorot_uniform") -> Value:
    """Return the weight `name`. If lora_rank is set, freeze it and add a trainable low-rank update, initially 0."""
    rank = layer.integer("lora_rank", 0, low=0)
    weight = layer.weight(name, shape, initializer=initializer, trainable=not rank)
    if not rank:
        return weight
    a = layer.weight(f"lora_{name}_a", (*shape[:-1], rank), initializer="he_uniform", is_saved=False)
    b = layer.weight(f"lora_{name}_b", (rank, shape[-1]), initializer="zeros", is_saved=False)
    return weight + a @ b * (layer.number("lora_alpha", rank) / rank)


def _get_feature_count(layer: Layer, x: Value) -> int:
    if x.rank < 2:
        layer.raise_error(f"expected an input of [batch, ..., features], got {list(x.shape)}")
    return x.shape[-1]


def _is_int8(layer: Layer) -> bool:
    if layer.has_value("quantization") and layer.get("quantization") != "int8":
        layer.raise_unsupported(f"{layer.text('quantization')} quantization (save the model in float32 or int8)")
    return layer.has_value("quantization")


@layer("Dense", keeps_mask=True, ignores=LORA_KEYS)
def dense(layer: Layer, x: Value) -> Value:
    shape = (_get_feature_count(layer, x), layer.integer("units"))
    if _is_int8(layer):
        return get_activation(layer)(_compute_int8_matmul(layer, x, shape))
    return get_activation(layer)(add_bias(layer, x @ get_lora_weight(layer, "kernel", shape)))


def _compute_int8_matmul(layer: Layer, x: Value, shape: Shape) -> Value:
    """Apply an int8 kernel. Keras also quantizes each input row, unless the config has no activation_quantizer."""
    kernel = layer.weight("kernel", shape, trainable=False)
    bias = layer.weight("bias", shape[1:], initializer="zeros") if layer.flag("use_bias", True) else 0.0
    scale = layer.weight("kernel_scale", shape[1:], initializer="ones", trainable=False)
    quantization_config = layer.get_component("quantization_config")
    quantizer = None
    if quantization_config:
        quantizer = ConfigReader(quantization_config.config, layer.error_context).get_component("activation_quantizer")
    if quantizer and (quantizer.class_name != "AbsMaxQuantizer" or quantizer.config.get("value_range") != [-127, 127]):
        layer.raise_unsupported("a custom activation_quantizer")
    if quantizer or not quantization_config:
        row_scale = g.stop_gradient(MAX_INT8 / (g.reduce_max(g.absolute(x), -1, keep_dims=True) + 1e-7))
        x = _apply_straight_through_estimator(x * row_scale, g.elementwise("rint", x * row_scale))
        scale = scale * row_scale
    return x @ kernel / scale + bias


def _apply_straight_through_estimator(smooth: Value, rounded: Value) -> Value:
    """Return the value of `rounded` with the gradient of `smooth`."""
    return g.stop_gradient(rounded) + (smooth - g.stop_gradient(smooth))


@layer("TernaryDense", keeps_mask=True)
def ternary_dense(layer: Layer, x: Value) -> Value:
    kernel = layer.weight("kernel", (_get_feature_count(layer, x), layer.integer("units")))
    mean_magnitude = g.reduce_mean(g.absolute(kernel))
    threshold = layer.number("threshold") if layer.has_value("threshold") else 0.5 * mean_magnitude
    y = x @ _apply_straight_through_estimator(kernel, g.where(g.absolute(kernel) > threshold, g.sign(kernel), 0.0))
    return get_activation(layer)(add_bias(layer, y if layer.has_value("threshold") else y * mean_magnitude))


@layer("EinsumDense", ignores=LORA_KEYS)
def einsum_dense(layer: Layer, x: Value) -> Value:
    equation = layer.text("equation").replace(" ", "")
    match = re.fullmatch(r"(\.{3})?([a-zA-Z]+)(\.{3})?,([a-zA-Z]+)->(?:\.{3})?([a-zA-Z]+)(?:\.{3})?", equation)
    if match is None:
        layer.raise_invalid_value("equation", 'like "ab,bc->ac", with "..." only at one end')
    leading_ellipsis, input_labels, trailing_ellipsis, kernel_labels, output_labels = match.groups()
    sizes = dict(zip(input_labels, x.shape[-len(input_labels) :] if leading_ellipsis else x.shape, strict=False))
    output_shape = layer.get("output_shape")
    output_shape = output_shape if isinstance(output_shape, list) else [output_shape]
    # output_shape excludes the batch axis and the axes of the ellipsis.
    for label, size in zip(reversed(output_labels), reversed(output_shape), strict=False):
        if label not in sizes:
            sizes[label] = ConfigReader({"output_shape": size}, layer.error_context).integer("output_shape")
    if not set(kernel_labels + output_labels) <= set(sizes):
        layer.raise_invalid_value("output_shape", f"the sizes of the output axes of {equation}")
    y = g.einsum(equation, x, get_lora_weight(layer, "kernel", [sizes[label] for label in kernel_labels]))
    if bias_axes := layer.text("bias_axes", ""):
        if not set(bias_axes) <= set(output_labels):
            layer.raise_invalid_value("bias_axes", f"a subset of the output labels {output_labels}")
        shape = [
            sizes[label] if label in bias_axes else 1
            for label in output_labels[min(map(output_labels.index, bias_axes)) :]
        ]
        if trailing_ellipsis:
            shape += [1] * (y.rank - len(output_labels))
        y = y + layer.weight("bias", shape, initializer="zeros")
    return get_activation(layer)(y)


def _get_embedding_table(layer: Layer) -> Value:
    return get_lora_weight(layer, "embeddings", (layer.integer("input_dim"), layer.integer("output_dim")), "uniform")


def _look_up_embeddings(layer: Layer, table: Value, ids: Value) -> Value:
    return layer.masked(g.gather(table, ids), g.not_equal(ids, 0) if layer.flag("mask_zero") else None)


@layer("Embedding", ignores=LORA_KEYS)
def embedding(layer: Layer, ids: Value) -> Value:
    if not _is_int8(layer):
        return _look_up_embeddings(layer, _get_embedding_table(layer), ids)
    layer.ignore_keys("quantization_config")
    table = layer.weight("embeddings", (layer.integer("input_dim"), layer.integer("output_dim")), trainable=False)
    scales = layer.weight("embeddings_scale", table.shape[:1], initializer="ones", trainable=False)
    return _look_up_embeddings(layer, table / scales[:, None], ids)


@layer("ReversibleEmbedding", ignores=(*LORA_KEYS, "reverse_dtype", "mask_zero", "logit_soft_cap"))
def reversible_embedding(layer: Layer, x: Value, reverse: bool = False) -> Value:
    table = _get_embedding_table(layer)
    if layer.flag("tie_weights", True):
        kernel = g.swap_axes(table)
    else:
        kernel = layer.weight(
            "reverse_embeddings", table.shape[::-1], initializer="uniform", option_prefix="embeddings"
        )
    if not reverse:
        return _look_up_embeddings(layer, table, x)
    if not layer.has_value("logit_soft_cap"):
        return x @ kernel
    return g.tanh(x @ kernel / layer.number("logit_soft_cap")) * layer.number("logit_soft_cap")
