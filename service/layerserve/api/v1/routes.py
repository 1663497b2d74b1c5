"""TensorFlow Serving's REST API: status, metadata and predict. Also each model's own OpenAPI document."""

from typing import Any

from fastapi import APIRouter, Request, Response

from layerserve.api.http.auth import StreamingInferenceRoute
from layerserve.api.http.codec import PredictQuery
from layerserve.api.http.predict import handle_prediction
from layerserve.api.http.responses import TensorJSONResponse, describe_error_responses
from layerserve.api.http.routing import (
    STRICT_QUERY,
    LoadedVersionDependency,
    ModelRefDependency,
    ServiceDependency,
    describe_binary_content,
    describe_json_body,
    describe_query_parameters,
    register_model_route,
)
from layerserve.api.openapi.model_document import build_model_document
from layerserve.api.v1 import schemas
from layerserve.api.v1.codec import RESPONSE_MEDIA_TYPES
from layerserve.errors import InputError
from layerserve.input_specs import AnyRankInputSpec, ScalarInputSpec
from layerserve.spec import TensorSpec

router = APIRouter(route_class=StreamingInferenceRoute, tags=["inference"], dependencies=[STRICT_QUERY])

_TENSORFLOW_FLOAT_NAMES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}  # the others are as in NumPy
_FILE_MEDIA_TYPES = [media_type for name, media_type in RESPONSE_MEDIA_TYPES.items() if name != "json"]


@register_model_route(router, "GET", "", response_model=schemas.ModelStatusResponse)
async def get_status(model_ref: ModelRefDependency, service: ServiceDependency) -> Any:
    """Get the state of a model's versions."""
    return {
        "model_version_status": [
            {
                "version": str(status.version),
                "state": status.state,
                "status": {"error_code": "UNKNOWN" if status.error else "OK", "error_message": status.error},
            }
            for status in await service.registry.get_statuses(*model_ref)
        ]
    }


@register_model_route(router, "GET", "/metadata", response_model=schemas.SignatureMetadataResponse)
async def get_metadata(version: LoadedVersionDependency) -> Any:
    """Get a model's inputs and outputs, as TensorFlow signatures."""
    signatures = {
        name: {
            "inputs": _describe_tensors(signature.inputs),
            "outputs": _describe_tensors(signature.outputs),
            "method_name": signature.method_name,
        }
        for name, signature in version.model.list_signatures().items()
    }
    return {
        "model_spec": {"name": version.name, "version": str(version.version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _describe_tensors(specs: list[TensorSpec]) -> dict[str, Any]:
    return {
        spec.name: {
            "dtype": "DT_" + _TENSORFLOW_FLOAT_NAMES.get(spec.declared_dtype, spec.declared_dtype.upper()),
            "tensor_shape": _describe_shape(spec),
            "name": f"{spec.name}:0",
        }
        for spec in specs
    }


def _describe_shape(spec: TensorSpec) -> dict[str, Any]:
    sizes = () if isinstance(spec, AnyRankInputSpec | ScalarInputSpec) else spec.shape
    dimensions = [{"size": str(-1 if size is None else size)} for size in sizes]
    return {"dim": dimensions, "unknown_rank": isinstance(spec, AnyRankInputSpec)}


@register_model_route(router, "GET", "/openapi.json", response_model=dict[str, Any])
async def get_model_schema(version: LoadedVersionDependency, model_ref: ModelRefDependency) -> Response:
    """Get an OpenAPI document for this model, with its own input names and shapes."""
    return TensorJSONResponse(build_model_document(version, model_ref))


@register_model_route(
    router,
    "POST",
    ":predict",
    response_model=schemas.PredictResponse,
    responses={
        200: {"content": describe_binary_content(*_FILE_MEDIA_TYPES)},
        **describe_error_responses(408, 413, 415, 429, 504),
    },
    openapi_extra={
        "parameters": describe_query_parameters(PredictQuery),
        **describe_json_body(schemas.PredictRequest, *_FILE_MEDIA_TYPES, "image/png", "image/jpeg"),
    },
)
async def predict(
    request: Request, model_ref: ModelRefDependency, version: LoadedVersionDependency, service: ServiceDependency
) -> Response:
    """Predict.

    The body is JSON, a NumPy file, a PNG or JPEG file (raw, or several in a multipart form), or a CSV or NDJSON data
    set of any size. The response is in the body's format, or JSON for images; `Accept` chooses another.
    """
    return await handle_prediction("predict", request, model_ref, version, service)


@register_model_route(router, "POST", ":classify", include_in_schema=False, name="classify_or_regress")
@register_model_route(router, "POST", ":regress", include_in_schema=False, name="classify_or_regress")
async def reject_classify_or_regress(version: LoadedVersionDependency) -> None:
    raise InputError(
        ":classify and :regress are not implemented; use :predict, with signature_name for a tf.Example signature"
    )
