"""Request bodies with labeled data, for evaluate, fit and the quality gate.

A body has one of three forms. Evaluate accepts the first two.

JSON       the tensors and the options, in one object
file       the body is the data set, and the options are query parameters
multipart  files in the parts `data` and `validation_data`, and the options as JSON in the part `options`

The `parse_*` and `decode_*` functions block, so large bodies must be passed to them off the event loop.
"""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from fastapi import Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from layerserve import data
from layerserve.api.http.body import get_body_format
from layerserve.api.http.multipart import PartHeaders, is_multipart, receive_file, receive_parts
from layerserve.api.http.routing import describe_json_body, parse_options
from layerserve.api.v1.schemas import TensorPayload
from layerserve.data.json_codec import convert_arrays_to_lists, decode_columnar_tensors, decode_json_tensor, parse_json
from layerserve.data.validation import validate_input_arrays
from layerserve.errors import InputError
from layerserve.model import Model
from layerserve.serving.jobs.fit import DatasetFile
from layerserve.serving.processes import executors
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.settings import MIB, Settings
from layerserve.serving.storage.staging import StagingDirectory
from layerserve.spec import Array
from layerserve.utils.formatting import format_value
from layerserve.utils.working_memory import require_working_bytes

DATASET_MEDIA_TYPES = ("text/csv", "application/x-ndjson", "application/x-npz", "application/zip")

_MAX_OPTIONS_BYTES = MIB
_MAX_LEADING_WHITESPACE_BYTES = 100


def split_names(values: Iterable[str]) -> tuple[str, ...]:
    """Split each of `values` at its commas, with CSV quoting. Raises ValueError if one is not a valid CSV row."""
    try:
        return tuple(name for value in values for row in csv.reader([value]) for name in row)
    except csv.Error:
        raise ValueError("expected comma-separated names") from None


CommaSeparatedNames = Annotated[tuple[str, ...], AfterValidator(split_names)]
PositiveInt32 = Annotated[int, Field(ge=1, le=2**31 - 1)]


class ReadQuery(BaseModel):
    """The options for reading a body that is a file."""

    model_config = ConfigDict(frozen=True)

    LIST_FIELDS: ClassVar[tuple[str, ...]] = ("target", "columns", "keep")

    target: CommaSeparatedNames = Field(
        (), description="The column, key or array that holds the targets, by name or by 1-based position"
    )
    columns: CommaSeparatedNames = Field((), description="The CSV columns that are the model's inputs, in order")
    keep: CommaSeparatedNames = Field(
        (), description="For predictions: the columns or record fields to copy to the front of each output row"
    )
    weight: str | None = Field(None, description="The column that holds the sample weights")
    header: bool | None = Field(None, description="Whether a CSV file has a header. Default: detected from its rows")
    decimal: Literal[".", ","] | None = Field(None, description="A CSV file's decimal separator, if it is ambiguous")
    scaling: Literal[data.SCALING_MODES] | None = Field(  # type: ignore[valid-type]
        None, description="The pixel range that the model expects. Default: from the model or its settings"
    )
    resize: Literal[data.RESIZE_MODES] | None = Field(  # type: ignore[valid-type]
        None, description="How an image is resized to the input shape"
    )
    interpolation: Literal[data.INTERPOLATION_MODES] | None = Field(  # type: ignore[valid-type]
        None, description="The filter that resizes an image. Default: from the model or its settings, or else bilinear"
    )
    class_order: Literal[data.CLASS_ORDERS] | None = Field(  # type: ignore[valid-type]
        None, description="The order of the classes, for image directories that are named by numbers"
    )

    def build_read_options(self, version: LoadedVersion, settings: Settings) -> data.ReadOptions:
        """Combine these options with the settings of the model and the limits of the server."""
        options = {name: getattr(self, name) for name in ReadQuery.model_fields}
        if self.scaling is None:
            options["scaling"] = version.settings.pixel_scaling
        if self.interpolation is None:
            options["interpolation"] = version.settings.interpolation
        return data.ReadOptions(**options, max_pixels=settings.max_image_pixels, max_bytes=settings.max_body_bytes)


def pop_read_query(options: dict[str, Any]) -> ReadQuery:
    """Remove the fields of ReadQuery from `options`, and return them validated for labeled data."""
    values = {name: options.pop(name) for name in ReadQuery.model_fields if name in options}
    for name in ReadQuery.LIST_FIELDS:
        if isinstance(values.get(name), str):
            values[name] = [values[name]]
    query = parse_options(ReadQuery, values)
    data.ReadOptions(keep=query.keep).check_labelled()
    return query


class LabeledTensors(BaseModel):
    """The fields of a JSON body that hold tensors."""

    # This schema is only documentation: `decode_labeled_tensors` reads these fields.
    inputs: TensorPayload
    targets: TensorPayload
    sample_weight: TensorPayload | None = None


class LabeledData(NamedTuple):
    """The first three arguments of `Model.evaluate` and `Model.fit`."""

    x: Any
    y: Any = None
    sample_weight: Any = None


def parse_json_body(body: bytes) -> Any:
    """Parse the JSON body of a route that also accepts data sets.

    `curl` sends a data set with the same default Content-Type as JSON, so the error for a body that is not a single
    JSON object lists the media types of data sets.
    """
    try:
        return parse_json(body)
    except InputError as error:
        if body[:_MAX_LEADING_WHITESPACE_BYTES].lstrip().startswith(b"{") and "Extra data" not in str(error):
            raise
        raise InputError(f"{error}; for a data set, send a Content-Type of {', '.join(DATASET_MEDIA_TYPES)}") from None


def parse_labeled_json(body: bytes, model: Model) -> tuple[LabeledData, dict[str, Any]]:
    """Return the labeled data of a JSON `body`, and its other fields. `validation_data` is left undecoded."""
    document = parse_json_body(body)
    labeled_data = decode_labeled_tensors(document, model)
    options = {
        name: value if name == "validation_data" else convert_arrays_to_lists(value)
        for name, value in document.items()
        if name not in LabeledTensors.model_fields
    }
    return labeled_data, options


def read_labeled_json(path: Path, model: Model) -> tuple[LabeledData, dict[str, Any]]:
    """Return `parse_labeled_json` of the body in the file `path`."""
    require_working_bytes(path.stat().st_size, "the request body")
    return parse_labeled_json(path.read_bytes(), model)


def decode_labeled_tensors(document: Any, model: Model) -> LabeledData:
    """Decode a parsed JSON object with the fields of LabeledTensors."""
    if not isinstance(document, dict) or not {"inputs", "targets"} <= document.keys():
        raise InputError(f'expected an object with "inputs" and "targets", got {format_value(document)}')
    sample_weight = document.get("sample_weight")
    input_specs = model.signature.any_batch_inputs  # evaluate and fit split the rows into batches of any fixed size
    return LabeledData(
        validate_input_arrays(decode_columnar_tensors(document["inputs"], input_specs), input_specs),
        _decode_output_tensors(document["targets"], "targets"),
        None if sample_weight is None else _decode_output_tensors(sample_weight, "sample_weight"),
    )


def _decode_output_tensors(value: Any, field_name: str) -> Array | dict[str, Array]:
    """Decode one tensor, or an object of tensors by output name. Targets can be class labels, which stay strings."""

    def decode_tensor(tensor: Any, error_context: str) -> Array:
        is_labels = field_name == "targets" and _is_string_tensor(tensor)
        return decode_json_tensor(tensor, "string" if is_labels else "float32", error_context)

    if isinstance(value, dict):
        return {name: decode_tensor(tensor, f"{field_name} {format_value(name)}") for name, tensor in value.items()}
    return decode_tensor(value, field_name)


def _is_string_tensor(tensor: Any) -> bool:
    """Return whether the first element of the nested list `tensor` is a string."""
    while isinstance(tensor, list) and tensor:
        tensor = tensor[0]
    return isinstance(tensor, str)


@dataclass(frozen=True)
class DatasetUpload:
    files: dict[str, DatasetFile]  # by part name; a body that is not multipart is "data"
    options: dict[str, Any]  # not yet validated
    is_json: bool  # the file "data" is a JSON body, which can hold more options


async def receive_dataset_upload(
    request: Request,
    query_options: dict[str, Any],
    staging: StagingDirectory,
    version: LoadedVersion,
    settings: Settings,
    extra_part_names: Iterable[str] = (),
) -> DatasetUpload:
    """Write the body of `request` to `staging`. The options in a multipart body override `query_options`.

    `extra_part_names` are the parts that are accepted in addition to `data` and `options`.
    """
    part_names = ["data", "options", *extra_part_names]

    def get_part_filename(part: PartHeaders) -> str:
        if part.field_name not in part_names:
            raise InputError(f"expected parts named {part_names}, got {format_value(part.field_name)}")
        return part.field_name

    options = dict(query_options)
    if is_multipart(request):
        parts = await receive_parts(request, staging, get_part_filename)
        if "data" not in parts:
            raise InputError('expected a part named "data" with the data set')
        if parts.pop("options", None):
            options |= await executors.run_io_task(_read_options_file, staging.get_files()["options"])
        formats = {name: _get_part_format(part) for name, part in parts.items()}
        is_json = False
    else:
        await receive_file(request, staging, "data")
        formats = {"data": get_body_format(request.headers.get("content-type"))}
        is_json = formats["data"] == "json"
    read_options = pop_read_query(options).build_read_options(version, settings)
    paths = staging.get_files()
    files = {name: DatasetFile(paths[name], data_format, read_options) for name, data_format in formats.items()}
    return DatasetUpload(files, options, is_json)


def _read_options_file(path: Path) -> dict[str, Any]:
    if path.stat().st_size <= _MAX_OPTIONS_BYTES:
        options = convert_arrays_to_lists(parse_json(path.read_bytes()))
        if isinstance(options, dict):
            return options
    raise InputError(f"options: expected a JSON object of at most {_MAX_OPTIONS_BYTES:,} bytes")


def _get_part_format(part: PartHeaders) -> data.DataFormat:
    """Return the format of `part`, from its media type or else from its file name."""
    data_format = data.get_format_by_media_type(part.media_type)
    return data_format or data.get_format_by_filename(part.file_name or part.field_name)


def describe_dataset_upload(request_schema: type[BaseModel], extra_part_names: Iterable[str] = ()) -> dict[str, Any]:
    """Return the OpenAPI description of a body that `receive_dataset_upload` reads, for `openapi_extra`."""
    description = describe_json_body(request_schema, *DATASET_MEDIA_TYPES)
    parts = {name: {"type": "string", "format": "binary"} for name in ("data", *extra_part_names)}
    parts["options"] = {"type": "string", "description": "The options, as a JSON object"}
    form_schema = {"type": "object", "required": ["data"], "properties": parts}
    description["requestBody"]["content"]["multipart/form-data"] = {"schema": form_schema}
    return description
