"""Raw ops on strings. TensorFlow's strings are bytes; here they are `str`, with surrogate escapes for invalid UTF-8."""

import base64
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, pairwise
from time import thread_time
from typing import Any

import numpy as np

from layerserve import graph as g
from layerserve.errors import InputError, LimitError, ShapeError
from layerserve.graph import Value
from layerserve.graph.ops.reductions import Axes
from layerserve.graph.value import get_scope_name
from layerserve.layers.framework_ops.definition import INTEGER_DTYPES, get_storage_dtype, graph_op, require_dtype
from layerserve.layers.framework_ops.dynamic import get_sample_lengths
from layerserve.layers.framework_ops.sparse import build_row_splits, build_sparse_tensor
from layerserve.layers.framework_ops.static import check_host_size
from layerserve.layers.preprocessing.byte_strings import encode_tokens, pack_tokens
from layerserve.layers.preprocessing.hashing import compute_buckets
from layerserve.spec import FLOAT_DTYPES, NUMPY_TYPES, Array, Config, DType

# Each op can multiply the length of its strings, so the bytes in the result of one are limited.
MAX_TEXT_BYTES = 2**27
MAX_NUMBER_WIDTH = 64
MAX_REGEX_INSTRUCTIONS = 20_000
# Each search of a replacement may scan the rest of the text, so their total CPU time needs a linear limit.
_REGEX_SECONDS = 0.5
_REGEX_SECONDS_PER_BYTE = 5e-5
_REPLACEMENT_CHARACTER = 0xFFFD


def _decode_bytes(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def build_string_array(items: Iterable[bytes]) -> Array:
    return np.array(list(map(_decode_bytes, items)), object)


def _check_text_size(size_bytes: int) -> None:
    if size_bytes > MAX_TEXT_BYTES:
        raise LimitError(f"expected a string op to give at most {MAX_TEXT_BYTES:,} bytes, got {size_bytes:,}")


def _map_strings(function: Callable[..., Any], x: Value, *operands: Value, dtype: DType = "string") -> Value:
    """Apply `function` to the bytes of each element of `x`, and to the corresponding elements of `operands`."""
    node_name = get_scope_name()
    require_dtype(["string"], x)
    require_dtype(INTEGER_DTYPES, *operands)

    def map_elements(*arrays: Array) -> Array:
        columns = [array.ravel().tolist() for array in np.broadcast_arrays(*arrays)]
        results = []
        size_bytes = 0
        for text, *arguments in zip(encode_tokens(columns[0]), *columns[1:], strict=True):
            try:
                results.append(function(text, *arguments))
            except ValueError as error:
                raise InputError(f'node "{node_name}": {error}, got {reprlib.repr(_decode_bytes(text))}') from None
            if dtype == "string":
                size_bytes += len(results[-1])
                _check_text_size(size_bytes)
        return (build_string_array(results) if dtype == "string" else np.array(results, dtype)).reshape(shape)

    shape = g.broadcast_shapes(x.shape, *(operand.shape for operand in operands))
    return g.host_callback(map_elements, [x, *(g.broadcast(y, shape) if y.rank else y for y in operands)], shape, dtype)


def _register_case_op(name: str, method: str) -> None:
    @graph_op(name)
    def convert_case(x: Value, encoding: str = "") -> Value:
        if encoding not in ("", "utf-8"):
            raise NotImplementedError(f"the encoding {encoding}")
        if encoding:
            return _map_strings(lambda text: getattr(text.decode(errors="replace"), method)().encode(), x)
        return _map_strings(getattr(bytes, method), x)


_register_case_op("StringLower", "lower")
_register_case_op("StringUpper", "upper")


@graph_op("StringStrip")
def strip(x: Value) -> Value:
    return _map_strings(bytes.strip, x)


def _select_units(text: bytes, unit: str) -> bytes | str:
    return text if unit == "BYTE" else _decode_bytes(text)


@graph_op("StringLength")
def get_length(x: Value, unit: str = "BYTE") -> Value:
    return _map_strings(lambda text: len(_select_units(text, unit)), x, dtype="int32")


@graph_op("Substr")
def get_substring(x: Value, position: Value, length: Value, unit: str = "BYTE") -> Value:
    def slice_text(text: bytes, position: int, length: int) -> bytes:
        units = _select_units(text, unit)
        if abs(position) > len(units):
            raise ValueError(f"expected a string that contains the position {position}")
        substring = units[position:][: None if length < 0 and unit == "BYTE" else max(length, 0)]
        return substring if isinstance(substring, bytes) else encode_tokens([substring])[0]

    return _map_strings(slice_text, x, position, length)


@lru_cache(maxsize=32)
def _compile_regex(pattern: str) -> Any:
    """Compile `pattern` with RE2, as TensorFlow does. A search takes linear time."""
    import re2

    options = re2.Options()
    options.log_errors = False
    options.max_mem = 2**21
    with suppress(re2.error):
        regex = re2.compile(encode_tokens([pattern])[0], options)
        if regex.programsize <= MAX_REGEX_INSTRUCTIONS:
            return regex
    raise ShapeError(
        f"expected a valid RE2 pattern of at most {MAX_REGEX_INSTRUCTIONS:,} instructions, got {reprlib.repr(pattern)}"
    )


@graph_op("StaticRegexFullMatch RegexFullMatch")
def match_regex(x: Value, pattern: str) -> Value:
    regex = _compile_regex(pattern)
    return _map_strings(lambda text: regex.fullmatch(text) is not None, x, dtype="bool")


@graph_op("StaticRegexReplace RegexReplace")
def replace_regex(x: Value, pattern: str, rewrite: str, replace_global: bool = True) -> Value:
    regex = _compile_regex(pattern)
    # Literal text at the even indices, and the character after a backslash at the odd ones.
    parts = re.split(rb"(?s)\\(.?)", encode_tokens([rewrite])[0])
    if any(part != b"\\" and not (part.isdigit() and int(part) <= regex.groups) for part in parts[1::2]):
        raise ShapeError(f"expected a rewrite that refers only to the pattern's groups, got {reprlib.repr(rewrite)}")
    template = [int(part) if index % 2 and part.isdigit() else part for index, part in enumerate(parts) if part]

    def replace_matches(text: bytes) -> bytes:
        result = bytearray()
        start = 0
        previous_end = -1
        deadline = thread_time() + _REGEX_SECONDS + _REGEX_SECONDS_PER_BYTE * len(text)
        while start <= len(text) and (match := regex.search(text, start)):
            if thread_time() > deadline:
                raise LimitError(f"the pattern {reprlib.repr(pattern)} is too slow on a text of {len(text):,} bytes")
            match_start, end = match.span()
            if match_start == end == previous_end:  # RE2 skips a character instead of matching nothing after a match
                end += len(encode_tokens(_decode_bytes(text[end : end + 4])[:1] or " ")[0])
                result += text[start:end]
            else:
                result += text[start:match_start]
                for part in template:
                    result += (match.group(part) or b"") if isinstance(part, int) else part
                    _check_text_size(len(result))
                previous_end = end
            start = end
            if not replace_global:
                break
        return bytes(result + text[start:])

    return _map_strings(replace_matches, x)


@graph_op("ReduceJoin")
def reduce_join(x: Value, axis: Axes, keepdims: bool = False, separator: str = "") -> Value:
    """Join the strings along `axis`. With several axes, the first one varies fastest."""
    require_dtype(["string"], x)
    axes = g.normalize_axes(axis, x.rank)
    kept_axes = [index for index in range(x.rank) if index not in axes]
    shape = [x.shape[index] for index in kept_axes]
    part_count = math.prod(x.shape[index] for index in axes)

    def join_rows(parts: Array) -> Array:
        _check_text_size(sum(map(len, parts.flat)) + parts.size * len(separator))
        rows = parts.reshape(math.prod(shape), part_count).tolist()
        # The bytes are joined, because two invalid sequences can form a character.
        joined = map(encode_tokens([separator])[0].join, map(encode_tokens, rows))
        return build_string_array(joined).reshape(shape)

    y = g.host_callback(join_rows, [g.transpose(x, [*kept_axes, *axes[::-1]])], shape, "string")
    return g.expand_dims(y, axes) if keepdims else y


@graph_op("StringJoin")
def join(*parts: Value, separator: str = "") -> Value:
    shape = g.broadcast_shapes(*(part.shape for part in parts))
    return reduce_join(g.stack([g.broadcast(part, shape) for part in parts], -1), -1, separator=separator)


@graph_op("Add AddV2")
def add(x: Value, y: Value) -> Value:
    return join(x, y) if x.dtype == "string" else x + y


@graph_op("AsString")
def format_numbers(
    x: Value, precision: int = -1, scientific: bool = False, shortest: bool = False, width: int = -1, fill: str = ""
) -> Value:
    if max(precision, width) > MAX_NUMBER_WIDTH or fill not in ("", " ", "+", "-", "0", "#"):
        raise NotImplementedError(f"width={width} with precision={precision} and fill={reprlib.repr(fill)}")
    conversion = {"bool": "s", "string": "s", "int32": "d", "int64": "d"}.get(x.dtype)
    conversion = conversion or ("g" if shortest else "e" if scientific else "f")
    template = f"%{fill}{width if width > 0 else ''}{f'.{precision}' if precision >= 0 else ''}{conversion}"

    def format_elements(array: Array) -> Array:
        items = np.where(array, "true", "false") if array.dtype == bool else array
        return np.array([template % item for item in items.ravel().tolist()], object).reshape(array.shape)

    return g.host_callback(format_elements, [x], x.shape, "string")


@graph_op("StringToNumber")
def parse_numbers(x: Value, out_type: str = "float32") -> Value:
    dtype = get_storage_dtype(out_type)

    def parse_number(text: bytes) -> Any:
        try:
            if b"_" not in text:  # Python's digit separator
                with np.errstate(over="ignore"):
                    return np.array(float(text) if dtype in FLOAT_DTYPES else int(text), NUMPY_TYPES[dtype])
        except (ValueError, OverflowError):
            pass
        raise ValueError(f"expected a number of type {out_type}")

    return _map_strings(parse_number, x, dtype=dtype)


@graph_op("DecodeBase64")
def decode_base64(x: Value) -> Value:
    def decode_text(text: bytes) -> bytes:
        if not re.fullmatch(rb"[\w-]*={0,2}", text) or len(text.rstrip(b"=")) % 4 == 1:
            raise ValueError("expected URL-safe base64")
        return base64.urlsafe_b64decode(text + b"==")

    return _map_strings(decode_text, x)


@graph_op("EncodeBase64")
def encode_base64(x: Value, pad: bool = False) -> Value:
    return _map_strings(lambda text: base64.urlsafe_b64encode(text).rstrip(b"" if pad else b"="), x)


@graph_op("StringToHashBucketFast StringToHashBucketStrong")
def hash_strings(x: Value, num_buckets: int, key: Sequence[int] = ()) -> Value:
    if num_buckets < 1 or len(key) not in (0, 2):
        raise ShapeError(f"expected a positive num_buckets and a key of 2 integers, got {num_buckets} and {key}")
    hash_key = np.array([word % 2**64 for word in key], np.uint64)

    def hash_elements(texts: Array) -> Array:
        return compute_buckets(pack_tokens(texts), hash_key, num_buckets).reshape(texts.shape)

    return g.host_callback(hash_elements, [x], x.shape, "int64")


def _sample_texts(index: int, operands: list[Array], attributes: Config) -> list[Array]:
    """Return texts that have the sample's number of tokens, with the separator that is the second operand if any."""
    texts, *separators = operands
    separator = (separators[0].item() if separators else "") or " "
    rows = [separator.join("1" * length) for length in get_sample_lengths(index, texts.size)]
    return [np.array(rows, object).reshape(texts.shape), *separators]


def _build_token_tensor(texts: Array, split_text: Callable[[bytes], list[bytes]]) -> list[Array]:
    if texts.ndim != 1:
        raise ShapeError(f"expected a vector of strings, got shape {list(texts.shape)}")
    rows = list(map(split_text, encode_tokens(texts.tolist())))
    check_host_size([sum(map(len, rows)), 2])
    return build_sparse_tensor(list(map(len, rows)), build_string_array(chain.from_iterable(rows)))


@graph_op("StringSplitV2", _sample_texts)
def split_at_separator(texts: Array, separator: str, maxsplit: int = -1) -> list[Array]:
    """Split at each `separator`, or at runs of whitespace if it is empty."""
    (separator_bytes,) = encode_tokens([separator])

    def split_text(text: bytes) -> list[bytes]:
        tokens = text.split(separator_bytes or None, maxsplit) if maxsplit else [text]
        return [*tokens, b""] if not separator and len(tokens) == maxsplit else tokens

    return _build_token_tensor(texts, split_text)


@graph_op("StringSplit", _sample_texts)
def split_at_delimiters(texts: Array, delimiters: str, skip_empty: bool = True) -> list[Array]:
    """Split at each of the bytes in `delimiters`, or into single bytes if there are none."""
    (delimiter_bytes,) = encode_tokens([delimiters])
    table = bytes.maketrans(delimiter_bytes, delimiter_bytes[:1] * len(delimiter_bytes))

    def split_text(text: bytes) -> list[bytes]:
        if not delimiters or not text:
            return [bytes([byte]) for byte in text]
        return [token for token in text.translate(table).split(delimiter_bytes[:1]) if token or not skip_empty]

    return _build_token_tensor(texts, split_text)


def _check_unicode_options(encoding: str, errors: str, replacement_char: int) -> None:
    if encoding.upper().replace("-", "") != "UTF8":
        raise NotImplementedError(f"the encoding {encoding}")
    if errors == "replace" and replacement_char != _REPLACEMENT_CHARACTER:
        raise NotImplementedError(f"replacement_char={replacement_char}")


@graph_op("UnicodeDecode", _sample_texts, Tsplits="dtype")
def decode_unicode(
    texts: Array,
    input_encoding: str,
    errors: str = "replace",
    replacement_char: int = _REPLACEMENT_CHARACTER,
    dtype: str = "int64",
) -> list[Array]:
    _check_unicode_options(input_encoding, errors, replacement_char)
    try:
        rows = [text.decode(errors=errors) for text in encode_tokens(texts.ravel().tolist())]
    except UnicodeDecodeError as error:
        raise ShapeError(f"expected UTF-8 text, got {reprlib.repr(error.object)}") from None
    return [build_row_splits(list(map(len, rows)), dtype), np.frombuffer("".join(rows).encode("utf-32-le"), "<i4")]


@graph_op("UnicodeEncode")
def encode_unicode(
    codes: Array,
    splits: Array,
    output_encoding: str,
    errors: str = "replace",
    replacement_char: int = _REPLACEMENT_CHARACTER,
) -> Array:
    _check_unicode_options(output_encoding, errors, replacement_char)
    rows = [codes[start:stop].astype("<i4").tobytes() for start, stop in _iter_row_ranges(splits)]
    return np.array([row.decode("utf-32-le", errors) for row in rows], object)


def _iter_row_ranges(splits: Array) -> Iterable[tuple[int, int]]:
    if (np.diff(splits, prepend=0) < 0).any():
        raise ShapeError(f"expected ascending row splits, got {reprlib.repr(splits.tolist())}")
    return pairwise(splits.tolist())


@graph_op("StringNGrams")
def build_ngrams(
    tokens: Array,
    splits: Array,
    separator: str,
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
    ngram_widths: Sequence[int] = (),
) -> list[Array]:
    """Return the n-grams of each row, and their row splits. A negative `pad_width` pads to the full width."""
    if min(ngram_widths, default=1) < 1:
        raise ShapeError(f"expected positive ngram_widths, got {reprlib.repr(ngram_widths)}")
    max_pad_width = max(ngram_widths, default=0) if pad_width < 0 else pad_width
    padding_count = 2 * max_pad_width * len(splits)
    token_bytes = sum(map(len, tokens.flat)) + padding_count * max(len(left_pad), len(right_pad))
    _check_text_size((token_bytes + (len(separator) + 1) * (tokens.size + padding_count)) * (sum(ngram_widths) + 1))

    def join_ngrams(row: list[str], width: int) -> list[str]:
        count = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        padded = [left_pad] * count + row + [right_pad] * count
        return [separator.join(padded[start : start + width]) for start in range(len(padded) - width + 1)]

    rows = []
    for start, stop in _iter_row_ranges(splits):
        row = tokens[start:stop].tolist()
        ngrams = [ngram for width in ngram_widths for ngram in join_ngrams(row, width)] if tokens.size else []
        if preserve_short_sequences and row and not ngrams:
            ngrams = join_ngrams(row, len(row) + 2 * pad_width)
        rows.append(ngrams)
    return [
        np.array(list(chain.from_iterable(rows)), object),
        build_row_splits(list(map(len, rows)), splits.dtype.name),
    ]
