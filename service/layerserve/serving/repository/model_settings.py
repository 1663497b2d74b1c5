"""Validation of a model's settings against a version, and their application to it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from layerserve.data.validation import check_labels, compute_row_size
from layerserve.errors import InputError
from layerserve.model import Model
from layerserve.serving.storage.records import ModelSettings
from layerserve.spec import Config, TensorSpec
from layerserve.utils.formatting import format_list


def apply_settings(model: Model, settings: ModelSettings) -> Model:
    """Return `model` with `settings` in its labels and metadata. The argument is not modified."""
    spec = model.spec
    # All versions share the settings, so labels and names may belong to a version with another class or column count.
    if model.signature.filter_compatible_labels(settings.class_labels):
        spec = replace(spec, labels=settings.class_labels)
    metadata: Config = {"pixel_scaling": settings.pixel_scaling, "interpolation": settings.interpolation}
    if settings.feature_names and is_feature_count_compatible(len(settings.feature_names), model.inputs):
        metadata["feature_names"] = settings.feature_names
    if overrides := {key: value for key, value in metadata.items() if value}:
        spec = replace(spec, metadata=spec.metadata | overrides)
    return model if spec is model.spec else model.copy_with_metadata(spec)


def apply_inherited_feature_names(model: Model, feature_names: list[str] | None) -> Model:
    """Return `model` with `feature_names` in its metadata, unless it has its own. The argument is not modified."""
    if not feature_names:
        return model
    return model.copy_with_metadata(replace(model.spec, metadata={"feature_names": feature_names} | model.metadata))


def select_inherited_feature_names(model: Model, previous_model: Model | None) -> list[str] | None:
    """Return the feature names of `previous_model`, if `model` declares none and has as many input columns.

    Without them, a file whose columns are in another order would be read in file order.
    """
    if previous_model is None or "feature_names" in model.metadata:
        return None
    names = previous_model.metadata.get("feature_names")
    if isinstance(names, list) and names and is_feature_count_compatible(len(names), model.inputs):
        return [str(name) for name in names]
    return None


def check_settings(model: Model, settings: ModelSettings) -> None:
    """Raise InputError if the class labels, feature names or exposed outputs of `settings` do not match `model`."""
    if settings.class_labels:
        check_labels(settings.class_labels, model.outputs, "class_labels")
    if names := settings.feature_names:
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"feature_names: expected distinct names, got {format_list(duplicates)} more than once")
        if not is_feature_count_compatible(len(names), model.inputs):
            expected = " and ".join(
                f'{compute_row_size(spec) or "one or more"} for input "{spec.name}"' for spec in model.inputs
            )
            raise InputError(f"feature_names: expected one name per input column ({expected}), got {len(names)}")
    if settings.exposed_outputs:
        try:
            model.signature.select_outputs(settings.exposed_outputs)
        except InputError as error:
            raise InputError(f"exposed_outputs: {error}") from None


def is_feature_count_compatible(feature_count: int, inputs: Sequence[TensorSpec]) -> bool:
    """Return whether `inputs` can be read from `feature_count` columns, or from one record field each."""
    if feature_count == len(inputs) > 1:
        return True
    row_sizes = [compute_row_size(spec) for spec in inputs]
    surplus = feature_count - sum(size for size in row_sizes if size is not None)
    return (surplus == 0 and None not in row_sizes) or (surplus > 0 and row_sizes.count(None) == 1)
