"""The request and response bodies of the Open Inference Protocol's `infer`, with binary tensors and classification."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import orjson

from layerserve.api.http.codec import DecodeContext, PredictQuery
from layerserve.api.http.responses import JSON_MEDIA_TYPE, EncodedResponse
from layerserve.api.v2 import tensors
from layerserve.api.v2.request import (
    InputTensor,
    OutputSelection,
    ParsedInferRequest,
    build_raw_tensor_document,
    parse_infer_request,
)
from layerserve.data import decode_images
from layerserve.data.json_codec import (
    SMALL_BODY_BYTES,
    decode_b64_object,
    decode_json_tensor,
    decode_utf8,
    parse_json,
    serialize_json,
)
from layerserve.data.writers import serialize_each_row, serialize_for_template
from layerserve.errors import InputError
from layerserve.model.signature import ModelSignature
from layerserve.serving.inference.request import Encoder, InferenceRequest, InferenceResponse, split_rows
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.spec import Array

JSON_LENGTH_HEADER = "inference-header-content-length"
INFER_QUERY_PARAMETERS = ("scaling", "resize", "interpolation", "timeout")  # the fields of PredictQuery for v2
BINARY_MEDIA_TYPE = "application/octet-stream"
INFER_MEDIA_TYPES = (JSON_MEDIA_TYPE, BINARY_MEDIA_TYPE)  # the body of a request selects between them
REQUEST_CACHE_SIZE = 256
TEMPLATE_CACHE_SIZE = 1024


@dataclass(frozen=True)
class InferCodec:
    query: PredictQuery
    has_json_length: bool
    json_length: int = field(compare=False)  # the value of JSON_LENGTH_HEADER

    def decode_request(self, body: bytes, context: DecodeContext) -> tuple[InferenceRequest, Encoder]:
        signature = context.version.model.signature
        json_length = self.json_length if self.has_json_length else len(body)
        if json_length > len(body):
            raise InputError(f"Inference-Header-Content-Length is {json_length}, but the body has {len(body)} bytes")
        if self.has_json_length and not json_length:
            parsed = parse_infer_request(build_raw_tensor_document(len(body), signature.inputs), signature)
        elif json_length < min(len(body), SMALL_BODY_BYTES):
            parsed = _parse_cached_request(body[:json_length], signature)
        else:
            parsed = parse_infer_request(parse_json(body[:json_length]), signature)
        binary_data = memoryview(body)[json_length:]
        if len(binary_data) != parsed.binary_bytes:
            raise InputError(
                f"binary_data_size adds up to {parsed.binary_bytes}, but {len(binary_data)} bytes follow the JSON"
            )
        inputs = [
            _decode_image_tensor(tensor, binary_data, context, parsed.timeout_seconds)
            if tensor.holds_images
            else decode_tensor(tensor, binary_data)
            for tensor in parsed.tensors
        ]
        request = InferenceRequest(inputs, parsed.output_names, timeout_seconds=parsed.timeout_seconds)
        return request, partial(_encode_response, context.version, parsed)


@lru_cache(REQUEST_CACHE_SIZE)
def _parse_cached_request(json_part: bytes, signature: ModelSignature) -> ParsedInferRequest:
    """Parse the JSON that precedes binary tensors. A client typically sends the same bytes in every request."""
    return parse_infer_request(parse_json(json_part), signature)


def _encode_response(
    version: LoadedVersion, parsed: ParsedInferRequest, response: InferenceResponse
) -> EncodedResponse:
    return encode_infer_responses(version, parsed.outputs, response.outputs, [parsed.id], ())[0]


def encode_infer_responses(
    version: LoadedVersion,
    selections: Sequence[OutputSelection],
    outputs: list[Array],
    request_ids: Sequence[str],
    row_counts: Sequence[int],
) -> list[EncodedResponse]:
    """Return the response to each request of a batch. `row_counts` is used only if there are several requests."""
    output_formats = []
    json_columns: list[Iterable[Any]] = []  # for each field of the template, its value in each response
    binary_columns = []
    for name, output_index, is_binary, class_count in selections:
        array = outputs[output_index]
        if class_count and (ranker := version.model_with_settings.create_ranker(class_count, [name])):
            array = ranker.classify_rows(array)
        output_formats.append((name, array.dtype, is_binary))
        if not is_binary and len(request_ids) > 1 and len(array) == len(request_ids):  # each request has one row
            shapes = [orjson.dumps((1, *array.shape[1:]))] * len(array)
            json_columns += shapes, serialize_each_row(array.reshape(len(array), -1))
            continue
        parts = split_rows(array, row_counts) if len(request_ids) > 1 else [array]
        json_columns.append([orjson.dumps(part.shape) for part in parts])
        if is_binary:
            binary_columns.append(list(map(tensors.encode_binary_tensor, parts)))
            json_columns.append(map(len, binary_columns[-1]))
        else:
            json_columns.append([serialize_json(part.ravel()) for part in parts])
    json_columns.append([b',"id":' + orjson.dumps(request_id) if request_id else b"" for request_id in request_ids])
    template = _build_response_template(version.name, version.version, *output_formats)
    json_parts = [template % values for values in zip(*json_columns, strict=True)]
    if not binary_columns:
        return list(map(EncodedResponse, json_parts))
    return [
        EncodedResponse(b"".join(parts), BINARY_MEDIA_TYPE, 200, ((JSON_LENGTH_HEADER, str(len(parts[0]))),))
        for parts in zip(json_parts, *binary_columns, strict=True)
    ]


@lru_cache(TEMPLATE_CACHE_SIZE)
def _build_response_template(
    model_name: str, version_number: int | None, *output_formats: tuple[str, np.dtype[Any], bool]
) -> bytes:
    """Return a format string for each output's shape and its binary size or data, and then the "id" field."""
    outputs = [
        b'{"name":%b,"datatype":"%b","shape":%%b,%b}'
        % (
            serialize_for_template(name),
            tensors.DATATYPES_BY_DTYPE[dtype].encode(),
            b'"parameters":{"binary_data_size":%d}' if is_binary else b'"data":%b',
        )
        for name, dtype, is_binary in output_formats
    ]
    fields = serialize_for_template(model_name), str(version_number).encode(), b",".join(outputs)
    return b'{"model_name":%b,"model_version":"%b","outputs":[%b]%%b}' % fields


def _decode_image_tensor(
    tensor: InputTensor, binary_data: memoryview, context: DecodeContext, timeout_seconds: float | None
) -> Array:
    spec, _, shape, content = tensor
    error_context = f'input "{spec.name}"'
    context.require_worker_thread(timeout_seconds)
    if isinstance(content, slice):
        files = tensors.decode_bytes_elements(binary_data[content], math.prod(shape), error_context)
    else:
        texts = _reshape_data(decode_json_tensor(content, "string", error_context), shape, error_context)
        files = [decode_b64_object({"b64": text}, error_context) for text in texts.flat]
    return decode_images(files, context.version.model_with_settings, spec, context.build_read_options())


def decode_tensor(tensor: InputTensor, binary_data: memoryview) -> Array:
    """Return the values of `tensor`, which holds no images."""
    spec, datatype, shape, content = tensor
    error_context = f'input "{spec.name}"'
    if not isinstance(content, slice):
        array = decode_json_tensor(content, spec.dtype, error_context, spec.accepts_binary)
        return _reshape_data(array, shape, error_context)
    if datatype == "BYTES":
        elements = tensors.decode_bytes_elements(binary_data[content], math.prod(shape), error_context)
        strings = [decode_utf8(element, error_context, spec.accepts_binary) for element in elements]
        return np.array(strings, object).reshape(shape)
    return tensors.decode_numeric_tensor(binary_data[content], datatype, shape, error_context)


def _reshape_data(array: Array, shape: tuple[int, ...], error_context: str) -> Array:
    """Return the "data" of a tensor, which may be flat or nested, in its declared `shape`."""
    if array.size != math.prod(shape) or (array.ndim > 1 and array.shape != shape):
        raise InputError(
            f"{error_context}: shape {list(shape)} needs {math.prod(shape)} values, "
            f"but data has the shape {list(array.shape)}"
        )
    return array.reshape(shape)
