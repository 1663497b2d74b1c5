"""Conversion of a model's compile settings and optimizer state to the format of an export target.

Settings that the target cannot load are omitted, because it would reject the entire file.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from layerserve.errors import InputError
from layerserve.formats.keras.names import convert_to_camel_case
from layerserve.formats.keras.training_config.objective import (
    MetricConfig,
    expand_metrics_per_output,
    expand_per_output,
    read_loss,
    read_metric,
    read_objective,
)
from layerserve.formats.keras.training_config.optimizer import OptimizerConfig, read_optimizer
from layerserve.formats.keras.training_config.settings import METRIC_KEYS, get_compile_settings
from layerserve.optimizers.update_rules import compute_nadam_momentum_product
from layerserve.spec import Array, Component, Config, Dialect, ModelSpec, TensorSpec

# These keys record the implicit behavior of the source framework. The target applies its own behavior instead.
_IMPLIED_KEYS = {
    "divides_by_previous_squares",
    "epsilon_after_correction",
    "accumulates_gradients",
    "epsilon_outside_root",
    "schedule_decay",
}
_KERAS2_ONLY_KEYS = {"fn", "dtype", "jit_compile", "is_legacy_optimizer"}
# Internal classes that Keras expresses as strings.
_KERAS_STRING_NAMES = {"AccuracyByShape": "accuracy", "CrossentropyByShape": "crossentropy"}
_TFJS_LOSS_NAMES = {
    "CosineSimilarity": "cosine_proximity",
    "KLDivergence": "kullback_leibler_divergence",
    "LogCosh": "logcosh",
    "MeanSquaredError": "mean_squared_error",
    "MeanAbsoluteError": "mean_absolute_error",
    "MeanAbsolutePercentageError": "mean_absolute_percentage_error",
    "MeanSquaredLogarithmicError": "mean_squared_logarithmic_error",
    "Hinge": "hinge",
    "SquaredHinge": "squared_hinge",
    "CategoricalHinge": "categorical_hinge",
    "BinaryCrossentropy": "binary_crossentropy",
    "CategoricalCrossentropy": "categorical_crossentropy",
    "SparseCategoricalCrossentropy": "sparse_categorical_crossentropy",
    "Poisson": "poisson",
}
_TFJS_METRIC_NAMES = {
    "AccuracyByShape": "accuracy",
    "SparseCategoricalAccuracy": "accuracy",
    "BinaryAccuracy": "binary_accuracy",
    "CategoricalAccuracy": "categorical_accuracy",
    "BatchPrecision": "precision",
    "MeanSquaredError": "mse",
    "MeanAbsoluteError": "mae",
    "MeanAbsolutePercentageError": "mape",
    "CategoricalCrossentropy": "categorical_crossentropy",
    "SparseCategoricalCrossentropy": "sparse_categorical_crossentropy",
}
# The optimizers of tfjs and their config keys, with the default values of Keras.
_TFJS_OPTIMIZER_DEFAULTS: dict[str, Config] = {
    "SGD": {"momentum": 0.0, "nesterov": False},
    "Adam": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7},
    "Adamax": {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adadelta": {"rho": 0.95, "epsilon": 1e-7},
    "RMSprop": {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7, "centered": False},
}
_CLIP_KEYS = ("clipnorm", "global_clipnorm", "clipvalue")
# The default values of loss and metric options. For any other key, the default is None or 0.
_DEFAULT_OPTION_VALUES = {"reduction": ("auto", "sum_over_batch_size"), "axis": (-1,), "threshold": (0.5,)}


class ExportedTrainingConfig(NamedTuple):
    config: Config  # empty if the target can load none of the settings
    optimizer_state: dict[str, Array]


class _ObjectiveConfig(NamedTuple):
    """The parsed losses and metrics. Each list has one item for each output."""

    losses: list[Component | None]
    loss_weights: list[Any]
    metrics: dict[str, list[list[MetricConfig]]]  # keyed by METRIC_KEYS


def export_keras_compile_config(
    spec: ModelSpec, outputs: Sequence[TensorSpec], *, has_dict_outputs: bool = False
) -> ExportedTrainingConfig:
    """Return the `compile_config` and optimizer state of a Keras 3 file."""
    try:
        objective = _read_objective_config(spec, outputs)
    except InputError:
        return ExportedTrainingConfig({}, {})

    def pack_per_output(values: list[Any], *, unwrap_single: bool = True) -> Any:
        if has_dict_outputs:
            return {output.name: value for output, value in zip(outputs, values, strict=True)}
        return values[0] if unwrap_single and len(values) == 1 else values

    losses = [_serialize_keras_object("losses", loss) if loss else None for loss in objective.losses]
    config: Config = {"optimizer": None, "loss": pack_per_output(losses)}
    if any(weight is not None for weight in objective.loss_weights):
        loss_weights = [1.0 if weight is None else float(weight) for weight in objective.loss_weights]
        config["loss_weights"] = pack_per_output(loss_weights, unwrap_single=False)
    for key, metric_lists in objective.metrics.items():
        entry_lists = [[entry for entry in map(_serialize_keras_metric, metrics) if entry] for metrics in metric_lists]
        config[key] = pack_per_output(entry_lists) if any(entry_lists) else None
    with suppress(InputError):
        source = read_optimizer(spec)
        learning_rate = source.component.config.get("learning_rate", source.build_optimizer().learning_rate_schedule(0))
        optimizer = _remove_keras3_invalid_keys(source.component)
        config["optimizer"] = _serialize_keras_object("optimizers", optimizer, learning_rate=learning_rate)
        target = OptimizerConfig(Component(optimizer.class_name, config["optimizer"]["config"]), "keras3")
        return ExportedTrainingConfig(config, _convert_optimizer_state(spec, source, target))
    return ExportedTrainingConfig(config, {})


def export_tfjs_training_config(spec: ModelSpec, outputs: Sequence[TensorSpec]) -> ExportedTrainingConfig:
    """Return the `trainingConfig` and optimizer state of a tfjs model.

    Both are empty unless tfjs supports the optimizer and every loss, because it cannot load one without the other.
    """
    try:
        objective = _read_objective_config(spec, outputs)
        source = read_optimizer(spec)
        optimizer = source.build_optimizer()
    except InputError:
        return ExportedTrainingConfig({}, {})
    losses = [_get_tfjs_loss_name(loss) for loss in objective.losses]
    has_loss_weights = any(weight not in (None, 1) for weight in objective.loss_weights)
    if not all(losses) or has_loss_weights or not _is_tfjs_optimizer(source.component):
        return ExportedTrainingConfig({}, {})

    class_name = source.component.class_name
    source_config = source.component.config
    target_config = {
        key: default if source_config.get(key) is None else source_config[key]
        for key, default in _TFJS_OPTIMIZER_DEFAULTS[class_name].items()
    }
    target_config["learning_rate"] = optimizer.learning_rate_schedule(0)
    target = OptimizerConfig(Component(class_name, target_config), "tfjs")
    # tfjs cannot load the state of Adamax.
    state = {} if class_name == "Adamax" else _convert_optimizer_state(spec, source, target)
    return ExportedTrainingConfig(
        {
            "loss": losses if len(losses) > 1 else losses[0],
            "metrics": _list_tfjs_metrics(objective.metrics["metrics"], spec.dialect),
            "optimizer_config": _serialize_tfjs_optimizer(target.component),
        },
        {"iter" if key == "0" else f"optimizer/slot_{key}": array for key, array in state.items()},
    )


def _read_objective_config(spec: ModelSpec, outputs: Sequence[TensorSpec]) -> _ObjectiveConfig:
    read_objective(spec, outputs)  # raises InputError, so that invalid settings are not exported
    settings = get_compile_settings(spec)
    output_names = [output.name for output in outputs]
    losses = [read_loss(value, spec) for value in expand_per_output(settings["loss"], output_names, "loss")]
    metrics = {}
    for key in METRIC_KEYS:
        value_lists = expand_metrics_per_output(settings.get(key), output_names, key, spec.dialect)
        metrics[key] = [
            [read_metric(value, spec, loss, output) for value in values]
            for values, loss, output in zip(value_lists, losses, outputs, strict=True)
        ]
    loss_weights = expand_per_output(settings.get("loss_weights") or None, output_names, "loss_weights")
    return _ObjectiveConfig(losses, loss_weights, metrics)


def _convert_optimizer_state(spec: ModelSpec, source: OptimizerConfig, target: OptimizerConfig) -> dict[str, Array]:
    """Return the optimizer state of `spec`, which has the layout of `source`, in the layout of `target`."""
    weights = spec.network.list_trainable_weights()
    state = source.read_state(spec.optimizer_state, weights)
    if state.iterations == 0 and not state.slots:
        return {}
    if source.component.class_name == "SGD" and (source.family == "tfjs") != (target.family == "tfjs"):
        # The momentum slot accumulates gradients in tfjs, and updates (-learning_rate * gradient) in Keras.
        learning_rate = source.build_optimizer().learning_rate_schedule(state.iterations) or 1.0
        scale = np.float32(-learning_rate if source.family == "tfjs" else -1 / learning_rate)
        for slots in state.slots.values():
            slots["momentum"] = slots["momentum"] * scale
    saved_state = target.write_state(state, weights)
    if target.component.class_name == "Nadam":
        beta_1 = target.component.config.get("beta_1") or 0.9
        saved_state[str(len(saved_state))] = compute_nadam_momentum_product(beta_1, state.iterations)
    return saved_state


def _serialize_keras_object(module: str, component: Component, **overrides: Any) -> Any:
    """Return the Keras 3 JSON of `component`, whose class is in `keras.<module>`, with `overrides` in its config."""
    if component.class_name in _KERAS_STRING_NAMES:
        return overrides.get("name", _KERAS_STRING_NAMES[component.class_name])
    omitted_keys = _KERAS2_ONLY_KEYS | _IMPLIED_KEYS
    config = {key: value for key, value in component.config.items() if key not in omitted_keys} | overrides
    if config.get("reduction") == "auto":
        del config["reduction"]
    for key, value in config.items():
        if key == "learning_rate" and isinstance(value, dict):
            schedule = Component(value["class_name"], value["config"])
            config[key] = _serialize_keras_object("optimizers.schedules", schedule)
        elif key in ("learning_rate", "momentum", "delta", "beta", "threshold") and value is not None:
            config[key] = float(value)  # Keras rejects integers for these keys
    return {"module": f"keras.{module}", "class_name": component.class_name, "config": config, "registered_name": None}


def _remove_keras3_invalid_keys(optimizer: Component) -> Component:
    """Remove null values, which Keras 3 rejects for most keys, and all but one of the clipping options.

    Keras 2 accepts several clipping options at once, and Keras 3 only one.
    """
    selected_clip_key = next((key for key in _CLIP_KEYS if optimizer.config.get(key)), None)
    config = {
        key: value
        for key, value in optimizer.config.items()
        if value is not None and (key not in _CLIP_KEYS or key == selected_clip_key)
    }
    return Component(optimizer.class_name, config)


def _serialize_keras_metric(metric: MetricConfig) -> Any:
    """Return the Keras 3 JSON of `metric`, or None if Keras 3 has no equivalent."""
    component = metric.component
    if metric.is_loss and component.class_name in ("CosineSimilarity", "CrossentropyByShape"):
        return None
    class_name = component.class_name.removeprefix("Batch").replace("LogCosh", "LogCoshError")
    # Each loss in _TFJS_LOSS_NAMES also has a class in keras.metrics.
    if not metric.is_loss or class_name in _TFJS_LOSS_NAMES or class_name == "LogCoshError":
        config = {key: value for key, value in component.config.items() if key != "reduction"}
        return _serialize_keras_object("metrics", Component(class_name, config), name=metric.name)
    return _serialize_keras_object("losses", Component(class_name, component.config), name=metric.name)


def _has_default_options(component: Component) -> bool:
    return all(
        value in _DEFAULT_OPTION_VALUES.get(key, (None, 0))
        for key, value in component.config.items()
        if key != "name" and key not in _KERAS2_ONLY_KEYS
    )


def _get_tfjs_loss_name(loss: Component | None) -> str | None:
    return _TFJS_LOSS_NAMES.get(loss.class_name) if loss and _has_default_options(loss) else None


def _get_tfjs_metric_name(metric: MetricConfig, source_dialect: Dialect) -> str | None:
    if source_dialect == "tfjs" and metric.name in ("acc", "ce", "cosine"):
        return metric.name
    return _TFJS_METRIC_NAMES.get(metric.component.class_name) if _has_default_options(metric.component) else None


def _list_tfjs_metrics(metric_lists: list[list[MetricConfig]], source_dialect: Dialect) -> list[str]:
    """Return the names of the supported metrics that every output has. tfjs applies one list to all outputs."""
    name_lists = [[_get_tfjs_metric_name(metric, source_dialect) for metric in metrics] for metrics in metric_lists]
    return [name for name in dict.fromkeys(name_lists[0]) if name and all(name in names for names in name_lists)]


def _is_tfjs_optimizer(optimizer: Component) -> bool:
    """Return whether tfjs has the class of `optimizer` and every option that it uses."""
    return (
        optimizer.class_name in _TFJS_OPTIMIZER_DEFAULTS
        and not any(optimizer.config.get(key) for key in ("amsgrad", "weight_decay", *_CLIP_KEYS))
        and not isinstance(optimizer.config.get("learning_rate"), dict)
    )


def _serialize_tfjs_optimizer(optimizer: Component) -> Config:
    class_name = optimizer.class_name
    key_aliases = {"nesterov": "use_nesterov"}
    if class_name == "RMSprop":
        class_name = "RMSProp"
        key_aliases["rho"] = "decay"
    elif class_name == "SGD" and optimizer.config["momentum"]:
        class_name = "Momentum"
    config = {convert_to_camel_case(key_aliases.get(key, key)): value for key, value in optimizer.config.items()}
    return {"class_name": class_name, "config": config}
