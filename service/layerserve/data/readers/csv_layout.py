"""Detection of a CSV file's separator, decimal mark, title lines and header from its first rows."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from typing import NamedTuple

from layerserve.data.options import ReadOptions, normalize_name
from layerserve.errors import InputError, LimitError
from layerserve.utils.formatting import format_list, quote_value

SEPARATORS = "\t;,|"  # in order of priority: a comma that ties with a tab or semicolon is probably a decimal mark
MAX_COLUMN_COUNT = 1_000_000
MAX_SAMPLE_ROWS = 40
MAX_SAMPLE_CHARACTERS = 200_000  # a sample of more than three rows ends at this total length
MISSING_VALUE_MARKERS = {
    "n/a",
    "na",
    "#n/a",
    "null",
    "none",
    "?",
    "-",
    "--",
    ".",
    "<na>",
    "#div/0!",
    "#value!",
    "#num!",
}
YEAR_RANGE = range(1800, 2201)
NUMBER_PATTERN = re.compile(r"[-+(]?[.,]?\d[\d.,\s]*(e[-+]?\d+)?[-)]?|[-+]?(nan|inf|infinity)|true|false", re.I)
COMMA_DECIMAL_PATTERN = re.compile(r"[-+]?\d+,\d+(e[-+]?\d+)?", re.I)
SPACE_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}( \d{3})+([.,]\d+)?")
COMMA_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
POINT_DECIMAL_PATTERN = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?", re.I)
POINT_THOUSANDS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


class _SampleRow(NamedTuple):
    """A row that is not blank, and its 0-based range of lines. A quoted cell can span several lines."""

    start_line: int
    end_line: int
    cells: list[str]

    @property
    def filled_count(self) -> int:
        return sum(map(bool, self.cells))


@dataclass(frozen=True)
class CsvLayout:
    """The structure of a CSV file. `column_names` is None if it has no header."""

    separator: str
    decimal_mark: str
    column_count: int
    column_names: list[str] | None
    skipped_line_count: int  # title lines and the header
    numeric_columns: frozenset[int]  # columns with a number in any sampled row
    empty_columns: frozenset[int]  # columns with no text in any sampled row
    sample_rows: list[list[str]]  # below the header

    def format_column(self, index: int) -> str:
        return f"column {quote_value(self.column_names[index]) if self.column_names else index + 1}"


def parse_csv_rows(lines: Iterable[str], separator: str) -> Iterator[tuple[list[str] | None, int]]:
    """Yield the cells of each row, and the number of lines consumed so far. A blank row has no cells.

    A row is blank if it has only whitespace. A quoted empty cell is a value: csv.writer and pandas write "" for an
    empty text or a missing number in a file of one column. A row of only separators yields None: a spreadsheet writes
    it for a blank row, and pandas for a record of missing values. Raises csv.Error for invalid quoting, and LimitError
    for a line with more than MAX_COLUMN_COUNT cells.
    """
    last_line = ""

    def validate_line(line: str) -> str:
        nonlocal last_line
        if len(line) > MAX_COLUMN_COUNT and line.count(separator) >= MAX_COLUMN_COUNT:
            raise LimitError(f"the CSV file exceeds the limit of {MAX_COLUMN_COUNT:,} columns; use npy or NDJSON")
        last_line = line
        return line

    reader = csv.reader(map(validate_line, lines), delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        if '"' in last_line or any(map(str.strip, cells)):
            yield cells, reader.line_num
        else:
            yield None if len(cells) > 1 and separator != " " else [], reader.line_num


def detect_layout(head: str, header_names: set[str], options: ReadOptions) -> CsvLayout:
    """Detect the layout from `head`, the start of the file. Raises InputError if it is empty or ambiguous.

    `header_names` are normalized names that identify a row as the header.
    """
    directive = re.match(r"sep=(.)\n", head)  # Excel's declaration of the separator
    if directive and (not directive[1].isascii() or directive[1] == '"'):
        raise InputError(f"line 1: {directive[1]!a} cannot be the separator")
    separator = directive[1] if directive else _detect_separator(head)
    rows = [row for row in _sample_rows(head, separator) if not (directive and row.start_line == 0)]
    if not rows:
        raise InputError("line 1: unbalanced quotes" if head.strip(f" \n{separator}") else "the file has no rows")
    column_count = _detect_column_count(rows)
    header = None if options.header is False else _detect_header(rows, column_count, header_names, options)
    if header:
        skipped_line_count = header.end_line
        if header is rows[-1]:
            raise InputError("the file has a header and no rows below it")
    else:
        numeric_columns = _find_numeric_columns(rows, column_count)
        title_count = sum(1 for _ in takewhile(lambda row: _is_title(row, column_count, numeric_columns), rows))
        skipped_line_count = rows[title_count].start_line if 0 < title_count < len(rows) else int(bool(directive))

    table = [row.cells for row in rows if row.start_line >= skipped_line_count and len(row.cells) == column_count]
    columns = list(zip(*table, strict=True))
    return CsvLayout(
        separator=separator,
        decimal_mark=options.decimal or _detect_decimal_mark(table),
        column_count=column_count,
        column_names=header.cells if header else None,
        skipped_line_count=skipped_line_count,
        numeric_columns=frozenset(index for index, column in enumerate(columns) if any(map(_is_number, column))),
        empty_columns=frozenset(index for index, column in enumerate(columns) if not any(column)),
        sample_rows=table,
    )


def normalize_number(cell: str) -> str:
    """Normalize unambiguous typography: full-width digits, the Unicode minus sign and spaces between thousands."""
    if cell.isascii() and " " not in cell:
        return cell
    cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    return cell.replace(" ", "") if SPACE_THOUSANDS_PATTERN.fullmatch(cell) else cell


def _is_number(cell: str) -> bool:
    return NUMBER_PATTERN.fullmatch(normalize_number(cell)) is not None


def has_decimal_point(cells: Iterable[str]) -> bool:
    """Return whether one of `cells` has an unambiguous decimal point. In 1.234 it may be a thousands separator."""
    return any(
        POINT_DECIMAL_PATTERN.fullmatch(cell) and not POINT_THOUSANDS_PATTERN.fullmatch(cell)
        for cell in map(normalize_number, cells)
    )


def _is_title(row: _SampleRow, column_count: int, numeric_columns: list[int]) -> bool:
    """Return whether `row` has one text cell and cannot be a record with missing values."""
    if row.filled_count != 1 or column_count == 1 or any(map(_is_number_or_missing, row.cells)):
        return False
    return len(row.cells) != column_count or any(row.cells[index] for index in numeric_columns)


def _is_number_or_missing(cell: str) -> bool:
    return _is_number(cell) or cell.lower() in MISSING_VALUE_MARKERS


def _find_numeric_columns(rows: list[_SampleRow], column_count: int) -> list[int]:
    """Return the columns with a number in the lower half of `rows`, which excludes titles and the header."""
    filled_rows = [row for row in rows if len(row.cells) == column_count and row.filled_count]
    lower_half = filled_rows[len(filled_rows) // 2 :]
    return [index for index in range(column_count) if any(_is_number(row.cells[index]) for row in lower_half)]


def _sample_rows(head: str, separator: str) -> Iterator[_SampleRow]:
    lines = (match[0] for match in islice(re.finditer(r".*\n|.+", head), 10 * MAX_SAMPLE_ROWS))
    start_line = row_count = character_count = 0
    try:
        for cells, end_line in parse_csv_rows(lines, separator):
            if cells:
                yield _SampleRow(start_line, end_line, [cell.strip() for cell in cells])
                row_count += 1
                character_count += sum(map(len, cells))
            start_line = end_line
            if row_count == MAX_SAMPLE_ROWS or (row_count > 3 and character_count > MAX_SAMPLE_CHARACTERS):
                return
    except csv.Error:
        return  # a wrong separator, a sample that ends inside quotes, or an error that the full read reports


def _detect_column_count(rows: list[_SampleRow]) -> int:
    """Return the most frequent cell count, or the largest of those that tie."""
    frequencies = Counter(len(row.cells) for row in rows)
    return max(frequencies, key=lambda cell_count: (frequencies[cell_count], cell_count))


def _detect_separator(head: str) -> str:
    """Return the separator that splits the most rows into the same number of cells.

    A space is chosen only if no other separator matches and it separates numbers.
    """
    scores = {}
    for separator in SEPARATORS:
        rows = list(_sample_rows(head, separator)) if separator in head else []
        if rows and (column_count := _detect_column_count(rows)) > 1:
            matching_count = sum(len(row.cells) == column_count for row in rows)
            scores[separator] = matching_count if 2 * matching_count >= len(rows) else 0
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    rows = list(_sample_rows(head, " "))
    if rows and rows[-1].filled_count > 1 and all(_is_number(cell) for cell in rows[-1].cells if cell):
        return " "
    return ","


def _detect_header(
    rows: list[_SampleRow], column_count: int, header_names: set[str], options: ReadOptions
) -> _SampleRow | None:
    """Return the header row, or None. Raises InputError if a row may be either the header or a record."""
    table = [row for row in rows if len(row.cells) == column_count]
    numeric_columns = _find_numeric_columns(rows, column_count)

    def has_data(row: _SampleRow) -> bool:
        return any(_is_number_or_missing(row.cells[index]) for index in numeric_columns)

    def count_header_names(row: _SampleRow) -> int:
        return sum(normalize_name(cell) in header_names for cell in row.cells if cell and not cell.isdigit())

    first_data_index = next((index for index, row in enumerate(table) if has_data(row)), None)
    if first_data_index == 0:
        is_header = options.header or count_header_names(table[0]) or _is_pandas_range_header(table[0])
        return table[0] if is_header or _is_numeric_header(table, header_names, options) else None
    candidates = table[: 5 if first_data_index is None else first_data_index]
    best = max(candidates, key=lambda row: (count_header_names(row), row.filled_count))
    if first_data_index is None and best.filled_count:
        # In a table of text, a record can equal a header name. Only a shorter or a detached row above it is a title.
        for row, next_row in pairwise(candidates[: candidates.index(best) + 1]):
            if row.filled_count >= best.filled_count and row.end_line == next_row.start_line:
                if options.header:
                    return row
                raise _create_header_error(row, f"is above a row that names a column, on line {best.start_line + 1}")
    if options.header or count_header_names(best):
        return best
    if not best.filled_count:
        return None
    if first_data_index is None:
        if len(table) > 1:
            raise InputError("cannot determine whether the first row is a header or data; set header to true or false")
        return best if column_count > 1 else None
    if column_count == 1 or any(best.cells[index] for index in numeric_columns):
        return best
    if best.filled_count > 1:
        if numeric_columns == [0]:  # a pandas row index has no name
            return best
        raise _create_header_error(best, "has no cell in a numeric column")
    return None


def _create_header_error(row: _SampleRow, description: str) -> InputError:
    return InputError(
        f"line {row.start_line + 1} ({format_list(row.cells)}) {description}, so it may be a header or data; "
        "set header to true or false"
    )


def _is_numeric_header(table: list[_SampleRow], header_names: set[str], options: ReadOptions) -> bool:
    """Return whether the numbers in the first row are known column names.

    Raises InputError if they only resemble names: years, or equal steps such as wavelengths, unlike the rows below.
    """
    columns = [index for index, cell in enumerate(table[0].cells) if _is_number(cell)]
    numbers = _parse_integers(table[0], columns)
    if not numbers or len(set(numbers)) < len(numbers):
        return False
    names = set(map(str, numbers))
    if (known_names := names & header_names) and min(numbers) > len(table[0].cells):  # so they are not positions
        if names == known_names or not known_names.isdisjoint((*options.columns, *options.target, *options.keep)):
            return True
    elif len(names) > 1 and names == known_names and not options.columns:
        raise _create_header_error(table[0], "equals the model's feature_names")

    rows_below = [_parse_integers(row, columns) for row in table[1:]]
    has_only_fractions = not any(rows_below)
    steps = {second - first for first, second in pairwise(numbers)}
    is_monotonic = len({step > 0 for step in steps}) <= 1
    if rows_below and is_monotonic and all(number in YEAR_RANGE for number in numbers):
        has_years_below = any(row and all(number in YEAR_RANGE for number in row) for row in rows_below)
        if has_only_fractions or (steps and not has_years_below):
            raise _create_header_error(table[0], "looks like years")
    is_progression = len(numbers) >= 3 and len(steps) == 1
    if is_progression and has_only_fractions and len(rows_below) >= (1 if min(numbers) >= 100 else 3):
        raise _create_header_error(table[0], "has integers in equal steps, unlike the rows below")
    return False


def _parse_integers(row: _SampleRow, columns: list[int]) -> list[int] | None:
    """Return the cells of `row` in `columns` as integers, or None if one is anything else."""
    cells = [row.cells[index] for index in columns]
    return list(map(int, cells)) if all(re.fullmatch(r"-?[0-9]{1,20}", cell) for cell in cells) else None


def _is_pandas_range_header(row: _SampleRow) -> bool:
    """Return whether `row` is the header 0, 1, 2, ... that pandas writes. Raises InputError if it may also be data."""
    numbers = [cell for cell in row.cells if _is_number(cell)]
    if len(numbers) < 4 or numbers != [str(index) for index in range(len(numbers))]:
        return False
    if len(numbers) == row.filled_count and row.cells[0]:
        raise InputError(
            f"line {row.start_line + 1} is 0, 1, 2, ..., which may be a header or data; set header to true or false"
        )
    return True


def _detect_decimal_mark(table: list[list[str]]) -> str:
    """Return "," only if a cell has an unambiguous decimal comma. In 1,234 it may be a thousands separator."""
    comma_cells = (normalize_number(cell) for row in table for cell in row if "," in cell)
    has_decimal_comma = any(
        COMMA_DECIMAL_PATTERN.fullmatch(cell) and not COMMA_THOUSANDS_PATTERN.fullmatch(cell) for cell in comma_cells
    )
    return "," if has_decimal_comma else "."
