"""Routes that read weights, replace weights and edit layers. Each change is applied to a copy, as a new version."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from layerserve import data
from layerserve.api.http.accept import accepts_json
from layerserve.api.http.auth import ManagementRoute
from layerserve.api.http.body import get_body_format
from layerserve.api.http.responses import JSON_MEDIA_TYPE, TensorJSONResponse, describe_error_responses
from layerserve.api.http.routing import (
    STRICT_QUERY,
    LoadedVersionDependency,
    ServiceDependency,
    describe_binary_content,
    describe_json_body,
    describe_query_parameters,
    parse_options,
    register_model_route,
)
from layerserve.api.http.streaming import parse_body_on_thread
from layerserve.api.http.unsent_body import build_response
from layerserve.api.management.dependencies import (
    CONFLICT_RESPONSES,
    DestinationOptions,
    NewVersionResponse,
    read_json_body,
    serialize_new_version,
)
from layerserve.api.v1.schemas import TensorPayload
from layerserve.data.json_codec import (
    convert_arrays_to_lists,
    decode_json_tensor,
    parse_json,
    require_text_bytes,
    serialize_json,
)
from layerserve.errors import InputError, LayerserveError, NotFoundError
from layerserve.model import editing
from layerserve.serving.processes import executors
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.service import ModelService
from layerserve.spec import Array, ModelSpec
from layerserve.utils.formatting import format_value

router = APIRouter(route_class=ManagementRoute, tags=["editing"], dependencies=[STRICT_QUERY])

_NPZ_MEDIA_TYPE = "application/x-npz"


class EditOperation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    op: Literal["add", "pop", "cut", "freeze", "unfreeze"]
    layer: dict[str, Any] | None = Field(None, description='For add: {"class_name", "config"}')
    at: str | None = Field(None, description="For cut: the layer that becomes the model's last layer")
    layers: list[str] | None = Field(None, description="For freeze and unfreeze: layer names; all layers by default")

    def apply_to_spec(self, spec: ModelSpec, seed: int, max_bytes: int) -> ModelSpec:
        """Return an edited copy of `spec`. `seed` and `max_bytes` apply to the weights of an added layer."""
        match self.op, self.layer, self.at, self.layers:
            case "add", dict(layer), None, None:
                return editing.add_layer(spec, layer, seed=seed, max_bytes=max_bytes)
            case "pop", None, None, None:
                return editing.pop_layer(spec)
            case "cut", None, str(name), None:
                return editing.cut_at_layer(spec, name)
            case "freeze", None, None, names:
                return editing.freeze_layers(spec, names)
            case "unfreeze", None, None, names:
                return editing.unfreeze_layers(spec, names)
        raise InputError(
            'invalid fields: add requires "layer", cut requires "at", freeze and unfreeze accept "layers", '
            "and pop accepts none"
        )


class EditRequest(DestinationOptions):
    seed: int = Field(0, ge=0, lt=2**31, description="The seed that initializes the weights of added layers")
    edits: list[EditOperation] = Field(
        min_length=1,
        max_length=100,
        description="Applied in order, and atomically",
        examples=[[{"op": "pop"}, {"op": "add", "layer": {"class_name": "Dense", "config": {"units": 2}}}]],
    )


class SetWeightsRequest(DestinationOptions):
    weights: TensorPayload = Field(description="A list of all weights in order, or an object with a subset by name")


class WeightEntry(BaseModel):
    name: str = Field(examples=["dense/kernel"])
    shape: list[int]
    dtype: str
    trainable: bool
    data: Any = Field(None, description="Nested lists. Omitted with values=false")


class WeightsResponse(BaseModel):
    weights: list[WeightEntry]


@register_model_route(
    router,
    "POST",
    ":edit",
    name="edit",
    operation_id="edit",
    response_model=NewVersionResponse,
    responses=CONFLICT_RESPONSES,
    openapi_extra=describe_json_body(EditRequest),
)
async def edit_model(
    request: Request, service: ServiceDependency, loaded_version: LoadedVersionDependency
) -> TensorJSONResponse:
    """Add, pop, cut or freeze layers. The result is a new version, staged unless `promote` is set."""
    body = await read_json_body(request, EditRequest)
    body.resolve_model_name(loaded_version, service)  # rejects a read-only destination before the edits run

    def apply_edits() -> ModelSpec:
        spec = loaded_version.model_with_settings.spec
        for index, operation in enumerate(body.edits):
            try:
                spec = operation.apply_to_spec(spec, body.seed, service.settings.max_model_bytes)
            except LayerserveError as error:
                raise type(error)(f"edits[{index}] ({operation.op}): {error}") from None
        return spec

    edited_spec = await executors.run_management_task(apply_edits)
    return await _publish_edited_spec(service, loaded_version, edited_spec, body)


@register_model_route(
    router,
    "POST",
    ":set_weights",
    response_model=NewVersionResponse,
    responses=CONFLICT_RESPONSES | describe_error_responses(413),
    openapi_extra={
        "parameters": describe_query_parameters(DestinationOptions),
        **describe_json_body(SetWeightsRequest, _NPZ_MEDIA_TYPE),
    },
)
async def set_weights(
    request: Request, service: ServiceDependency, loaded_version: LoadedVersionDependency
) -> TensorJSONResponse:
    """Replace weights. The result is a new version, staged unless `promote` is set.

    The body may be an .npz file with arrays by name, as GET weights returns; the options then go in the query.
    """

    def replace_weights(body: bytes) -> tuple[ModelSpec, DestinationOptions]:
        weights: list[Array] | dict[str, Array]
        body_options: dict[str, Any] = {}
        if get_body_format(request.headers.get("content-type")) == "npz":
            weights = data.read_npz(body, service.settings.max_body_bytes)
        else:
            weights, body_options = _parse_weights_json(body)
        destination = parse_options(DestinationOptions, {**request.query_params, **body_options})
        return editing.set_weights(loaded_version.model_with_settings.spec, weights), destination

    edited_spec, destination = await parse_body_on_thread(request, replace_weights)
    return await _publish_edited_spec(service, loaded_version, edited_spec, destination)


def _parse_weights_json(body: bytes) -> tuple[list[Array] | dict[str, Array], dict[str, Any]]:
    """Return the weights in a SetWeightsRequest body, and its other fields."""
    document = parse_json(body)
    if not isinstance(document, dict) or isinstance(document.get("weights"), str | float | int | None):
        raise InputError(f'expected an object with "weights", as a list or by name, got {format_value(document)}')
    tensors = document.pop("weights")
    options = convert_arrays_to_lists(document)
    if isinstance(tensors, dict):
        weights_by_name = {
            name: decode_json_tensor(tensor, "float32", f"weight {format_value(name)}")
            for name, tensor in tensors.items()
        }
        return weights_by_name, options
    weights = [decode_json_tensor(tensor, "float32", f"weights[{index}]") for index, tensor in enumerate(tensors)]
    return weights, options


async def _publish_edited_spec(
    service: ModelService, source_version: LoadedVersion, spec: ModelSpec, destination: DestinationOptions
) -> TensorJSONResponse:
    name = destination.resolve_model_name(source_version, service)
    result = await service.publisher.publish_spec(name, spec, "edit", promote=destination.promote)
    return TensorJSONResponse(serialize_new_version(result))


@register_model_route(
    router,
    "GET",
    "/weights",
    response_model=WeightsResponse,
    responses={200: {"content": describe_binary_content(_NPZ_MEDIA_TYPE)}},
)
async def get_weights(
    request: Request,
    loaded_version: LoadedVersionDependency,
    format: Annotated[Literal["json", "npz"] | None, Query(description="Default: from Accept, or json")] = None,
    prefix: Annotated[str, Query(description="Return only weights with this name prefix", examples=["dense/"])] = "",
    values: Annotated[bool, Query(description="If false, return only names and shapes")] = True,
) -> Response:
    """Get a model's weights, in the order of Keras's get_weights."""
    spec = loaded_version.model.spec
    weights = {name: weight for name, weight in editing.get_named_weights(spec).items() if name.startswith(prefix)}
    if prefix and not weights:
        raise NotFoundError(f"prefix: no weight name starts with {format_value(prefix)}; ?values=false lists the names")
    if format == "npz" or (format is None and not accepts_json(request)):
        arrays = {name: weight.array for name, weight in weights.items()}
        return build_response(await executors.run_management_task(data.write_npz, arrays), _NPZ_MEDIA_TYPE)
    trainable_weights = set(spec.network.list_trainable_weights())
    entries = [
        {
            "name": name,
            "shape": list(weight.array.shape),
            "dtype": weight.array.dtype.name,
            "trainable": weight in trainable_weights,
            **({"data": weight.array} if values else {}),
        }
        for name, weight in weights.items()
    ]

    def serialize_weights() -> bytes:
        require_text_bytes([entry.get("data") for entry in entries])
        return serialize_json({"weights": entries})

    return build_response(await executors.run_management_task(serialize_weights), JSON_MEDIA_TYPE)
