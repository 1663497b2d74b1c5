"""Discovery of the files on disk that belong to the model at a path."""

import json
import os
import posixpath
from pathlib import Path

from layerserve.errors import LimitError, NotFoundError
from layerserve.formats.containers.files import normalize_file_name
from layerserve.formats.containers.limits import LoadLimits

SAVED_MODEL_FILE_NAMES = ("saved_model.pb", "saved_model.pbtxt")
_LABEL_FILE_NAMES = ("labels.txt", "metadata.json")


def find_model_files(path: str | os.PathLike[str]) -> dict[str, Path]:
    """Return, by relative name, the files that may belong to the model in the file or directory `path`.

    A file is returned with its labels and metadata, and a JSON file or saved_model.pb also with its weights. Raises
    NotFoundError if `path` does not exist.
    """
    path = Path(path)
    if path.is_dir():
        return _list_files(path)
    if not path.is_file():
        raise NotFoundError(f'there is no file or directory "{path.name}"')
    if path.name == "config.json" and path.with_name("model.weights.h5").is_file():  # an extracted .keras file
        return _list_files(path.parent)
    if path.name in SAVED_MODEL_FILE_NAMES:
        return _list_saved_model_files(path)
    if path.suffix.lower() == ".json":
        return {path.name: path} | _find_associated_files(path)
    return {path.name: path} | _find_label_files(path)


def _list_files(directory: Path) -> dict[str, Path]:
    """Return the files under `directory` by relative path, except hidden ones.

    Symbolic links to files are followed, because caches and volume mounts create them. Links to directories are not.
    """
    files: dict[str, Path] = {}
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(file_names) if not name.startswith("."))
        files |= {path.relative_to(directory).as_posix(): path for path in paths if path.is_file()}
        if len(files) > LoadLimits.max_entries:
            raise LimitError(f'directory "{directory.name}" contains more than {LoadLimits.max_entries:,} files')
    return files


def _list_saved_model_files(graph_path: Path) -> dict[str, Path]:
    """Return `graph_path` with its variables, assets, labels and metadata, without the files of other models."""
    files = {graph_path.name: graph_path} | _find_label_files(graph_path)
    for directory in map(graph_path.with_name, ("variables", "assets")):
        if not directory.is_symlink():
            files |= {f"{directory.name}/{name}": path for name, path in _list_files(directory).items()}
    return files


def _find_label_files(model_path: Path) -> dict[str, Path]:
    return {path.name: path for path in map(model_path.with_name, _LABEL_FILE_NAMES) if path.is_file()}


def _find_associated_files(json_path: Path) -> dict[str, Path]:
    """Return the shards, HDF5 weights, labels and metadata next to `json_path`, without the files of other models."""
    shard_paths = _read_shard_paths(json_path)
    if any("/" in shard_path for shard_path in shard_paths):
        candidates = _list_files(json_path.parent)
    else:
        candidates = {path.name: path for path in sorted(json_path.parent.iterdir()) if path.is_file()}
    selected_names = {*shard_paths, *map(posixpath.basename, shard_paths), *_LABEL_FILE_NAMES}
    if not shard_paths:
        hdf5_names = [name for name in candidates if name.lower().endswith((".h5", ".hdf5"))]
        same_stem_names = [name for name in hdf5_names if name.partition(".")[0] == json_path.name.partition(".")[0]]
        selected_names.update(same_stem_names or hdf5_names)
    # Only names in the directory listing are returned, so a manifest cannot refer to a file outside the directory.
    return {name: path for name, path in candidates.items() if name in selected_names}


def _read_shard_paths(json_path: Path) -> list[str]:
    """Return the paths in the weightsManifest of `json_path`, or an empty list if it has no readable manifest."""
    try:
        with json_path.open("rb") as stream:
            manifest = json.loads(stream.read(LoadLimits.max_json_bytes))["weightsManifest"]
        return [normalize_file_name(path) for group in manifest for path in group["paths"]]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
