"""The class of each image in a directory or zip, from its path."""

from collections.abc import Collection

import numpy as np

from layerserve.data.options import ModelInfo, normalize_name
from layerserve.data.validation import encode_class_labels
from layerserve.errors import InputError
from layerserve.spec import Array
from layerserve.utils.formatting import format_list

MAX_NUMBER_DIGITS = 100


def compute_class_ids(names: list[str], model: ModelInfo, class_order: str | None) -> Array:
    """Return the class id of each image path in `names`. The model's labels take precedence over `class_order`."""
    directories = _select_class_directories(names, model)
    class_names = sorted(set(directories))
    are_ids = all(is_class_id(name, model) for name in class_names)
    is_ordered = class_order is not None and all(map(_is_number, class_names))
    if _are_labels(class_names, model) or (model.labels and not are_ids and not is_ordered):
        return encode_class_labels(np.array(directories, object), model.labels, "class directory")
    class_ids = _order_classes(class_names, model, class_order)
    return np.array([class_ids[name] for name in directories])


def infer_labels(names: list[str], model: ModelInfo, class_order: str | None) -> list[str] | None:
    """Return the class directories in the order of their ids.

    Return None if a class has no directory, or if the names are their own ids in either order.
    """
    class_names = sorted(set(_select_class_directories(names, model)))
    class_ids = _order_classes(class_names, model, class_order)
    are_own_ids = all(_is_number(name) and int(name) == index for index, name in enumerate(class_names))
    if are_own_ids or sorted(class_ids.values()) != list(range(_get_class_count(model))):
        return None
    return sorted(class_names, key=class_ids.__getitem__)


def is_class_id(name: str, model: ModelInfo) -> bool:
    return _is_number(name) and int(name) < _get_class_count(model)


def _order_classes(class_names: list[str], model: ModelInfo, class_order: str | None) -> dict[str, int]:
    """Return the id of each of the sorted `class_names`. Raises InputError if it depends on a missing `class_order`."""
    class_count = _get_class_count(model)
    are_ids = all(is_class_id(name, model) for name in class_names)
    if len(class_names) != class_count and not are_ids:
        raise InputError(
            f"the model has {class_count} classes and no labels for the directories {format_list(class_names)}"
        )
    alphabetical_ids = {name: index for index, name in enumerate(class_names)}
    if other_names := [name for name in class_names if not _is_number(name)]:
        if class_order == "numeric":
            raise InputError(f"class_order=numeric: expected numbered directories, got {format_list(other_names)}")
        return alphabetical_ids
    numeric_ids = {name: int(name) if are_ids else index for index, name in enumerate(sorted(class_names, key=int))}
    if len(class_names) != class_count:  # the absent classes had directories in training, with the same zero padding
        width = min((len(name) for name in class_names if name.startswith("0")), default=1)
        sorted_ids = sorted(range(class_count), key=lambda class_id: str(class_id).zfill(width))
        alphabetical_ids = {name: sorted_ids.index(int(name)) for name in class_names}
    if class_order is None and alphabetical_ids != numeric_ids:
        name = next(name for name in numeric_ids if alphabetical_ids[name] != numeric_ids[name])
        raise InputError(
            f'the class of directory "{name}" is ambiguous: set class_order to "alphabetical" (class '
            f'{alphabetical_ids[name]}, as in Keras\'s image_dataset_from_directory) or "numeric" (class '
            f"{numeric_ids[name]}), or give the model the directory names as labels"
        )
    return alphabetical_ids if class_order == "alphabetical" else numeric_ids


def _select_class_directories(names: list[str], model: ModelInfo) -> list[str]:
    """Return each image's top-level directory below the common root, as in Keras, or else its parent directory.

    The two differ in `cat/indoor/1.png` and in `train/cat/1.png`. The model's labels or class count select one.
    """
    paths = [name.split("/")[:-1] for name in names]
    if not all(paths) or len(model.outputs) > 1:
        raise InputError("labeled images require a model with one output, and a subdirectory for each class")
    levels = [list(level) for level in zip(*paths, strict=False)]
    top_level = next((level for level in levels if len(set(level)) > 1), levels[-1])
    parents = [path[-1] for path in paths]
    if top_level == parents:
        return parents

    def matches_classes(class_names: set[str]) -> bool:
        return len(class_names) == _get_class_count(model) or all(is_class_id(name, model) for name in class_names)

    candidates = [level for level in (top_level, parents) if _are_labels(set(level), model)]
    candidates = candidates or [level for level in (top_level, parents) if matches_classes(set(level))]
    if len(candidates) > 1:
        raise InputError(
            f"the classes could be the directories {format_list(sorted(set(top_level)))} or their subdirectories "
            f"{format_list(sorted(set(parents)))}; give the model labels, or remove one level of directories"
        )
    return candidates[0] if candidates else parents


def _are_labels(class_names: Collection[str], model: ModelInfo) -> bool:
    return set(map(normalize_name, class_names)) <= set(map(normalize_name, model.labels or ()))


def _get_class_count(model: ModelInfo) -> int:
    return max(2, model.outputs[0].shape[-1] or 0)


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) <= MAX_NUMBER_DIGITS
