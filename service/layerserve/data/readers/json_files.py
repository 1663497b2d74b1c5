"""Readers for JSON documents and NDJSON files."""

import codecs
from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any

import numpy as np

from layerserve.data.batches import Batch, concatenate_batches
from layerserve.data.json_codec import parse_json
from layerserve.data.kept_columns import KeptColumnQueue
from layerserve.data.options import ModelInfo, ReadOptions
from layerserve.data.readers.kept_fields import read_kept_fields
from layerserve.data.readers.records import build_batch
from layerserve.data.readers.text import LineReader
from layerserve.errors import InputError
from layerserve.utils.formatting import format_list, format_value

REQUEST_OPTION_KEYS = ("top_k", "outputs", "state")


def read_json(
    stream: IO[bytes], model: ModelInfo, options: ReadOptions, labelled: bool, kept: KeptColumnQueue | None = None
) -> Iterator[Batch]:
    """Yield one batch from a list of rows, a predict or evaluate request, or an object of tensors."""
    text = options.read_stream(stream, "a JSON file, unlike NDJSON,").removeprefix(codecs.BOM_UTF8)
    document = parse_json(text)
    tensors = _extract_tensors(document)
    batch = build_batch(tensors, model, options, labelled)
    if kept and options.keep:
        is_request = isinstance(document, dict) and not document.keys().isdisjoint(("instances", "inputs"))
        if is_request and (keys := [key for key in REQUEST_OPTION_KEYS if document.get(key)]):
            raise InputError(
                f"keep: expected only data in the JSON, got {format_list(keys)}; options go in the query or in flags"
            )
        kept.append_rows(read_kept_fields(text, tensors, _extract_tensors, options.keep, batch.row_count))
    yield batch


def read_ndjson(
    stream: IO[bytes], model: ModelInfo, options: ReadOptions, labelled: bool, kept: KeptColumnQueue | None = None
) -> Iterator[Batch]:
    """Yield batches from a file with one row per line: an example, or a record of named values."""

    def parse_rows(rows: list[bytes]) -> Batch:
        text = b"[%b]" % b",".join(rows)
        values = parse_json(text) if len(rows) > 1 else [parse_json(rows[0])]
        if len(values) != len(rows):
            raise InputError("expected one JSON value on each line")
        tensors = _convert_rows_to_columns(values)
        batch = build_batch(tensors, model, options, labelled)
        if kept and options.keep:
            kept.append_rows(read_kept_fields(text, tensors, _convert_rows_to_columns, options.keep, len(rows)))
        return batch

    def parse_lines(lines: list[bytes], line_index: int) -> Iterator[Batch]:
        """Bisect `lines` until each part is a valid batch, to separate rows by shape or to find an invalid line."""
        rows = [line for line in lines if line and not line.isspace()]
        try:
            if rows:
                yield parse_rows(rows)
            return
        except InputError as error:
            if len(lines) == 1:
                hint = "; NDJSON has one row on each line, not one list of all rows" if rows[0].strip() == b"[" else ""
                raise InputError(f"line {line_index + 1}: {str(error).replace(' at line 1,', ' at')}{hint}") from None
        middle = len(lines) // 2
        yield from parse_lines(lines[:middle], line_index)
        yield from parse_lines(lines[middle:], line_index + middle)

    reader = LineReader(stream, options)
    line_index = 0
    weight_presence: set[bool] = set()
    while block := reader.read_block():
        lines = block.encode().split(b"\n")[:-1]
        for _, group in groupby(parse_lines(lines, line_index), Batch.get_row_shapes):
            batch = concatenate_batches(list(group))
            weight_presence.add(batch.sample_weight is not None)
            if len(weight_presence) > 1:
                raise InputError("some rows have a sample_weight and others have none")
            yield batch
        line_index += len(lines)


def _extract_tensors(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        return _convert_rows_to_columns(document)
    if "instances" not in document:
        return _flatten_record(document)
    tensors = {**_flatten_record(document), **_convert_rows_to_columns(document["instances"])}
    del tensors["instances"]
    return tensors


def _convert_rows_to_columns(rows: Any) -> dict[str, Any]:
    if not isinstance(rows, list | np.ndarray) or len(rows) == 0:
        raise InputError(f"expected a list of one or more rows, got {format_value(rows)}")
    if not _is_record(rows[0]):
        return {"inputs": rows}
    for index, row in enumerate(rows):
        if not _is_record(row):
            raise InputError(f"row {index + 1}: expected an object as in the first row, got {format_value(row)}")
    records = [_flatten_record(row) for row in rows]
    for index, record in enumerate(records):
        if record.keys() != records[0].keys():
            raise InputError(
                f"row {index + 1}: expected {format_value(records[0])} as in the first row, got {format_value(record)}"
            )
    return {key: [record[key] for record in records] for key in records[0]}


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """Move the fields of nested "inputs" and "targets" objects to the top level, the latter as "targets.NAME"."""
    for key, prefix in (("inputs", ""), ("targets", "targets.")):
        if _is_record(record.get(key)):
            nested = record[key]
            record = {name: value for name, value in record.items() if name != key}
            record.update({prefix + name: value for name, value in nested.items()})
    return record
