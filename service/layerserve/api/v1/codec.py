"""The request and response bodies of `:predict`: TensorFlow Serving's JSON, NumPy files and images."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import filterfalse, islice
from typing import Any, cast

import numpy as np

from layerserve import data
from layerserve.api.http.accept import select_media_type
from layerserve.api.http.codec import DecodeContext, PredictQuery
from layerserve.api.http.datasets import parse_json_body
from layerserve.api.http.multipart import parse_form_files
from layerserve.api.http.responses import JSON_MEDIA_TYPE, EncodedResponse
from layerserve.api.http.routing import parse_options
from layerserve.api.v1.schemas import PredictOptions, PredictRequest
from layerserve.data.columns import has_feature_fields
from layerserve.data.json_codec import (
    SingleTensorReader,
    convert_arrays_to_lists,
    decode_columnar_tensors,
    decode_row_tensors,
    encode_b64_object,
    serialize_json,
)
from layerserve.data.ranking import ClassRanker, Output
from layerserve.data.writers import (
    PredictionWriter,
    TextFormat,
    serialize_each_row,
    serialize_examples,
    serialize_for_template,
    serialize_rows,
)
from layerserve.errors import InputError
from layerserve.model.graph_signatures import resolve_signature_name
from layerserve.model.signature import ModelSignature
from layerserve.serving.inference.request import Encoder, InferenceRequest, InferenceResponse, split_rows
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.spec import Array, TensorSpec
from layerserve.utils.formatting import MAX_QUOTED_LENGTH, format_list, format_value

RESPONSE_MEDIA_TYPES = {
    "json": JSON_MEDIA_TYPE,
    "ndjson": "application/x-ndjson",
    "csv": "text/csv",
    "npy": "application/x-npy",
    "npz": "application/x-npz",
}
JSON_RESPONSE_TEMPLATES = b'{"predictions":%b}', b'{"outputs":%b}'  # indexed by whether the request is columnar
NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"
READER_CACHE_SIZE = 256
FORMAT_CACHE_SIZE = 256
FIELD_CACHE_SIZE = 256

_FORMATS_BY_MEDIA_TYPE = {media_type: name for name, media_type in RESPONSE_MEDIA_TYPES.items()}
_TEXT_FORMATS = ("json", "ndjson", "csv")
_BODY_FIELDS = frozenset(PredictRequest.model_fields)
_BODY_OPTIONS = tuple(PredictOptions.model_fields)
# The excluded options cannot affect a JSON body, and a labeled body has a field "targets".
_OPTION_NAMES = sorted({*PredictQuery.model_fields, "state"} - {"target", "weight", "header", "decimal"})
_MAX_CHECKED_FIELDS = 32  # bounds the time that the comparisons take on the event loop
_OPTION_SIMILARITY_CUTOFF = 0.8  # "topk" is a misspelled option, but "id" is a field of the client's own


@dataclass(slots=True)
class ResponseOptions:
    """The format and the contents of the response to one request."""

    version: LoadedVersion
    format: str  # a key of RESPONSE_MEDIA_TYPES
    output_names: tuple[str, ...] | None
    top_k: int | None
    is_columnar: bool = False

    def encode_response(self, response: InferenceResponse) -> EncodedResponse:
        outputs = response.outputs
        names = self.output_names or self.version.model.signature.output_names
        if self.format == "json":
            return EncodedResponse(self._serialize_json(response, names))
        if self.format == "ndjson" or self.format == "csv":
            labels = self.version.model_with_settings.labels
            writer = PredictionWriter(cast(TextFormat, self.format), names, labels, ranker=self._create_ranker())
            return EncodedResponse(writer.encode_batch(outputs), RESPONSE_MEDIA_TYPES[self.format])
        if self.format == "npz":
            return EncodedResponse(data.write_npz(dict(zip(names, outputs, strict=True))), RESPONSE_MEDIA_TYPES["npz"])
        return EncodedResponse(data.write_npy(outputs[0]), RESPONSE_MEDIA_TYPES["npy"])

    def serialize_responses(self, arrays: list[Array], row_counts: Sequence[int]) -> list[bytes]:
        """Return the JSON response to each request of a merged batch."""
        names = self.output_names or self.version.model.signature.output_names
        outputs = self._convert_outputs(arrays, names)
        template = JSON_RESPONSE_TEMPLATES[self.is_columnar]
        if self.is_columnar and len(names) > 1:
            template %= b"{%b}" % b",".join([serialize_for_template(name) + b":[%b]" for name in names])
            columns = list(map(serialize_each_row, outputs))
        else:
            template %= b"[%b]"
            columns = [serialize_examples(outputs, names)]
        if len(columns[0]) > len(row_counts):
            columns = [list(map(b",".join, split_rows(rows, row_counts))) for rows in columns]
        return [template % texts for texts in (zip(*columns, strict=True) if len(columns) > 1 else columns[0])]

    def _create_ranker(self) -> ClassRanker | None:
        return self.version.model_with_settings.create_ranker(self.top_k, self.output_names)

    def _convert_outputs(self, arrays: list[Array], names: Sequence[str]) -> Sequence[Output]:
        """Return the values that a JSON response holds for `arrays`."""
        for index, name in enumerate(names):
            # As in TensorFlow Serving, a string output whose name ends in "_bytes" is base64-encoded.
            if name.endswith("_bytes") and arrays[index].dtype.kind == "O":
                arrays = [*arrays[:index], _encode_b64_objects(arrays[index]), *arrays[index + 1 :]]
        return ranker.rank_outputs(arrays) if self.top_k and (ranker := self._create_ranker()) else arrays

    def _serialize_json(self, response: InferenceResponse, names: Sequence[str]) -> bytes:
        outputs = self._convert_outputs(response.outputs, names)
        if self.is_columnar:
            text = serialize_json(outputs[0] if len(names) == 1 else dict(zip(names, outputs, strict=True)))
        else:
            text = serialize_rows(outputs, names)
        if response.state:
            text += b',"state":' + serialize_json(response.state)
        template = JSON_RESPONSE_TEMPLATES[self.is_columnar]
        if len(text) < 1 << 20:
            return template % text
        prefix, suffix = template.split(b"%b")
        return b"".join([prefix, text, suffix])  # releases the GIL while it copies


@dataclass(frozen=True)
class PredictCodec:
    body_format: data.DataFormat
    accept: bytes  # the Accept header
    query: PredictQuery
    boundary: bytes | None = field(compare=False)  # of a multipart body

    def select_dataset_format(self) -> TextFormat:
        """Return the format of the response to a data set. Raises NotAcceptableError."""
        default_format = "json" if self.body_format == "images" else self.body_format
        return cast(TextFormat, _select_format(self.accept, default_format, " for a data set"))

    def decode_request(self, body: bytes, context: DecodeContext) -> tuple[InferenceRequest, Encoder]:
        model = context.version.model
        query = self.query
        options = ResponseOptions(context.version, "json", query.outputs or None, query.top_k)
        state = None
        # A file is also recognized by its magic bytes, because `curl --data-binary` labels every body as a form.
        if self.boundary:
            inputs = _decode_form(body, self.boundary, context)
        elif self.body_format == "npy" or body.startswith(NPY_MAGIC):
            options.format = "npy"
            _get_single_input(model.signature, "an npy file")
            inputs = [data.read_npy(body)]
        elif self.body_format == "npz" or body.startswith(ZIP_MAGIC):
            context.require_worker_thread()
            options.format = "npz"
            dataset = data.Dataset(body, "npz", context.version.model_with_settings, context.build_read_options())
            inputs = dataset.read_all_rows().inputs
        elif self.body_format == "image" or data.is_image(body):
            inputs = [_decode_images([body], _get_single_input(model.signature, "an image"), context)]
        elif (reader := get_single_tensor_reader(model.signature)) and (decoded := reader.read_body(body)):
            options.is_columnar, array = decoded
            inputs = [array]
        else:
            inputs, state = _decode_json(body, options, context)
            model = options.version.model

        names = options.output_names
        options.format = select_response_format(self.accept, options.format, model.signature, names, options.top_k)
        returns_state = bool(model.signature.states) and options.format == "json"
        if state and not returns_state:
            raise InputError(f"state: expected a JSON response, which can hold the next state, got {options.format}")
        request = InferenceRequest(inputs, names, state, returns_state, query.batch_size)
        if options.version is not context.version:
            request.model = model.compiled
        return request, options.encode_response


def select_response_format(
    accept: bytes, body_format: str, signature: ModelSignature, output_names: tuple[str, ...] | None, top_k: int | None
) -> str:
    """Return the format of the response to a body of `body_format`. Raises InputError for a repeated output name."""
    if output_names and len(set(output_names)) < len(output_names):
        raise InputError(f"outputs: expected distinct names, got a name twice in {format_list(output_names)}")
    if accept == b"*/*" and body_format == "json":
        return body_format
    has_several_outputs = len(output_names or signature.outputs) > 1
    return _select_format(accept, body_format, " with top_k" if top_k else "", has_several_outputs)


@lru_cache(FORMAT_CACHE_SIZE)
def _select_format(
    accept: bytes, default_format: str, text_condition: str = "", has_several_outputs: bool = False
) -> str:
    """Return the response format that `accept` prefers, or else the nearest possible one to `default_format`.

    A `text_condition`, such as " with top_k", excludes the NumPy formats, and explains that in a NotAcceptableError.
    """
    formats = [*RESPONSE_MEDIA_TYPES]
    condition = text_condition
    if text_condition:
        formats = [*_TEXT_FORMATS]
    elif has_several_outputs:
        formats.remove("npy")
        condition = " for several outputs"
        default_format = "npz" if default_format == "npy" else default_format
    formats.sort(key=lambda name: name != default_format)
    media_types = tuple(RESPONSE_MEDIA_TYPES[name] for name in formats)
    return _FORMATS_BY_MEDIA_TYPE[select_media_type(accept, media_types, condition)]


@lru_cache(READER_CACHE_SIZE)
def get_single_tensor_reader(signature: ModelSignature) -> SingleTensorReader | None:
    """Return the specialized JSON reader for one float32 input with a known row shape, or None for other inputs."""
    spec = signature.inputs[0]
    row_shape = tuple(size for size in spec.shape[1:] if size)
    is_float32 = spec.storage_dtype == "float32" and spec.declared_dtype == spec.dtype  # float16 needs rounding
    if len(signature.inputs) == 1 and is_float32 and spec.shape == (None, *row_shape):
        return SingleTensorReader(row_shape)
    return None


def _decode_json(
    body: bytes, options: ResponseOptions, context: DecodeContext
) -> tuple[list[Array], dict[str, Array] | None]:
    """Return the inputs and the state of a JSON body, and apply its options to `options`."""
    document = parse_json_body(body)
    field_name = select_tensor_field(document)
    if (signature_name := document.get("signature_name")) is not None:
        context = _select_signature(context, convert_arrays_to_lists(signature_name))
        options.version = context.version
    signature = context.version.model.signature
    options.output_names, options.top_k = parse_body_options(document, options.output_names, options.top_k)

    state = document.get("state")
    if state is not None and signature.states:
        arrays = decode_columnar_tensors(state, signature.states, "state")
        state = {spec.name: array for spec, array in zip(signature.states, arrays, strict=True)}
    elif state is not None and convert_arrays_to_lists(state) != {}:
        raise InputError(f"state: the model has no stateful layer, got {format_value(state)}")
    options.is_columnar = field_name == "inputs"
    model = context.version.model_with_settings
    if has_feature_fields(document[field_name], model, context.query.columns):
        return data.Dataset(body, "json", model, context.build_read_options()).read_all_rows().inputs, state or None
    decode_tensors = decode_columnar_tensors if options.is_columnar else decode_row_tensors
    inputs = decode_tensors(document[field_name], signature.inputs, read_files=partial(_decode_images, context=context))
    return inputs, state or None


def select_tensor_field(document: Any) -> str:
    """Return "instances" or "inputs", whichever `document` has. Raises InputError, also for a misspelled option."""
    is_columnar = isinstance(document, dict) and document.get("inputs") is not None
    if not isinstance(document, dict) or is_columnar == (document.get("instances") is not None):
        raise InputError(f'expected an object with either "instances" or "inputs", got {format_value(document)}')
    if not _BODY_FIELDS.issuperset(document):
        _check_extra_fields(document)
    return "inputs" if is_columnar else "instances"


def parse_body_options(
    document: dict[str, Any], output_names: tuple[str, ...] | None, top_k: int | None
) -> tuple[tuple[str, ...] | None, int | None]:
    """Return the query's `output_names` and `top_k`, each replaced if `document` sets it."""
    fields = {key: convert_arrays_to_lists(document[key]) for key in _BODY_OPTIONS if key in document}
    if not fields:
        return output_names, top_k
    overrides = parse_options(PredictOptions, fields)
    return tuple(overrides.outputs) if overrides.outputs else output_names, overrides.top_k or top_k


def _select_signature(context: DecodeContext, signature_name: Any) -> DecodeContext:
    """Return `context`, with a copy of its version if `signature_name` is not the default signature."""
    model = context.version.model
    if resolve_signature_name(model.spec.graph, signature_name) == model.signature_name:
        return context
    context.require_worker_thread()  # the first use lowers the signature
    version = replace(context.version, model=model.select_signature(signature_name), _applied_settings=None)
    return replace(context, version=version)


def _check_extra_fields(document: dict[str, Any]) -> None:
    """Reject a query option or a misspelled option in a body. As in TensorFlow Serving, other fields are ignored."""
    for key in islice(filterfalse(_BODY_FIELDS.__contains__, document), _MAX_CHECKED_FIELDS):
        if document[key] is not None and (option := _find_similar_option(key[:MAX_QUOTED_LENGTH])):
            suggestion = f'"{option}"' if option in _BODY_FIELDS else f'the query parameter "{option}"'
            raise InputError(f"unknown field {format_value(key)} in the body; did you mean {suggestion}?")


@lru_cache(FIELD_CACHE_SIZE)
def _find_similar_option(field_name: str) -> str | None:
    matches = difflib.get_close_matches(field_name.lower(), _OPTION_NAMES, 1, _OPTION_SIMILARITY_CUTOFF)
    return matches[0] if matches else None


def _decode_form(body: bytes, boundary: bytes, context: DecodeContext) -> list[Array]:
    """Return one array per input, from one npy file or from any number of images."""
    context.require_worker_thread()
    files = parse_form_files(body, boundary)
    specs = context.version.model.inputs
    inputs = []
    for spec in specs:
        contents = [content for field_name, content in files if field_name == spec.name or len(specs) == 1]
        if not contents:
            raise InputError(f'expected a file in the form field "{spec.name}", got none')
        is_npy = len(contents) == 1 and contents[0].startswith(NPY_MAGIC)
        inputs.append(data.read_npy(contents[0]) if is_npy else _decode_images(contents, spec, context))
    return inputs


def _decode_images(files: list[bytes], spec: TensorSpec, context: DecodeContext) -> Array:
    context.require_worker_thread()
    return data.decode_images(files, context.version.model_with_settings, spec, context.build_read_options())


def _get_single_input(signature: ModelSignature, body_description: str) -> TensorSpec:
    """Return the model's only input, or raise InputError if it has several."""
    if len(signature.inputs) > 1:
        names = format_list([spec.name for spec in signature.inputs])
        raise InputError(
            f"{body_description} holds one input, and the model has {names}; send JSON, npz or a multipart form"
        )
    return signature.inputs[0]


_encode_b64_objects = np.vectorize(encode_b64_object, otypes=[object])
