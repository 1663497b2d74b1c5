"""Routes that list, poll and stop jobs."""

from typing import Annotated

from fastapi import APIRouter, Path, Query
from pydantic import BaseModel, Field

from layerserve.api.http.auth import ManagementRoute
from layerserve.api.http.responses import TensorJSONResponse
from layerserve.api.http.routing import STRICT_QUERY, ServiceDependency
from layerserve.serving.storage.records import Job

router = APIRouter(route_class=ManagementRoute, tags=["jobs"], dependencies=[STRICT_QUERY])

JobIdParameter = Annotated[str, Path(alias="id", examples=["0667f1c2a3b4c59e1d07a2f4"])]


class JobListResponse(BaseModel):
    jobs: list[Job] = Field(description="The 100 most recent jobs, newest first")


@router.get("/v1/jobs", response_model=JobListResponse)
async def list_jobs(
    service: ServiceDependency, model: Annotated[str | None, Query(description="Return only this model's jobs")] = None
) -> TensorJSONResponse:
    """List the most recent jobs."""
    return TensorJSONResponse({"jobs": [_serialize_job(job) for job in await service.jobs.list_jobs(model)]})


@router.get("/v1/jobs/{id}", response_model=Job)
async def get_job(service: ServiceDependency, job_id: JobIdParameter) -> TensorJSONResponse:
    """Get a job's state, progress and history."""
    return TensorJSONResponse(_serialize_job(await service.jobs.get_job(job_id)))


@router.delete("/v1/jobs/{id}", response_model=Job)
async def stop_job(service: ServiceDependency, job_id: JobIdParameter) -> TensorJSONResponse:
    """Stop a job. It creates no version, and retains its history. A finished job is unchanged."""
    return TensorJSONResponse(_serialize_job(await service.jobs.stop_job(job_id)))


def _serialize_job(job: Job) -> dict[str, object]:
    return job.model_dump() | {"created": job.created.isoformat()}
