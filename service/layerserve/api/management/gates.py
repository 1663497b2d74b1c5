"""The routes that set, get and delete a model's quality gate."""

import dataclasses
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from layerserve.api.http.auth import DatasetRoute
from layerserve.api.http.datasets import describe_dataset_upload, read_labeled_json, receive_dataset_upload
from layerserve.api.http.option_schemas import (
    create_options_schema,
    create_request_schema,
    describe_query_options,
    parse_query_options,
)
from layerserve.api.http.responses import TensorJSONResponse, describe_error_responses
from layerserve.api.http.routing import STRICT_QUERY, ServiceDependency, parse_options
from layerserve.api.management.dependencies import ModelNameParameter
from layerserve.api.management.versions import GateSummary
from layerserve.api.v1.schemas import EXAMPLE_IMAGE
from layerserve.errors import NotFoundError
from layerserve.serving.processes import executors
from layerserve.serving.storage.records import GateReport, QualityGate
from layerserve.training.options import EvaluateOptions, get_option_specs

router = APIRouter(route_class=DatasetRoute, tags=["quality gate"])

_EXAMPLE: dict[str, Any] = {"inputs": [EXAMPLE_IMAGE], "targets": [7], "rules": ["accuracy >= 0.95"]}
# Rules compare scalars, so a gate has no use for the confusion matrix.
_EVALUATE_SPECS = {name: spec for name, spec in get_option_specs(EvaluateOptions).items() if name != "confusion_matrix"}


class GateRules(BaseModel):
    rules: list[str] = Field(
        min_length=1,
        max_length=100,
        description="Such as 'accuracy >= 0.95', 'accuracy >= serving' or 'loss <= serving + 0.01'. All must pass",
    )


GateParameters = create_options_schema("GateParameters", GateRules, _EVALUATE_SPECS)
GateRequest = create_request_schema("GateRequest", GateParameters, _EXAMPLE)


class SetGateResponse(GateSummary):
    current: GateReport = Field(description="The result of the default version, which keeps serving even if it fails")


@router.put(
    "/v1/models/{name}/gate",
    response_model=SetGateResponse,
    responses=describe_error_responses(413, 507),
    openapi_extra={"parameters": describe_query_options(GateParameters), **describe_dataset_upload(GateRequest)},
)
async def set_gate(request: Request, service: ServiceDependency, name: ModelNameParameter) -> TensorJSONResponse:
    """Attach a labeled data set and rules, which a new version must pass before it receives traffic."""
    query_options = parse_query_options(request, GateParameters)
    version = await service.registry.resolve_version(name)
    with await service.publisher.create_staging_directory(service.settings.max_dataset_bytes) as staging:
        upload = await receive_dataset_upload(request, query_options, staging, version, service.settings)
        data_file = upload.files["data"]
        values = dict(upload.options)
        if upload.is_json:
            _, body_options = await executors.run_management_task(read_labeled_json, data_file.path, version.model)
            values |= body_options
        parameters = parse_options(GateParameters, values)
        gate = QualityGate(
            bundle=staging.id,
            rules=parameters.rules,
            data_format=data_file.format,
            read_options=dataclasses.asdict(data_file.read_options),
            evaluate_options=parameters.model_dump(include=set(_EVALUATE_SPECS), exclude_none=True),
        )
        report = await service.admin.set_gate(name, staging, gate)
    return TensorJSONResponse(SetGateResponse(rules=gate.rules, samples=gate.samples, current=report).model_dump())


@router.get("/v1/models/{name}/gate", dependencies=[STRICT_QUERY])
async def get_gate(service: ServiceDependency, name: ModelNameParameter) -> GateSummary:
    """Get the gate's rules and the row count of its data set."""
    gate = (await service.registry.get_existing_record(name)).gate
    if gate is None:
        raise NotFoundError(f"model {name!r} has no quality gate")
    return GateSummary(rules=gate.rules, samples=gate.samples)


@router.delete("/v1/models/{name}/gate", dependencies=[STRICT_QUERY])
async def delete_gate(service: ServiceDependency, name: ModelNameParameter) -> GateSummary:
    """Delete the gate and its data set."""
    summary = await get_gate(service, name)
    await service.admin.remove_gate(name)
    return summary
