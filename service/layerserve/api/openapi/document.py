"""The server's OpenAPI document. scripts/write_openapi.py writes it to openapi.yaml."""

import functools
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from layerserve.api.http.responses import JSON_MEDIA_TYPE, ErrorResponse
from layerserve.api.http.routing import RAW_BODY_SCHEMAS
from layerserve.api.openapi.model_document import SECURITY_SCHEMES

_REFERENCE_TEMPLATE = "#/components/schemas/{model}"
_ERROR_REFERENCE = {"$ref": _REFERENCE_TEMPLATE.format(model=ErrorResponse.__name__)}


def customize_document(app: FastAPI) -> None:
    """Make `app.openapi` add the schemas of raw bodies, and omit the details that degrade generated clients."""
    build_default_document = app.openapi

    @functools.cache
    def build_document() -> dict[str, Any]:
        document = build_default_document()
        components = document["components"]
        components["schemas"] = dict(sorted((components["schemas"] | _build_raw_body_schemas()).items()))
        components["securitySchemes"] = SECURITY_SCHEMES
        for schema in components["schemas"].values():
            for property_schema in schema.get("properties", {}).values():
                _simplify_property(property_schema)
        for path_item in document["paths"].values():
            for operation in path_item.values():
                _split_description(operation)
                _simplify_parameters(operation)
                _deduplicate_error_responses(operation, components.setdefault("responses", {}))
        return document

    app.openapi = build_document  # type: ignore[method-assign]


def _build_raw_body_schemas() -> dict[str, Any]:
    schemas = sorted(RAW_BODY_SCHEMAS, key=lambda schema: schema.__name__)
    _, combined = models_json_schema([(schema, "validation") for schema in schemas], ref_template=_REFERENCE_TEMPLATE)
    definitions: dict[str, Any] = combined["$defs"]
    return definitions


def _simplify_property(schema: dict[str, Any]) -> None:
    schema.pop("title", None)  # client generators would create a named type for each title
    if not schema.get("default"):
        schema.pop("default", None)  # some generators make a property with a default required


def _split_description(operation: dict[str, Any]) -> None:
    """Use the first line of the handler's docstring as the summary, and the remainder as the description."""
    docstring = operation.pop("description", None)
    if not docstring:
        return
    first_line, _, remainder = docstring.partition("\n")
    _, _, selector = operation["operationId"].partition("_by_")
    operation["summary"] = first_line.rstrip(".") + (f" (by {selector})" if selector else "")
    if remainder.strip():
        operation["description"] = " ".join(remainder.split())


def _simplify_parameters(operation: dict[str, Any]) -> None:
    """Remove null types and redundant keys from the parameters' schemas, and list the path parameters first."""
    parameters = operation.get("parameters", [])
    for parameter in parameters:
        schema = parameter["schema"]
        # A query string cannot express null; the client omits the parameter.
        alternatives = [alternative for alternative in schema.pop("anyOf", ()) if alternative != {"type": "null"}]
        if len(alternatives) == 1:
            schema.update(alternatives[0])
        elif alternatives:
            schema["anyOf"] = alternatives
        schema.pop("title", None)
        schema.pop("description", None)
        if schema.get("default") in (None, []):
            schema.pop("default", None)
    parameters.sort(key=lambda parameter: parameter["in"] != "path")


def _deduplicate_error_responses(operation: dict[str, Any], shared_responses: dict[str, Any]) -> None:
    """Sort the responses by status code, and replace each error response with a reference into `shared_responses`."""
    responses = dict(sorted(operation["responses"].items()))
    for status_code, response in responses.items():
        if [content["schema"] for content in response.get("content", {}).values()] == [_ERROR_REFERENCE]:
            name = "Error" if status_code == "default" else f"Error{status_code}"
            content = {JSON_MEDIA_TYPE: {"schema": _ERROR_REFERENCE}}  # errors are JSON, whatever the route's type
            shared_responses.setdefault(name, {"description": response["description"], "content": content})
            responses[status_code] = {"$ref": f"#/components/responses/{name}"}
    operation["responses"] = responses
