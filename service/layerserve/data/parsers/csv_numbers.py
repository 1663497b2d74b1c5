"""A compiled parser that reads regular CSV rows into arrays, without creating Python objects.

It reports no errors. The caller passes a block with any irregular row to the csv module, which does. Adding a boolean
to an offset avoids an unpredictable branch.
"""

from typing import Any

import numpy as np

from layerserve.data.parsers.json_numbers import LOWER_CASE_BIT, PARSE_FAILED, is_digit, peek_byte, read_number
from layerserve.jit.compiler import jit_dispatcher, jit_helper
from layerserve.jit.parsing import get_byte_pointer
from layerserve.spec import Array

NEWLINE, QUOTE, SPACE, PLUS, MINUS, POINT, ZERO, LETTER_A, LETTER_Z = b'\n" +-.0az'
TRUE_KEYWORD, FALSE_KEYWORD, NAN_KEYWORD = (int.from_bytes(keyword) for keyword in (b"true", b"false", b"nan"))
MAX_KEYWORD_LENGTH = 5
MAX_EXACT_DIGITS = 15  # such a mantissa and its power of ten are exact doubles, so one division rounds correctly


@jit_helper
def skip_spaces(text: Any, offset: int, end: int, separator: int) -> int:
    while separator != SPACE and peek_byte(text, offset, end) == SPACE:
        offset += 1
    return offset


@jit_helper
def find_cell_end(text: Any, offset: int, end: int, separator: int) -> int:
    while offset < end and text[offset] != separator and text[offset] != NEWLINE:
        offset += 1
    return offset


@jit_helper
def find_closing_quote(text: Any, offset: int, end: int) -> int:
    while offset < end and (text[offset] != QUOTE or peek_byte(text, offset + 1, end) == QUOTE):
        offset += 2 if text[offset] == QUOTE else 1
    return offset


@jit_helper
def read_non_json_number(text: Any, offset: int, end: int) -> tuple[float, int]:
    """Parse +1, 007, .5, 5., or true, false or nan in any letter case.

    Return the value, and the offset after it or PARSE_FAILED.
    """
    keyword = 0
    keyword_end = offset
    while keyword_end < offset + MAX_KEYWORD_LENGTH:
        letter = peek_byte(text, keyword_end, end) | LOWER_CASE_BIT
        if letter < LETTER_A or letter > LETTER_Z:
            break
        keyword = keyword << 8 | letter
        keyword_end += 1
    if keyword:
        value = np.nan if keyword == NAN_KEYWORD else 1.0 * (keyword == TRUE_KEYWORD)
        return value, keyword_end if keyword in (TRUE_KEYWORD, FALSE_KEYWORD, NAN_KEYWORD) else PARSE_FAILED

    first_byte = peek_byte(text, offset, end)
    offset += first_byte in (PLUS, MINUS)
    mantissa = digit_count = 0
    divisor = divisor_factor = 1.0  # the factor becomes 10 after the decimal point
    while digit_count <= MAX_EXACT_DIGITS:
        byte = peek_byte(text, offset, end)
        if byte == POINT and divisor_factor == 1.0:
            divisor_factor = 10.0
        elif is_digit(text, offset, end):
            mantissa = mantissa * 10 + byte - ZERO
            digit_count += 1
            divisor *= divisor_factor
        else:
            break
        offset += 1
    sign = -1.0 if first_byte == MINUS else 1.0
    return sign * mantissa / divisor, offset if digit_count > 0 and digit_count <= MAX_EXACT_DIGITS else PARSE_FAILED


@jit_dispatcher
def read_rows(block: bytes, separator: int, slots: Array, numbers: Array, spans: Array) -> int:
    """Parse newline-terminated lines of `len(slots)` cells. Return the row count or PARSE_FAILED.

    If `slots[c] >= 0`, column c is parsed into `numbers[row, slots[c]]`. Otherwise `spans[row, ~slots[c]]` receives
    the start and end offsets of its text, including any opening quote. Both arrays have the same row count.
    """
    text = get_byte_pointer(block)
    end = len(block)
    last_column = len(slots) - 1
    offset = row = 0
    while offset < end:
        if text[offset] == NEWLINE:
            offset += 1
            continue
        if row == len(numbers):
            return PARSE_FAILED
        for column in range(last_column + 1):
            offset = skip_spaces(text, offset, end, separator)
            is_quoted = peek_byte(text, offset, end) == QUOTE
            offset += is_quoted
            slot = slots[column]
            if slot >= 0:
                number, next_offset = read_number(text, offset, end)
                if next_offset == PARSE_FAILED:
                    number, next_offset = read_non_json_number(text, offset, end)
                if next_offset == PARSE_FAILED:
                    return PARSE_FAILED
                numbers[row, slot] = number
                offset = next_offset
            else:
                spans[row, ~slot, 0] = offset - is_quoted
                if is_quoted:
                    offset = find_closing_quote(text, offset, end)
                else:
                    offset = find_cell_end(text, offset, end, separator)
                spans[row, ~slot, 1] = offset
            if is_quoted and peek_byte(text, offset, end) != QUOTE:
                return PARSE_FAILED
            offset = offset + 1 if is_quoted else skip_spaces(text, offset, end, separator)
            if peek_byte(text, offset, end) != (NEWLINE if column == last_column else separator):
                return PARSE_FAILED
            offset += 1
        row += 1
    return row
