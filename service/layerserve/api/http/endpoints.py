"""Parses the URL and headers of a prediction, for the ASGI routes and the fast path alike."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias
from urllib.parse import parse_qs

from layerserve.api.http.accept import select_media_type
from layerserve.api.http.auth import Authenticator
from layerserve.api.http.body import get_body_format, inflate_body, parse_content_encoding
from layerserve.api.http.codec import Codec, DecodeContext, PredictQuery
from layerserve.api.http.multipart import parse_form_boundary
from layerserve.api.http.responses import EncodedResponse
from layerserve.api.http.routing import ModelRef, check_query_parameters, parse_options
from layerserve.api.http.spool import Spool
from layerserve.api.v1.codec import RESPONSE_MEDIA_TYPES, PredictCodec
from layerserve.api.v2.codec import INFER_MEDIA_TYPES, INFER_QUERY_PARAMETERS, JSON_LENGTH_HEADER, InferCodec
from layerserve.data import DataFormat
from layerserve.errors import ForbiddenError, InputError, UnauthorizedError
from layerserve.serving.inference.request import Encoder, InferenceRequest, PendingRequest
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.settings import Settings
from layerserve.utils.formatting import format_value
from layerserve.utils.working_memory import require_working_bytes

PredictionResult: TypeAlias = EncodedResponse | Exception

DATASET_FORMATS = ("csv", "ndjson", "images")  # predicted as streams, outside the batcher
HEADER_CACHE_SIZE = 256

_PREDICT_MEDIA_TYPES = tuple(RESPONSE_MEDIA_TYPES.values())
_SEGMENT = r"([^/:]+)"
_PATH_PATTERNS = {
    "predict": re.compile(rf"/v1/models/{_SEGMENT}(?:/versions/{_SEGMENT}|/labels/{_SEGMENT})?:predict"),
    "infer": re.compile(rf"/v2/models/{_SEGMENT}(?:/versions/{_SEGMENT})?/infer"),
}


@dataclass(frozen=True)
class Endpoint:
    """The validated URL and headers of a prediction."""

    operation: str  # "predict" or "infer"
    model_ref: ModelRef
    query: PredictQuery
    codec: Codec
    content_encoding: str | None
    settings: Settings
    headers: Mapping[bytes, bytes] = field(repr=False)  # they include the API key

    @property
    def is_dataset(self) -> bool:
        """Whether the body is read as a data set. Only those readers implement `keep`."""
        if not isinstance(self.codec, PredictCodec):
            return False
        return self.codec.body_format in DATASET_FORMATS or bool(self.query.keep)

    def authorize_outputs(self, version: LoadedVersion, output_names: Sequence[str]) -> None:
        """Require management access for a layer outside `exposed_outputs`, because its output can reveal weights."""
        name = version.model.signature.find_unexposed_output(output_names, version.settings.exposed_outputs or ())
        if name is None:
            return
        try:
            Authenticator(self.settings).authorize_management(self.headers.items())
        except (UnauthorizedError, ForbiddenError) as error:
            raise type(error)(
                f"outputs: layer {format_value(name)} is not in the model's setting exposed_outputs: {error}"
            ) from None

    def create_pending_request(
        self,
        version: LoadedVersion,
        chunks: list[bytes] | Spool,
        client: object,
        on_result: Callable[[PredictionResult], None],
    ) -> PendingRequest:
        """Return the request whose body is `chunks`. Decoding empties a list, to free the memory early."""
        return PendingRequest(
            functools.partial(self._decode_body, version, chunks),
            on_result,
            size_bytes=_get_size(chunks),
            format_key=(self.codec, self.content_encoding),
            client=client,
            timeout_seconds=self.query.timeout,
        )

    def _decode_body(
        self, version: LoadedVersion, chunks: list[bytes] | Spool, is_on_event_loop: bool
    ) -> tuple[InferenceRequest, Encoder]:
        context = DecodeContext(version, self.query, self.settings, is_on_event_loop)
        if not is_on_event_loop:
            require_working_bytes(2 * _get_size(chunks), "the request body")  # joined, and cast to the input dtype
        if isinstance(chunks, Spool):
            # A small one is read on the event loop, so that it does not queue as a bulk request.
            body = b"".join(chunks.iter_chunks())
        else:
            body = b"".join(chunks)
            if not is_on_event_loop:  # an attempt on the event loop may be repeated on a thread
                chunks.clear()
        if self.content_encoding:
            context.require_worker_thread()
            body = inflate_body(body, self.content_encoding, self.settings.max_body_bytes)
        request, encoder = self.codec.decode_request(body, context)
        if request.output_names:
            self.authorize_outputs(version, request.output_names)
        return request, encoder


def _get_size(chunks: list[bytes] | Spool) -> int:
    return chunks.size_bytes if isinstance(chunks, Spool) else sum(map(len, chunks))


def match_path(path: str) -> tuple[str, ModelRef] | None:
    """Return the operation and the model that `path` names, or None if it is not a prediction."""
    for operation, pattern in _PATH_PATTERNS.items():
        if match := pattern.fullmatch(path):
            return operation, ModelRef.parse_path_parameters(*match.groups())
    return None


def parse_endpoint(
    operation: str, model_ref: ModelRef, query_string: bytes, headers: Mapping[bytes, bytes], settings: Settings
) -> Endpoint:
    """Validate `query_string` and `headers`, whose names are in lower case. Raises InputError."""
    query = _parse_query(operation, query_string)
    accept = headers.get(b"accept", b"*/*")
    select_media_type(accept, _PREDICT_MEDIA_TYPES if operation == "predict" else INFER_MEDIA_TYPES)
    codec: Codec
    if operation == "predict":
        body_format, boundary = _parse_content_type(headers.get(b"content-type", b""))
        if query.steps and body_format not in DATASET_FORMATS:
            raise InputError(f"steps: expected a CSV, NDJSON or zip body, got {body_format}")
        codec = PredictCodec(body_format, accept, query, boundary)
    else:
        json_length = headers.get(JSON_LENGTH_HEADER.encode())
        if json_length is not None and not (json_length.isdigit() and len(json_length) < 19):
            received = format_value(json_length.decode("latin1"))
            raise InputError(f"Inference-Header-Content-Length: expected a size in bytes, got {received}")
        codec = InferCodec(query, json_length is not None, int(json_length or 0))
    content_encoding = parse_content_encoding(headers.get(b"content-encoding", b"").decode("latin1"))
    return Endpoint(operation, model_ref, query, codec, content_encoding, settings, headers)


@functools.lru_cache(HEADER_CACHE_SIZE)
def _parse_query(operation: str, query_string: bytes) -> PredictQuery:
    fields = PredictQuery.model_fields
    parameters = parse_qs(query_string.decode(errors="replace"), keep_blank_values=True)
    check_query_parameters(parameters, fields if operation == "predict" else INFER_QUERY_PARAMETERS)
    options = {}
    for name, all_values in parameters.items():
        if values := [value for value in all_values if value]:  # an empty value selects the default
            is_list = fields[name].default == ()
            options[name] = values if is_list else values[-1]
    return parse_options(PredictQuery, options)


@functools.lru_cache(HEADER_CACHE_SIZE)
def _parse_content_type(content_type: bytes) -> tuple[DataFormat, bytes | None]:
    """Return the body's format, and its boundary if it is a multipart form."""
    return get_body_format(content_type.decode("latin1")), parse_form_boundary(content_type)
