"""Parameters, schemas and response builders that the management routes share."""

from typing import Annotated, Any

from fastapi import Path, Request
from pydantic import BaseModel, ConfigDict, Field

from layerserve.api.http.responses import ErrorResponse, ResponseDescriptions, TensorJSONResponse
from layerserve.api.http.routing import SchemaT, parse_options
from layerserve.api.http.streaming import parse_body_on_thread
from layerserve.data.json_codec import convert_arrays_to_lists, parse_json
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.repository.publisher import PublishResult
from layerserve.serving.service import ModelService
from layerserve.serving.storage.records import GateReport

ModelNameParameter = Annotated[str, Path(description="The model's name", examples=["digits"])]
SignatureChanges = Annotated[
    list[str],
    Field(description="How its inputs, outputs, class labels and reader metadata differ from the previous default's"),
]


class NewVersionResponse(BaseModel):
    name: str = Field(examples=["digits"])
    version: int = Field(examples=[2])
    default: bool = Field(description="Whether this is the default version. If not, it is served at its own URL")
    gate: GateReport | None = Field(
        description="Null unless the model has a quality gate and the version was to receive traffic"
    )
    signature_changes: SignatureChanges


class GateErrorResponse(ErrorResponse):
    gate: GateReport | None = Field(None, description="Present if the quality gate rejected the version")


class JobAcceptedResponse(BaseModel):
    job: str = Field(description="The job's id; poll /v1/jobs/{job}", examples=["0667f1c2a3b4c59e1d07a2f4"])


CONFLICT_RESPONSES: ResponseDescriptions = {
    409: {"model": GateErrorResponse, "description": "The model is read-only, or the version failed the quality gate"}
}


def serialize_new_version(result: PublishResult) -> dict[str, Any]:
    """Return the fields of a NewVersionResponse."""
    gate = result.gate.model_dump() if result.gate else None
    return {
        "name": result.name,
        "version": result.version,
        "default": result.is_default,
        "gate": gate,
        "signature_changes": result.signature_changes,
    }


def build_job_accepted_response(job_id: str) -> TensorJSONResponse:
    return TensorJSONResponse({"job": job_id}, 202, {"location": f"/v1/jobs/{job_id}"})


async def read_json_body(request: Request, schema: type[SchemaT]) -> SchemaT:
    """Parse the body as JSON of `schema`, whatever its Content-Type: `curl -d` labels every body as a form."""
    return await parse_body_on_thread(
        request, lambda body: parse_options(schema, convert_arrays_to_lists(parse_json(body)))
    )


class DestinationOptions(BaseModel):
    """Where to publish a version that is derived from another."""

    model_config = ConfigDict(extra="forbid")

    promote: bool = Field(False, description="Make the new version the default, if it passes the quality gate")
    save_as: str | None = Field(
        None, description="Store the new version under this model name. Required for a model served from a PATH"
    )

    def resolve_model_name(self, source_version: LoadedVersion, service: ModelService) -> str:
        """Return the name of the model that receives the new version, after checking that it is writable."""
        name = source_version.name if self.save_as is None else self.save_as
        service.publisher.check_writable(name, 'set "save_as" to another model name for the new version')
        return name
