"""Splits the JSON bodies of `:predict` for RequestMerger."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from layerserve.api.fast_path.layout import LAYOUT_CACHE_SIZE, Layout, Responses, Splitter, convert_responses
from layerserve.api.http.responses import JSON_MEDIA_TYPE
from layerserve.api.v1.codec import (
    JSON_RESPONSE_TEMPLATES,
    ResponseOptions,
    get_single_tensor_reader,
    parse_body_options,
    select_response_format,
    select_tensor_field,
)
from layerserve.data.json_codec import (
    JSON_LIST_TYPES,
    concatenate_json_lists,
    decode_columnar_tensors,
    decode_row_tensors,
    parse_json,
    serialize_json,
)
from layerserve.model.graph_signatures import DEFAULT_SIGNATURE_NAME
from layerserve.model.signature import ModelSignature
from layerserve.serving.inference.request import InferenceResponse, split_rows
from layerserve.serving.inference.service import MAX_INLINE_BODY_BYTES
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.spec import Array

_FLOAT32 = np.dtype(np.float32)
# SingleTensorReader's output, with capacity for one number per two bytes of a body. Only the event loop uses it.
_number_bytes = bytearray(MAX_INLINE_BODY_BYTES // 2 * _FLOAT32.itemsize)
_numbers = np.frombuffer(_number_bytes, _FLOAT32)


class PredictFormat(NamedTuple):
    accept: bytes
    output_names: tuple[str, ...] | None
    top_k: int | None

    def create_splitter(self, signature: ModelSignature) -> Splitter:
        return _PredictSplitter(self, signature).split_body


@dataclass(frozen=True, eq=False)
class _JsonLayout:
    """A payload is the list of a request's examples or, if it is columnar, a list of rows for each input."""

    response_format: str
    output_names: tuple[str, ...] | None
    top_k: int | None
    is_columnar: bool
    row_shapes: tuple[tuple[int, ...], ...]  # of the inputs that have an unknown axis

    def decode_inputs(self, version: LoadedVersion, payloads: Sequence[Any], row_count: int) -> list[Array]:
        model = version.model.compiled
        specs = model.signature.inputs
        if not self.is_columnar:
            return model.validate_input_arrays(decode_row_tensors(concatenate_json_lists(payloads), specs))
        columns = {spec.name: concatenate_json_lists(lists) for spec, *lists in zip(specs, *payloads, strict=True)}
        return model.validate_input_arrays(decode_columnar_tensors(columns, specs))

    def encode_responses(
        self, version: LoadedVersion, payloads: Sequence[Any], row_counts: Sequence[int], outputs: list[Array]
    ) -> Responses:
        is_json = self.response_format == "json"
        if is_json and len(row_counts) == len(outputs) == 1 and not self.top_k and not outputs[0].dtype.hasobject:
            return [(JSON_RESPONSE_TEMPLATES[self.is_columnar] % serialize_json(outputs[0]), JSON_MEDIA_TYPE, ())]
        options = ResponseOptions(version, self.response_format, self.output_names, self.top_k, self.is_columnar)
        if is_json:
            return list(zip(options.serialize_responses(outputs, row_counts), repeat(JSON_MEDIA_TYPE), repeat(())))
        parts = zip(*[split_rows(output, row_counts) for output in outputs], strict=True)
        return convert_responses(options.encode_response(InferenceResponse(list(part), {})) for part in parts)


class _FloatLayout(_JsonLayout):
    """A payload is the bytes of the float32 rows that SingleTensorReader parsed, which need no validation."""

    def decode_inputs(self, version: LoadedVersion, payloads: Sequence[Any], row_count: int) -> list[Array]:
        return [np.ndarray((row_count, *self.row_shapes[0]), _FLOAT32, b"".join(payloads))]


@lru_cache(LAYOUT_CACHE_SIZE)
def _get_layout(
    layout_class: type[_JsonLayout],
    signature: ModelSignature,
    accept: bytes,
    output_names: tuple[str, ...] | None,
    top_k: int | None,
    is_columnar: bool,
    row_shapes: tuple[tuple[int, ...], ...],
) -> Layout:
    """Return the same object for the same arguments, because a layout is hashed by its identity."""
    signature.select_outputs(output_names)  # the cache must not retain unknown names, which have any size
    response_format = select_response_format(accept, "json", signature, output_names, top_k)
    return layout_class(response_format, output_names, top_k, is_columnar, row_shapes)


class _PredictSplitter:
    def __init__(self, body_format: PredictFormat, signature: ModelSignature) -> None:
        self._format = body_format
        self._signature = signature
        self._input_names = [spec.name for spec in signature.inputs]
        self._input_name_set = set(self._input_names)
        self._variable_input_names = [spec.name for spec in signature.inputs if None in spec.shape[1:]]
        reader = get_single_tensor_reader(signature)
        self._read_into = reader.read_into if reader else None
        if reader:
            self._row_bytes = _FLOAT32.itemsize * math.prod(reader.row_shape)
            self._row_layout, self._columnar_layout = [
                _get_layout(_FloatLayout, signature, *body_format, is_columnar, (reader.row_shape,))
                for is_columnar in (False, True)
            ]

    def split_body(self, body: bytes) -> tuple[Layout, int, Any] | None:
        if read_into := self._read_into:
            row_count = read_into(body, _numbers, 0)
            if row_count > 0:
                return self._row_layout, row_count, _number_bytes[: row_count * self._row_bytes]
            if row_count < 0:
                return self._columnar_layout, -row_count, _number_bytes[: -row_count * self._row_bytes]
        return self._split_document(parse_json(body)) if body.startswith(b"{") else None

    def _split_document(self, document: dict[str, Any]) -> tuple[Layout, int, Any] | None:
        accept, output_names, top_k = self._format
        field_name = select_tensor_field(document)
        if len(document) > 1:
            if document.get("state") is not None:
                return None
            if document.get("signature_name") not in (None, "", DEFAULT_SIGNATURE_NAME):
                return None
            output_names, top_k = parse_body_options(document, output_names, top_k)

        names = self._input_names
        tensors = document[field_name]
        if is_columnar := field_name == "inputs":
            if type(tensors) is not dict:
                tensors = dict(zip(names, [tensors], strict=True))
            if tensors.keys() != self._input_name_set:  # the keys may be feature names
                return None
            payload = [tensors[name] for name in names]
            row_count = len(payload[0])
            if not all(type(rows) in JSON_LIST_TYPES and len(rows) == row_count for rows in payload):
                return None
            first_row = {name: tensors[name][0] for name in self._variable_input_names}
            is_record = True
        else:
            payload = tensors
            row_count = len(payload)
            if type(payload) not in JSON_LIST_TYPES:
                return None
            is_record = type(first_row := payload[0]) is dict and "b64" not in first_row
            if is_record and first_row.keys() != self._input_name_set:
                return None
        row_shapes: tuple[tuple[int, ...], ...] = ()
        for name in self._variable_input_names:
            row_shapes += (_get_json_shape(first_row[name] if is_record else first_row),)
        layout = _get_layout(_JsonLayout, self._signature, accept, output_names, top_k, is_columnar, row_shapes)
        return layout, row_count, payload


def _get_json_shape(value: Any) -> tuple[int, ...]:
    """Return the shape that `value` has if it is rectangular."""
    return (len(value), *_get_json_shape(value[0])) if type(value) in JSON_LIST_TYPES else ()
