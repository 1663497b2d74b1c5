"""Schemas of the Open Inference Protocol's request and response bodies."""

from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from layerserve.api.v1.schemas import EXAMPLE_IMAGE

ProtocolParameters: TypeAlias = dict[str, bool | int | float | str]


class ServerMetadataResponse(BaseModel):
    name: str
    version: str
    extensions: list[str]


class ModelReadyResponse(BaseModel):
    name: str
    ready: bool


class TensorMetadata(BaseModel):
    name: str
    datatype: str = Field(examples=["FP32"])
    shape: list[int]


class ModelMetadataResponse(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    name: str
    data_type: str = Field(examples=["TYPE_FP32"])
    dims: list[int] = Field(description="Excludes the batch axis if max_batch_size is above 0")
    format: Literal["FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW"] | None = Field(None, description="Only for inputs")


class ModelConfigResponse(BaseModel):
    name: str
    platform: str
    backend: str
    max_batch_size: int
    input: list[TensorConfig]
    output: list[TensorConfig]


class InferTensor(TensorMetadata):
    data: list[Any] | None = Field(None, description="Row-major, flat or nested. Absent if the tensor is binary")
    parameters: ProtocolParameters | None = Field(None, description="binary_data_size")


class RequestedOutput(BaseModel):
    name: str = Field(description="The name of an output or of any layer")
    parameters: ProtocolParameters | None = Field(None, description="binary_data, classification")


class InferRequest(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"inputs": [{"name": "image", "datatype": "FP32", "shape": [1, 8, 8], "data": [EXAMPLE_IMAGE]}]}
            ]
        }
    )

    id: str | None = None
    parameters: ProtocolParameters | None = Field(None, description="binary_data_output, timeout (microseconds)")
    inputs: list[InferTensor]
    outputs: list[RequestedOutput] | None = None


class InferResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[InferTensor]


class RepositoryIndexRequest(BaseModel):
    ready: bool = Field(False, description="List only the versions that are ready")


class RepositoryIndexEntry(BaseModel):
    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str


class RepositoryRequest(BaseModel):
    parameters: ProtocolParameters = Field({}, description="To load, `file:VERSION/NAME` holds a model file in base64")
