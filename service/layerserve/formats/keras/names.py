"""Case conversion and deduplication of the names of layers, metrics and config keys."""

import re


def convert_to_snake_case(name: str) -> str:
    return re.sub("(?<=[a-z0-9])([A-Z])", lambda match: f"_{match[1].lower()}", name.replace("DType", "Dtype"))


def convert_to_camel_case(name: str) -> str:
    return re.sub(r"_(.)", lambda match: match[1].upper(), name)


def get_default_layer_name(class_name: str) -> str:
    """Return `class_name` in snake_case, as Keras converts it for default layer names and for paths."""
    name = re.sub(r"\W+", "", class_name.rpartition(">")[2])
    return re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", name)).lower()


def reserve_name(base_name: str, used_names: set[str]) -> str:
    """Add `base_name` to `used_names`, with a numeric suffix if it is already there. Return the added name."""
    name = base_name
    suffix = 0
    while name in used_names:
        suffix += 1
        name = f"{base_name}_{suffix}"
    used_names.add(name)
    return name
