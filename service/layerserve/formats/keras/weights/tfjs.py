"""Reading of tfjs weights. Each group in the manifest is a sequence of arrays whose bytes are split into shards."""

import base64
import math
import posixpath
from collections.abc import Callable
from typing import Any

import numpy as np

from layerserve.config_reader import ConfigReader
from layerserve.errors import ModelError
from layerserve.formats.containers.documents import require_type
from layerserve.formats.containers.files import ModelFile, normalize_file_name
from layerserve.formats.containers.limits import LimitTracker
from layerserve.formats.keras.weights.hdf5 import read_weight_tree
from layerserve.spec import Array, Config, SavedWeights

# A string is stored as its length, and then its bytes.
_STORED_DTYPES = {"float32": "<f4", "int32": "<i4", "bool": "?", "string": "<u4"}
_QUANTIZED_DTYPES = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}
_MAX_RANK = 16
# A larger array is dequantized through a lookup table, which avoids a float64 copy of the array.
_MAX_DIRECT_DEQUANTIZATION_ELEMENTS = 2**16


def read_tfjs_weights(
    document: Config, files: dict[str, ModelFile], directory: str, tracker: LimitTracker
) -> tuple[SavedWeights, dict[str, Array]]:
    """Return the weights and the optimizer's state of the Layers model whose model.json is `document`."""
    model_arrays, optimizer_state = read_tfjs_arrays(document, files, directory, tracker)
    # The tfjs converter names the arrays of a .keras file by their paths in that file.
    if model_arrays and all("vars" in name.split("/")[-2:-1] for name in model_arrays):
        return read_weight_tree(model_arrays, model_arrays.__getitem__)
    return SavedWeights("names", {"": model_arrays}), optimizer_state


def read_tfjs_arrays(
    document: Config, files: dict[str, ModelFile], directory: str, tracker: LimitTracker
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return the model's arrays and the optimizer's state, by name, for the model.json `document` in `directory`.

    The arrays are either in shards among `files`, or inline as `weightSpecs` and base64 `weightData`.
    """
    manifest = require_type(document.get("weightsManifest") or [], list, "weightsManifest")
    if "weightData" not in document and "weightSpecs" not in document:
        return _read_manifest(manifest, _ShardResolver(files, directory).read_shard, tracker)
    entries = document.get("weightSpecs") or [entry for group in manifest for entry in group["weights"]]
    try:
        data = base64.b64decode(require_type(document.get("weightData") or "", str, "weightData"))
    except ValueError as error:
        raise ModelError(f"weightData is not valid base64: {error}") from None
    return _read_manifest([{"paths": ["weightData"], "weights": entries}], lambda _: data, tracker)


class _ShardResolver:
    """Resolves the paths in a manifest to files. Uploads often lose directories, so a unique base name also matches."""

    def __init__(self, files: dict[str, ModelFile], directory: str) -> None:
        self._files = files
        self._directory = directory
        self._files_by_base_name: dict[str, list[ModelFile]] = {}
        for file in files.values():
            self._files_by_base_name.setdefault(file.base_name, []).append(file)

    def read_shard(self, path: str) -> bytes:
        if (file := self._files.get(normalize_file_name(self._directory + path))) is not None:
            return file.read_bytes()
        candidates = self._files_by_base_name.get(posixpath.basename(normalize_file_name(path)), [])
        if len(candidates) != 1:
            raise ModelError(f'the weights shard "{path}" is missing: send every file that weightsManifest lists')
        return candidates[0].read_bytes()


def _read_manifest(
    manifest: list[Any], read_shard: Callable[[str], bytes], tracker: LimitTracker
) -> tuple[dict[str, Array], dict[str, Array]]:
    model_arrays: dict[str, Array] = {}
    optimizer_state: dict[str, Array] = {}
    for group in manifest:
        group = require_type(group, dict, "a group of weightsManifest")
        paths = require_type(group.get("paths"), list, "a group's paths")
        raw_entries = require_type(group.get("weights"), list, "a group's weights")
        entries = [_TfjsWeightEntry(raw_entry, tracker) for raw_entry in raw_entries]
        tracker.add_entries(len(paths) + len(entries))
        has_strings = any(entry.dtype == "string" for entry in entries)
        data = _concatenate_shards(paths, read_shard, sum(entry.size_bytes for entry in entries), has_strings)
        offset = 0
        for entry in entries:
            destination = optimizer_state if entry.is_optimizer_state else model_arrays
            if entry.name in destination:
                raise ModelError(f'weightsManifest lists "{entry.name}" twice')
            destination[entry.name] = entry.decode_array(data, offset)
            offset += entry.size_bytes
        if has_strings:
            _check_data_size(paths, offset, len(data))
    return model_arrays, optimizer_state


def _concatenate_shards(
    paths: list[Any], read_shard: Callable[[str], bytes], expected_bytes: int, has_strings: bool
) -> bytes | bytearray:
    """Return the content of the shards at `paths`, which must have `expected_bytes`, or more if it `has_strings`."""
    data: bytes | bytearray = bytearray()
    for path in paths:
        shard = read_shard(require_type(path, str, "a shard's path"))
        if len(paths) == 1:
            data = shard  # avoids a copy
        else:
            data += shard
        if len(data) > expected_bytes and not has_strings:
            break
    _check_data_size(paths, expected_bytes, min(len(data), expected_bytes) if has_strings else len(data))
    return data


def _check_data_size(paths: list[Any], expected_bytes: int, actual_bytes: int) -> None:
    if actual_bytes != expected_bytes:
        actual_size = f"only {actual_bytes:,}" if actual_bytes < expected_bytes else "more"
        raise ModelError(
            f"weightsManifest declares {expected_bytes:,} bytes in {_format_shard_paths(paths)}, and there are "
            f"{actual_size}. A shard is truncated, or belongs to another model"
        )


def _format_shard_paths(paths: list[Any]) -> str:
    if not paths:
        return "no file"
    return f'"{paths[0]}"' if len(paths) == 1 else f'"{paths[0]}" and the next {len(paths) - 1} shard(s)'


class _TfjsWeightEntry:
    """The validated description of one array in a manifest."""

    def __init__(self, entry: Any, tracker: LimitTracker) -> None:
        entry = require_type(entry, dict, "a weight in the manifest")
        self.name = require_type(entry.get("name"), str, "a weight's name")
        self.is_optimizer_state = entry.get("group") == "optimizer"
        options = ConfigReader(entry, f'weight "{self.name}"')
        self.shape = options.integers("shape", low=0)
        if len(self.shape) > _MAX_RANK:
            options.raise_invalid_value("shape", f"at most {_MAX_RANK} dimensions")
        self.element_count = math.prod(self.shape)
        tracker.add_weight(self.name, self.element_count * 4)
        self.dtype = options.choice("dtype", _STORED_DTYPES, "float32")
        self.stored_dtype = np.dtype(_STORED_DTYPES[self.dtype])
        self.quantization = None
        if options.has_value("quantization"):
            error_context = f'the quantization of "{self.name}"'
            self.quantization = ConfigReader(require_type(entry["quantization"], dict, error_context), error_context)
            self.stored_dtype = np.dtype(_QUANTIZED_DTYPES[self.quantization.choice("dtype", _QUANTIZED_DTYPES)])
        self.size_bytes = self.element_count * self.stored_dtype.itemsize

    def decode_array(self, data: bytes | bytearray, offset: int) -> Array:
        """Return the dequantized array that starts at byte `offset` of `data`."""
        if self.dtype == "string":
            return self._decode_strings(data, offset)
        values: Array = np.frombuffer(data, self.stored_dtype, self.element_count, offset)
        if self.quantization and self.stored_dtype.kind == "u":
            if self.element_count > _MAX_DIRECT_DEQUANTIZATION_ELEMENTS:
                levels = np.arange(2 ** (8 * self.stored_dtype.itemsize))
                values = self._dequantize_levels(levels, self.quantization)[values]
            else:
                values = self._dequantize_levels(values, self.quantization)
        return np.require(values, self.dtype, "A").reshape(self.shape)

    def _decode_strings(self, data: bytes | bytearray, start: int) -> Array:
        """Return the strings that start at byte `start` of `data`, and set `size_bytes` to their stored size."""
        values = np.empty(self.element_count, object)
        end = start
        for index in range(self.element_count):
            offset = end + 4
            end = offset + int.from_bytes(data[end:offset], "little")
            if end > len(data):
                raise ModelError(f'the strings of weight "{self.name}" are truncated')
            values[index] = data[offset:end].decode(errors="surrogateescape")
        self.size_bytes = end - start
        return values.reshape(self.shape)

    def _dequantize_levels(self, levels: Array, quantization: ConfigReader) -> Array:
        values: Array = levels * quantization.number("scale") + quantization.number("min")
        if self.dtype == "int32":
            values = np.floor(values + 0.5)
        return values.astype(self.dtype)
