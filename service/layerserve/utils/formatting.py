"""Formatting of untrusted values for messages, logs and terminals."""

import json
from collections.abc import Sequence
from typing import Any

MAX_TEXT_LENGTH = 200
MAX_QUOTED_LENGTH = 60


def truncate_text(text: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    """Return `text`, or its first `max_length` characters and an ellipsis."""
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def quote_value(text: str) -> str:
    """Return `text` in double quotes, truncated to MAX_QUOTED_LENGTH characters."""
    return f'"{truncate_text(text, MAX_QUOTED_LENGTH)}"'


def format_repr(value: object, max_length: int = MAX_TEXT_LENGTH) -> str:
    """Return the `repr` of a Python value, truncated to `max_length` characters."""
    return truncate_text(repr(value), max_length)


def format_value(value: Any) -> str:
    """Return a short description of a JSON value: a scalar's JSON, a list's length or an object's first keys."""
    # Arrays are recognized by `ndim`, because `layerserve --help` imports this module and must not import NumPy.
    if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
        return f"a list of {len(value)}"
    if isinstance(value, dict):
        return f"an object with keys {truncate_text(json.dumps(list(value)[:10]))}"
    if isinstance(value, str | bytes):
        value = value[:MAX_QUOTED_LENGTH]
    return truncate_text(json.dumps(value, default=repr))


def format_list(names: Sequence[str]) -> str:
    """Return the quoted `names`, separated by commas. Of more than 12, only the first 8 and the last 3 appear."""
    if len(names) <= 12:
        return ", ".join(map(quote_value, names))
    return ", ".join([*map(quote_value, names[:8]), "...", *map(quote_value, names[-3:])])


def escape_unprintable(text: str, *, keep_newlines: bool = False) -> str:
    """Return `text` with control characters as backslash escapes, so it cannot forge log lines or terminal codes."""
    if keep_newlines:
        return "\n".join(map(escape_unprintable, text.split("\n")))
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
