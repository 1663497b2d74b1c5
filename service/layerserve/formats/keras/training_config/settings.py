"""A model's compile settings as JSON: the loss, metrics and optimizer that its file or a request specifies."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from layerserve.config_reader import ConfigReader
from layerserve.errors import InputError
from layerserve.spec import Component, Config, ModelSpec
from layerserve.utils.formatting import MAX_QUOTED_LENGTH, format_repr

METRIC_KEYS = ("metrics", "weighted_metrics")
OBJECTIVE_KEYS = ("loss", "loss_weights", *METRIC_KEYS)
_MAX_NESTING_DEPTH = 16


def get_compile_settings(spec: ModelSpec) -> Config:
    """Return the settings of `spec` that are not None, keyed by the argument names of `compile`."""
    training_config = spec.training_config if isinstance(spec.training_config, dict) else {}
    settings = {key: training_config.get(key) for key in OBJECTIVE_KEYS}
    settings["optimizer"] = training_config.get("optimizer") or training_config.get("optimizer_config")
    return {key: _convert_to_json(value) for key, value in settings.items() if value is not None}


def replace_compile_settings(spec: ModelSpec, overrides: Config) -> ModelSpec:
    """Return `spec` with the `overrides` that are not None applied. A new optimizer resets the optimizer state."""
    overrides = {key: _convert_to_json(value) for key, value in overrides.items() if value is not None}
    if not overrides:
        return spec
    optimizer_state = {} if "optimizer" in overrides else spec.optimizer_state
    return replace(spec, training_config=get_compile_settings(spec) | overrides, optimizer_state=optimizer_state)


def _convert_to_json(value: Any, depth: int = 0) -> Any:
    """Return `value` with tuples and arrays as lists, including those in Keras's tagged form."""
    if depth > _MAX_NESTING_DEPTH:
        raise InputError(f"the compile settings are nested more than {_MAX_NESTING_DEPTH} levels deep")
    match value:
        case {"class_name": "__tuple__", "items": items} | {"class_name": "__tuple__", "config": list(items)}:
            return _convert_to_json(items, depth + 1)
        case {"class_name": "__tuple__" | "__numpy__" | "__tensor__", "config": {"value": items}}:
            return _convert_to_json(items, depth + 1)
        case dict():
            return {key: _convert_to_json(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [_convert_to_json(item, depth + 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def normalize_component_name(name: str) -> str:
    """Return the lookup key that mean_squared_error, meanSquaredError and MeanSquaredError have in common."""
    return name.removeprefix("Custom>").replace("_", "").lower()


def find_class_name(name: str, class_names: Collection[str]) -> str | None:
    """Return the item of `class_names` that `name` refers to in any naming style, or None."""
    class_names_by_key = {normalize_component_name(class_name): class_name for class_name in class_names}
    return class_names_by_key.get(normalize_component_name(name))


def parse_component(value: Any, setting_name: str) -> Component:
    """Parse a name or a `{"class_name", "config"}` object. The InputError for anything else names `setting_name`."""
    component = ConfigReader({setting_name: value}, "compile", InputError).get_component(setting_name)
    if component is None:
        raise InputError(f"compile: expected {setting_name} to be a name, or a class_name with a config, got null")
    return component


def build_unsupported_component_error(component_type: str, name: str, supported_names: Collection[str]) -> InputError:
    return InputError(
        f"the {component_type} {format_repr(name, MAX_QUOTED_LENGTH)} is not supported; custom code is never run. "
        f"Use one of: {', '.join(sorted(supported_names))}"
    )


def reject_unread_keys(options: ConfigReader) -> None:
    """Raise an error if `options` has a key that is set and was not read, since it would have no effect."""
    options.ignore_keys("name", "dtype", "fn")
    if unread_keys := options.get_unread_keys():
        options.raise_unsupported(f"the setting {format_repr(str(unread_keys[0]), MAX_QUOTED_LENGTH)}")
