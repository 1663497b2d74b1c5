"""The differences between two versions that can break their clients."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from layerserve.data.validation import format_spec_shape
from layerserve.model import Model
from layerserve.serving.repository.model_settings import apply_settings
from layerserve.serving.storage.records import ModelSettings
from layerserve.spec import TensorSpec
from layerserve.utils.formatting import format_list, format_value, quote_value

_logger = logging.getLogger(__name__)

# A fit on images records even the default interpolation, which is not a change.
_READER_METADATA_DEFAULTS = {
    "feature_names": None,
    "pixel_scaling": None,
    "image_resize": None,
    "interpolation": "bilinear",
}


def list_signature_changes(default_model: Model | None, model: Model, settings: ModelSettings) -> list[str]:
    """Describe how the inputs, outputs, class labels and reader metadata of `model` differ from the default's."""
    if default_model is None:
        return []
    old = apply_settings(default_model, settings)
    new = apply_settings(model, settings)
    comparisons: list[tuple[str, Any, Any, Callable[[Any], str]]] = [
        ("inputs", old.inputs, new.inputs, _format_specs),
        ("outputs", old.outputs, new.outputs, _format_specs),
        ("class_labels", old.labels, new.labels, _format_metadata),
        *(
            (key, old.metadata.get(key, default), new.metadata.get(key, default), _format_metadata)
            for key, default in _READER_METADATA_DEFAULTS.items()
        ),
    ]
    return [
        f"{key} changed from {format_item(old_item)} to {format_item(new_item)}"
        for key, old_item, new_item, format_item in comparisons
        if old_item != new_item
    ]


def log_signature_changes(name: str, number: int, changes: list[str]) -> None:
    if changes:
        _logger.warning("%r version %d has a different signature: %s", name, number, "; ".join(changes))


def _format_specs(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"{quote_value(spec.name)} {spec.dtype} {format_spec_shape(spec)}" for spec in specs) or "none"


def _format_metadata(value: object) -> str:
    return f"[{format_list([str(item) for item in value])}]" if isinstance(value, list) else format_value(value)
