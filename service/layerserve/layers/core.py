"""Identity, Masking, the layers that add losses and metrics, and the core classes that cannot be served."""

from layerserve import graph as g
from layerserve.config_reader import ConfigReader
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.lowered_model import ConfigRef
from layerserve.layers.registry import layer, register_unsupported

register_unsupported(
    "TFSMLayer",
    "KerasLayer",
    reason="it refers to a TensorFlow SavedModel, which is a graph outside the file. Rebuild that part from layers",
)
register_unsupported(
    "TorchModuleWrapper",
    "JaxLayer",
    "FlaxLayer",
    reason="it wraps another framework's code, which is never run from a file. Rebuild that part from Keras layers",
)
register_unsupported(
    "DenseFeatures",
    "SequenceFeatures",
    reason="it needs TensorFlow's feature columns. Use the preprocessing layers, such as StringLookup, instead",
)
register_unsupported(
    "Wrapper", "AbstractRNNCell", "Layer", reason="it is a base class and computes nothing. Remove it from the model"
)
register_unsupported(
    "Merge",
    reason="it merges by a Python function, or inside a nested model. Save the model again with the merge layers of "
    "Keras 2",
)


@layer("Identity", keeps_mask=True)
def identity(layer: Layer, x: Value | list[Value]) -> Value | list[Value]:
    return x


@layer("Masking")
def masking(layer: Layer, x: Value) -> Value:
    mask = g.reduce_max(g.not_equal(x, layer.number("mask_value", 0.0)), -1, keep_dims=True)
    return layer.masked(g.where(mask, x, 0.0), g.squeeze(mask, -1))


@layer("ActivityRegularization", keeps_mask=True)
def activity_regularization(layer: Layer, x: Value) -> Value:
    regularizer = {"class_name": "L1L2", "config": {key: layer.number(key, 0.0) for key in ("l1", "l2")}}
    if not layer.has_value("activity_regularizer"):
        options = ConfigReader({"l1, l2": regularizer}, layer.error_context)
        layer.lowered.activity_regularizers.append((x, ConfigRef(options, "l1, l2")))
    return x


@layer("AddLoss", ignores=("unconditional",))
def add_loss(layer: Layer, x: Value) -> Value:
    """Add the mean of `x` to the loss. Keras 2's model.add_loss inserts this layer into a functional model."""
    layer.lowered.added_losses.append(g.reduce_mean(x))
    return x


@layer("AddMetric", ignores=("aggregation", "metric_name"))
def add_metric(layer: Layer, x: Value) -> Value:
    """Return `x`. Keras 2's model.add_metric inserts this layer; evaluate does not report its metric."""
    return x
