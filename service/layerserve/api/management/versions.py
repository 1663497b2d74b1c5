"""Routes that list and delete models and versions, and set a model's default version, labels and settings."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request
from pydantic import BaseModel, ConfigDict, Field

from layerserve.api.http.auth import InferenceRoute, ManagementRoute
from layerserve.api.http.responses import TensorJSONResponse, describe_error_responses
from layerserve.api.http.routing import STRICT_QUERY, ServiceDependency, describe_json_body
from layerserve.api.management.dependencies import (
    CONFLICT_RESPONSES,
    ModelNameParameter,
    SignatureChanges,
    read_json_body,
)
from layerserve.data.options import INTERPOLATION_MODES, SCALING_MODES
from layerserve.errors import InputError
from layerserve.serving.repository.admin import DeleteResult
from layerserve.serving.repository.model_settings import check_settings
from layerserve.serving.storage.records import GateReport, ModelSettings, VersionOrigin
from layerserve.utils.formatting import format_list, format_value

read_router = APIRouter(route_class=InferenceRoute, tags=["models"], dependencies=[STRICT_QUERY])
write_router = APIRouter(route_class=ManagementRoute, tags=["models"], dependencies=[STRICT_QUERY])

VersionParameter = Annotated[int, Path(ge=0, lt=2**63, description="A version of the model", examples=[1])]
LabelParameter = Annotated[str, Path(description="A label that names a version", examples=["stable"])]
_Name = Annotated[str, Field(max_length=1000)]
_FORCE_DESCRIPTION = "Skip the quality gate"


class ModelListResponse(BaseModel):
    models: list[str] = Field(examples=[["digits"]])


class VersionDetails(BaseModel):
    version: int
    state: Literal["AVAILABLE", "LOADING", "END"]
    error: str = Field(description="Why the version cannot be loaded or receives no traffic; otherwise empty")
    in_memory: bool = Field(description="Whether the responding worker has it loaded. Versions are loaded on demand")
    staged: bool = Field(description="Whether it has never been the default version")
    origin: VersionOrigin
    created: datetime
    bytes: int = Field(description="The total size of its files")


class InputSettings(BaseModel):
    """Settings that a model's files may omit. They apply to all of its versions."""

    model_config = ConfigDict(extra="forbid")

    pixel_scaling: str | None = Field(None, json_schema_extra={"enum": [*SCALING_MODES, None]}, examples=["0..1"])
    class_labels: list[_Name] | None = Field(None, min_length=1, max_length=100_000)
    feature_names: list[_Name] | None = Field(
        None, min_length=1, max_length=100_000, description="The columns or record fields of the inputs, in order"
    )
    interpolation: str | None = Field(
        None, json_schema_extra={"enum": [*INTERPOLATION_MODES, None]}, description="The filter that resizes images"
    )
    exposed_outputs: list[_Name] | None = Field(
        None, max_length=1000, description="The layers whose outputs a request may select without the management key"
    )


class GateSummary(BaseModel):
    rules: list[str] = Field(examples=[["accuracy >= 0.95"]])
    samples: int


class ModelDetailsResponse(BaseModel):
    name: str
    default: int | None = Field(description="The version that serves URLs without a version or label")
    read_only: bool = Field(description="Whether the model is served from a PATH")
    labels: dict[str, int]
    settings: InputSettings
    gate: GateSummary | None
    versions: list[VersionDetails] = Field(description="Newest first")


class DeleteResponse(BaseModel):
    name: str
    deleted: list[int] = Field(description="The versions that were deleted")
    default: int | None = Field(description="The default version after the deletion. Null if there is none")
    previous_default: int | None = Field(description="The default version before the deletion")
    traffic_moved: bool = Field(description="Whether another version became the default")


class RoutingResponse(BaseModel):
    name: str
    version: int
    gate: GateReport | None = Field(description="Null if the quality gate was not evaluated")
    signature_changes: SignatureChanges


class LabelRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: int = Field(examples=[1])
    force: bool = Field(False, description=_FORCE_DESCRIPTION)


class LabelsResponse(BaseModel):
    name: str
    labels: dict[str, int]


@read_router.get("/v1/models")
async def list_models(service: ServiceDependency) -> ModelListResponse:
    """List the models."""
    return ModelListResponse(models=await service.registry.list_model_names())


@read_router.get("/v1/models/{name}/versions")
async def list_versions(service: ServiceDependency, name: ModelNameParameter) -> ModelDetailsResponse:
    """List a model's versions, with its labels, settings and quality gate."""
    record = await service.registry.get_existing_record(name)
    versions = [
        VersionDetails(
            **vars(service.registry.get_version_status(name, record, version)), **version_record.model_dump()
        )
        for version, version_record in sorted(record.versions.items(), reverse=True)
    ]
    return ModelDetailsResponse(
        name=name,
        default=record.default,
        read_only=service.registry.catalog.is_read_only(name),
        labels=record.labels,
        settings=_convert_settings(record.settings),
        gate=GateSummary(rules=record.gate.rules, samples=record.gate.samples) if record.gate else None,
        versions=versions,
    )


@write_router.delete("/v1/models/{name}", responses=describe_error_responses(409))
async def delete_model(service: ServiceDependency, name: ModelNameParameter) -> DeleteResponse:
    """Delete a model with all of its versions, labels, settings and its quality gate."""
    return _build_delete_response(name, await service.admin.delete_versions(name, None))


@write_router.delete("/v1/models/{name}/versions/{version}", responses=describe_error_responses(409))
async def delete_version(
    service: ServiceDependency, name: ModelNameParameter, version: VersionParameter
) -> DeleteResponse:
    """Delete a version and the labels that point to it.

    If it was the default, the previous default replaces it. A staged or rolled back version never does.
    """
    return _build_delete_response(name, await service.admin.delete_versions(name, version))


@write_router.post(
    "/v1/models/{name}/versions/{version}:promote", response_model=RoutingResponse, responses=CONFLICT_RESPONSES
)
async def promote_version(
    service: ServiceDependency,
    name: ModelNameParameter,
    version: VersionParameter,
    force: Annotated[bool, Query(description=_FORCE_DESCRIPTION)] = False,
) -> TensorJSONResponse:
    """Make a version the default.

    A staged version must pass the quality gate. A version that has served before skips it, which allows a rollback.
    """
    result = await service.admin.promote_version(name, version, force=force)
    return TensorJSONResponse(RoutingResponse(name=name, version=version, **result._asdict()).model_dump())


@write_router.put(
    "/v1/models/{name}/labels/{label}",
    response_model=RoutingResponse,
    responses=CONFLICT_RESPONSES,
    openapi_extra=describe_json_body(LabelRequest),
)
async def set_label(
    request: Request, service: ServiceDependency, name: ModelNameParameter, label: LabelParameter
) -> TensorJSONResponse:
    """Point a label at a version. A staged version must pass the quality gate."""
    body = await read_json_body(request, LabelRequest)
    result = await service.admin.set_label(name, label, body.version, force=body.force)
    return TensorJSONResponse(RoutingResponse(name=name, version=body.version, **result._asdict()).model_dump())


@write_router.delete("/v1/models/{name}/labels/{label}")
async def delete_label(service: ServiceDependency, name: ModelNameParameter, label: LabelParameter) -> LabelsResponse:
    """Remove a label. Its version is not deleted."""
    await service.admin.remove_label(name, label)
    return LabelsResponse(name=name, labels=(await service.registry.get_existing_record(name)).labels)


@read_router.get("/v1/models/{name}/settings")
async def get_settings(service: ServiceDependency, name: ModelNameParameter) -> InputSettings:
    """Get the settings that were set through the API."""
    return _convert_settings((await service.registry.get_existing_record(name)).settings)


@write_router.put(
    "/v1/models/{name}/settings", response_model=InputSettings, openapi_extra=describe_json_body(InputSettings)
)
async def set_settings(request: Request, service: ServiceDependency, name: ModelNameParameter) -> InputSettings:
    """Replace all of a model's settings. They are validated against the default version."""
    body = await read_json_body(request, InputSettings)
    for key, choices in (("pixel_scaling", SCALING_MODES), ("interpolation", INTERPOLATION_MODES)):
        if (value := getattr(body, key)) not in (None, *choices):
            raise InputError(f"{key}: expected one of {format_list(choices)}, got {format_value(value)}")
    settings = ModelSettings(**body.model_dump())
    if settings.class_labels or settings.feature_names or settings.exposed_outputs:
        check_settings((await service.registry.resolve_version(name)).model, settings)
    await service.admin.set_settings(name, settings)
    return body


def _build_delete_response(name: str, result: DeleteResult) -> DeleteResponse:
    return DeleteResponse(
        name=name,
        deleted=result.deleted_numbers,
        default=result.default,
        previous_default=result.previous_default,
        traffic_moved=result.default not in (None, result.previous_default),
    )


def _convert_settings(settings: ModelSettings) -> InputSettings:
    return InputSettings(**settings.model_dump(include=set(InputSettings.model_fields)))
