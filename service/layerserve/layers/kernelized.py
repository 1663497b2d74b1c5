"""Keras 2's RandomFourierFeatures: a fixed random projection that approximates a kernel machine."""

import math

import numpy as np

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.registry import layer
from layerserve.spec import Config


def _build_uniform_initializer(high: float) -> Config:
    return {"class_name": "RandomUniform", "config": {"minval": 0.0, "maxval": high}}


@layer("RandomFourierFeatures")
def random_fourier_features(layer: Layer, x: Value) -> Value:
    shape = (x.shape[-1], layer.integer("output_dim"))
    distribution = layer.get("kernel_initializer", "gaussian")
    if distribution == "laplacian":  # the tangent of a uniform angle is Cauchy distributed
        kernel = layer.weight(
            "unscaled_kernel",
            shape,
            initializer=_build_uniform_initializer(math.pi),
            transform_initial=np.tan,
            trainable=False,
        )
    else:
        normal_initializer = {"class_name": "RandomNormal", "config": {"stddev": 1.0}}
        kernel = layer.weight(
            "unscaled_kernel",
            shape,
            initializer=normal_initializer if distribution == "gaussian" else distribution,
            trainable=False,
        )
    bias = layer.weight("bias", shape[1:], initializer=_build_uniform_initializer(2 * math.pi), trainable=False)
    initial_scale = layer.number("scale", math.sqrt(shape[0] / 2) if distribution == "gaussian" else 1.0)
    scale = layer.weight(
        "kernel_scale", (1,), initializer={"class_name": "Constant", "config": {"value": initial_scale}}
    )
    return g.elementwise("cos", x @ (kernel / scale) + bias)
