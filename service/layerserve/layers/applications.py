"""The custom layers of keras.applications, used by ConvNeXt and Inception-ResNet."""

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer


@layer("LayerScale")
def layer_scale(layer: Layer, x: Value) -> Value:
    initializer = {"class_name": "Constant", "config": {"value": layer.number("init_values")}}
    return x * layer.weight("gamma", [layer.integer("projection_dim")], initializer=initializer)


@layer("StochasticDepth")
def stochastic_depth(layer: Layer, x: Value) -> Value:
    rate = layer.number("drop_path_rate", low=0, high=1)
    if not layer.training:
        return x
    return g.where(layer.uniform((x.shape[0], *[1] * (x.rank - 1))) < rate, 0.0, x / (1 - rate))


@layer("CustomScaleLayer")
def scaled_residual(layer: Layer, inputs: list[Value]) -> Value:
    shortcut, residual = inputs
    return shortcut + residual * layer.number("scale")
