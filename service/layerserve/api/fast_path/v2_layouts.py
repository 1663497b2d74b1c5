"""Splits the bodies of `infer` for RequestMerger. The envelope is the JSON without the id and the tensors' data."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson

from layerserve.api.fast_path.layout import LAYOUT_CACHE_SIZE, Layout, Responses, Splitter, convert_responses
from layerserve.api.http.responses import ResponseHeaders
from layerserve.api.v2.codec import BINARY_MEDIA_TYPE, decode_tensor, encode_infer_responses
from layerserve.api.v2.request import InputTensor, OutputSelection, ParsedInferRequest, parse_infer_request
from layerserve.api.v2.tensors import DTYPES_BY_DATATYPE, decode_bytes_elements
from layerserve.data.json_codec import JSON_LIST_TYPES, concatenate_json_lists, decode_utf8, parse_json
from layerserve.data.validation import validate_shape
from layerserve.model.signature import ModelSignature
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.spec import Array
from layerserve.utils.cache import BoundedDict

ENVELOPE_CACHE_SIZE = 32
PREFIX_CACHE_SIZE = 32
MAX_ENVELOPE_LENGTH = 4096
MIN_TIMEOUT_SECONDS = 0.1  # a merged request has no deadline, so its timeout must be far longer than its run

_NO_BINARY_DATA = memoryview(b"")
_get_request_id = itemgetter(0)
_get_first_input = itemgetter(1)


class InferFormat(NamedTuple):
    json_length: int | None  # None if the whole body is JSON

    def create_splitter(self, signature: ModelSignature) -> Splitter:
        return _InferSplitter(self.json_length, signature).split_body


class _InferLayout:
    """A payload is a request's id, followed by the bytes or the JSON list of each input."""

    def __init__(
        self,
        signature: ModelSignature,
        tensor_formats: tuple[tuple[str, tuple[int, ...], bool], ...],  # the datatype, the row shape, and is_binary
        selections: tuple[OutputSelection, ...],
        output_names: tuple[str, ...] | None,
    ) -> None:
        signature.select_outputs(output_names)  # the cache must not retain unknown names, which have any size
        self.output_names = output_names
        self._tensor_formats = tensor_formats
        self._selections = selections
        # One binary tensor in and one out is the cheapest request, so any work per batch would be most of its cost.
        spec = signature.inputs[0]
        datatype, row_shape, is_binary = tensor_formats[0]
        dtype = DTYPES_BY_DATATYPE[datatype]
        has_input_dtype = dtype.kind in "if" and spec.declared_dtype == spec.storage_dtype == dtype.name
        self._raw_format = None  # the row shape and the dtype of the only input, if any bytes are valid for it
        if len(tensor_formats) == 1 and is_binary and has_input_dtype:
            self._raw_format = validate_shape((1, *row_shape), spec, "input")[1:], dtype
        self._has_raw_output = len(selections) == 1 and selections[0].is_binary and not selections[0].class_count
        # The JSON and the headers before such an output, by model name, version number and row count.
        self._prefixes = BoundedDict[tuple[str, int | None, int], tuple[bytes, ResponseHeaders]](PREFIX_CACHE_SIZE)

    def decode_inputs(self, version: LoadedVersion, payloads: Sequence[Any], row_count: int) -> list[Array]:
        if self._raw_format:
            row_shape, dtype = self._raw_format
            return [np.ndarray((row_count, *row_shape), dtype, b"".join(map(_get_first_input, payloads)))]
        model = version.model.compiled
        _, *columns = zip(*payloads, strict=True)
        inputs = []
        for index, (datatype, row_shape, is_binary) in enumerate(self._tensor_formats):
            content = slice(None) if is_binary else concatenate_json_lists(columns[index])
            tensor = InputTensor(model.signature.inputs[index], datatype, (row_count, *row_shape), content)
            inputs.append(decode_tensor(tensor, memoryview(b"".join(columns[index])) if is_binary else _NO_BINARY_DATA))
        return model.validate_input_arrays(inputs)

    def encode_responses(
        self, version: LoadedVersion, payloads: Sequence[Any], row_counts: Sequence[int], outputs: list[Array]
    ) -> Responses:
        output = outputs[self._selections[0].output_index]
        if not self._has_raw_output or output.dtype.hasobject or any(map(_get_request_id, payloads)):
            request_ids = list(map(_get_request_id, payloads))
            return convert_responses(
                encode_infer_responses(version, self._selections, outputs, request_ids, row_counts)
            )
        responses = []
        end = 0
        for row_count in row_counts:
            start = end
            end += row_count
            data = output[start:end].tobytes()
            if (prefix := self._prefixes.get(key := (version.name, version.version, row_count))) is None:
                rows = [array[start:end] for array in outputs]
                (response,) = encode_infer_responses(version, self._selections, rows, [""], ())
                prefix = self._prefixes[key] = response.body.removesuffix(data), response.headers
            responses.append((prefix[0] + data, BINARY_MEDIA_TYPE, prefix[1]))
        return responses


_get_layout = lru_cache(LAYOUT_CACHE_SIZE)(_InferLayout)  # a layout is hashed by its identity


class _Envelope(NamedTuple):
    layout: Layout
    row_count: int
    binary_bytes: int
    # For each input: its slice of the binary data or its index among the JSON lists, and its element count.
    sources: list[tuple[slice | int, int]]
    binary_string_indices: list[int]  # in `sources`


def _create_envelope(request: ParsedInferRequest, signature: ModelSignature) -> _Envelope | None:
    """Return None unless concatenating the tensors of such requests concatenates their rows."""
    if request.timeout_seconds and request.timeout_seconds < MIN_TIMEOUT_SECONDS:
        return None
    row_count = request.tensors[0].shape[0]
    tensor_formats = []
    binary_string_indices = []
    for index, tensor in enumerate(request.tensors):
        _, datatype, shape, source = tensor
        is_binary = isinstance(source, slice)
        if shape[0] != row_count or tensor.holds_images:
            return None
        if is_binary and datatype == "BYTES":
            binary_string_indices.append(index)
        elif is_binary and source.stop - source.start != math.prod(shape) * DTYPES_BY_DATATYPE[datatype].itemsize:
            return None
        tensor_formats.append((datatype, shape[1:], is_binary))
    layout = _get_layout(signature, tuple(tensor_formats), tuple(request.outputs), request.output_names)
    sources = [(tensor.data, math.prod(tensor.shape)) for tensor in request.tensors]
    return _Envelope(layout, row_count, request.binary_bytes, sources, binary_string_indices)


class _InferSplitter:
    def __init__(self, json_length: int | None, signature: ModelSignature) -> None:
        self._json_length = json_length
        self._signature = signature
        # By the serialized envelope, and by a request's own JSON if that has no id and no data.
        self._envelopes = BoundedDict[str | bytes, _Envelope](ENVELOPE_CACHE_SIZE)

    def split_body(self, body: bytes) -> tuple[Layout, int, Any] | None:
        json_part = body[: self._json_length]
        binary_data = body[len(json_part) :]
        payload: list[Any] = [""]
        json_lists: list[Any] = []
        if not (binary_data and (envelope := self._envelopes.get(json_part))):
            document = parse_json(json_part)
            if type(document.get("id")) is str:
                payload[0] = decode_utf8(document.pop("id"), "id")
            for fields in document["inputs"]:
                if (data := fields.get("data")) is not None:
                    fields["data"] = len(json_lists)
                    json_lists.append(data)
            if (envelope := self._get_envelope(document)) is None:
                return None
            if not (payload[0] or json_lists) and len(json_part) <= MAX_ENVELOPE_LENGTH:
                self._envelopes[json_part] = envelope

        layout, row_count, binary_bytes, sources, binary_string_indices = envelope
        if len(binary_data) != binary_bytes:
            return None
        for source, element_count in sources:
            if isinstance(source, slice):
                payload.append(binary_data[source])
                continue
            data = json_lists[source]
            if type(data) not in JSON_LIST_TYPES:
                return None
            if len(data) != (row_count if type(data[0]) in JSON_LIST_TYPES else element_count):
                return None
            payload.append(data)
        for index in binary_string_indices:  # an element must not extend into the next request's bytes
            decode_bytes_elements(memoryview(payload[1 + index]), sources[index][1], "")
        return layout, row_count, payload

    def _get_envelope(self, document: dict[str, Any]) -> _Envelope | None:
        text = orjson.dumps(document)
        key = repr(document) if b"null" in text else text  # orjson writes null for NaN too
        if (envelope := self._envelopes.get(key)) is None:
            envelope = _create_envelope(parse_infer_request(document, self._signature), self._signature)
            if envelope and len(key) <= MAX_ENVELOPE_LENGTH:
                self._envelopes[key] = envelope
        return envelope
