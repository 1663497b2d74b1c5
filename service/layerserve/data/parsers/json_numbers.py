"""Compiled parsers that read rectangular JSON lists of numbers into arrays, without creating Python objects.

These functions report no errors. The caller passes any other text to a JSON library, which does.

Each text is a `bytes` object, which CPython terminates with a zero byte. No token contains that byte, so a scan needs
no other bounds check. Arithmetic on booleans avoids unpredictable branches, and `np.uint64` avoids numba's check for
negative indices or tests a range with one comparison.
"""

from fractions import Fraction
from typing import Any

import numpy as np

from layerserve.jit.compiler import define_entry_point, jit_dispatcher, jit_force_inline
from layerserve.jit.parsing import (
    DIGIT_RUN_BYTES,
    define_stack_allocator,
    fused_multiply_add,
    get_byte_pointer,
    read_digit_run,
)
from layerserve.spec import Array

MAX_RANK = 12
MIN_EXTRACTED_SIZE = 16  # a shorter list is cheaper as Python objects than as an array
SPAN_FIELD_COUNT = 3 + MAX_RANK  # start, end, rank, then the shape
PARSE_FAILED = -1

OPEN_BRACKET, CLOSE_BRACKET, COMMA, QUOTE, BACKSLASH, OPEN_BRACE, CLOSE_BRACE = b'[],"\\{}'
MINUS, PLUS, POINT, ZERO, LETTER_E, LETTER_I, LETTER_N, SPACE = b"-+.0eIN "
LOWER_CASE_BIT = 0x20
WHITESPACE_MASK = sum(1 << byte for byte in b" \t\n\r")

NAN_TOKEN = np.frombuffer(b"NaN", np.uint8)
INFINITY_TOKEN = np.frombuffer(b"Infinity", np.uint8)
COLON_TOKEN = np.frombuffer(b":", np.uint8)
COMMA_TOKEN = np.frombuffer(b",", np.uint8)
INSTANCES_KEY = np.frombuffer(b'"instances"', np.uint8)
INPUTS_KEY = np.frombuffer(b'"inputs"', np.uint8)
SIGNATURE_KEY = np.frombuffer(b'"signature_name"', np.uint8)
DEFAULT_SIGNATURE = np.frombuffer(b'"serving_default"', np.uint8)

# Each power of ten is stored as a sum of two doubles, so that a product with it is accurate to the last bit.
MAX_EXPONENT = 280
_EXACT_POWERS = [Fraction(10) ** exponent for exponent in range(-MAX_EXPONENT, MAX_EXPONENT + 1)]
POWERS_OF_TEN = np.array([(float(power), float(power - Fraction(float(power)))) for power in _EXACT_POWERS])
MANTISSA_LIMIT = 9 * 10**17  # appending a digit to a mantissa this large could overflow int64
SIGNS = np.array([1.0, -1.0])  # a lookup table, because a branch on the sign is unpredictable

allocate_sizes = define_stack_allocator(2 * MAX_RANK)  # for the `sizes` parameter of read_tensor


@jit_force_inline
def peek_byte(text: Any, offset: int, end: int) -> Any:
    return np.int64(text[offset]) if offset < end else 0


@jit_force_inline
def is_digit(text: Any, offset: int, end: int) -> Any:
    return np.uint64(peek_byte(text, offset, end) - ZERO) < np.uint64(10)


@jit_force_inline
def skip_whitespace(text: Any, offset: int) -> int:
    while text[offset] <= SPACE and (WHITESPACE_MASK >> text[offset]) & 1:
        offset += 1
    return offset


@jit_force_inline
def has_token(text: Any, offset: int, token: Array) -> bool:
    matched_count = 0
    while matched_count < len(token) and text[offset + matched_count] == token[matched_count]:
        matched_count += 1
    return matched_count == len(token)


@jit_force_inline
def read_fraction(text: Any, offset: int, end: int, mantissa: int) -> tuple[int, float, int, int]:
    """Append the digits at `offset` to `mantissa`.

    Return the new mantissa, its fractional remainder, its decimal exponent and the offset after the digits.
    """
    if offset + DIGIT_RUN_BYTES <= end and mantissa < MANTISSA_LIMIT // 10**15:
        # The digit count varies from number to number, so a loop over the digits would mispredict.
        digit_count, first, second, third = read_digit_run(text, offset)
        if digit_count <= 24:
            return (mantissa * 10**8 + first) * 10**8 + second, third * 1e-8, -16, offset + digit_count
    exponent = 0
    while is_digit(text, offset, end):
        if mantissa < MANTISSA_LIMIT:
            mantissa = mantissa * 10 + text[offset] - ZERO
            exponent -= 1
        offset += 1
    return mantissa, 0.0, exponent, offset


@jit_force_inline
def read_exponent(text: Any, offset: int, end: int) -> tuple[int, int]:
    """Return the signed integer at `offset`, and the offset after it or PARSE_FAILED."""
    sign = text[offset]
    offset += (sign == MINUS) | (sign == PLUS)
    start = offset
    exponent = 0
    while is_digit(text, offset, end) and exponent <= MAX_EXPONENT:
        exponent = exponent * 10 + text[offset] - ZERO
        offset += 1
    return -exponent if sign == MINUS else exponent, offset if offset > start else PARSE_FAILED


@jit_force_inline
def read_number(text: Any, offset: int, end: int) -> tuple[float, int]:
    """Return the number at `offset`, and the offset after it or PARSE_FAILED.

    Parsing also fails for an integer that a double cannot represent exactly, such as a 64-bit id.
    """
    is_negative = text[offset] == MINUS
    offset += is_negative
    sign = SIGNS[np.uint64(is_negative)]
    mantissa = text[offset] - ZERO
    if np.uint64(mantissa) > np.uint64(9):
        if has_token(text, offset, INFINITY_TOKEN):
            return sign * np.inf, offset + len(INFINITY_TOKEN)
        next_offset = (
            offset + len(NAN_TOKEN) if has_token(text, offset, NAN_TOKEN) and not is_negative else PARSE_FAILED
        )
        return np.nan, next_offset
    offset += 1
    while np.uint64(text[offset] - ZERO) <= np.uint64(9):
        if mantissa == 0 or mantissa >= MANTISSA_LIMIT:
            return 0.0, PARSE_FAILED
        mantissa = mantissa * 10 + text[offset] - ZERO
        offset += 1

    exponent = 0
    remainder = 0.0
    if text[offset] == POINT:
        fraction_start = offset + 1
        mantissa, remainder, exponent, offset = read_fraction(text, fraction_start, end, mantissa)
        if offset == fraction_start:
            return 0.0, PARSE_FAILED
    elif mantissa >= 2**53:
        return 0.0, PARSE_FAILED
    if text[offset] | LOWER_CASE_BIT == LETTER_E:
        explicit_exponent, offset = read_exponent(text, offset + 1, end)
        exponent += explicit_exponent
    if np.uint64(exponent + MAX_EXPONENT) > np.uint64(2 * MAX_EXPONENT):
        return 0.0, PARSE_FAILED

    high = np.float64(mantissa)
    low = np.float64(mantissa - np.int64(high)) + remainder
    index = np.uint64(exponent + MAX_EXPONENT)
    correction = high * POWERS_OF_TEN[index, 1] + low * POWERS_OF_TEN[index, 0]
    return sign * fused_multiply_add(high, POWERS_OF_TEN[index, 0], correction), offset


@jit_force_inline
def read_tensor(text: Any, offset: int, end: int, sizes: Any, out: Array, out_index: int) -> tuple[int, int, int]:
    """Parse the list at `offset` into `out[out_index:]`, which must have capacity for all its numbers.

    Return the rank or PARSE_FAILED, the index after the last number written, and the offset where parsing stopped.
    The first half of `sizes` receives the shape. The second half counts the items of each open list.
    """
    rank = 0
    while text[offset] == OPEN_BRACKET and rank < MAX_RANK:
        sizes[rank] = sizes[MAX_RANK + rank] = 0
        rank += 1
        offset = skip_whitespace(text, offset + 1)
    while rank:
        row_start = out_index
        while True:
            number, next_offset = read_number(text, offset, end)
            if next_offset == PARSE_FAILED:
                return PARSE_FAILED, out_index, offset
            out[np.uint64(out_index)] = number
            out_index += 1
            offset = next_offset if text[next_offset] == COMMA else skip_whitespace(text, next_offset)
            if text[offset] != COMMA:
                break
            offset = skip_whitespace(text, offset + 1)

        axis = rank - 1
        item_count = out_index - row_start
        while True:
            if text[offset] != CLOSE_BRACKET or (sizes[axis] and sizes[axis] != item_count):
                return PARSE_FAILED, out_index, offset
            sizes[axis] = item_count
            if axis == 0:
                return rank, out_index, offset + 1
            axis -= 1
            offset = skip_whitespace(text, offset + 1)
            item_count = sizes[MAX_RANK + axis] + 1
            if text[offset] == COMMA:
                sizes[MAX_RANK + axis] = item_count
                offset = skip_whitespace(text, offset + 1)
                break
            sizes[MAX_RANK + axis] = 0

        for _ in range(axis + 1, rank):
            if text[offset] != OPEN_BRACKET:
                return PARSE_FAILED, out_index, offset
            offset = skip_whitespace(text, offset + 1)
    return PARSE_FAILED, out_index, offset


@jit_force_inline
def skip_token(text: Any, offset: int, end: int, token: Array) -> int:
    """Return the offset of the next token if `token` is at `offset`. Otherwise return `end`, where nothing matches."""
    return skip_whitespace(text, offset + len(token)) if has_token(text, offset, token) else end


def _read_request(row_shape: Array, body: bytes, out: Array, out_index: int) -> int:
    """Parse `{"instances": [row, ...]}` into `out[out_index:]`, which must have capacity for all its numbers.

    Return the row count, negated if the key is "inputs". Return 0 for any other body or row shape.
    """
    text = get_byte_pointer(body)
    end = len(body)
    sizes = allocate_sizes()
    offset = skip_whitespace(text, 0)
    if text[offset] != OPEN_BRACE:
        return 0
    offset = skip_whitespace(text, offset + 1)
    if has_token(text, offset, SIGNATURE_KEY):
        offset = skip_token(text, skip_token(text, offset, end, SIGNATURE_KEY), end, COLON_TOKEN)
        offset = skip_token(text, skip_token(text, offset, end, DEFAULT_SIGNATURE), end, COMMA_TOKEN)
    is_columnar = has_token(text, offset, INPUTS_KEY)
    offset = skip_token(text, offset, end, INPUTS_KEY) if is_columnar else skip_token(text, offset, end, INSTANCES_KEY)
    rank, _, offset = read_tensor(text, skip_token(text, offset, end, COLON_TOKEN), end, sizes, out, out_index)
    offset = skip_whitespace(text, offset)
    if rank != len(row_shape) + 1 or text[offset] != CLOSE_BRACE or skip_whitespace(text, offset + 1) != end:
        return 0
    for axis in range(1, rank):
        if sizes[axis] != row_shape[axis - 1]:
            return 0
    return int(-sizes[0] if is_columnar else sizes[0])


get_request_parser = define_entry_point(
    _read_request, "int64(int64[::1], Bytes(uint8, 1, 'C'), float32[::1], int64)", nogil=True
)


@jit_force_inline
def copy_string(text: Any, offset: int, end: int, out: Array, out_index: int) -> int:
    """Copy the string literal at `offset`, with its quotes, to `out[out_index:]`, and return its length in bytes.

    An unterminated string extends to `end`.
    """
    out[np.uint64(out_index)] = QUOTE
    length = 1
    while offset + length < end:
        byte = text[offset + length]
        out[np.uint64(out_index + length)] = byte
        length += 1
        if byte == QUOTE:
            break
        if byte == BACKSLASH and offset + length < end:
            out[np.uint64(out_index + length)] = text[offset + length]
            length += 1
    return length


@jit_dispatcher
def extract_tensors(body: bytes, numbers: Array, spans: Array, residual: Array) -> tuple[int, int, int, int]:
    """Parse each long list of numbers in `body` into `numbers`, and copy `body` to `residual` with NaN for each list.

    Every bare NaN or Infinity in `residual` gets a row in `spans` [n, SPAN_FIELD_COUNT]: its start and end in
    `numbers`, its rank (0 if it was a literal in `body`) and its shape. Return the span count, which may exceed
    `len(spans)`, and the length, nesting depth and value count of the residual text.
    """
    text = get_byte_pointer(body)
    end = len(body)
    sizes = allocate_sizes()
    offset = next_offset = 0
    residual_length = number_count = span_count = value_count = 0
    depth = max_depth = 0
    scanned_offset = wasted_bytes = 0
    while offset < end:
        byte = text[offset]
        if byte == QUOTE:
            string_length = copy_string(text, offset, end, residual, residual_length)
            residual_length += string_length
            offset += string_length
            continue
        rank = PARSE_FAILED
        span_end = number_count
        if byte == LETTER_I or (byte == LETTER_N and text[offset + 1] == NAN_TOKEN[1]):
            rank = 0
        elif byte == OPEN_BRACKET and (offset >= scanned_offset or wasted_bytes < 2 * end):
            # The rows of a ragged list are parsed again one by one. The limit on `wasted_bytes` keeps the time linear.
            rank, span_end, next_offset = read_tensor(text, offset, end, sizes, numbers, number_count)
            if rank == PARSE_FAILED or span_end - number_count < MIN_EXTRACTED_SIZE:
                rank = PARSE_FAILED
                scanned_offset = max(scanned_offset, next_offset)
                wasted_bytes = wasted_bytes + next_offset - offset

        if rank != PARSE_FAILED:
            if span_count < len(spans):
                spans[span_count, 0] = number_count
                spans[span_count, 1] = span_end
                spans[span_count, 2] = rank
                for axis in range(rank):
                    spans[span_count, 3 + axis] = sizes[axis]
            span_count += 1
            number_count = span_end
        if rank > 0:
            residual[residual_length] = LETTER_N
            residual[residual_length + 1] = NAN_TOKEN[1]
            residual[residual_length + 2] = LETTER_N
            residual_length += len(NAN_TOKEN)
            offset = next_offset
            continue
        residual[residual_length] = byte
        residual_length += 1
        offset += 1
        is_opening = (byte == OPEN_BRACKET) | (byte == OPEN_BRACE)
        depth += np.int64(is_opening) - ((byte == CLOSE_BRACKET) | (byte == CLOSE_BRACE))
        max_depth = max(max_depth, depth)
        value_count += is_opening or byte == COMMA
    return span_count, residual_length, max_depth, value_count
