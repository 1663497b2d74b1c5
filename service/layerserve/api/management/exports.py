"""Routes that return a version's summary and configuration, and export it in the tfjs or Keras format."""

import asyncio
import json
import re
import weakref
from functools import partial
from typing import Annotated, Any, Literal, TypeAlias

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from layerserve.api.http.accept import accepts_json
from layerserve.api.http.auth import DownloadRoute, InferenceRoute, ManagementRoute
from layerserve.api.http.responses import JSON_MEDIA_TYPE, ResponseDescriptions, TensorJSONResponse
from layerserve.api.http.routing import (
    STRICT_QUERY,
    LoadedVersionDependency,
    ModelRefDependency,
    ServiceDependency,
    describe_binary_content,
    register_model_route,
)
from layerserve.api.http.unsent_body import build_response
from layerserve.errors import InputError, NotFoundError
from layerserve.serving.processes import executors
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.utils.formatting import format_repr
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.working_memory import require_working_bytes

summary_router = APIRouter(route_class=InferenceRoute, tags=["models"], dependencies=[STRICT_QUERY])
# Pages add a cache-busting query to the URL of a model file, and tfjs repeats it for each shard.
download_router = APIRouter(route_class=DownloadRoute, tags=["export"])

_BINARY_MEDIA_TYPE = "application/octet-stream"
_BINARY_RESPONSES: ResponseDescriptions = {200: {"content": describe_binary_content(_BINARY_MEDIA_TYPE)}}
_MAX_LINE_LENGTH = 1000
_EXPORT_CACHE_SECONDS = 30
_EXPORT_WEIGHT_COPIES = 2  # the serialized weights, and the archive or the shards
_SHARD_NAME_PATTERN = re.compile(r"v(?P<version>\d{1,18})-(?P<stem>.+)")

_ExportsBySettings: TypeAlias = dict[str, asyncio.Future[dict[str, bytes]]]
# The keys are weak references, so that unloading a version also frees its exports.
_tfjs_export_cache: weakref.WeakKeyDictionary[LoadedVersion, _ExportsBySettings] = weakref.WeakKeyDictionary()


class TensorSummary(BaseModel):
    name: str
    shape: list[int | None] = Field(description="Includes the batch axis. Null is a dynamic dimension")
    dtype: str


class ParameterCounts(BaseModel):
    total: int
    trainable: int
    non_trainable: int


class SummaryResponse(BaseModel):
    model_config = ConfigDict(extra="allow")

    name: str = Field(description="The name under which the model is served")
    version: int
    inputs: list[TensorSummary]
    outputs: list[TensorSummary]
    layers: list[dict[str, Any]]
    params: ParameterCounts
    labels: list[str] | None = None


@register_model_route(
    summary_router,
    "GET",
    "/summary",
    response_model=SummaryResponse,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def get_summary(
    request: Request,
    loaded_version: LoadedVersionDependency,
    format: Annotated[
        Literal["json", "text"] | None,
        Query(description="text returns Keras's summary table. Default: json, unless Accept excludes it"),
    ] = None,
    line_length: Annotated[int | None, Query(ge=1, le=_MAX_LINE_LENGTH, description="The table's width")] = None,
    positions: Annotated[
        list[str] | None, Query(description="Where each column ends, as fractions of the width or in characters")
    ] = None,
) -> Response:
    """Describe a model: its inputs, outputs, layers and parameter counts."""
    model = loaded_version.model
    # Some clients list text/plain first by default, so JSON is the default whenever it is acceptable.
    if format == "text" or (format is None and not accepts_json(request)):
        table = await executors.run_io_task(model.summary_text, line_length, _parse_positions(positions))
        return PlainTextResponse(table)
    summary = await executors.run_io_task(model.describe)
    labels = loaded_version.model_with_settings.labels
    return TensorJSONResponse(
        summary | {"name": loaded_version.name, "version": loaded_version.version, "labels": labels}
    )


def _parse_positions(values: list[str] | None) -> list[float] | None:
    """Parse the `positions` query parameter. Each of its `values` is a comma-separated list, with optional brackets."""
    if not values:
        return None
    message = (
        f"positions: expected comma-separated positive numbers up to {_MAX_LINE_LENGTH}, got {format_repr(values)}"
    )
    try:
        positions = [float(item) for value in values for item in value.strip("[]").split(",")]
    except ValueError:
        raise InputError(message) from None
    if not all(0 < position <= _MAX_LINE_LENGTH for position in positions):
        raise InputError(message)
    return positions


# A configuration holds vocabularies and normalization statistics, so it is protected as the weights are.
@register_model_route(
    summary_router, "GET", "/config", response_model=dict[str, Any], route_class_override=ManagementRoute
)
async def get_config(loaded_version: LoadedVersionDependency) -> TensorJSONResponse:
    """Get a model's configuration, as Keras's get_config returns it."""
    return TensorJSONResponse(await executors.run_management_task(loaded_version.model.get_config))


@register_model_route(download_router, "GET", "/model.keras", response_class=Response, responses=_BINARY_RESPONSES)
async def export_keras(loaded_version: LoadedVersionDependency) -> Response:
    """Download a model as a .keras file."""
    [content] = (await executors.run_management_task(_export_model, loaded_version, "keras")).values()
    return build_response(content, _BINARY_MEDIA_TYPE)


@register_model_route(download_router, "GET", "/model.json", response_model=dict[str, Any])
async def export_tfjs(loaded_version: LoadedVersionDependency) -> Response:
    """Download a model in the tfjs Layers format: this is the URL for tf.loadLayersModel."""
    files = await _get_tfjs_files(loaded_version)
    document = json.loads(files["model.json"])
    # Shard names include the version, so a client gets matching weights even if the default changes between requests.
    for group in document["weightsManifest"]:
        group["paths"] = [f"v{loaded_version.version}-{path}" for path in group["paths"]]
    return build_response(json.dumps(document).encode(), JSON_MEDIA_TYPE)


@register_model_route(download_router, "GET", "/{shard}.bin", response_class=Response, responses=_BINARY_RESPONSES)
async def export_tfjs_shard(
    service: ServiceDependency, ref: ModelRefDependency, shard: Annotated[str, Path(examples=["v1-group1-shard1of1"])]
) -> Response:
    """Download a weights shard that model.json lists."""
    match = _SHARD_NAME_PATTERN.fullmatch(shard)
    if match and ref.version in (None, int(match["version"])):
        files = await _get_tfjs_files(await service.registry.resolve_version(ref.name, int(match["version"])))
        if (content := files.get(f"{match['stem']}.bin")) is not None:
            return build_response(content, _BINARY_MEDIA_TYPE)
    raise NotFoundError(f"shard {format_repr(shard + '.bin')} does not exist; model.json lists the shards")


async def _get_tfjs_files(loaded_version: LoadedVersion) -> dict[str, bytes]:
    """Return the tfjs export by file name. It is cached briefly, because a client requests each shard separately."""
    exports = _tfjs_export_cache.setdefault(loaded_version, {})
    settings_key = loaded_version.settings.model_dump_json()
    if settings_key not in exports:
        export = executors.run_management_task(_export_model, loaded_version, "tfjs")
        exports[settings_key] = asyncio.ensure_future(export)
        exports[settings_key].add_done_callback(partial(_count_export, exports, settings_key))
        loop = asyncio.get_running_loop()
        loop.call_later(_EXPORT_CACHE_SECONDS, _evict_export, weakref.ref(loaded_version), settings_key)
    return await asyncio.shield(exports[settings_key])


def _export_model(loaded_version: LoadedVersion, format: Literal["keras", "tfjs"]) -> dict[str, bytes]:
    require_working_bytes(_EXPORT_WEIGHT_COPIES * loaded_version.model.compiled.weight_bytes, "the export")
    return loaded_version.model_with_settings.export(format)


def _count_export(exports: _ExportsBySettings, settings_key: str, export: asyncio.Future[dict[str, bytes]]) -> None:
    """Count a finished `export` against the memory budget while it is cached. A retry must not get a cached error."""
    if export.cancelled() or export.exception():
        exports.pop(settings_key, None)
    else:
        memory_budget.track_object(export, sum(map(len, export.result().values())))


def _evict_export(version_reference: weakref.ref[LoadedVersion], settings_key: str) -> None:
    if (loaded_version := version_reference()) is not None:
        _tfjs_export_cache[loaded_version].pop(settings_key, None)
