"""The HTTP form of the evaluate and fit options: pydantic schemas, query parameters and their OpenAPI description."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, Field, create_model

from layerserve.api.http.datasets import LabeledTensors, ReadQuery, split_names
from layerserve.api.http.routing import check_query_parameters
from layerserve.data.json_codec import convert_arrays_to_lists, parse_json
from layerserve.errors import InputError
from layerserve.training.options import ObjectiveOptions, OptionSpec, get_option_specs

SchemaT = TypeVar("SchemaT", bound=BaseModel)
OptionsT = TypeVar("OptionsT", bound=ObjectiveOptions)

# The query parameters that can be repeated to form a list, each with the function that splits one value into items.
_LIST_PARAMETERS: dict[str, Callable[[list[str]], Iterable[str]]] = {
    "rules": list,
    **{name: split_names for name, spec in get_option_specs(ObjectiveOptions).items() if spec.is_repeatable},
}


def create_options_schema(name: str, base: type[SchemaT], specs: Mapping[str, OptionSpec]) -> type[SchemaT]:
    """Return a subclass of `base` called `name`, which has a field for each of `specs` and rejects unknown fields."""
    fields: dict[str, Any] = {}
    for spec in specs.values():
        bounds: dict[str, Any] = {"ge": spec.minimum, "lt" if spec.is_maximum_exclusive else "le": spec.maximum}
        fields[spec.name] = (spec.annotation, Field(spec.default, description=spec.description, **bounds))
    return create_model(name, __base__=base, __cls_kwargs__={"extra": "forbid"}, **fields)


def create_request_schema(
    name: str, options_schema: type[BaseModel], example: dict[str, Any], **fields: Any
) -> type[BaseModel]:
    """Return the schema, for the OpenAPI document, of a JSON body with labeled tensors, options and `fields`."""
    config = {"json_schema_extra": {"examples": [example]}}
    return create_model(name, __base__=(options_schema, LabeledTensors), __cls_kwargs__=config, **fields)


def extract_options(parameters: BaseModel, options_class: type[OptionsT]) -> OptionsT:
    """Return the fields of the validated `parameters` that belong to `options_class`."""
    return options_class(**parameters.model_dump(include=set(get_option_specs(options_class))))


def parse_query_options(
    request: Request, options_schema: type[BaseModel], extra_names: Collection[str] = ()
) -> dict[str, Any]:
    """Return the query parameters, for later validation by `options_schema` and ReadQuery.

    An option that begins with a bracket or a brace is parsed as JSON; pydantic converts the other strings. Raises
    InputError for a parameter that is in neither schema nor in `extra_names`.
    """
    query = request.query_params
    check_query_parameters(query, [*options_schema.model_fields, *ReadQuery.model_fields, *extra_names])
    options: dict[str, Any] = {}
    for name, value in query.items():
        if name in ReadQuery.model_fields:
            options[name] = query.getlist(name) if name in ReadQuery.LIST_FIELDS else value
        elif name in _LIST_PARAMETERS:
            options[name] = _parse_list_parameter(name, query.getlist(name))
        else:
            options[name] = _parse_json_parameter(name, value) if _is_json(value) else value
    return options


def _is_json(value: str) -> bool:
    return value.startswith(("{", "["))


def _parse_json_parameter(name: str, value: str) -> Any:
    try:
        return convert_arrays_to_lists(parse_json(value.encode()))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _parse_list_parameter(name: str, values: list[str]) -> Any:
    """Return the items of a repeatable parameter, or None for no items. A single JSON value is returned as is."""
    if len(values) == 1 and _is_json(values[0]):
        return _parse_json_parameter(name, values[0])
    items: list[Any] = []
    for value in values:
        if _is_json(value):
            items.append(_parse_json_parameter(name, value))
            continue
        try:
            items += _LIST_PARAMETERS[name]([value])
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
    return items or None


def describe_query_options(options_schema: type[BaseModel]) -> list[dict[str, Any]]:
    """Return the OpenAPI description of the parameters that `parse_query_options` accepts."""
    properties = options_schema.model_json_schema()["properties"] | ReadQuery.model_json_schema()["properties"]
    return [
        {"name": name, "in": "query", "description": schema["description"], "schema": _build_query_schema(name, schema)}
        for name, schema in properties.items()
    ]


def _build_query_schema(name: str, json_schema: dict[str, Any]) -> dict[str, Any]:
    if name in _LIST_PARAMETERS or name in ReadQuery.LIST_FIELDS:
        return {"type": "array", "items": {"type": "string"}}
    alternatives = [schema for schema in json_schema.get("anyOf", [json_schema]) if schema.get("type") != "null"]
    if len(alternatives) > 1 or alternatives[0].get("type") == "object":
        return {"type": "string"}  # a name, a number or JSON text
    return {key: value for key, value in alternatives[0].items() if key not in ("title", "description")}
