"""The liveness, readiness and Prometheus metrics routes."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel

from layerserve.api.http.auth import MetricsRoute
from layerserve.api.http.responses import TensorJSONResponse
from layerserve.api.http.routing import ServiceDependency
from layerserve.serving import metrics

# These routers ignore unknown query parameters: probes and scrapers add their own.
health_router = APIRouter(tags=["operations"])
# The metrics require the inference key, because their labels include model names.
metrics_router = APIRouter(route_class=MetricsRoute, tags=["operations"])


class LivenessResponse(BaseModel):
    live: bool


class ReadinessResponse(BaseModel):
    ready: bool


@health_router.get("/v2/health/live", name="is_live", operation_id="is_live")
async def get_liveness() -> LivenessResponse:
    """Check whether the server is running."""
    return LivenessResponse(live=True)


@health_router.get(
    "/v2/health/ready",
    name="is_ready",
    operation_id="is_ready",
    response_model=ReadinessResponse,
    responses={503: {"model": ReadinessResponse}},
)
async def get_readiness(service: ServiceDependency) -> Response:
    """Check whether the default versions of the models are loaded and warmed up."""
    is_ready = await service.is_ready()
    return TensorJSONResponse({"ready": is_ready}, 200 if is_ready else 503)


@metrics_router.get("/monitoring/prometheus/metrics", include_in_schema=False)  # TensorFlow Serving's path
@metrics_router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(
    service: ServiceDependency, model: Annotated[str | None, Query(description="Only this model's series")] = None
) -> Response:
    """Get the Prometheus metrics of all workers."""
    return Response(await service.scrape_metrics(model), media_type=metrics.MEDIA_TYPE)
