"""Serialization of a model's outputs as JSON, NDJSON or CSV with one row per example."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any, Literal, TypeAlias

import orjson

from layerserve.data.json_codec import (
    SERIALIZE_CHUNK_SIZE,
    bulk_text_lock,
    join_json_list,
    require_text_bytes,
    serialize_json,
)
from layerserve.data.kept_columns import JsonLiteral, KeptColumnQueue
from layerserve.data.ranking import ClassRanker, Output
from layerserve.errors import InputError
from layerserve.spec import Array
from layerserve.utils.formatting import format_list

ROWS_PER_CHUNK = 10_000
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
SIGNED_NUMBER_PATTERN = re.compile(r"[-+]([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")  # not a formula
PLAIN_CELL_PATTERN = re.compile(r"\w[\w./ :-]*")  # needs neither quotes nor an escape

TextFormat: TypeAlias = Literal["json", "ndjson", "csv"]


def serialize_rows(outputs: Sequence[Output], names: Sequence[str]) -> bytes:
    """Return a JSON list with one item per example: its output, or {name: output} if there are several outputs."""
    _check_output_row_counts(outputs, names)
    if len(outputs) == 1:
        return serialize_json(outputs[0])
    require_text_bytes(outputs)
    chunks = (
        serialize_examples([output[start : start + ROWS_PER_CHUNK] for output in outputs], names)
        for start in range(0, len(outputs[0]), ROWS_PER_CHUNK)
    )
    return join_json_list(map(b",".join, chunks))


def serialize_each_row(output: Output) -> list[bytes]:
    """Return the JSON text of each row of `output`."""
    if isinstance(output, list):
        # orjson writes null for a score that is not finite.
        return [text if b"null" not in (text := orjson.dumps(row)) else serialize_json(row) for row in output]
    if output.dtype.kind == "O" or not output.size:
        return [serialize_json(output[index, ...]) for index in range(len(output))]
    # All inner lists close only between two rows. Splitting there is much faster than serializing each row.
    closing = b"]" * (output.ndim - 1)
    opening = b"[" * (output.ndim - 1)
    text = serialize_json(output)[1:-1]
    return text.replace(b"%b,%b" % (closing, opening), b"%b\n%b" % (closing, opening)).split(b"\n")


def serialize_examples(outputs: Sequence[Output], names: Sequence[str]) -> list[bytes]:
    """Return the JSON text of each item of `serialize_rows`."""
    if len(outputs) == 1:
        return serialize_each_row(outputs[0])
    return _serialize_records(map(serialize_each_row, outputs), names)


def _serialize_records(columns: Iterable[list[bytes]], names: Sequence[str]) -> list[bytes]:
    """Return a JSON object for each row of `columns`, which hold JSON text."""
    template = b"{%b}" % b",".join(serialize_for_template(name) + b":%b" for name in names)
    return [template % row for row in zip(*columns, strict=True)]


def serialize_for_template(text: str) -> bytes:
    """Return `text` as a JSON string that can be part of a format string."""
    return orjson.dumps(text).replace(b"%", b"%%")


def _serialize_kept_json(cell: str) -> bytes:
    return cell.encode() if isinstance(cell, JsonLiteral) else serialize_json(cell)


def _serialize_kept_csv(cell: str) -> bytes:
    if not cell or (isinstance(cell, JsonLiteral) and cell == "null"):
        return b""
    return cell.encode() if PLAIN_CELL_PATTERN.fullmatch(cell) else _serialize_csv_line([cell])


def _check_output_row_counts(outputs: Sequence[Output], names: Sequence[str]) -> None:
    row_counts = [len(output) if isinstance(output, list) or output.ndim else None for output in outputs]
    if None in row_counts or len(set(row_counts)) > 1:
        received = ", ".join(f'"{name}" has {count or "none"}' for name, count in zip(names, row_counts, strict=True))
        raise InputError(f'the outputs do not have one row for each example ({received}); use the "inputs" form')


class PredictionWriter:
    """An incremental encoder of predictions: call `encode_batch` for each batch, and then `encode_footer`.

    Each row starts with its cells from `kept`. A JSON row is then an object, even for a single output.
    """

    def __init__(
        self,
        format: TextFormat,
        names: Sequence[str],
        labels: Sequence[str] | None = None,
        *,
        ranker: ClassRanker | None = None,
        kept: KeptColumnQueue | None = None,
    ) -> None:
        self._kept = kept or KeptColumnQueue()
        self._format = format
        self._names = names
        self._labels = labels
        self._ranker = ranker
        self._has_rows = False
        self._row_shapes: list[tuple[int, ...]] = []

    def encode_batch(self, arrays: list[Array]) -> bytes:
        """Return the text for one array per output. The first batch with rows includes the header."""
        outputs = self._ranker.rank_outputs(arrays) if self._ranker else list(arrays)
        _check_output_row_counts(outputs, self._names)
        if not (row_count := len(outputs[0])):
            return b""
        if self._format == "csv":
            row_shapes = [array.shape[1:] for array in arrays]
            if self._has_rows and row_shapes != self._row_shapes:
                raise InputError("the output shapes differ between rows, which CSV cannot represent; request NDJSON")
            self._row_shapes = row_shapes
        require_text_bytes(outputs)
        step = max(1, SERIALIZE_CHUNK_SIZE * row_count // max(1, sum(array.size for array in arrays)))
        chunks = ([output[start : start + step] for output in outputs] for start in range(0, row_count, step))
        with bulk_text_lock if step < row_count else nullcontext():
            parts = list(map(self._encode_rows, chunks))
        return b"".join(parts)

    def _encode_rows(self, outputs: list[Output]) -> bytes:
        is_first = not self._has_rows
        self._has_rows = True
        kept_columns = self._kept.pop_rows(len(outputs[0]))
        if self._format != "csv":
            if kept_columns:
                self._check_kept_names(self._names)
                json_columns = [list(map(_serialize_kept_json, cells)) for cells in kept_columns]
                json_columns += map(serialize_each_row, outputs)
                rows = _serialize_records(json_columns, [*self._kept.names, *self._names])
            elif self._format == "json":
                rows = [serialize_rows(outputs, self._names)[1:-1]]
            else:
                rows = serialize_examples(outputs, self._names)
            if self._format == "json":
                return (b'{"predictions":[' if is_first else b",") + b",".join(rows)
            return b"\n".join(rows) + b"\n"

        columns = [list(map(_serialize_kept_csv, cells)) for cells in kept_columns]
        columns += map(_serialize_csv_rows, outputs)
        lines = columns[0] if len(columns) == 1 else map(b",".join, zip(*columns, strict=True))
        return (self._serialize_csv_header(outputs) if is_first else b"") + b"\n".join(lines) + b"\n"

    def encode_footer(self) -> bytes:
        if self._format != "json":
            return b""
        return b"]}" if self._has_rows else b'{"predictions":[]}'

    def _serialize_csv_header(self, outputs: Sequence[Output]) -> bytes:
        column_names = []
        for name, output in zip(self._names, outputs, strict=True):
            column_names += self._build_column_names(name, output)
        self._check_kept_names(column_names)
        return _serialize_csv_line([*self._kept.names, *column_names]) + b"\n"

    def _check_kept_names(self, output_names: Sequence[str]) -> None:
        if duplicate_names := [name for name in self._kept.names if name in output_names]:
            raise InputError(f"cannot keep {format_list(duplicate_names)}: an output has the same name; rename one")

    def _build_column_names(self, name: str, output: Output) -> list[str]:
        prefix = f"{name}_" if len(self._names) > 1 else ""
        if isinstance(output, list):
            return [f"{prefix}{key}_{rank}" for rank, entry in enumerate(output[0], 1) for key in entry]
        if self._labels and output.shape[1:] == (len(self._labels),):
            return [prefix + label for label in self._labels]
        column_count = math.prod(output.shape[1:])
        return [name] if column_count == 1 else [f"{name}_{index}" for index in range(column_count)]


def _serialize_csv_rows(output: Output) -> list[bytes]:
    if isinstance(output, list):
        return [_serialize_csv_line(value for entry in row for value in entry.values()) for row in output]
    table = output.reshape(len(output), -1)
    if output.dtype.kind == "O":
        return [_serialize_csv_line(row) for row in table]
    return serialize_json(table)[2:-2].split(b"],[")


def _serialize_csv_line(cells: Iterable[Any]) -> bytes:
    """Return one CSV line without its terminator. Text that a spreadsheet would run as a formula is escaped with '."""
    line = io.StringIO()
    csv.writer(line).writerow(f"'{cell}" if _is_formula(cell) else cell for cell in cells)
    return line.getvalue().removesuffix("\r\n").encode(errors="replace")


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) and not SIGNED_NUMBER_PATTERN.fullmatch(cell)
