"""The `:evaluate` route."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from layerserve.api.http.auth import StreamingInferenceRoute
from layerserve.api.http.body import get_body_format
from layerserve.api.http.datasets import DATASET_MEDIA_TYPES, LabeledData, parse_labeled_json, pop_read_query
from layerserve.api.http.option_schemas import (
    create_options_schema,
    create_request_schema,
    describe_query_options,
    parse_query_options,
)
from layerserve.api.http.responses import TensorJSONResponse, describe_error_responses
from layerserve.api.http.routing import (
    LoadedVersionDependency,
    ServiceDependency,
    describe_json_body,
    parse_options,
    register_model_route,
)
from layerserve.api.http.streaming import RequestBodyStream, process_body_on_thread
from layerserve.api.v1.schemas import EXAMPLE_IMAGE, EvaluateResponse
from layerserve.data import Dataset
from layerserve.training import Callback
from layerserve.training.options import EvaluateOptions, get_option_specs

router = APIRouter(route_class=StreamingInferenceRoute, tags=["inference"])

EvaluateParameters = create_options_schema("EvaluateParameters", BaseModel, get_option_specs(EvaluateOptions))
EvaluateRequest = create_request_schema(
    "EvaluateRequest", EvaluateParameters, {"inputs": [EXAMPLE_IMAGE], "targets": [7]}
)


class DisconnectCallback(Callback):
    """Ends an evaluation, with an exception, when the client has disconnected."""

    every_batch = False

    def __init__(self, body_stream: RequestBodyStream) -> None:
        super().__init__()
        self._body_stream = body_stream

    def on_test_batch_end(self, batch: int, logs: Any) -> None:
        self._body_stream.check_connected()


@register_model_route(
    router,
    "POST",
    ":evaluate",
    response_model=EvaluateResponse,
    responses=describe_error_responses(413, 415, 429),
    openapi_extra={
        "parameters": describe_query_options(EvaluateParameters),
        **describe_json_body(EvaluateRequest, *DATASET_MEDIA_TYPES),
    },
)
async def evaluate(request: Request, version: LoadedVersionDependency, service: ServiceDependency) -> Response:
    """Evaluate on labeled data.

    The body is JSON, an npz file, a zip of images with a directory per class, or a CSV or NDJSON data set of any size.
    An option in a JSON body overrides the query parameter of the same name.
    """
    query_options = parse_query_options(request, EvaluateParameters)
    read_query = pop_read_query(query_options)
    query_parameters = parse_options(EvaluateParameters, query_options)
    body_format = get_body_format(request.headers.get("content-type"))
    model = version.model_with_settings

    def evaluate_body(body: Any, body_stream: RequestBodyStream) -> Response:
        if body_format == "json":
            labeled_data, body_options = parse_labeled_json(body, model)
            parameters = parse_options(EvaluateParameters, query_options | body_options)
        else:
            read_options = read_query.build_read_options(version, service.settings)
            labeled_data = LabeledData(Dataset(body, body_format, model, read_options, labelled=True))
            parameters = query_parameters
        evaluation = model.evaluate(*labeled_data, **dict(parameters), callbacks=[DisconnectCallback(body_stream)])
        return TensorJSONResponse(evaluation.build_report())

    return await process_body_on_thread(request, service, evaluate_body, is_streamed=body_format in ("csv", "ndjson"))
