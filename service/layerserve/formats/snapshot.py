"""Lossless serialization of a ModelSpec, for the versions that a server creates by fitting or editing.

Neither export format can represent every model, so the store has a format of its own: the spec as JSON, and its arrays
in one binary file. A snapshot bypasses the validation of the readers, and is never accepted from a client.

Later releases must be able to read every snapshot. A spec field may be added with a default. Renaming a field, or
changing the meaning of a config value, requires a new FORMAT_VERSION and a conversion in this module.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from layerserve import graph_spec
from layerserve.errors import ModelError
from layerserve.spec import Array, CallSpec, Component, LayerSpec, ModelSpec, SavedWeights, TensorRef, Weight

FORMAT_VERSION = 1
# A snapshot without this key may have been fitted on images that were read with _LEGACY_IMAGE_METADATA.
_IMAGE_OPTIONS_KEY = "records_image_options"
_LEGACY_IMAGE_METADATA = {"interpolation": "antialias", "image_bit_depth": 8}
_SPEC_FILE_NAME = "layerserve-snapshot.json"
_ARRAYS_FILE_NAME = "layerserve-snapshot.bin"
_ALIGNMENT_BYTES = 64
_TYPE_KEY = "$"
_SPEC_CLASSES = {
    spec_class.__name__: spec_class
    for spec_class in (CallSpec, Component, LayerSpec, ModelSpec, SavedWeights, TensorRef, Weight)
} | {name: value for name, value in vars(graph_spec).items() if dataclasses.is_dataclass(value) and callable(value)}


def is_snapshot(files: Mapping[str, object]) -> bool:
    return _SPEC_FILE_NAME in files


def write_snapshot(spec: ModelSpec) -> dict[str, bytes]:
    """Return the contents of the snapshot files of `spec`, by file name."""
    encoder = _SnapshotEncoder()
    document = {"format": FORMAT_VERSION, _IMAGE_OPTIONS_KEY: True, "spec": encoder.encode_value(spec)}
    return {_SPEC_FILE_NAME: json.dumps(document).encode(), _ARRAYS_FILE_NAME: b"".join(encoder.chunks)}


def read_snapshot(files: Mapping[str, Path]) -> ModelSpec:
    """Return the spec in the snapshot `files`. Raises ModelError if their format is not FORMAT_VERSION."""
    document = json.loads(files[_SPEC_FILE_NAME].read_bytes())
    if document["format"] != FORMAT_VERSION:
        raise ModelError(
            f"the snapshot has format {document['format']}, written by a later release; "
            f"this release reads format {FORMAT_VERSION}"
        )
    spec: ModelSpec = _SnapshotDecoder(np.fromfile(files[_ARRAYS_FILE_NAME], np.uint8)).decode_value(document["spec"])
    input_ranks = {len(layer.config.get("batch_shape") or ()) for layer in spec.network.iter_layers()}
    if _IMAGE_OPTIONS_KEY not in document and input_ranks & {3, 4}:
        spec = dataclasses.replace(spec, metadata=spec.metadata | _LEGACY_IMAGE_METADATA)
    return spec


class _SnapshotEncoder:
    def __init__(self) -> None:
        self.chunks: list[bytes | memoryview] = []
        self._size_bytes = 0
        self._object_ids: dict[LayerSpec | Weight, int] = {}

    def encode_value(self, value: Any) -> Any:
        match value:
            case np.generic():
                return {_TYPE_KEY: "scalar", "array": self.encode_value(np.asarray(value))}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.encode_value(item) for item in value]
            case dict() if _TYPE_KEY not in value and all(isinstance(key, str) for key in value):
                return {key: self.encode_value(item) for key, item in value.items()}
            case dict():
                return {_TYPE_KEY: "dict", "items": self.encode_value([list(pair) for pair in value.items()])}
            case tuple():
                return {_TYPE_KEY: "tuple", "items": self.encode_value(list(value))}
            case slice():
                return {_TYPE_KEY: "slice", "items": self.encode_value([value.start, value.stop, value.step])}
            case bytes():
                return {_TYPE_KEY: "bytes", "span": self._append_chunk(value)}
            case np.ndarray() if value.dtype.hasobject:
                return {_TYPE_KEY: "objects", "shape": value.shape, "items": self.encode_value(value.ravel().tolist())}
            case np.ndarray():
                span = self._append_chunk(value.ravel().view(np.uint8).data)
                return {_TYPE_KEY: "array", "shape": value.shape, "dtype": value.dtype.str, "span": span}
            case LayerSpec() | Weight():  # a shared layer or weight must decode to a single object
                if value in self._object_ids:
                    return {_TYPE_KEY: "same", "number": self._object_ids[value]}
                object_id = self._object_ids[value] = len(self._object_ids)
                return {**self._encode_fields(value), "number": object_id}
        return {_TYPE_KEY: "ellipsis"} if value is Ellipsis else self._encode_fields(value)

    def _encode_fields(self, value: Any) -> dict[str, Any]:
        spec_class = _SPEC_CLASSES[type(value).__name__]
        fields = {field.name: self.encode_value(getattr(value, field.name)) for field in dataclasses.fields(spec_class)}
        if fields.get("graph", True) is None:  # so that a replica of an earlier release reads a Keras model
            del fields["graph"]
        return {_TYPE_KEY: spec_class.__name__, "fields": fields}

    def _append_chunk(self, content: bytes | memoryview) -> tuple[int, int]:
        """Append `content` to the binary file at an aligned offset. Return its start and end offsets."""
        padding_bytes = -self._size_bytes % _ALIGNMENT_BYTES
        self.chunks += [bytes(padding_bytes), content]
        start = self._size_bytes + padding_bytes
        self._size_bytes = start + len(content)
        return start, self._size_bytes


class _SnapshotDecoder:
    def __init__(self, buffer: Array) -> None:
        self._buffer = buffer
        self._objects_by_id: dict[int, Any] = {}

    def decode_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.decode_value(item) for item in value]
        if not isinstance(value, dict):
            return value
        match value.get(_TYPE_KEY):
            case None:
                return {key: self.decode_value(item) for key, item in value.items()}
            case "dict":
                return dict(self.decode_value(value["items"]))
            case "tuple":
                return tuple(self.decode_value(value["items"]))
            case "slice":
                return slice(*self.decode_value(value["items"]))
            case "ellipsis":
                return Ellipsis
            case "bytes":
                return self._buffer[slice(*value["span"])].tobytes()
            case "scalar":
                return self.decode_value(value["array"])[()]
            case "objects":
                return np.fromiter(self.decode_value(value["items"]), object).reshape(value["shape"])
            case "array":
                return self._buffer[slice(*value["span"])].view(value["dtype"]).reshape(value["shape"])
            case "same":
                return self._objects_by_id[value["number"]]
        instance = _SPEC_CLASSES[value[_TYPE_KEY]](**self.decode_value(value["fields"]))
        if "number" in value:
            self._objects_by_id[value["number"]] = instance
        return instance
