"""Terminal output: text with control characters escaped, JSON, tables and progress bars."""

import sys
from collections.abc import Sequence
from typing import Any

import click

from layerserve.utils.formatting import escape_unprintable


def print_text(text: str) -> None:
    click.echo(escape_unprintable(text, keep_newlines=True))


def print_json(value: Any) -> None:
    from layerserve.data.json_codec import serialize_json

    click.echo(serialize_json(value))


def print_table(rows: Sequence[Sequence[str]], text_column_count: int = 1) -> None:
    """Print `rows` with the first `text_column_count` columns left-aligned, and the numeric ones right-aligned."""
    escaped_rows = [[escape_unprintable(cell.replace("\n", " ")) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    for row in escaped_rows:
        padded_cells = (
            cell.ljust(widths[index]) if index < text_column_count else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        )
        click.echo("  ".join(padded_cells).rstrip())


def format_number(value: float | list[float]) -> str:
    return " ".join(map(format_number, value)) if isinstance(value, list) else f"{value:.6g}"


def can_show_progress() -> bool:
    return sys.stderr.isatty()


def create_progress_bar(total: int | None, unit: str, *, enabled: bool = True) -> Any:
    """Return a tqdm progress bar, which appears after half a second if standard error is a terminal."""
    from tqdm import tqdm

    return tqdm(
        total=total, unit=unit, unit_scale=True, delay=0.5, leave=False, disable=not (enabled and can_show_progress())
    )
