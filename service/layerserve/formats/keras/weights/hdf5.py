"""Reading of weights in Keras's two HDF5 layouts: lists by layer name (.h5), and a tree by class name (.keras)."""

from collections import defaultdict
from collections.abc import Callable, Collection

from layerserve.errors import ModelError
from layerserve.formats.containers.hdf5 import Hdf5Reader
from layerserve.formats.keras.legacy import concatenate_gate_weights
from layerserve.formats.keras.weights.paths import LayerPathNormalizer
from layerserve.spec import Array, SavedWeights


def read_hdf5_weights(reader: Hdf5Reader) -> tuple[SavedWeights, dict[str, Array]]:
    """Return the model's weights and the optimizer's state. Raises ModelError if the file has neither layout."""
    root = "model_weights" if "model_weights" in reader.paths else ""
    layer_names = reader.read_string_list_attribute(root, "layer_names")
    if layer_names is None:
        if not any("vars" in path.split("/") for path in reader.paths):
            raise ModelError("the HDF5 file contains neither a Keras model nor Keras weights")
        return read_weight_tree(reader.paths, reader.read_array)
    groups = {name: concatenate_gate_weights(_read_weight_list(reader, f"{root}/{name}")) for name in layer_names}
    if f"{root}/top_level_model_weights".lstrip("/") in reader.paths:
        groups["top_level_model_weights"] = _read_weight_list(reader, f"{root}/top_level_model_weights")
    optimizer_state = _read_weight_list(reader, "optimizer_weights") if "optimizer_weights" in reader.paths else {}
    return SavedWeights("lists", groups), optimizer_state


def _read_weight_list(reader: Hdf5Reader, group: str) -> dict[str, Array]:
    names = reader.read_string_list_attribute(group, "weight_names") or []
    return {name: reader.read_array(f"{group}/{name}") for name in names if not name.endswith("seed_generator_state")}


def read_weight_tree(
    paths: Collection[str], read_array: Callable[[str], Array]
) -> tuple[SavedWeights, dict[str, Array]]:
    """Return the model's weights and the optimizer's state, from `paths` such as "layers/dense/vars/0"."""
    groups: dict[str, dict[str, Array]] = defaultdict(dict)
    normalize_path = LayerPathNormalizer(paths)
    for path in paths:
        *owner_segments, parent_segment, name = ["", *path.split("/")]
        if parent_segment != "vars":
            continue
        group = normalize_path("/".join(owner_segments))
        if not _is_auxiliary_state(group):
            groups[group][name] = read_array(path)
    optimizer_arrays = groups.pop("optimizer", {})
    numeric_order = sorted(optimizer_arrays, key=lambda name: (len(name), name))
    return SavedWeights("tree", dict(groups)), {name: optimizer_arrays[name] for name in numeric_order}


def _is_auxiliary_state(group: str) -> bool:
    """Return whether `group` holds the state of a metric, a random generator or a nested model's optimizer."""
    return group != "optimizer" and any(
        segment in ("optimizer", "seed_generator", "loss_tracker")
        or "metrics" in segment
        or segment.startswith("compile")
        for segment in group.split("/")
    )
