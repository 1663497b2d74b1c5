"""Standardizing and splitting byte strings, which have the layout of `hashing.py`. Python calls these functions."""

from typing import Any

from layerserve.jit.compiler import define_entry_point
from layerserve.jit.parsing import get_byte_pointer
from layerserve.kernels.hashing import STRINGS_SIGNATURE

_SPACE = ord(" ")


def _split_tokens(
    data: Any,
    starts: Any,
    ends: Any,
    byte_table: Any,
    max_token_count: int,
    out_data: Any,
    token_offsets: Any,
    token_counts: Any,
) -> int:
    """Write up to `max_token_count` tokens of each row to `out_data`, each followed by a space. Return their number.

    `token_offsets` receives the start of each token, and then the end of the output. `token_counts` has one item per
    row, and the rows have equally many strings.

    `byte_table` has three rows of 256: each byte's replacement, whether that is kept, and whether the byte ends the
    preceding token. If any byte does, there are no empty tokens; otherwise each string is one token.
    """
    source = get_byte_pointer(data)
    table = get_byte_pointer(byte_table)
    out = get_byte_pointer(out_data)
    keeps_empty_tokens = not table[512 + _SPACE]
    strings_per_row = len(starts) // max(len(token_counts), 1)
    total_count = size = token_start = 0
    token_offsets[0] = 0
    for row in range(len(token_counts)):
        first_token_index = total_count
        for index in range(row * strings_per_row, (row + 1) * strings_per_row):
            offset = starts[index]
            end = ends[index]
            while total_count - first_token_index < max_token_count:
                while offset < end and not (table[512 + source[offset]] and size > token_start):
                    out[size] = table[source[offset]]
                    size += table[256 + source[offset]]
                    offset += 1
                if size > token_start or keeps_empty_tokens:
                    out[size] = _SPACE
                    size = token_start = size + 1
                    total_count += 1
                    token_offsets[total_count] = size
                if offset == end:
                    break
        token_counts[row] = total_count - first_token_index
    return total_count


def _list_ngrams(token_offsets: Any, counts: Any, widths: Any, max_count: int, starts: Any, ends: Any) -> int:
    """Write the bounds of up to `max_count` n-grams of each row, ordered by `widths`. Return their number.

    `token_offsets` and `counts` are the results of `_split_tokens`. The n-gram counts replace `counts`.
    """
    total_count = first_token_index = 0
    for row in range(len(counts)):
        row_count = 0
        for width_index in range(len(widths)):
            width = widths[width_index]
            for index in range(min(counts[row] - width + 1, max_count - row_count)):
                starts[total_count] = token_offsets[first_token_index + index]
                ends[total_count] = token_offsets[first_token_index + index + width] - 1
                total_count += 1
                row_count += 1
        first_token_index += counts[row]
        counts[row] = row_count
    return total_count


get_token_splitter = define_entry_point(
    _split_tokens, f"int64({STRINGS_SIGNATURE}, uint8[::1], int64, uint8[::1], int64[::1], int64[::1])", nogil=False
)
get_ngram_lister = define_entry_point(
    _list_ngrams, "int64(int64[::1], int64[::1], int64[::1], int64, int64[::1], int64[::1])", nogil=False
)
