"""Route dependencies, the URL variants of a model, query validation, and OpenAPI fragments for raw requests."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import islice
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import APIRouter, Depends, Request
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from layerserve.api.http.responses import JSON_MEDIA_TYPE
from layerserve.errors import InputError
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.service import ModelService
from layerserve.utils.formatting import MAX_QUOTED_LENGTH, format_value, quote_value, truncate_text

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])
SchemaT = TypeVar("SchemaT", bound=BaseModel)

# The schemas of bodies that handlers parse themselves. FastAPI omits these from the OpenAPI document's components.
RAW_BODY_SCHEMAS: set[type[BaseModel]] = set()

_MAX_VERSION_DIGITS = 18  # fits a signed 64-bit integer
_MAX_REPORTED_ERRORS = 5

_PATH_PARAMETERS: dict[str, dict[str, Any]] = {
    "name": {"schema": {"type": "string"}, "example": "digits", "description": "The model's name"},
    "version": {"schema": {"type": "integer", "minimum": 0}, "example": 1, "description": "A version of the model"},
    "label": {"schema": {"type": "string"}, "example": "stable", "description": "A label that names a version"},
}


class ModelRef(NamedTuple):
    """The model that a URL names. Without a version or a label, it refers to the default version."""

    name: str
    version: int | None = None
    label: str | None = None

    @classmethod
    def parse_path_parameters(cls, name: str, version: str | None = None, label: str | None = None) -> "ModelRef":
        if version is None:
            return cls(name, None, label)
        if not (version.isascii() and version.isdigit() and len(version) <= _MAX_VERSION_DIGITS):
            raise InputError(f"version: expected a non-negative integer, got {format_value(version)}")
        return cls(name, int(version), label)


# Dependencies are coroutines because FastAPI would run synchronous functions on its thread pool.
async def _parse_model_ref(request: Request) -> ModelRef:
    parameters = request.path_params
    return ModelRef.parse_path_parameters(parameters["name"], parameters.get("version"), parameters.get("label"))


async def _get_service(request: Request) -> ModelService:
    service: ModelService = request.app.state.service
    return service


ModelRefDependency = Annotated[ModelRef, Depends(_parse_model_ref)]
ServiceDependency = Annotated[ModelService, Depends(_get_service)]


async def _resolve_version(request: Request, ref: ModelRefDependency) -> LoadedVersion:
    service: ModelService = request.app.state.service
    loaded_version = service.registry.find_version(*ref) or await service.registry.resolve_version(*ref)
    request.state.model = (loaded_version.name, loaded_version.version)  # for the metrics and the access log
    return loaded_version


LoadedVersionDependency = Annotated[LoadedVersion, Depends(_resolve_version)]


def check_query_parameters(names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise InputError for the first of `names` that is not in `valid_names`, and suggest the nearest valid name."""
    for name in names:
        if name in valid_names:
            continue
        message = f"unknown query parameter {quote_value(name)}"
        if not valid_names:
            raise InputError(f"{message}; this operation has no query parameters")
        if matches := difflib.get_close_matches(name[:MAX_QUOTED_LENGTH].lower(), valid_names, n=1):
            raise InputError(f'{message}; did you mean "{matches[0]}"?')
        raise InputError(f"{message}; expected one of: {', '.join(valid_names)}")


async def reject_unknown_query_parameters(request: Request) -> None:
    """Check the query against the parameters in the handler's signature and in the route's `openapi_extra`."""
    if not request.scope["query_string"]:
        return
    route: APIRoute = request.scope["route"]
    extra_parameters = (route.openapi_extra or {}).get("parameters", ())
    valid_names = [field.alias for field in route.dependant.query_params]
    valid_names += [parameter["name"] for parameter in extra_parameters if parameter["in"] == "query"]
    check_query_parameters(request.query_params, valid_names)


STRICT_QUERY = Depends(reject_unknown_query_parameters)  # for the `dependencies` of a router or a route


def register_model_route(
    router: APIRouter, method: str, suffix: str, *, protocol: str = "v1", **route_options: Any
) -> Callable[[HandlerT], HandlerT]:
    """Return a decorator that registers a handler for a model's default, numbered and (in v1) labeled version.

    `suffix` follows the model's URL, and `route_options` are passed to `add_api_route`. The operation ids of the
    numbered and labeled variants end in `_by_version` and `_by_label`.
    """
    # The default version comes last, because with a wildcard suffix its route would also match the other URLs.
    selectors = ["label", "version", None] if protocol == "v1" else ["version", None]
    openapi_extra = route_options.pop("openapi_extra", None) or {}

    def register_handler(handler: HandlerT) -> HandlerT:
        operation_id = route_options.pop("operation_id", handler.__name__)
        for selector in selectors:
            selector_path = f"/{selector}s/{{{selector}}}" if selector else ""
            path_parameters = [
                {"name": name, "in": "path", "required": True, **_PATH_PARAMETERS[name]}
                for name in ("name", selector)
                if name is not None
            ]
            router.add_api_route(
                f"/{protocol}/models/{{name}}{selector_path}{suffix}",
                handler,
                methods=[method],
                operation_id=f"{operation_id}_by_{selector}" if selector else operation_id,
                openapi_extra={**openapi_extra, "parameters": [*path_parameters, *openapi_extra.get("parameters", ())]},
                **route_options,
            )
        return handler

    return register_handler


def describe_json_body(schema: type[BaseModel], *binary_media_types: str, required: bool = True) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that parses its own body: JSON of `schema`, or `binary_media_types`."""
    RAW_BODY_SCHEMAS.add(schema)
    content = {JSON_MEDIA_TYPE: {"schema": {"$ref": f"#/components/schemas/{schema.__name__}"}}}
    return {"requestBody": {"required": required, "content": content | describe_binary_content(*binary_media_types)}}


def describe_query_parameters(schema: type[BaseModel], *names: str) -> list[dict[str, Any]]:
    """Return the OpenAPI query parameters for the fields `names` of `schema`, or for all of its fields."""
    fields = schema.model_json_schema()["properties"]
    return [
        {"name": name, "in": "query", "description": fields[name].pop("description"), "schema": fields[name]}
        for name in names or fields
    ]


def describe_binary_content(*media_types: str) -> dict[str, Any]:
    return {media_type: {"schema": {"type": "string", "format": "binary"}} for media_type in media_types}


def parse_options(schema: type[SchemaT], values: Any) -> SchemaT:
    """Validate `values` against `schema`. Raise InputError if they are invalid."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise convert_validation_errors(error.errors()) from None


def convert_validation_errors(errors: Iterable[Mapping[str, Any]]) -> InputError:
    """Return one InputError that describes the first few of pydantic's `errors`."""
    return InputError("; ".join(map(_format_validation_error, islice(errors, _MAX_REPORTED_ERRORS))))


def _format_validation_error(error: Mapping[str, Any]) -> str:
    location = ".".join(truncate_text(str(part), MAX_QUOTED_LENGTH) for part in error["loc"]) or "body"
    message = f"{location}: {error['msg'][:1].lower()}{error['msg'][1:]}"
    if error["type"] in ("missing", "extra_forbidden"):
        return message
    return f"{message}, got {format_value(error.get('input'))}"
