"""Rejection of new versions whose weights are NaN or infinite, as those of a diverged fit are."""

import numpy as np

from layerserve.errors import ModelError
from layerserve.spec import LayerSpec, Weight
from layerserve.utils.formatting import quote_value

# Non-trainable weights that are computed from data or from trained weights.
_STATISTIC_NAMES = {"mean", "variance", "moving_mean", "moving_variance", "kernel_scale", "embeddings_scale"}
_ADDITIVE_WEIGHT_NAMES = {"bias", "embeddings"}
_SOFTMAX_NAMES = ("softmax", "log_softmax", "logsoftmax")
_MASK_PRESERVING_LAYERS = {"add", "reshape", "flatten", "identity", "dropout"}


def check_finite_weights(network: LayerSpec) -> None:
    """Raise ModelError if a weight of `network` has a NaN, or an infinity that is not intentional."""
    for layer in network.iter_layers():
        for name, weight in layer.weights.items():
            if weight.array.dtype.kind != "f" or np.isfinite(weight.array).all():
                continue
            has_nan = np.isnan(weight.array).any()
            if has_nan or not _is_intentional_infinity(network, layer, name, weight):
                raise ModelError(
                    f"weight {quote_value(weight.name)}: expected finite numbers, got "
                    f"{'NaN' if has_nan else 'infinity'}; the training probably diverged, so use an earlier checkpoint"
                )


def _is_intentional_infinity(network: LayerSpec, layer: LayerSpec, name: str, weight: Weight) -> bool:
    """Return whether `weight` is a constant, such as a plugin's bin edges, or masks classes of a softmax with -inf."""
    if not weight.trainable:
        return name not in _STATISTIC_NAMES
    if name not in _ADDITIVE_WEIGHT_NAMES or not np.isfinite(weight.array.max(axis=-1)).all():
        return False
    if (activation := layer.config.get("activation")) not in (None, "linear"):
        return activation in _SOFTMAX_NAMES
    return any(_feeds_softmax(parent, layer) for parent in network.iter_layers() if layer in parent.layers)


def _feeds_softmax(network: LayerSpec, source: LayerSpec) -> bool:
    """Return whether the output of `source` reaches a softmax in `network`, whose layers are in topological order."""
    masked_names = {source.name}
    for previous, layer in zip(network.layers, network.layers[1:], strict=False):
        source_names = {reference.layer for call in layer.calls for reference in call.sources} or {previous.name}
        if masked_names.isdisjoint(source_names):
            continue
        class_name = layer.class_name.rpartition(".")[2].lower()
        if (layer.config.get("activation") if class_name == "activation" else class_name) in _SOFTMAX_NAMES:
            return True
        if class_name in _MASK_PRESERVING_LAYERS:
            masked_names.add(layer.name)
    return False
