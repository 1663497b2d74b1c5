"""The ASGI handler of `:predict` and `/infer`."""

import asyncio
import io
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from layerserve.api.http.accept import combine_headers
from layerserve.api.http.body import check_body_size
from layerserve.api.http.endpoints import Endpoint, PredictionResult, parse_endpoint
from layerserve.api.http.responses import build_error_response
from layerserve.api.http.routing import ModelRef
from layerserve.api.http.spool import Spool
from layerserve.api.http.streaming import (
    RequestBodyStream,
    process_body_on_thread,
    receive_body,
    receive_chunk,
    wait_for_disconnect,
)
from layerserve.api.http.unsent_body import UnsentBodyResponse
from layerserve.api.v1.codec import RESPONSE_MEDIA_TYPES, PredictCodec
from layerserve.data import Dataset
from layerserve.data.images.image_sets import list_zip_images
from layerserve.data.kept_columns import FILE_COLUMN, KeptColumnQueue
from layerserve.data.writers import PredictionWriter
from layerserve.errors import InputError, LimitError
from layerserve.serving.inference.service import MAX_INLINE_BODY_BYTES
from layerserve.serving.log_config import current_request_id
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.service import ModelService

MAX_SPOOL_MEMORY_BYTES = 4 << 20  # a larger response waits in a temporary file


async def handle_prediction(
    operation: str, request: Request, model_ref: ModelRef, version: LoadedVersion, service: ModelService
) -> Response:
    """Predict the body of `request`. `operation` is "predict" for v1 and "infer" for v2."""
    headers = combine_headers(request.headers.raw)
    endpoint = parse_endpoint(operation, model_ref, request.scope["query_string"], headers, service.settings)
    if isinstance(endpoint.codec, PredictCodec) and endpoint.is_dataset:
        endpoint.authorize_outputs(version, endpoint.query.outputs)
        return await _predict_dataset(request, endpoint.codec, version, service)
    max_bytes = service.settings.max_body_bytes
    chunk, has_more = await receive_chunk(request)
    if has_more or len(chunk) > min(max_bytes, MAX_INLINE_BODY_BYTES):
        check_body_size(len(chunk), max_bytes)
        with Spool(max_bytes) as spool:
            await spool.append_chunk(chunk)
            if has_more:
                await receive_body(request, spool, max_bytes)
            chunks = spool.take_chunks() if spool.is_in_memory else spool
            result = await _submit_and_wait(request, endpoint, version, service, chunks)
    else:
        result = await _submit_and_wait(request, endpoint, version, service, [chunk])
    if isinstance(result, Exception):
        result = build_error_response(result, current_request_id.get() or "")
    return result.to_asgi_response()


async def _submit_and_wait(
    request: Request, endpoint: Endpoint, version: LoadedVersion, service: ModelService, chunks: list[bytes] | Spool
) -> PredictionResult:
    """Return the result of the prediction, or cancel it if the client disconnects first."""
    result: asyncio.Future[PredictionResult] = asyncio.get_running_loop().create_future()
    pending = endpoint.create_pending_request(version, chunks, request.scope.get("client"), result.set_result)
    service.inference.submit_request(version, pending)
    if not result.done():
        disconnect: asyncio.Future[Any] = asyncio.create_task(wait_for_disconnect(request))
        try:
            await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            pending.cancel_request()
    return result.result() if result.done() else ClientDisconnect()


async def _predict_dataset(
    request: Request, codec: PredictCodec, version: LoadedVersion, service: ModelService
) -> Response:
    """Spool the response, and send it after the last row is read, so that an invalid row still produces a 400."""
    query = codec.query
    model = version.model_with_settings
    settings = service.settings
    read_options = query.build_read_options(version, settings)
    is_zip = codec.body_format == "images"
    if is_zip and query.keep == (FILE_COLUMN,):  # which a zip keeps by default
        read_options = replace(read_options, keep=())
    if read_options.keep and (codec.boundary or codec.body_format not in ("csv", "ndjson", "json")):
        received = "a multipart form" if codec.boundary else codec.body_format
        raise InputError(f'keep: expected a CSV, NDJSON or JSON body, or "file" for a zip of images; got {received}')
    response_format = codec.select_dataset_format()
    output_names = query.outputs or None
    ranker = model.create_ranker(query.top_k, output_names)
    kept = KeptColumnQueue()
    writer = PredictionWriter(
        response_format, output_names or model.signature.output_names, model.labels, ranker=ranker, kept=kept
    )
    spool = Spool(MAX_SPOOL_MEMORY_BYTES)

    def write_predictions(source: Any, body: RequestBodyStream) -> None:
        if is_zip:
            kept.append_rows({FILE_COLUMN: list_zip_images(io.BytesIO(source))})
        dataset = Dataset(
            source,
            codec.body_format,
            model,
            read_options,
            batch_size=model.compiled.get_stream_batch_size(query.batch_size),
            steps=query.steps,
            kept=kept,
        )
        for outputs in service.inference.predict_stream(
            version, dataset, output_names, query.batch_size, body.check_connected
        ):
            spool.write_chunk(writer.encode_batch(outputs))
            if spool.size_bytes > settings.max_dataset_bytes:
                raise LimitError(
                    f"the response exceeds max_dataset_bytes={settings.max_dataset_bytes:,}; reduce the row count"
                )
        if not query.steps:
            kept.check_empty()
        spool.write_chunk(writer.encode_footer())

    try:
        await process_body_on_thread(
            request, service, write_predictions, is_streamed=codec.body_format in ("csv", "ndjson")
        )
    except BaseException:
        spool.close()
        raise
    return UnsentBodyResponse(spool, media_type=RESPONSE_MEDIA_TYPES[response_format])
