"""A Ray Serve application that runs the server as autoscaled replicas over one shared store.

serve run layerserve.api.ray_serve:build store=s3://bucket/prefix max_replicas=8
"""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, Field, TypeAdapter
from ray import serve

from layerserve.api.server import create_app
from layerserve.errors import InputError
from layerserve.serving.settings import Settings
from layerserve.serving.startup import prepare_server

# Ray manages the listening sockets, the HTTP protocol, the processes and the logs. The last two settings are internal.
_EXCLUDED_SETTINGS = {
    "host",
    "port",
    "fast_path",
    "keep_alive_timeout",
    "workers",
    "drain_timeout",
    "log_level",
    "log_format",
    "example_version",
    "run_directory",
}
_SETTING_NAMES = {field.name for field in dataclasses.fields(Settings)} - _EXCLUDED_SETTINGS
_READINESS_POLL_SECONDS = 0.05


class AutoscalingOptions(BaseModel):
    min_replicas: int = Field(1, ge=1)
    max_replicas: int = Field(4, ge=1)
    cpus: float = Field(1, gt=0)  # per replica
    target_requests: float = Field(8, gt=0)  # concurrent requests per replica, above which Ray adds a replica


class Replica:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = create_app(self._settings)
        run_lifespan = app.router.lifespan_context

        @contextlib.asynccontextmanager
        async def start_and_wait_until_ready(app: FastAPI) -> AsyncIterator[Any]:
            """Delay the end of startup until the models are ready, because Ray then sends traffic immediately."""
            async with run_lifespan(app) as state:
                service = app.state.service
                while not service.registry.is_ready:
                    if service.startup_error:
                        raise service.startup_error
                    await asyncio.sleep(_READINESS_POLL_SECONDS)
                yield state

        app.router.lifespan_context = start_and_wait_until_ready
        return app


def build(arguments: dict[str, Any]) -> serve.Application:
    """Build the application from `arguments`, which are fields of AutoscalingOptions and of Settings.

    The API keys default to LAYERSERVE_API_KEY and LAYERSERVE_INFERENCE_KEY. Raises InputError for an unknown argument
    or a missing `store`.
    """
    valid_names = _SETTING_NAMES | AutoscalingOptions.model_fields.keys()
    if unknown_names := arguments.keys() - valid_names:
        raise InputError(f"expected arguments among {sorted(valid_names)}, got {sorted(unknown_names)}")
    if not arguments.get("store"):
        raise InputError("expected store=s3://BUCKET/PREFIX, or store=DIRECTORY on a volume that every node shares")
    autoscaling = AutoscalingOptions.model_validate(arguments)
    api_keys = {name: os.environ.get(f"LAYERSERVE_{name.upper()}") or None for name in ("api_key", "inference_key")}
    # The address of Ray's proxies is unknown here, so the rules for a server that is not on loopback apply.
    values = {**api_keys, "threads": max(1, int(autoscaling.cpus)), **arguments, "host": "0.0.0.0"}
    with prepare_server(TypeAdapter(Settings).validate_python(values)) as settings:
        settings = dataclasses.replace(settings, run_directory=None)
    deployment = serve.deployment(
        name="layerserve",
        ray_actor_options={"num_cpus": autoscaling.cpus},
        max_ongoing_requests=256,  # requests must queue inside the replica for the batcher to merge them
        autoscaling_config={
            "min_replicas": autoscaling.min_replicas,
            "max_replicas": autoscaling.max_replicas,
            "target_ongoing_requests": autoscaling.target_requests,
        },
    )
    return deployment(serve.ingress()(Replica)).bind(settings)
