"""The CSV reader. A compiled parser reads regular blocks; the csv module reads the others and reports errors."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from typing import IO, NamedTuple

import numpy as np

from layerserve.data.batches import Batch
from layerserve.data.columns import (
    ColumnAssignment,
    assign_csv_columns,
    collect_header_names,
    infer_feature_names,
    list_legacy_input_columns,
)
from layerserve.data.kept_columns import KeptColumnQueue
from layerserve.data.options import ModelInfo, ReadOptions, normalize_name
from layerserve.data.parsers import csv_numbers
from layerserve.data.readers.csv_layout import (
    POINT_THOUSANDS_PATTERN,
    CsvLayout,
    detect_layout,
    has_decimal_point,
    normalize_number,
    parse_csv_rows,
)
from layerserve.data.readers.text import LineReader
from layerserve.data.validation import (
    build_number_table,
    convert_input_table,
    convert_sample_weights,
    convert_target_array,
)
from layerserve.errors import InputError
from layerserve.spec import Array
from layerserve.utils.formatting import quote_value

MAX_OMITTED_CELLS = 16  # spreadsheets omit the trailing empty cells of some rows
BOOLEAN_VALUES = {"true": 1, "false": 0}
TOTALS_ROW_MARKERS = {"total", "totals", "sum", "grand total"}
GROUPED_NUMBER_PATTERNS = {  # by decimal mark
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?"),
}


def read_csv(
    stream: IO[bytes], model: ModelInfo, options: ReadOptions, labelled: bool, kept: KeptColumnQueue
) -> Iterator[Batch]:
    """Yield one batch per block of lines, and append their kept cells to `kept`.

    Raises InputError with the number of an invalid line.
    """
    line_reader = LineReader(stream, options)
    block, layout = _read_first_block(line_reader, model, options)
    parser = CsvBlockParser(layout, model, options, labelled, kept)
    line_index = layout.skipped_line_count
    block = block.split("\n", line_index)[-1] or line_reader.read_block()
    while block:
        line_count = block.count("\n")
        batch = parser.parse_regular_block(block, line_count)
        if batch is None:
            batch, line_count = parser.parse_irregular_block(block, line_count, line_index, line_reader)
        if batch is not None:
            yield batch
        line_index += line_count
        block = line_reader.read_block()


def read_csv_feature_names(stream: IO[bytes], model: ModelInfo, options: ReadOptions) -> list[str] | None:
    """Return the header's names for the input columns, as `infer_feature_names` does."""
    _, layout = _read_first_block(LineReader(stream, options), model, options)
    return infer_feature_names(layout, model, options)


def read_legacy_input_columns(stream: IO[bytes], model: ModelInfo, options: ReadOptions) -> tuple[str, ...]:
    """Return the result of `list_legacy_input_columns` for the file."""
    _, layout = _read_first_block(LineReader(stream, options), model, options)
    return list_legacy_input_columns(layout, model, options)


def _read_first_block(line_reader: LineReader, model: ModelInfo, options: ReadOptions) -> tuple[str, CsvLayout]:
    block = line_reader.read_block()
    while block and block.count("\n", 0, len(block) - 1) == 0 and (line := line_reader.read_line()):
        block += line  # a header can fill a block, and layout detection needs a row below it
    return block, detect_layout(block, collect_header_names(model, options), options)


def warm_csv_parser() -> None:
    """Compile the CSV parser, or load it from the disk cache."""
    csv_numbers.read_rows(b"0\n", ord(","), np.zeros(1, np.int64), np.empty((1, 1)), np.empty((1, 0, 2), np.int64))


class _DataRow(NamedTuple):
    line_number: int
    cells: list[str]


class CsvBlockParser:
    """A converter from blocks of one file's lines to batches."""

    def __init__(
        self, layout: CsvLayout, model: ModelInfo, options: ReadOptions, labelled: bool, kept: KeptColumnQueue
    ) -> None:
        self._kept = kept
        self._separators_line_number: int | None = None  # of the first row that has only separators
        self._layout = layout
        self._model = model
        self._assignment = assign_csv_columns(layout, model, options, labelled)
        self._text_columns = _find_text_columns(layout, model, self._assignment)
        number_columns = [index for index in self._assignment.used_columns if index not in self._text_columns]
        span_columns = sorted(set(range(layout.column_count)) - set(number_columns))
        self._number_column_count = len(number_columns)
        self._span_column_count = len(span_columns)
        self._unused_columns = [index for index in span_columns if index not in self._text_columns]
        self._slots = np.empty(layout.column_count, np.int64)  # encoded as csv_numbers.read_rows describes
        self._slots[number_columns] = np.arange(len(number_columns))
        self._slots[span_columns] = ~np.arange(len(span_columns))
        self._number_columns = number_columns
        self._grouped_number_pattern = GROUPED_NUMBER_PATTERNS.get(options.decimal or "")
        # Spreadsheets write semicolons where the decimal mark is a comma, and those locales group thousands by points.
        self._is_point_ambiguous = layout.separator == ";" and layout.decimal_mark == "." and not options.decimal
        self._detect_decimal_point(layout.sample_rows)

    def _detect_decimal_point(self, rows: Iterable[list[str]]) -> None:
        if self._is_point_ambiguous:
            cells = (row[index] for row in rows for index in self._number_columns)
            self._is_point_ambiguous = not has_decimal_point(cells)

    def parse_regular_block(self, block: str, line_count: int) -> Batch | None:
        """Parse `block` with the compiled parser. Return None if it needs `parse_irregular_block`."""
        if self._separators_line_number:
            return None
        if self._layout.decimal_mark == ",":
            if self._text_columns or self._assignment.kept or self._layout.separator == "," or "." in block:
                return None
            block = block.replace(",", ".")
        text = block.encode()
        max_rows = min(line_count, len(text) // self._layout.column_count)
        numbers = np.empty((max_rows, self._number_column_count))
        spans = np.empty((max_rows, self._span_column_count, 2), np.int64)
        if not numbers.size:
            return None
        row_count = csv_numbers.read_rows(text, ord(self._layout.separator), self._slots, numbers, spans)
        if row_count <= 0:
            return None
        spans = spans[:row_count]
        if any(_is_totals_marker(_decode_cell(text[start:end])) for start, end in spans[-1].tolist()):
            return None
        if self._assignment.padding and np.diff(spans[:, ~self._slots[list(self._assignment.padding)]]).any():
            return None
        if self._is_point_ambiguous and _has_point_outside_spans(text, spans):
            return None

        def read_cells(columns: list[int]) -> list[str]:
            cell_spans = spans[:, ~self._slots[columns]].reshape(-1, 2).tolist()
            return [_decode_cell(text[start:end]) for start, end in cell_spans]

        def read_columns(columns: list[int]) -> Array:
            if columns[0] in self._text_columns:
                return np.array([cell.strip() for cell in read_cells(columns)], object).reshape(row_count, -1)
            slots = self._slots[columns]
            is_contiguous = slots[-1] - slots[0] == len(slots) - 1 and (np.diff(slots) == 1).all()
            return numbers[:row_count, slots[0] : slots[-1] + 1] if is_contiguous else numbers[:row_count, slots]

        with suppress(InputError):
            batch = self._build_batch(read_columns)
            self._append_kept_cells(lambda index: read_cells([index]))
            return batch
        return None

    def parse_irregular_block(
        self, block: str, line_count: int, line_index: int, line_reader: LineReader
    ) -> tuple[Batch | None, int]:
        """Parse `block`, which starts at the 0-based `line_index`, with the csv module.

        Return the batch, or None if all rows are blank, and the number of lines consumed. That exceeds `line_count`
        if a quoted cell continues past the block, into `line_reader`.
        """
        lines, source_lines = tee(chain(io.StringIO(block), line_reader.read_continuation_lines()))
        rows = []
        consumed_count = 0
        line_number = line_index + 1
        try:
            for cells, consumed_count in parse_csv_rows(lines, self._layout.separator):
                source = "".join(islice(source_lines, line_index + consumed_count + 1 - line_number))
                if cells is None and self._assignment.targets is None:
                    self._separators_line_number = self._separators_line_number or line_number
                elif cells:
                    self._check_no_separators_row()
                    rows.append(_DataRow(line_number, self._pad_cells(self._strip_cells(cells, source), line_number)))
                if consumed_count >= line_count:
                    break
                line_number = line_index + consumed_count + 1
        except csv.Error as error:
            raise InputError(f"line {line_number}: {error}; check its quotes") from None
        if not rows:
            return None, consumed_count
        last_row = rows[-1]
        marker = next(filter(_is_totals_marker, (last_row.cells[index] for index in self._unused_columns)), None)
        if marker and line_reader.is_exhausted:
            raise InputError(
                f"line {last_row.line_number} looks like a row of totals ({quote_value(marker)}); remove it"
            )
        self._detect_decimal_point(row.cells for row in rows)
        batch = self._convert_rows(rows)
        self._append_kept_cells(lambda index: [row.cells[index] for row in rows])
        return batch, consumed_count

    def _append_kept_cells(self, read_column: Callable[[int], list[str]]) -> None:
        names = self._layout.column_names
        self._kept.append_rows(
            {(names and names[index]) or f"column_{index + 1}": read_column(index) for index in self._assignment.kept}
        )

    def _check_no_separators_row(self) -> None:
        """Raise InputError if a row of only separators precedes a record, whose position skipping it would shift.

        Such rows at the end of the file are a spreadsheet's padding. Labeled data has no result per row to shift.
        """
        if self._separators_line_number:
            raise InputError(
                f"line {self._separators_line_number} has only separators, so it may be a blank row or a record of "
                'missing values; remove it, or write NaN for a number and "" for a text'
            )

    def _strip_cells(self, cells: list[str], source: str) -> list[str]:
        """Strip the whitespace around `cells`, except in a kept cell that is quoted in the row's text `source`."""
        stripped = [cell.strip() for cell in cells]
        for index in self._assignment.kept:
            if index < len(cells) and '"{}"'.format(cells[index].replace('"', '""')) in source:
                stripped[index] = cells[index]
        return stripped

    def _pad_cells(self, cells: list[str], line_number: int) -> list[str]:
        """Append omitted cells of empty columns. Raises InputError for any other missing or extra value."""
        column_count = self._layout.column_count
        omitted = range(len(cells), column_count)
        has_extra_values = any(cells[column_count:])
        if has_extra_values or len(omitted) > MAX_OMITTED_CELLS or not self._layout.empty_columns.issuperset(omitted):
            raise InputError(
                f"line {line_number}: expected {column_count} cells as in the other rows, "
                f"got {len(cells)}, starting with {quote_value(cells[0])}"
            )
        cells += [""] * len(omitted)
        for index in self._assignment.padding:
            if cells[index]:
                raise InputError(
                    f"line {line_number}, column {index + 1}: expected an empty cell as in the rows above, "
                    f"got {quote_value(cells[index])}; list the input columns in the columns option"
                )
        return cells

    def _convert_rows(self, rows: list[_DataRow]) -> Batch:
        """Convert `rows` to a batch. On an error without a line number, bisect them to find the invalid line."""

        def read_columns(columns: list[int]) -> Array:
            if columns[0] in self._text_columns:
                return np.array([[row.cells[index] for index in columns] for row in rows], object)
            return build_number_table([[self._parse_number(row, index) for index in columns] for row in rows])

        try:
            return self._build_batch(read_columns)
        except InputError as error:
            if str(error).startswith("line "):
                raise
            if len(rows) == 1:
                raise InputError(f"line {rows[0].line_number}: {error}") from None
        middle = len(rows) // 2
        self._convert_rows(rows[:middle])  # one of the two calls raises
        return self._convert_rows(rows[middle:])

    def _parse_number(self, row: _DataRow, column_index: int) -> float:
        cell = row.cells[column_index]
        has_decimal_comma = self._layout.decimal_mark == ","
        text = normalize_number(cell)
        if self._grouped_number_pattern and self._grouped_number_pattern.fullmatch(text):
            text = text.replace("." if has_decimal_comma else ",", "")
        if text[text.startswith(("+", "-")) :].isdecimal() and len(text) <= 20:
            return int(text)
        is_ambiguous = self._is_point_ambiguous and POINT_THOUSANDS_PATTERN.fullmatch(text)
        if "_" not in text and not is_ambiguous and not (has_decimal_comma and "." in text):
            try:
                return float(text.replace(",", ".") if has_decimal_comma else text)
            except ValueError:
                if text.lower() in BOOLEAN_VALUES:
                    return BOOLEAN_VALUES[text.lower()]
        hint = ""
        if not cell:
            hint = "; provide a value, or write NaN"
        elif is_ambiguous:
            hint = '; set decimal to "." if the point is the decimal mark, or to "," if it separates thousands'
        elif has_decimal_comma and "." in cell:
            hint = '; this file\'s decimal mark is a comma: remove the points, or set decimal to "," for thousands'
        elif "," in cell and not has_decimal_comma:
            hint = '; remove thousands separators, or set decimal to "," if that is the decimal mark'
        received = quote_value(cell) if cell else "an empty cell"
        column = self._layout.format_column(column_index)
        raise InputError(f"line {row.line_number}, {column}: expected a number, got {received}{hint}")

    def _build_batch(self, read_columns: Callable[[list[int]], Array]) -> Batch:
        """Build a validated batch. `read_columns(indices)` returns those columns as a table [rows, len(indices)]."""
        model = self._model
        assignment = self._assignment
        inputs = [
            convert_input_table(read_columns(columns), spec)
            for spec, columns in zip(model.inputs, assignment.inputs, strict=True)
        ]
        if assignment.targets is None:
            return Batch(inputs)
        targets = [
            convert_target_array(read_columns(columns), spec, model.labels)
            for spec, columns in zip(model.outputs, assignment.targets, strict=True)
        ]
        weights = None if assignment.weight is None else convert_sample_weights(read_columns([assignment.weight]))
        return Batch(inputs, targets, weights)


def _find_text_columns(layout: CsvLayout, model: ModelInfo, assignment: ColumnAssignment) -> set[int]:
    """Return the columns to read as text: those of string inputs, and target columns that hold labels."""
    text_columns: set[int] = set()
    for spec, columns in zip(model.inputs, assignment.inputs, strict=True):
        if spec.dtype == "string":
            text_columns.update(columns)
    labels = [label.strip() for label in model.labels or ()]
    # Reading labels such as "10" and "20" as class ids would score the wrong classes.
    has_numeric_labels = any(label.isdigit() and label != str(index) for index, label in enumerate(labels))
    for columns in assignment.targets or ():
        if labels and len(columns) == 1 and (has_numeric_labels or columns[0] not in layout.numeric_columns):
            text_columns.add(columns[0])
    return text_columns


def _decode_cell(span: bytes) -> str:
    """Decode a span from the compiled parser, which includes the opening quote but not the closing one."""
    return span[1:].replace(b'""', b'"').decode() if span.startswith(b'"') else span.decode().strip()


def _has_point_outside_spans(text: bytes, spans: Array) -> bool:
    """Return whether a number in `text` has a point. `spans` are the offsets of all other cells."""
    point_offsets = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("."))
    return bool(len(point_offsets) > np.diff(np.searchsorted(point_offsets, spans)).sum())


def _is_totals_marker(cell: str) -> bool:
    return normalize_name(cell) in TOTALS_ROW_MARKERS
