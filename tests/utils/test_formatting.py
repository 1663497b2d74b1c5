"""Truncation and escaping of untrusted values."""

import numpy as np
import pytest

from layerserve.utils.formatting import escape_unprintable, format_list, format_repr, format_value, quote_value


@pytest.mark.parametrize("formatter", [format_repr, format_value, quote_value, lambda text: format_value({text: 1})])
def test_formatter_long_text_is_truncated(formatter):
    assert len(formatter("x" * 10_000)) < 250


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([1, 2], "a list of 2"),
        (np.zeros((3, 2)), "a list of 3"),
        ({"a": 1}, 'an object with keys ["a"]'),
        (None, "null"),
    ],
)
def test_format_value_json_value_returns_description(value, expected):
    assert format_value(value) == expected


def test_format_list_many_names_omits_middle():
    assert format_list("abcdefghijklm") == '"a", "b", "c", "d", "e", "f", "g", "h", ..., "k", "l", "m"'


def test_escape_unprintable_control_characters_are_escaped():
    assert escape_unprintable("é\x1b[2J\n") == r"é\x1b[2J\n"
    assert escape_unprintable("a\r\nb", keep_newlines=True) == "a\\r\nb"
