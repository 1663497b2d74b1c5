"""The Open Inference Protocol (KServe's and Triton's v2) over REST, with its configuration and repository routes."""

import asyncio
import re
from importlib import metadata
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from layerserve.api.http.auth import InferenceRoute, ManagementRoute
from layerserve.api.http.codec import PredictQuery
from layerserve.api.http.predict import handle_prediction
from layerserve.api.http.responses import TensorJSONResponse, describe_error_responses
from layerserve.api.http.routing import (
    STRICT_QUERY,
    LoadedVersionDependency,
    ModelRefDependency,
    ServiceDependency,
    describe_binary_content,
    describe_json_body,
    describe_query_parameters,
    parse_options,
    register_model_route,
)
from layerserve.api.http.streaming import parse_body_on_thread
from layerserve.api.v2 import schemas
from layerserve.api.v2.codec import INFER_QUERY_PARAMETERS
from layerserve.api.v2.tensors import get_datatype
from layerserve.data.images.decoding import get_image_layout
from layerserve.data.json_codec import convert_arrays_to_lists, decode_b64_object, parse_json
from layerserve.errors import InputError
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.spec import TensorSpec
from layerserve.utils.formatting import format_value

router = APIRouter(route_class=InferenceRoute, tags=["v2"], dependencies=[STRICT_QUERY])
repository_router = APIRouter(route_class=ManagementRoute, tags=["v2"], dependencies=[STRICT_QUERY])

EXTENSIONS = ["binary_tensor_data", "classification", "model_configuration", "model_repository"]
MAX_BATCH_SIZE = 2**31 - 1  # only the size limits restrict a batch
_REPOSITORY_STATES = {"AVAILABLE": "READY", "LOADING": "LOADING", "END": "UNAVAILABLE"}
_IMAGE_FORMATS = {None: "FORMAT_NONE", 0: "FORMAT_NCHW", 2: "FORMAT_NHWC"}  # by channel axis

_GRAPH_PLATFORMS = {
    "saved_model": "tensorflow_savedmodel",
    "frozen_graph": "tensorflow_graphdef",
    "tfjs_graph": "tfjs_graph",
}

Body = TypeVar("Body", bound=BaseModel)


@router.get("/v2/", include_in_schema=False)
@router.get("/v2", response_model=schemas.ServerMetadataResponse)
async def get_server_metadata() -> Any:
    """Get the server's version and extensions."""
    return {"name": "layerserve", "version": metadata.version("layerserve"), "extensions": EXTENSIONS}


@register_model_route(
    router,
    "GET",
    "/ready",
    protocol="v2",
    response_model=schemas.ModelReadyResponse,
    responses={503: {"model": schemas.ModelReadyResponse}},
)
async def is_model_ready(model_ref: ModelRefDependency, service: ServiceDependency) -> Response:
    """Get whether a model can predict. A version that is not in memory is loaded first."""
    _, version_number = await service.registry.select_version(*model_ref)
    (status,) = await service.registry.get_statuses(model_ref.name, version_number)
    ready = status.state == "AVAILABLE"
    return TensorJSONResponse({"name": model_ref.name, "ready": ready}, 200 if ready else 503)


@register_model_route(router, "GET", "", protocol="v2", response_model=schemas.ModelMetadataResponse)
async def get_v2_metadata(
    version: LoadedVersionDependency, model_ref: ModelRefDependency, service: ServiceDependency
) -> Any:
    """Get a model's versions, inputs and outputs."""

    def describe_tensors(specs: list[TensorSpec]) -> list[dict[str, Any]]:
        return [{"name": spec.name, "datatype": get_datatype(spec), "shape": _get_dims(spec)} for spec in specs]

    statuses = await service.registry.get_statuses(*model_ref)
    return {
        "name": version.name,
        "versions": [str(status.version) for status in reversed(statuses) if status.state == "AVAILABLE"],
        "platform": _get_platform(version),
        "inputs": describe_tensors(version.model.inputs),
        "outputs": describe_tensors(version.model.outputs),
    }


@register_model_route(
    router,
    "GET",
    "/config",
    protocol="v2",
    response_model=schemas.ModelConfigResponse,
    response_model_exclude_none=True,
)
async def get_v2_config(version: LoadedVersionDependency) -> Any:
    """Get a model's configuration, in Triton's form."""
    model = version.model
    is_batched = all(spec.shape[:1] == (None,) for spec in (*model.inputs, *model.outputs))

    def describe_tensor(spec: TensorSpec) -> dict[str, Any]:
        data_type = f"TYPE_{get_datatype(spec).replace('BYTES', 'STRING')}"
        dims = _get_dims(spec)
        return {"name": spec.name, "data_type": data_type, "dims": dims[1:] if is_batched else dims}

    def get_image_format(spec: TensorSpec) -> str:
        layout = get_image_layout(spec)
        return _IMAGE_FORMATS[layout.channel_axis if layout else None]

    return {
        "name": version.name,
        "platform": _get_platform(version),
        "backend": "layerserve",
        "max_batch_size": MAX_BATCH_SIZE if is_batched else 0,
        "input": [{**describe_tensor(spec), "format": get_image_format(spec)} for spec in model.inputs],
        "output": [describe_tensor(spec) for spec in model.outputs],
    }


def _get_dims(spec: TensorSpec) -> list[int]:
    return [-1 if size is None else size for size in spec.shape]


def _get_platform(version: LoadedVersion) -> str:
    if (graph := version.model.spec.graph) is not None:
        return _GRAPH_PLATFORMS[graph.format]
    return "tfjs_layers" if version.model.spec.dialect == "tfjs" else "keras_model"


@register_model_route(
    router,
    "POST",
    "/infer",
    protocol="v2",
    response_model=schemas.InferResponse,
    responses={
        200: {"content": describe_binary_content("application/octet-stream")},
        **describe_error_responses(408, 413, 415, 429, 504),
    },
    openapi_extra={
        "parameters": describe_query_parameters(PredictQuery, *INFER_QUERY_PARAMETERS),
        **describe_json_body(schemas.InferRequest),
    },
)
async def infer(
    request: Request, model_ref: ModelRefDependency, version: LoadedVersionDependency, service: ServiceDependency
) -> Response:
    """Predict, in the Open Inference Protocol.

    With the header Inference-Header-Content-Length, that many bytes of JSON are followed by binary tensors.
    """
    return await handle_prediction("infer", request, model_ref, version, service)


async def _parse_body(request: Request, schema: type[Body]) -> Body:
    """Parse a JSON body as `schema`. Triton's clients send no Content-Type, and sometimes an empty body."""
    return await parse_body_on_thread(
        request, lambda body: parse_options(schema, convert_arrays_to_lists(parse_json(body)) if body.strip() else {})
    )


@router.post(
    "/v2/repository/index",
    response_model=list[schemas.RepositoryIndexEntry],
    openapi_extra=describe_json_body(schemas.RepositoryIndexRequest, required=False),
)
async def get_repository_index(request: Request, service: ServiceDependency) -> Any:
    """List every version of every model."""
    only_ready = (await _parse_body(request, schemas.RepositoryIndexRequest)).ready
    entries = [
        {
            "name": name,
            "version": str(status.version),
            "state": _REPOSITORY_STATES[status.state],
            "reason": status.error,
        }
        async for name, status in service.registry.list_statuses()
        if status.state == "AVAILABLE" or not only_ready
    ]
    return TensorJSONResponse(entries)  # validating thousands of entries would block the event loop


_REPOSITORY_ROUTE_OPTIONS: dict[str, Any] = {
    "response_model": dict[str, Any],
    "responses": describe_error_responses(409, 413),
    "openapi_extra": describe_json_body(schemas.RepositoryRequest, required=False),
}


@repository_router.post("/v2/repository/models/{name}/load", **_REPOSITORY_ROUTE_OPTIONS)
async def load_from_repository(name: str, request: Request, service: ServiceDependency) -> Any:
    """Load a model again, or a new version from the files in the request.

    The server numbers the version, and a model's configuration always comes from its files.
    """
    parameters = (await _parse_body(request, schemas.RepositoryRequest)).parameters
    files = {key: content for key, content in parameters.items() if key.startswith("file:")}
    if files:
        await service.publisher.publish_files(name, await asyncio.to_thread(_decode_model_files, files))
    elif "config" in parameters:
        raise InputError("config: a model's configuration comes from its files, and cannot be overridden")
    else:
        await service.admin.reload_model(name)
    return {}


def _decode_model_files(files: dict[str, Any]) -> dict[str, bytes]:
    contents_by_name = {
        re.sub(r"^file:(\d+/)?", "", key): decode_b64_object({"b64": text}, format_value(key))
        for key, text in files.items()
    }
    if len(contents_by_name) < len(files):
        raise InputError("expected the files of one version, got several; load them one at a time")
    return contents_by_name


@repository_router.post("/v2/repository/models/{name}/unload", **_REPOSITORY_ROUTE_OPTIONS)
async def unload_from_repository(name: str, service: ServiceDependency) -> Any:
    """Stop serving a model and free its memory. Nothing is erased."""
    await service.admin.unload_model(name)
    return {}
