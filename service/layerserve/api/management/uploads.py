"""POST /v1/models/{name}, which loads a new version from uploaded files, a path or a URL."""

import contextlib
import itertools
import json
import re
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from layerserve.api.http.auth import UploadRoute
from layerserve.api.http.multipart import PartHeaders, is_multipart, receive_file, receive_parts
from layerserve.api.http.responses import TensorJSONResponse, describe_error_responses
from layerserve.api.http.routing import (
    ServiceDependency,
    describe_json_body,
    parse_options,
    reject_unknown_query_parameters,
)
from layerserve.api.management.dependencies import (
    CONFLICT_RESPONSES,
    JobAcceptedResponse,
    ModelNameParameter,
    NewVersionResponse,
    build_job_accepted_response,
    serialize_new_version,
)
from layerserve.errors import InputError
from layerserve.serving.processes import executors
from layerserve.serving.repository.publisher import LoadOptions, PublishResult
from layerserve.serving.service import ModelService
from layerserve.serving.sources.local import resolve_local_files
from layerserve.serving.storage.records import Job, JobProgress, VersionOrigin
from layerserve.serving.storage.staging import StagingDirectory
from layerserve.utils.formatting import quote_value

router = APIRouter(route_class=UploadRoute, tags=["models"])

_OPTION_NAMES = ("strict", "initialize", "seed", "promote", "label", "wait", "source")
_MAX_SOURCE_BODY_BYTES = 64 * 1024
_SOURCE_BODY_PREFIX = re.compile(rb'\s*\{\s*"(source|path_prefix|pathPrefix)"\s*:\s*"')
_BODY_FILE_NAME = "body"  # needs no extension, because the readers detect JSON, zip and HDF5 by content


class LoadRequest(BaseModel):
    """Either a source, or a topology with inline weights."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"source": "https://models.example/digits/model.json"}]})

    source: str | None = Field(None, description="A path under an allowed root, or a URL on an allowed host")
    path_prefix: str | None = Field(None, description="The base URL of the shards, if it is not that of model.json")
    modelTopology: dict[str, Any] | None = Field(None, description="A tfjs or Keras model's configuration")
    weightSpecs: list[dict[str, Any]] | None = Field(None, description="Each weight's name, shape and dtype")
    weightData: str | None = Field(None, description="The weights' bytes in the order of weightSpecs, as base64")
    trainingConfig: dict[str, Any] | None = None


class _SourceRequest(BaseModel):
    """A LoadRequest that names a source."""

    model_config = ConfigDict(extra="forbid")

    source: str = Field(min_length=1)
    path_prefix: str | None = None
    pathPrefix: str | None = None  # the tfjs alias of path_prefix


class LoadResponse(NewVersionResponse):
    missing_weights: list[str] = Field(description="Weights that were absent from the files, and were initialized")
    unused_weights: list[str] = Field(description="Weights in the files that belong to no layer")
    inherited_feature_names: list[str] | None = Field(
        description="The default version's feature names, if the files have none and the column count is the same"
    )


def _describe_load_body() -> dict[str, Any]:
    files_schema = {"type": "array", "items": {"type": "string", "format": "binary"}}
    form_schema = {"type": "object", "required": ["files"], "properties": {"files": files_schema}}
    openapi_extra = describe_json_body(LoadRequest)
    request_body = openapi_extra["requestBody"]
    # Multipart comes first, because generated clients use the first media type.
    request_body["content"] = {"multipart/form-data": {"schema": form_schema}, **request_body["content"]}
    return openapi_extra


@router.post(
    "/v1/models/{name}",
    response_model=LoadResponse,
    responses={
        202: {"model": JobAcceptedResponse, "description": "With wait=false"},
        **CONFLICT_RESPONSES,
        **describe_error_responses(413, 507),
    },
    openapi_extra=_describe_load_body(),
)
async def load_model(
    request: Request,
    service: ServiceDependency,
    name: ModelNameParameter,
    strict: Annotated[bool, Query(description="If false, accept missing and extra weights, and list them")] = True,
    initialize: Annotated[bool, Query(description="Accept a topology with no weights")] = False,
    seed: Annotated[int, Query(ge=0, lt=2**31, description="The seed for the weights that are initialized")] = 0,
    promote: Annotated[
        bool | None,
        Query(description="Make the version the default. True by default, unless initialize or label is set"),
    ] = None,
    label: Annotated[
        list[str] | None, Query(description="A label to point at the version, if it passes the quality gate")
    ] = None,
    wait: Annotated[bool, Query(description="If false, return a job that reports the download's progress")] = True,
) -> TensorJSONResponse:
    """Load a new version.

    The body is JSON, or the model's files or one zip of them under any field names. The response is sent once the
    version is durable and ready to serve. A failed load changes nothing.
    """
    # This route also matches a misspelled verb, such as "name:predikt". Report that before checking the query.
    if ":" in name:
        verb = name[name.index(":") :]
        raise InputError(f"there is no route {quote_value(verb)} (see /docs); a model name cannot contain ':'")
    service.publisher.check_writable(name)
    await reject_unknown_query_parameters(request)
    options = LoadOptions(strict, initialize, seed, promote, tuple(label or ()))
    with contextlib.ExitStack() as resources:
        staging = resources.enter_context(await service.publisher.create_staging_directory())
        source_request = await _receive_body(request, staging)

        async def publish_version(job: Job | None = None) -> PublishResult:
            origin: VersionOrigin = "upload"
            if source_request is not None:
                origin = await _fetch_source(source_request, staging, service, job)
            return await service.publisher.publish_upload(name, staging, origin, options)

        if not wait:
            job = await service.jobs.start_job("load", name, publish_version, resources)
            return build_job_accepted_response(job.id)
        result = await publish_version()
    load_report = {
        "missing_weights": result.missing_weights,
        "unused_weights": result.unused_weights,
        "inherited_feature_names": result.inherited_feature_names,
    }
    return TensorJSONResponse(serialize_new_version(result) | load_report)


async def _receive_body(request: Request, staging: StagingDirectory) -> _SourceRequest | None:
    """Write the uploaded files to `staging`. If the body names a source, return that and leave `staging` empty."""
    unnamed_part_numbers = itertools.count(1)

    def choose_file_name(part: PartHeaders) -> str:
        if not part.file_name and part.field_name in _OPTION_NAMES:
            raise InputError(
                f"{part.field_name}: expected only files in a multipart body; options go in the URL's query"
            )
        if part.file_name and part.file_name != "blob":  # browsers send "blob" for every unnamed file
            return part.file_name
        return f"{part.field_name}-{next(unnamed_part_numbers)}"

    if is_multipart(request):
        await receive_parts(request, staging, choose_file_name)
    else:
        await receive_file(request, staging, _BODY_FILE_NAME)
    if staging.size_bytes == 0:
        raise InputError('the body is empty; send the model\'s files as multipart, or JSON with a "source"')
    if is_multipart(request):
        return None
    source_request = _parse_source_request(staging.get_files()[_BODY_FILE_NAME])
    if source_request is not None:
        staging.remove_files()
    return source_request


def _parse_source_request(body_path: Path) -> _SourceRequest | None:
    with body_path.open("rb") as file:
        content = file.read(_MAX_SOURCE_BODY_BYTES + 1)
    if len(content) > _MAX_SOURCE_BODY_BYTES:
        if _SOURCE_BODY_PREFIX.match(content):
            raise InputError(f'a body with a "source" exceeds the limit of {_MAX_SOURCE_BODY_BYTES:,} bytes')
        return None
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return None  # the model readers detect the format, or report the error
    if not isinstance(document, dict) or document.get("source") is None:
        return None
    return parse_options(_SourceRequest, {key: value for key, value in document.items() if value is not None})


async def _fetch_source(
    source_request: _SourceRequest, staging: StagingDirectory, service: ModelService, job: Job | None
) -> VersionOrigin:
    """Copy or download the source's files to `staging`, and report a download's progress on `job`."""
    source = source_request.source
    settings = service.settings
    if "://" not in source:
        await executors.run_management_task(lambda: staging.add_files(resolve_local_files(source, settings)))
        return "path"

    # Imported lazily, because most servers never need an HTTP client.
    from layerserve.serving.sources.download import ModelDownloader

    def report_progress(downloaded_bytes: int, total_bytes: int | None) -> None:
        if job is not None:
            job.progress = JobProgress(bytes=downloaded_bytes, total_bytes=total_bytes)

    downloader = ModelDownloader(source, source_request.path_prefix or source_request.pathPrefix, settings)
    await downloader.download_files(staging, report_progress, service.registry.catalog.reader.read_model)
    return "url"
