"""The `:fit` and `:train_on_batch` routes. Each trains a copy of a version, and stages the result as a new version."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
from fastapi import APIRouter, Request
from pydantic import Field

from layerserve.api.http.auth import DatasetRoute, ManagementRoute
from layerserve.api.http.datasets import (
    DatasetUpload,
    LabeledData,
    LabeledTensors,
    decode_labeled_tensors,
    describe_dataset_upload,
    parse_labeled_json,
    read_labeled_json,
    receive_dataset_upload,
)
from layerserve.api.http.option_schemas import (
    create_options_schema,
    create_request_schema,
    describe_query_options,
    extract_options,
    parse_query_options,
)
from layerserve.api.http.responses import TensorJSONResponse, describe_error_responses
from layerserve.api.http.routing import (
    STRICT_QUERY,
    LoadedVersionDependency,
    ServiceDependency,
    describe_json_body,
    parse_options,
    register_model_route,
)
from layerserve.api.http.streaming import parse_body_on_thread
from layerserve.api.management.dependencies import (
    CONFLICT_RESPONSES,
    DestinationOptions,
    JobAcceptedResponse,
    NewVersionResponse,
    build_job_accepted_response,
    serialize_new_version,
)
from layerserve.api.v1.schemas import EXAMPLE_IMAGE
from layerserve.errors import InputError
from layerserve.model import Model
from layerserve.serving.jobs.fit import DatasetFile, FitData, FitJobSpec
from layerserve.serving.processes import executors
from layerserve.serving.storage.records import ModelSettings
from layerserve.training.options import FitOptions, TrainOnBatchOptions, get_option_specs
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.nest import flatten_structure
from layerserve.utils.working_memory import require_working_bytes

fit_router = APIRouter(route_class=DatasetRoute, tags=["training"])
train_on_batch_router = APIRouter(route_class=ManagementRoute, dependencies=[STRICT_QUERY], tags=["training"])

MAX_JOB_EPOCHS = 100_000  # a job's record holds the history of every epoch

_TRAINING_WEIGHT_COPIES = 4  # the new weights, the gradients and two optimizer slots
_EXAMPLE: dict[str, Any] = {"inputs": [EXAMPLE_IMAGE], "targets": [7]}
_VALIDATION_DATA = "validation_data"  # the name of the JSON field, the query parameter and the multipart part

_FIT_SPECS = get_option_specs(FitOptions)
FitParameters = create_options_schema(
    "FitParameters",
    DestinationOptions,
    {**_FIT_SPECS, "epochs": dataclasses.replace(_FIT_SPECS["epochs"], maximum=MAX_JOB_EPOCHS)},
)
FitRequest = create_request_schema(
    "FitRequest", FitParameters, _EXAMPLE | {"epochs": 3}, validation_data=(LabeledTensors | None, None)
)
TrainOnBatchParameters = create_options_schema(
    "TrainOnBatchParameters", DestinationOptions, get_option_specs(TrainOnBatchOptions)
)
TrainOnBatchRequest = create_request_schema("TrainOnBatchRequest", TrainOnBatchParameters, _EXAMPLE)


class TrainOnBatchResponse(NewVersionResponse):
    results: dict[str, float | list[float]] = Field(
        description="The loss and metrics before the step", examples=[{"loss": 0.08}]
    )


@register_model_route(
    fit_router,
    "POST",
    ":fit",
    status_code=202,
    response_model=JobAcceptedResponse,
    responses=describe_error_responses(409, 413, 429, 507),
    openapi_extra={
        "parameters": describe_query_options(FitParameters),
        **describe_dataset_upload(FitRequest, [_VALIDATION_DATA]),
    },
)
async def fit(request: Request, service: ServiceDependency, source: LoadedVersionDependency) -> TensorJSONResponse:
    """Start a job that trains a copy of the model.

    The result is a new version, which is staged unless `promote` is set. The source version is not modified.
    """
    query_options = parse_query_options(request, FitParameters, [_VALIDATION_DATA])
    service.jobs.check_capacity()
    settings = service.settings
    with contextlib.ExitStack() as job_resources:
        staging = await service.publisher.create_staging_directory(settings.max_dataset_bytes)
        job_resources.enter_context(staging)
        upload = await receive_dataset_upload(request, query_options, staging, source, settings, [_VALIDATION_DATA])
        model = source.model_with_settings
        job_spec, destination = await executors.run_management_task(_parse_fit_request, upload, model)
        model_name = destination.resolve_model_name(source, service)
        if model_name == source.name:
            _check_image_options(upload.files["data"], source.settings)
        run_job = functools.partial(
            service.fit_runner.run_job,
            model_spec=model.spec,
            job_spec=job_spec,
            promote=destination.promote,
            is_copy=model_name != source.name,
        )
        job = await service.jobs.start_job("fit", model_name, run_job, job_resources)
    return build_job_accepted_response(job.id)


def _check_image_options(data_file: DatasetFile, settings: ModelSettings) -> None:
    """Raise InputError if a fit would read images differently than `settings` then read them for predictions."""
    if data_file.format != "images":
        return
    for option, setting in (("scaling", "pixel_scaling"), ("interpolation", "interpolation")):
        expected = getattr(settings, setting)
        received = getattr(data_file.read_options, option)
        if expected and received not in (None, expected):
            raise InputError(
                f'{option}: expected "{expected}", because the model\'s {setting} setting also holds for the new '
                f'version, got "{received}"; change the setting, or set "save_as" to another model name'
            )


def _track_arrays(owner: object, structure: Any) -> None:
    """Count the arrays in `structure` against the memory budget until `owner` is freed."""
    arrays = [leaf for leaf in flatten_structure(structure) if isinstance(leaf, np.ndarray)]
    memory_budget.track_object(owner, sum(array.nbytes for array in arrays))


def _parse_fit_request(upload: DatasetUpload, model: Model) -> tuple[FitJobSpec, DestinationOptions]:
    """Return the job that `upload` requests, validated against `model`, and the destination of its result."""
    training_data: FitData = upload.files["data"]
    validation_data: FitData | None = upload.files.get(_VALIDATION_DATA)
    values = dict(upload.options)
    if upload.is_json:
        labeled_data, body_options = read_labeled_json(upload.files["data"].path, model)
        # The job is pickled, and its process must not import this package to unpickle a LabeledData.
        training_data = tuple(labeled_data)
        values |= body_options
    if (document := values.pop(_VALIDATION_DATA, None)) is not None:
        validation_data = tuple(decode_labeled_tensors(document, model))
    parameters = parse_options(FitParameters, values)
    job_spec = FitJobSpec(training_data, validation_data, extract_options(parameters, FitOptions))
    job_spec.check_compatibility(model)
    _track_arrays(job_spec, [training_data, validation_data])
    return job_spec, parameters


@register_model_route(
    train_on_batch_router,
    "POST",
    ":train_on_batch",
    response_model=TrainOnBatchResponse,
    responses=CONFLICT_RESPONSES | describe_error_responses(413, 507),
    openapi_extra=describe_json_body(TrainOnBatchRequest),
)
async def train_on_batch(
    request: Request, service: ServiceDependency, source: LoadedVersionDependency
) -> TensorJSONResponse:
    """Run one optimizer step on a copy of the model.

    The result is a new version that holds the optimizer state: send the next batch to that version's URL.
    """
    model = source.model_with_settings
    labeled_data, values = await parse_body_on_thread(request, functools.partial(parse_labeled_json, model=model))
    _track_arrays(labeled_data.x[0], labeled_data)
    parameters = parse_options(TrainOnBatchParameters, values)
    model_name = parameters.resolve_model_name(source, service)
    options = extract_options(parameters, TrainOnBatchOptions)
    trained_model, results = await executors.run_management_task(_train_model_copy, model, labeled_data, options)
    published = await service.publisher.publish_spec(
        model_name, trained_model.spec, "train_on_batch", promote=parameters.promote
    )
    return TensorJSONResponse(serialize_new_version(published) | {"results": results})


def _train_model_copy(model: Model, batch: LabeledData, options: TrainOnBatchOptions) -> tuple[Model, dict[str, Any]]:
    """Return a copy of `model` after one step on `batch`, and the loss and metrics before that step."""
    require_working_bytes(_TRAINING_WEIGHT_COPIES * model.compiled.weight_bytes, "the training step")
    trained_model = model.copy()
    trained_model.compile(**options.get_compile_settings())
    return trained_model, trained_model.train_on_batch(*batch, options.class_weight, seed=options.seed)
