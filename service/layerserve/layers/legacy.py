"""The layers of Keras 1 and 2.0 that have no equivalent in later releases."""

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer
from layerserve.layers.regularizers import EPSILON


@layer("CosineMerge")
def cosine_merge(layer: Layer, inputs: list[Value]) -> Value:
    """Merge(mode="cos"). Unlike Dot(normalize=True), it divides by the inputs' Gram matrices, and adds an axis."""
    left, right = inputs

    def compute_dot(first: Value, second: Value) -> Value:
        product: Value = layer.inner("dot", "Dot", {"axes": layer.get("axes")}, [first, second])
        return product

    norms = g.sqrt(g.relu(compute_dot(left, left) * compute_dot(right, right)))  # K.sqrt clips at 0
    return g.expand_dims(compute_dot(left, right) / g.maximum(norms, EPSILON), 1)
