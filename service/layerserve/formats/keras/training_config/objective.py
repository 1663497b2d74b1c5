"""Reading of losses and metrics with each framework's names, semantics and reported metric names."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from layerserve.config_reader import ConfigReader
from layerserve.errors import InputError
from layerserve.formats.keras.names import convert_to_snake_case, reserve_name
from layerserve.formats.keras.training_config.settings import (
    METRIC_KEYS,
    build_unsupported_component_error,
    find_class_name,
    get_compile_settings,
    normalize_component_name,
    parse_component,
    reject_unread_keys,
)
from layerserve.objectives.loss import LOSSES, REDUCTIONS, Loss
from layerserve.objectives.metric import METRICS, MetricFunction, create_mean_metric
from layerserve.objectives.objective import FrameworkConventions, Metric, Objective, OutputObjective
from layerserve.objectives.settings import read_ignored_class
from layerserve.spec import Component, Config, Dialect, ModelSpec, TensorSpec
from layerserve.utils.formatting import MAX_QUOTED_LENGTH, format_repr
from layerserve.utils.nest import flatten_structure

MAX_METRICS = 256
# Bounds the size of the metrics setting, configs included, before it is expanded for each output.
_MAX_METRIC_CONFIG_VALUES = MAX_METRICS * 64

_CONVENTIONS: dict[Dialect, FrameworkConventions] = {
    "tfjs": FrameworkConventions(
        uses_logits=False, applies_masks=False, counts_rows_once=True, regularizes_in_evaluate=False
    ),
    "keras2": FrameworkConventions(),
    "keras3": FrameworkConventions(
        uses_logits_of_any_axis=True,
        masks_mean_metrics_only=True,
        counts_rows_once=True,
        regularizes_frozen_weights=False,
        min_squared_norm=1e-14,
    ),
}
_IMPLIED_CONFIGS: dict[Dialect, dict[str, Config]] = {
    "tfjs": {
        "Hinge": {"zero_means_minus_one": False},
        "SquaredHinge": {"zero_means_minus_one": False},
        "KLDivergence": {"clips_factor": False},
        "CosineSimilarity": {"smallest_squared_norm": 1e-7},
    },
    "keras2": {
        "BinaryCrossentropy": {"log_offset": 1e-7},
        "BinaryFocalCrossentropy": {"log_offset": 1e-7},
        "CrossentropyByShape": {"log_offset": 1e-7},
        "CosineSimilarity": {"smallest_squared_norm": 1e-12},
        "R2Score": {"samples_are_cells": True},
    },
    "keras3": {},
}
_LOSS_ALIASES = {
    "mse": "MeanSquaredError",
    "mae": "MeanAbsoluteError",
    "mape": "MeanAbsolutePercentageError",
    "msle": "MeanSquaredLogarithmicError",
    "bce": "BinaryCrossentropy",
    "kld": "KLDivergence",
    "kullbackleiblerdivergence": "KLDivergence",
    "huberloss": "Huber",
    "logcosherror": "LogCosh",
    "cosine": "CosineSimilarity",
    "cosineproximity": "CosineSimilarity",
    "ce": "CrossentropyByShape",
    "crossentropy": "CrossentropyByShape",
}
_TFJS_BATCH_METRICS = {"precision": "BatchPrecision", "recall": "BatchRecall", "r2Score": "BatchR2Score"}
# Classes that exist only in layerserve, and are omitted from error messages.
_INTERNAL_CLASSES = {"CrossentropyByShape", "AccuracyByShape", *_TFJS_BATCH_METRICS.values()}


class MetricConfig(NamedTuple):
    name: str  # as the framework reports it
    component: Component
    is_loss: bool  # whether the class is in LOSSES, as opposed to METRICS


def read_objective(spec: ModelSpec, outputs: Sequence[TensorSpec]) -> Objective:
    """Return the losses and metrics that the compile settings of `spec` define for `outputs`.

    Raises InputError if there is no loss, or if a setting is invalid or unsupported.
    """
    settings = get_compile_settings(spec)
    output_names = [output.name for output in outputs]
    losses = [read_loss(value, spec) for value in expand_per_output(settings.get("loss") or None, output_names, "loss")]
    if not any(losses):
        raise InputError(
            'the model was saved with no loss. Send one, such as "loss": "mse" for regression, or '
            '"binary_crossentropy" or "sparse_categorical_crossentropy" for classification, optionally with '
            '"metrics": ["accuracy"]'
        )
    loss_weights = expand_per_output(settings.get("loss_weights") or None, output_names, "loss_weights")
    metrics = _build_metrics(spec, settings, outputs, losses)
    output_objectives = [
        OutputObjective(
            index,
            output_names[index],
            _build_loss(loss, spec) if loss else None,
            _parse_loss_weight(loss_weights[index]),
            metrics[index],
        )
        for index, loss in enumerate(losses)
        if loss or metrics[index]
    ]
    return Objective(output_objectives, _CONVENTIONS[spec.dialect])


def _build_metrics(
    spec: ModelSpec, settings: Config, outputs: Sequence[TensorSpec], losses: list[Component | None]
) -> list[list[Metric]]:
    """Return the metrics of each output, with names that are unique in the model."""
    output_names = [output.name for output in outputs]
    metrics: list[list[Metric]] = [[] for _ in outputs]
    used_names = {"loss", *(f"{output_name}_loss" for output_name in output_names)}
    for key in METRIC_KEYS:
        is_weighted = key == "weighted_metrics"
        for index, values in enumerate(expand_metrics_per_output(settings.get(key), output_names, key, spec.dialect)):
            prefix = f"{output_names[index]}_" if len(outputs) > 1 else ""
            for value in values:
                metric = read_metric(value, spec, losses[index], outputs[index])
                name = metric.name
                if spec.dialect == "keras2" and not isinstance(value, str):
                    name = name.removeprefix(prefix)  # after running a model, Keras 2 saves names with the prefix
                if is_weighted and prefix + name in used_names:
                    name = f"weighted_{name}"
                name = reserve_name(prefix + name, used_names)
                is_maximized = not metric.is_loss and METRICS[metric.component.class_name].is_maximized
                metrics[index].append(Metric(name, _build_metric_function(metric, spec), is_weighted, is_maximized))
    return metrics


def expand_per_output(value: Any, output_names: list[str], setting_name: str) -> list[Any]:
    """Return one item per output. `value` is one item for all outputs, a list in output order, or a dict by name."""
    if isinstance(value, dict) and "class_name" not in value:
        if unknown_keys := [key for key in value if key not in output_names]:
            raise InputError(
                f"{setting_name}: expected outputs among {output_names}, "
                f"got {format_repr(str(unknown_keys[0]), MAX_QUOTED_LENGTH)}"
            )
        return [value.get(name) for name in output_names]
    if not isinstance(value, list):
        return [value] * len(output_names)
    if len(value) not in (1, len(output_names)):
        raise InputError(f"{setting_name}: expected one entry for each of the outputs {output_names}, got {len(value)}")
    return value * (len(output_names) // len(value))


def expand_metrics_per_output(
    value: Any, output_names: list[str], setting_name: str, dialect: Dialect
) -> list[list[Any]]:
    """Return a flat list of metrics for each output. Raises InputError for more than MAX_METRICS in total."""
    if len(flatten_structure(value)) > _MAX_METRIC_CONFIG_VALUES:
        raise InputError(f"{setting_name}: expected at most {MAX_METRICS} metrics")
    if isinstance(value, list):
        is_nested = any(isinstance(item, list) for item in value)
        # Keras 3 assigns even a flat list one item per output. The other frameworks apply all of it to every output.
        is_per_output = len(value) == len(output_names) and (is_nested or dialect == "keras3")
        if not is_per_output:
            value = [value]
    metric_lists = [_flatten_metrics(item) for item in expand_per_output(value, output_names, setting_name)]
    if (metric_count := sum(map(len, metric_lists))) > MAX_METRICS:
        raise InputError(f"{setting_name}: expected at most {MAX_METRICS} metrics, got {metric_count}")
    return metric_lists


def _flatten_metrics(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [metric for item in value for metric in _flatten_metrics(item)]
    return [] if value is None else [value]


def _parse_loss_weight(value: Any) -> float:
    return ConfigReader({"loss_weights": value}, "compile", InputError).number("loss_weights", 1.0)


def _find_loss_class(name: str) -> str | None:
    return find_class_name(name, LOSSES) or _LOSS_ALIASES.get(normalize_component_name(name))


def read_loss(value: Any, spec: ModelSpec) -> Component | None:
    """Return the loss that `value` specifies, with a class name in LOSSES and the config semantics of Keras 3.16."""
    if value is None:
        return None
    component = _unwrap_function(parse_component(value, "loss"), "LossFunctionWrapper")
    class_name = _find_loss_class(component.class_name)
    if class_name is None:
        raise build_unsupported_component_error("loss", component.class_name, LOSSES.keys() - _INTERNAL_CLASSES)
    config = component.config
    if class_name == "Tversky" and re.match(r"3\.(\d|1[0-5])\.", spec.keras_version):
        config = config | {"alpha": config.get("beta"), "beta": config.get("alpha")}  # swapped before Keras 3.16
    return Component(class_name, config)


def _unwrap_function(component: Component, wrapper_class: str) -> Component:
    """Return the function in the `fn` key if `component` is a `wrapper_class`, and otherwise `component`."""
    if component.class_name != wrapper_class:
        return component
    function = parse_component(component.config.get("fn"), "fn")
    return Component(function.class_name, function.config | component.config)


def _create_config_reader(component: Component, component_type: str, dialect: Dialect) -> ConfigReader:
    """Return a reader of the config of `component`, with the implicit behavior of `dialect` as explicit keys."""
    implied_config = _IMPLIED_CONFIGS[dialect].get(component.class_name, {})
    is_sparse = component.class_name == "SparseCategoricalCrossentropy"
    if is_sparse and dialect == "keras3" and component.config.get("ignore_class") is not None:
        # Keras 3 zeroes the ignored rows first, which discards the logits attached to the softmax output.
        implied_config = {"finds_logits": False}
    return ConfigReader(implied_config | component.config, f"{component_type} {component.class_name}", InputError)


def _build_loss(component: Component, spec: ModelSpec) -> Loss:
    options = _create_config_reader(component, "loss", spec.dialect)
    definition = LOSSES[component.class_name]
    loss_function = definition.factory(options)
    # An explicit null means no reduction.
    reduction = options.choice("reduction", REDUCTIONS, "none" if "reduction" in options.config else REDUCTIONS[0])
    reject_unread_keys(options)
    return Loss(
        loss_function, definition.target_type, reduction, options.flag("from_logits"), read_ignored_class(options)
    )


def read_metric(value: Any, spec: ModelSpec, loss: Component | None, output: TensorSpec) -> MetricConfig:
    """Return the metric that `value` specifies for `output`. In tfjs, the meaning of "accuracy" depends on `loss`."""
    component = _unwrap_function(parse_component(value, "metric"), "MeanMetricWrapper")
    name = component.class_name
    is_string = isinstance(value, str)
    if is_string and spec.dialect == "tfjs":
        name = re.sub(r"_([a-z])", lambda match: match[1].upper(), name)
        if tfjs_metric := _resolve_tfjs_metric(name, loss, output):
            return tfjs_metric

    if is_string and name.lower() in ("acc", "accuracy"):
        metric_class: str | None = "AccuracyByShape"
    elif normalize_component_name(name) in ("cosine", "cosineproximity") and spec.dialect != "tfjs":
        metric_class = "CosineSimilarity"
    else:
        metric_class = find_class_name(name, METRICS)
    is_loss = metric_class is None
    class_name = metric_class or _find_loss_class(name)
    if class_name is None:
        raise build_unsupported_component_error("metric", name, {"accuracy", *METRICS, *LOSSES} - _INTERNAL_CLASSES)

    # A metric that is specified by its class is reported under the default name of that class.
    is_class_name = name[0].isupper() and name.lower() not in _LOSS_ALIASES
    if is_class_name and (not is_string or (spec.dialect == "keras2" and class_name != "AccuracyByShape")):
        if is_loss:
            name = convert_to_snake_case(class_name).lower().replace("kld", "kl_d")
        else:
            name = METRICS[class_name].default_name
    name = ConfigReader(component.config, f"metric {class_name}", InputError).text("name", name)
    return MetricConfig(name, Component(class_name, component.config), is_loss)


def _resolve_tfjs_metric(name: str, loss: Component | None, output: TensorSpec) -> MetricConfig | None:
    """Return the metric for a `name` that has a tfjs-specific meaning, or None for any other name."""
    if name in _TFJS_BATCH_METRICS:
        return MetricConfig(name, Component(_TFJS_BATCH_METRICS[name]), is_loss=False)
    if name not in ("accuracy", "acc", "crossentropy", "ce"):
        return None
    loss_class = loss.class_name if loss else ""
    if output.shape[-1:] == (1,) or loss_class == "BinaryCrossentropy":
        class_prefix = "Binary"
    elif loss_class == "SparseCategoricalCrossentropy":
        class_prefix = "SparseCategorical"
    else:
        class_prefix = "Categorical"
    if name.startswith("acc"):
        return MetricConfig("acc", Component(f"{class_prefix}Accuracy"), is_loss=False)
    return MetricConfig("ce", Component(f"{class_prefix}Crossentropy"), is_loss=True)


def _build_metric_function(metric: MetricConfig, spec: ModelSpec) -> MetricFunction:
    options = _create_config_reader(metric.component, "metric", spec.dialect)
    options.ignore_keys("reduction")
    class_name = metric.component.class_name
    if metric.is_loss:
        metric_function = create_mean_metric(LOSSES[class_name].factory(options))
    else:
        metric_function = METRICS[class_name].factory(options)
    reject_unread_keys(options)
    return metric_function
