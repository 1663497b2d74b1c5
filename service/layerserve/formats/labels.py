"""Class labels and metadata from the files next to a model, in any format."""

import posixpath
import reprlib
from dataclasses import replace
from pathlib import Path

from layerserve.errors import InputError, LimitError, ModelError
from layerserve.formats.containers.documents import check_json_size, read_json_file
from layerserve.formats.containers.files import ModelFile
from layerserve.formats.containers.limits import LoadLimits
from layerserve.spec import Config, ModelSpec


def attach_labels(spec: ModelSpec, files: dict[str, ModelFile], directory: str, limits: LoadLimits) -> ModelSpec:
    """Return `spec` with the labels and metadata in `directory` or its parent.

    Labels come from labels.txt if there is one, else from the model's metadata, else from a metadata.json such as
    Teachable Machine writes.
    """
    metadata = spec.metadata
    # For a .keras file, `directory` is the archive itself, so the files next to it are in the parent.
    parent_directory = posixpath.join(posixpath.dirname(directory.rstrip("/")), "")
    for prefix in dict.fromkeys([directory, parent_directory]):
        if metadata_file := files.get(f"{prefix}metadata.json"):
            metadata = _read_metadata(metadata_file, limits) | metadata
    if labels_file := files.get(f"{directory}labels.txt") or files.get(f"{parent_directory}labels.txt"):
        return replace(spec, metadata=metadata, labels=_read_labels_file(labels_file, limits))
    labels = metadata.get("labels", metadata.get("wordLabels"))
    is_valid = isinstance(labels, list) and len(labels) > 0 and all(isinstance(label, str) for label in labels)
    return replace(spec, metadata=metadata, labels=labels if is_valid else None)


def check_labels_file(path: Path, labels: list[str] | None) -> None:
    """Raise InputError if a labels.txt would replace `labels` when a model that is saved to `path` is loaded."""
    is_file_path = path.suffix.lower() == ".keras" or path.name == "model.json"
    labels_path = (path.parent if is_file_path else path) / "labels.txt"
    if not labels or not labels_path.is_file():
        return
    file_labels = _parse_labels(labels_path.read_text("utf-8-sig", errors="replace"))
    if file_labels != list(labels):
        raise InputError(
            f'"{labels_path}" would replace the labels of the saved model: expected {reprlib.repr(labels)}, '
            f"got {reprlib.repr(file_labels or [])}. Save to another directory, or update or remove that file"
        )


def _read_metadata(file: ModelFile, limits: LoadLimits) -> Config:
    try:
        document = read_json_file(file, limits)
    except (ModelError, LimitError):  # many other tools write a metadata.json
        return {}
    if not isinstance(document, dict):
        return {}
    return {key: value for key, value in document.items() if key not in ("keras_version", "date_saved")}


def _read_labels_file(file: ModelFile, limits: LoadLimits) -> list[str] | None:
    check_json_size(file.size_bytes, f'"{file.name}"', limits)
    try:
        return _parse_labels(file.read_bytes().decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ModelError(f'"{file.name}" is not UTF-8 text. Save it as UTF-8') from None


def _parse_labels(text: str) -> list[str] | None:
    """Return one label for each non-empty line, without the index that Teachable Machine writes before each label."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        return None
    split_lines = [line.split(maxsplit=1) for line in lines]
    is_indexed = all(len(fields) == 2 and fields[0] == str(index) for index, fields in enumerate(split_lines))
    return [label for _, label in split_lines] if is_indexed else lines
