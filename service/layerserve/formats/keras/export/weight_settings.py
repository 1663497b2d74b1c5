"""Export of regularizers, constraints and initializers. None of them affects predictions."""

from layerserve.config_reader import ConfigReader
from layerserve.layers.regularizers import read_named_options
from layerserve.spec import Config, Dialect, LayerSpec

_CONSTRAINT_CLASSES = {"maxnorm": "MaxNorm", "unitnorm": "UnitNorm", "nonneg": "NonNeg", "minmaxnorm": "MinMaxNorm"}


def convert_weight_settings(layer: LayerSpec, source_dialect: Dialect, target_dialect: Dialect) -> Config:
    """Return the regularizers and constraints of `layer` in `target_dialect`. Initializers are never converted."""
    if source_dialect == target_dialect:
        suffixes = ("_regularizer", "_constraint", "_initializer")
        return {key: value for key, value in layer.config.items() if key.endswith(suffixes) and value}
    settings = {}
    for key, value in layer.config.items():
        if not key.endswith(("_regularizer", "_constraint")) or not value:
            continue
        name, options = read_named_options(ConfigReader(layer.config, f'layer "{layer.name}"'), key)
        if name in ("l1", "l2", "l1l2"):
            factors = {norm: options.number(norm, 0.01 if norm == name else 0.0) for norm in ("l1", "l2")}
            settings[key] = {"class_name": "L1L2", "config": factors}
        elif name in _CONSTRAINT_CLASSES:
            settings[key] = {"class_name": _CONSTRAINT_CLASSES[name], "config": options.config}
    return settings
