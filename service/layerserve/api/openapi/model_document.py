"""The OpenAPI document of one model, whose schemas have the model's input and output names, types and shapes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

import numpy as np

from layerserve.api.http.responses import JSON_MEDIA_TYPE, ErrorResponse
from layerserve.api.http.routing import ModelRef
from layerserve.model import Model
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.spec import NUMPY_TYPES, TensorSpec

JsonSchema: TypeAlias = dict[str, Any]

MAX_EXAMPLE_VALUES = 1000
SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer", "description": "Required only if the server has an API key"}
}

_ELEMENT_SCHEMAS = {
    "float32": {"type": "number", "format": "float"},
    "float64": {"type": "number", "format": "double"},
    "int32": {"type": "integer", "format": "int32"},
    "int64": {"type": "integer", "format": "int64"},
    "bool": {"type": "boolean"},
    "string": {"type": "string"},
}


def build_model_document(loaded_version: LoadedVersion, ref: ModelRef) -> dict[str, Any]:
    """Return the document for predict and evaluate on `loaded_version`. Its paths select the version as `ref` does."""
    path = f"/v1/models/{quote(loaded_version.name, safe='')}"
    if ref.version is not None:
        path += f"/versions/{ref.version}"
    elif ref.label:
        path += f"/labels/{quote(ref.label)}"
    return {
        "openapi": "3.1.0",
        "info": {"title": loaded_version.name, "version": str(loaded_version.version)},
        "paths": {f"{path}:{verb}": {"post": _describe_operation(verb)} for verb in ("predict", "evaluate")},
        "components": {"schemas": _build_schemas(loaded_version.model), "securitySchemes": SECURITY_SCHEMES},
    }


def _build_schemas(model: Model) -> dict[str, JsonSchema]:
    state_fields = {}
    if model.states:
        state_fields["state"] = _describe_object({spec.name: _describe_tensor(spec) for spec in model.states})
    instances = _describe_batch("Instance", model.inputs[0])
    predictions = _describe_batch("Prediction", model.outputs[0])
    inputs = _describe_named_tensors(model.inputs, _describe_tensor)
    targets = _describe_named_tensors(model.outputs, lambda _: {"type": "array", "items": {}})
    return {
        "Instance": _describe_named_tensors(model.inputs, _describe_row),
        "Prediction": _describe_named_tensors(model.outputs, _describe_row),
        "PredictRequest": _describe_object({"instances": instances}, state_fields) | _build_examples(model.inputs),
        "PredictResponse": _describe_object({"predictions": predictions}, state_fields),
        "EvaluateRequest": _describe_object(
            {"inputs": inputs, "targets": targets},
            {"batch_size": {"type": "integer", "minimum": 1}, "loss": {"type": "string"}},
        ),
        "EvaluateResponse": _describe_object({"results": {"type": "object"}, "samples": {"type": "integer"}}),
        "ErrorResponse": ErrorResponse.model_json_schema(),
    }


def _describe_operation(verb: str) -> dict[str, Any]:
    return {
        "operationId": verb,
        "security": [{"bearer": []}, {}],
        "requestBody": {"required": True, "content": _describe_json_content(f"{verb.title()}Request")},
        "responses": {
            "200": {"description": "The result", "content": _describe_json_content(f"{verb.title()}Response")},
            "default": {"description": "An error", "content": _describe_json_content("ErrorResponse")},
        },
    }


def _describe_json_content(schema_name: str) -> dict[str, Any]:
    return {JSON_MEDIA_TYPE: {"schema": _build_reference(schema_name)}}


def _build_reference(schema_name: str) -> JsonSchema:
    return {"$ref": f"#/components/schemas/{schema_name}"}


def _describe_object(required: dict[str, JsonSchema], optional: dict[str, JsonSchema] | None = None) -> JsonSchema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _describe_array(item_schema: JsonSchema, length: int | None) -> JsonSchema:
    if not length:
        return {"type": "array", "items": item_schema, "minItems": 1}
    return {"type": "array", "items": item_schema, "minItems": length, "maxItems": length}


def _describe_batch(row_schema_name: str, spec: TensorSpec) -> JsonSchema:
    return _describe_array(_build_reference(row_schema_name), spec.shape[0] if spec.shape else None)


def _describe_tensor(spec: TensorSpec, first_axis: int = 0) -> JsonSchema:
    shape = spec.shape[first_axis:]
    schema: JsonSchema = _ELEMENT_SCHEMAS[spec.dtype]
    for size in reversed(shape):
        schema = _describe_array(schema, size)
    dimensions = ", ".join("any" if size is None else str(size) for size in shape)
    return {**schema, "description": f"{spec.name}: {spec.dtype} [{dimensions}]"}


def _describe_row(spec: TensorSpec) -> JsonSchema:
    return _describe_tensor(spec, first_axis=1)


def _describe_named_tensors(
    specs: Sequence[TensorSpec], describe_spec: Callable[[TensorSpec], JsonSchema]
) -> JsonSchema:
    """Return the schema of an object keyed by tensor name or, for a single tensor, the schema of that tensor."""
    if len(specs) == 1:
        return describe_spec(specs[0])
    return _describe_object({spec.name: describe_spec(spec) for spec in specs})


def _build_examples(input_specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """Return an `examples` entry with a request of zeros, or no entry for scalar inputs or above MAX_EXAMPLE_VALUES."""
    shapes = [[size or 1 for size in spec.shape] for spec in input_specs]
    if not all(shapes) or sum(np.prod(shape, dtype=float) for shape in shapes) > MAX_EXAMPLE_VALUES:
        return {}
    rows_by_name = {
        spec.name: np.full(shape[1:], "" if spec.dtype == "string" else 0, NUMPY_TYPES[spec.dtype]).tolist()
        for spec, shape in zip(input_specs, shapes, strict=True)
    }
    instance = rows_by_name[input_specs[0].name] if len(input_specs) == 1 else rows_by_name
    batch_size = shapes[0][0]
    return {"examples": [{"instances": [instance] * batch_size}]}
