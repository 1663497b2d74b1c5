"""Format detection: identifies the model in a set of files by their content, and calls the reader of its format.

Each family of formats is a subpackage whose readers return a ModelSpec. To add a format, call its reader from
`_detect_and_read_model`.
"""

import json
import re
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from layerserve.errors import LayerserveError, ModelError
from layerserve.formats.containers.directories import SAVED_MODEL_FILE_NAMES
from layerserve.formats.containers.documents import convert_parsing_errors, parse_json, read_json_file, require_type
from layerserve.formats.containers.files import ModelFile, collect_files
from layerserve.formats.containers.hdf5 import list_root_names
from layerserve.formats.containers.limits import LimitTracker, LoadLimits
from layerserve.formats.foreign import reject_foreign_files
from layerserve.formats.keras.reader import (
    read_architecture_model,
    read_h5_model,
    read_tfjs_model,
    reject_lost_call_indices,
)
from layerserve.formats.labels import attach_labels
from layerserve.formats.tensorflow.detection import is_binary_graph, is_saved_model, is_text_graph
from layerserve.spec import Config, ModelSpec
from layerserve.utils.formatting import format_list

DEFAULT_LIMITS = LoadLimits()
_TOPOLOGY_KEYS = {"modelTopology", "class_name", "className", "model_config", "layers"}
_TFJS_WEIGHT_KEYS = {"weightsManifest", "weightSpecs", "weightData"}
# The attributes and groups, of which the root of Keras's weights has at least one.
_HDF5_WEIGHT_NAMES = {
    "model_weights",
    "layer_names",
    "layer_names0",
    "vars",
    "layers",
    "_layer_checkpoint_dependencies",
}
# The start of a JSON object, or of a JSON string that encodes one, after an optional byte order mark.
_JSON_HEADER_PATTERN = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*"[\w ]+"\s*:|"\{\\")')
_HDF5_SHARD_SUFFIX_PATTERN = re.compile(r"_\d{5}\.weights\.h5$")
_DATA_DIRECTORY_PATTERN = re.compile(r"(?:^|(?<=/))(?:assets|assets\.extra|variables)/")
_MAX_DATA_DIRECTORY_MATCHES = 4  # bounds the work for a very long name
_SUPPORTED_FORMATS = (
    "a tfjs model.json with its shards, a .keras or .h5 file, an architecture JSON with its weights, a SavedModel, "
    "a frozen .pb graph, or a zip of one"
)


def read_model(
    files: Mapping[str, bytes | Path], limits: LoadLimits = DEFAULT_LIMITS, *, is_stored: bool = False
) -> ModelSpec:
    """Return the model in `files`, which maps file names to contents or paths.

    The weights of layers are returned in `saved_weights`, for `bind_weights` to match. Raises ModelError unless the
    files contain exactly one readable model within `limits`. A version that `is_stored` is exempt from the checks that
    earlier releases did not make. If it has models in several formats, they read the JSON, or else the HDF5 file.
    """
    tracker = LimitTracker(limits)
    with convert_parsing_errors(), ExitStack() as exit_stack:
        model_files, errors = collect_files(files, tracker, exit_stack)
        spec, directory = _detect_and_read_model(model_files, errors, tracker, is_stored)
        if not is_stored:
            reject_lost_call_indices(spec)
        return attach_labels(spec, model_files, directory, limits)


def read_inline_model(document: Config) -> ModelSpec:
    """Return the model in a JSON object that has a topology and, optionally, weightSpecs and weightData."""
    with convert_parsing_errors():
        return read_model({"model.json": json.dumps(document).encode()})


def _detect_and_read_model(
    files: dict[str, ModelFile], errors: list[LayerserveError], tracker: LimitTracker, is_stored: bool
) -> tuple[ModelSpec, str]:
    """Return the model in `files`, and the directory that contains it.

    `errors` are those of unreadable files, which may be side files. One is raised only if there is no model.
    """
    candidates = _exclude_model_data(files)
    documents = _read_topology_documents(candidates, errors, tracker.limits)
    json_models = [files[name] for name, document in documents.items() if _is_model(files[name], document, files)]
    hdf5_files = [file for file in candidates if file.is_hdf5]
    # An architecture JSON takes its weights from any HDF5 file, also one that has an architecture of its own.
    has_architecture = any(_is_architecture(documents[file.name]) for file in json_models)
    root_names = (
        {} if has_architecture and len(hdf5_files) == 1 else {file: list_root_names(file) for file in hdf5_files}
    )
    h5_models = [file for file, names in root_names.items() if "model_config" in names and not has_architecture]
    weight_files = [file for file, names in root_names.items() if names & _HDF5_WEIGHT_NAMES or file in h5_models]
    hdf5_files = weight_files or hdf5_files  # the others are data sets
    # A document without layers, such as a tokenizer's, is read as the model only if there is no other.
    models = [*json_models, *h5_models, *_find_graph_files(candidates)] or [files[name] for name in documents]
    if not is_stored:
        _reject_multiple_models(models)
    if not models:
        if errors:
            raise errors[0]
        if not weight_files:
            reject_foreign_files(candidates)
        models = hdf5_files or list(filter(is_text_graph, candidates))
        _reject_multiple_models(models)
    if not models:
        raise ModelError(f"expected {_SUPPORTED_FORMATS}; got {format_list(list(files)) if files else 'no files'}")

    file = models[0]
    if file.name in documents:
        spec = _read_json_model(file, documents[file.name], hdf5_files, files, tracker)
    elif file.is_hdf5:
        _reject_multiple_models(hdf5_files)
        spec = read_h5_model(file, files, tracker)
    else:
        from layerserve.formats.tensorflow.frozen_graph import read_frozen_graph
        from layerserve.formats.tensorflow.saved_model import read_saved_model

        spec = read_saved_model(file, files, tracker) if is_saved_model(file) else read_frozen_graph(file, tracker)
    return spec, file.directory


def _read_json_model(
    file: ModelFile, document: Config, hdf5_files: list[ModelFile], files: dict[str, ModelFile], tracker: LimitTracker
) -> ModelSpec:
    if isinstance(document.get("modelTopology"), str):
        document["modelTopology"] = parse_json(document["modelTopology"], "modelTopology", tracker.limits)
    topology = require_type(document.get("modelTopology", document), dict, "modelTopology")
    if document.get("format") == "graph-model" or "node" in topology:
        from layerserve.formats.tensorflow.frozen_graph import read_tfjs_graph

        return read_tfjs_graph(file, document, files, tracker)
    if not _is_architecture(document):
        return read_tfjs_model(file, document, files, tracker)
    _reject_multiple_models(list({_HDF5_SHARD_SUFFIX_PATTERN.sub("", item.name): item for item in hdf5_files}.values()))
    spec = read_architecture_model(file, document, hdf5_files, files, tracker)
    if not hdf5_files:
        for other_file in files.values():
            other_file.reject_lfs_pointer()
    return spec


def _exclude_model_data(files: dict[str, ModelFile]) -> list[ModelFile]:
    """Return `files` without the assets and variables of a SavedModel or .keras file, which may have any content."""

    def is_model_data(name: str) -> bool:
        return any(
            name[: match.start()] + main_name in files
            for match in islice(_DATA_DIRECTORY_PATTERN.finditer(name), _MAX_DATA_DIRECTORY_MATCHES)
            for main_name in (*SAVED_MODEL_FILE_NAMES, "model.weights.h5")
        )

    return [file for name, file in files.items() if not is_model_data(name)]


def _find_graph_files(files: list[ModelFile]) -> list[ModelFile]:
    """Return the main file of each SavedModel and binary frozen graph. A saved_model.pb hides its text form."""
    names = {file.name for file in files}
    files = [file for file in files if not (file.name.endswith(".pbtxt") and file.name.removesuffix("txt") in names)]
    return [file for file in files if is_saved_model(file) or is_binary_graph(file)]


def _read_topology_documents(
    files: list[ModelFile], errors: list[LayerserveError], limits: LoadLimits
) -> dict[str, Config]:
    """Return the JSON documents that may describe a model, by file name. Append the error of each invalid one."""
    documents: dict[str, Config] = {}
    for file in filter(_is_json_file, files):
        try:
            document = read_json_file(file, limits)
        except LayerserveError as error:
            errors.append(error)
            continue
        if _is_layer_list(document):
            document = {"layers": document}
        if isinstance(document, dict) and not _TOPOLOGY_KEYS.isdisjoint(document):
            documents[file.name] = document
    return documents


def _is_json_file(file: ModelFile) -> bool:
    if file.name.lower().endswith(".json") and not file.is_hdf5:
        return True
    return _JSON_HEADER_PATTERN.match(file.header) is not None


def _is_layer_list(document: Any) -> bool:
    match document:
        case [{"class_name": _}, *_]:
            return True
    return False


def _is_model(file: ModelFile, document: Config, files: dict[str, ModelFile]) -> bool:
    if file.base_name == "config.json" and f"{file.directory}model.weights.h5" in files:
        return True
    match document.get("model_config", document):
        case {"modelTopology": dict() | str()} | {"config": {"layers": list()}}:
            return True
        case {"layers": [dict() as layer, *_]} | {"config": [dict() as layer, *_]}:
            return "class_name" in layer or "className" in layer
    return False


def _is_architecture(document: Config) -> bool:
    """Return whether `document` has no weights of its own."""
    return _TFJS_WEIGHT_KEYS.isdisjoint(document)


def _reject_multiple_models(files: list[ModelFile]) -> None:
    if len(files) > 1:
        names = sorted(file.name for file in files)
        raise ModelError(f"expected the files of one model, got several: {format_list(names)}. Choose one")
