"""The paths of weights in a .keras file. A path uses a layer's class and its index in that class, not its name."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from layerserve.errors import LimitError
from layerserve.formats.keras.names import get_default_layer_name
from layerserve.spec import LayerSpec

# Keras 2.12 and 2.13 save through this list, which has each layer with weights twice: dense, dense_2, dense_4.
_DOUBLE_COUNTING_LIST = "layer_checkpoint_dependencies"
_MAX_PATH_SEGMENTS = 256
# Other attributes through which a file may refer to a list of layers.
_LAYER_LIST_ALIASES = (_DOUBLE_COUNTING_LIST, "self_tracked_trackables", "pipeline_layers", "preprocessors")


class SavedArrayKey(NamedTuple):
    """The location of an array in `SavedWeights.groups`."""

    group: str
    name: str


def iter_layer_paths(layer: LayerSpec, path: str = "") -> Iterator[tuple[LayerSpec, str]]:
    """Yield `layer` and every layer nested in it, each with its path. Its arrays are "<path>/vars/0" and so on."""
    yield layer, path
    for attribute, child in layer.children.items():
        yield from iter_layer_paths(child, f"{path}/{attribute}")
    list_attribute = "cells" if layer.class_name == "StackedRNNCells" else "layers"
    name_counts: Counter[str] = Counter()
    for sublayer in layer.layers:
        if not sublayer.class_name.startswith("keras.ops."):
            name = get_default_layer_name(sublayer.class_name)
            segment = _join_number(name, name_counts[name])
            name_counts[name] += 1
            yield from iter_layer_paths(sublayer, f"{path}/{list_attribute}/{segment}".lstrip("/"))


class LayerPathNormalizer:
    """Converts the paths in a file to those of `iter_layer_paths`. `saved_paths` are all paths in its weights file."""

    def __init__(self, saved_paths: Iterable[str] = ()) -> None:
        numbers_by_class: dict[tuple[str, ...], set[int]] = defaultdict(set)
        for segments in map(_split_path, saved_paths):
            for index, segment in enumerate(segments[1:], 1):
                if segments[index - 1] == _DOUBLE_COUNTING_LIST:
                    stem, number = _split_number(segment)
                    numbers_by_class[*segments[:index], stem].add(number)
        self._renamed_segments: dict[tuple[str, ...], str] = {}
        for (*parent, stem), numbers in numbers_by_class.items():
            # Neighbors differ by 1 or 2, and by 2 more for each layer between them that another model has saved.
            gaps = (math.ceil((number - previous) / 2) for previous, number in pairwise([0, *sorted(numbers)]))
            for number, index in zip(sorted(numbers), accumulate(gaps), strict=True):
                self._renamed_segments[*parent, _join_number(stem, number)] = _join_number(stem, index)

    def __call__(self, path: str) -> str:
        segments = _split_path(path)
        if self._renamed_segments:
            segments = tuple(
                self._renamed_segments.get(segments[: index + 1], segment) for index, segment in enumerate(segments)
            )
        return "/".join("layers" if segment in _LAYER_LIST_ALIASES else segment for segment in segments)


def _split_path(path: str) -> tuple[str, ...]:
    """Return the segments of `path`, without what varies by release and platform: leading underscores, backslashes."""
    segments = tuple(segment.lstrip("_") for segment in path.replace("\\", "/").split("/") if segment)
    if len(segments) > _MAX_PATH_SEGMENTS:
        raise LimitError(f"a weight's path has {len(segments):,} segments, and the limit is {_MAX_PATH_SEGMENTS}")
    return segments


def _split_number(segment: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)_([0-9]{1,9})", segment)
    return (match[1], int(match[2])) if match else (segment, 0)


def _join_number(stem: str, number: int) -> str:
    return f"{stem}_{number}" if number else stem


def compute_array_keys(layer: LayerSpec, path: str, trainable_flags: dict[str, bool]) -> dict[str, SavedArrayKey]:
    """Return the key of each weight of the `layer` at `path`.

    `trainable_flags` maps the layer's weight names, in creation order, to whether each weight is trainable.
    """
    # Built-in layers save their weights in creation order. Custom layers save the trainable weights first.
    weight_names = list(trainable_flags)
    if ">" in layer.class_name:
        weight_names.sort(key=lambda name: not trainable_flags[name])
    array_counts: Counter[str] = Counter()
    if layer.class_name == "SpectralNormalization":
        array_counts[path] = 1  # array 0 is a second copy of the wrapped layer's kernel
    array_keys = {}
    for weight_name in weight_names:
        group = f"{path}/{weight_name}".rpartition("/")[0]
        array_keys[weight_name] = SavedArrayKey(group, str(array_counts[group]))
        array_counts[group] += 1
    return array_keys
