"""Extraction of the fields that the keep option names from JSON records."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from layerserve.data.columns import NameIndex
from layerserve.data.json_codec import MAX_OBJECT_COUNT, decode_utf8
from layerserve.data.kept_columns import JsonLiteral, KeptColumns
from layerserve.errors import InputError, LimitError
from layerserve.utils.formatting import format_value, quote_value


def read_kept_fields(
    text: bytes,
    tensors: Mapping[str, Any],
    extract_tensors: Callable[[Any], Mapping[str, Any]],
    keep: tuple[str, ...],
    row_count: int,
) -> KeptColumns:
    """Return the fields `keep` of `tensors`, which are the result of `extract_tensors` for the JSON `text`."""
    fields = NameIndex(list(tensors), "key")
    names = [fields.names[fields.resolve_name(name)] for name in keep]
    if any(_has_floats(tensors[name]) for name in names):  # 1.10 and 2^64 do not survive a conversion to float
        if text.count(b",") > MAX_OBJECT_COUNT:
            raise LimitError(f"keep: numeric fields need JSON of at most {MAX_OBJECT_COUNT:,} values; send NDJSON")
        tensors = extract_tensors(json.loads(text, parse_float=JsonLiteral, parse_int=JsonLiteral))
    return {name: _convert_to_cells(tensors[name], f"keep: {quote_value(name)}", row_count) for name in names}


def _has_floats(values: Any) -> bool:
    return isinstance(values, np.ndarray) or (isinstance(values, list) and float in map(type, values))


def _convert_to_cells(values: Any, error_context: str, row_count: int) -> list[str]:
    if not isinstance(values, list) or len(values) != row_count:
        raise InputError(f"{error_context}: expected a value for each of {row_count} rows, got {format_value(values)}")
    cells: list[str] = []
    for value in values:
        if isinstance(value, list | dict | np.ndarray):
            raise InputError(f"{error_context}: expected a string or a number, got {format_value(value)}")
        if type(value) is str:
            cells.append(decode_utf8(value, error_context))
        else:
            cells.append(value if isinstance(value, JsonLiteral) else JsonLiteral(json.dumps(value)))
    return cells
