"""Operations on nested lists, tuples, dicts and slices."""

from collections.abc import Callable
from typing import Any


def map_structure(structure: Any, leaf_type: type, transform: Callable[[Any], Any]) -> Any:
    """Return a copy of `structure` with `transform` applied to each instance of `leaf_type`."""
    if isinstance(structure, leaf_type):
        return transform(structure)
    if type(structure) in (list, tuple):
        return type(structure)([map_structure(item, leaf_type, transform) for item in structure])
    if isinstance(structure, slice):
        return slice(*map_structure([structure.start, structure.stop, structure.step], leaf_type, transform))
    if isinstance(structure, dict):
        return {key: map_structure(item, leaf_type, transform) for key, item in structure.items()}
    return structure


def flatten_structure(structure: Any) -> list[Any]:
    """Return the leaves of `structure`, in order."""
    if isinstance(structure, dict):
        structure = list(structure.values())
    elif isinstance(structure, slice):
        structure = [structure.start, structure.stop, structure.step]
    if isinstance(structure, list | tuple):
        return [leaf for item in structure for leaf in flatten_structure(item)]
    return [structure]
