"""Schemas of the v1 request and response bodies. Tensors are parsed and serialized by data.json_codec, not pydantic."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

TensorPayload: TypeAlias = Annotated[
    list[Any] | dict[str, Any], Field(description="A tensor as nested lists, batch axis first, or {name: tensor}")
]
KerasIdentifier: TypeAlias = str | dict[str, Any]  # a name, {"class_name", "config"}, or an object keyed by output

_DIGIT_SEVEN_ROWS = ("..#####.", "......#.", ".....##.", "..#####.", "....#...", "...##...", "...#....", "...#....")
# An input of the bundled `digits` model.
EXAMPLE_IMAGE: list[Any] = [[255 if pixel == "#" else 0 for pixel in row] for row in _DIGIT_SEVEN_ROWS]


class PredictOptions(BaseModel):
    outputs: list[str] | None = Field(None, min_length=1, description="Layers to return instead of the model's outputs")
    top_k: int | None = Field(
        None, ge=1, description="Return each example's k highest-scoring classes and their labels"
    )


class PredictRequest(PredictOptions):
    """Has exactly one of `instances` and `inputs`. Bytes and image files are {"b64": ...}."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"instances": [EXAMPLE_IMAGE]}]})

    instances: list[Any] | None = Field(None, description="The row format: a list of examples, or of {name: example}")
    inputs: TensorPayload | None = None
    signature_name: str | None = Field(None, description="A signature of a SavedModel. serving_default by default")
    state: dict[str, Any] | None = Field(None, description="A stateful model's state, from a previous response")


class PredictResponse(BaseModel):
    """Has `predictions` for a request in the row format, and `outputs` for one in the columnar format."""

    predictions: list[Any] | None = Field(None, description="For each example, its output, or {name: output}")
    outputs: Any = Field(None, description="A tensor, or {name: tensor}")
    state: dict[str, Any] | None = Field(None, description="A stateful model's state; send it with the next request")


class ClassMetrics(BaseModel):
    label: str | int
    precision: float
    recall: float
    f1: float
    support: float


class ConfusionReport(BaseModel):
    labels: list[str | int]
    matrix: list[list[float]] = Field(description="One row per true class, and one column per predicted class")
    classes: list[ClassMetrics]
    nan_count: int = Field(0, description="The predictions that are NaN, and so are in no column. Omitted if 0")


class EvaluateResponse(BaseModel):
    results: dict[str, float | list[Any]] = Field(examples=[{"loss": 0.08, "accuracy": 0.98}])
    samples: int
    confusion: dict[str, ConfusionReport] | None = Field(None, description="By output name, if confusion_matrix is set")


class StatusProto(BaseModel):
    error_code: str
    error_message: str


class ModelVersionStatus(BaseModel):
    version: str
    state: Literal["LOADING", "AVAILABLE", "END"]
    status: StatusProto


class ModelStatusResponse(BaseModel):
    model_version_status: list[ModelVersionStatus]


class TensorDimension(BaseModel):
    size: str = Field(description="-1 for a dynamic dimension")
    name: str = ""


class TensorShape(BaseModel):
    dim: list[TensorDimension]
    unknown_rank: bool = False


class TensorInfo(BaseModel):
    dtype: str
    tensor_shape: TensorShape
    name: str


class SignatureDef(BaseModel):
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    method_name: str = "tensorflow/serving/predict"
    defaults: dict[str, Any] = {}


class SignatureDefMap(BaseModel):
    signature_def: dict[str, SignatureDef]


class SignatureMetadata(BaseModel):
    signature_def: SignatureDefMap


class ModelIdentifier(BaseModel):
    name: str
    signature_name: str = ""
    version: str


class SignatureMetadataResponse(BaseModel):
    model_spec: ModelIdentifier
    metadata: SignatureMetadata
