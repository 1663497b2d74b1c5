"""Conversion between JSON and typed arrays.

As in TensorFlow Serving, NaN and Infinity are bare literals, and bytes are objects of the form {"b64": ...}. An
`error_context` parameter is the prefix of any error message, such as 'input "image"'.
"""

import base64
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import orjson

from layerserve.data.parsers import json_numbers
from layerserve.errors import InputError, LimitError
from layerserve.spec import FLOAT_DTYPES, NUMPY_TYPES, Array, DType, TensorSpec
from layerserve.utils.formatting import format_value
from layerserve.utils.working_memory import require_working_bytes

MAX_DEPTH = 100
EXACT_INTEGER_LIMIT = 2**53  # a float64 of this magnitude or more can be the rounded value of another integer
MAX_OBJECT_COUNT = 4_000_000  # values outside long, rectangular lists of numbers: each becomes a Python object
SMALL_BODY_BYTES = 1024  # below this, the compiled parser's fixed cost exceeds the cost of Python objects
MAX_REPARSED_BYTES = 4 << 20  # an invalid body below this size is parsed again to locate the error
COMMA_SCAN_BYTES = 16 << 20
PARSED_NUMBER_BYTES = 12  # a float64, and its cast to float32
PARSED_OBJECT_BYTES = 80  # a Python object, and the references to it
SERIALIZED_NUMBER_BYTES = 26  # two copies of its text
MAX_UNCHUNKED_SIZE = 100_000  # a few milliseconds' worth of numbers, for which orjson holds the GIL
SERIALIZE_CHUNK_SIZE = 8192  # for a larger array: the event loop may wait for one chunk at each of its events
JSON_LIST_TYPES = frozenset([list, np.ndarray])  # in a result of `parse_json`
# Serialization needs the GIL, so threads gain nothing by overlapping, and the event loop would wait for each of them.
bulk_text_lock = threading.RLock()
_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")

# These hooks do not change the result. Each call into Python lets the interpreter release the GIL.
_GIL_RELEASING_HOOKS: dict[str, Any] = {
    "object_hook": lambda fields: fields,
    "parse_float": lambda text: float(text),
    "parse_int": lambda text: int(text),
}

# Decodes files that were sent as {"b64": ...}, such as images, to a numeric input with one example per file.
FileDecoder: TypeAlias = Callable[[list[bytes], TensorSpec], Array]


class _ElementRule(NamedTuple):
    """The Python types that are valid for the elements of a dtype, and their description in error messages."""

    valid_types: set[type]
    description: str


_ELEMENT_RULES: dict[DType, _ElementRule] = {
    "float32": _ElementRule({int, float}, "a number"),
    "float64": _ElementRule({int, float}, "a number"),
    "int32": _ElementRule({int, float}, "an integer"),
    "int64": _ElementRule({int, float}, "an integer"),
    "bool": _ElementRule({bool, int, float}, "true or false"),
    "string": _ElementRule({str, dict}, "a string"),
}


def parse_json(body: bytes) -> Any:
    """Parse `body`. A long, rectangular list of numbers may be returned as a float64 array.

    `convert_arrays_to_lists` converts such arrays back. Raises InputError for invalid JSON or nesting beyond
    MAX_DEPTH, and LimitError for more than MAX_OBJECT_COUNT other values.
    """
    if len(body) < SMALL_BODY_BYTES and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError:
            pass  # orjson rejects NaN and UTF-16, which are valid here
    max_number_count = _compute_max_number_count(body)
    require_working_bytes(PARSED_NUMBER_BYTES * max_number_count + len(body), "parsing the JSON")
    numbers = np.empty(max_number_count)
    residual = np.empty(len(body), np.uint8)
    spans = np.empty((min(len(body) // 256, 65536) + 8, json_numbers.SPAN_FIELD_COUNT), np.int64)
    span_count, residual_length, depth, value_count = json_numbers.extract_tensors(body, numbers, spans, residual)
    if depth > MAX_DEPTH:
        raise InputError(f"JSON nesting depth of {depth} exceeds the limit of {MAX_DEPTH}")
    if value_count > MAX_OBJECT_COUNT:
        raise LimitError(
            f"JSON with {value_count:,} values outside rectangular lists of numbers exceeds the limit of "
            f"{MAX_OBJECT_COUNT:,}; check that no list is ragged, or send fewer rows, NDJSON or npy"
        )
    # The remaining text is copied, decoded, and split into strings.
    require_working_bytes(PARSED_OBJECT_BYTES * value_count + 3 * residual_length, "the parsed JSON")
    if residual_length == len(body):
        return _parse_text(body)
    if span_count > len(spans):
        spans = np.empty((span_count, json_numbers.SPAN_FIELD_COUNT), np.int64)
        json_numbers.extract_tensors(body, numbers, spans, residual)
    remaining_spans = iter(spans)

    def resolve_constant(literal: str) -> Any:
        start, end, rank, *sizes = next(remaining_spans).tolist()
        return numbers[start:end].reshape(sizes[:rank]) if rank else float(literal)

    try:
        return _parse_text(residual[:residual_length].tobytes(), resolve_constant)
    except InputError:
        if len(body) < MAX_REPARSED_BYTES:
            _parse_text(body)  # raises the same error, with its line and column
        raise


def _compute_max_number_count(body: bytes) -> int:
    """Return an upper bound on the count of numbers that the compiled parser writes for `body`.

    Unwritten capacity uses only address space, so counting commas for a tighter bound pays only for a large body.
    """
    if len(body) <= COMMA_SCAN_BYTES:
        return len(body) // 2 + 1
    text = np.frombuffer(body, np.uint8)
    chunks = (text[start : start + COMMA_SCAN_BYTES] for start in range(0, len(text), COMMA_SCAN_BYTES))
    comma_count = sum(int(np.count_nonzero(chunk == ord(","))) for chunk in chunks)
    # Each list has one more number than it has commas.
    return comma_count + comma_count // (json_numbers.MIN_EXTRACTED_SIZE - 1) + 2


def _parse_text(text: bytes, resolve_constant: Callable[[str], Any] | None = None) -> Any:
    """Parse with the json module. `resolve_constant` is set if `text` has NaN placeholders for extracted lists."""
    hooks = _GIL_RELEASING_HOOKS if len(text) > 1 << 20 else {}
    try:
        return json.loads(text, parse_constant=resolve_constant, **hooks)
    except json.JSONDecodeError as error:
        snippet = error.doc[max(0, error.pos - 20) : error.pos + 20]
        if resolve_constant:
            location = ""  # the placeholders shift lines and columns
            snippet = snippet.replace("NaN", "[...]")
        else:
            location = f" at line {error.lineno}, column {error.colno}"
        raise InputError(f"invalid JSON{location}: {error.msg.removesuffix(' at')}, near {snippet!a}") from None
    except (ValueError, RecursionError, StopIteration):
        raise InputError("invalid JSON: the text is not UTF-8, or a number has too many digits") from None


def convert_arrays_to_lists(value: Any) -> Any:
    """Replace the arrays in a result of `parse_json` with lists, for fields that are not tensors."""
    if isinstance(value, np.ndarray):
        is_integral = (np.abs(value) < EXACT_INTEGER_LIMIT).all() and (value == np.rint(value)).all()
        return (value.astype(np.int64) if is_integral else value).tolist()
    if isinstance(value, dict):
        return {key: convert_arrays_to_lists(item) for key, item in value.items()}
    return [convert_arrays_to_lists(item) for item in value] if isinstance(value, list) else value


def decode_json_tensor(value: Any, dtype: DType, error_context: str, accepts_binary: bool = False) -> Array:
    """Convert a parsed JSON tensor to an array of `dtype`. Raises InputError with the index of an invalid element.

    With `accepts_binary`, the bytes of a {"b64": ...} object need not be UTF-8.
    """
    if isinstance(value, np.ndarray):
        return cast_array(value, dtype, error_context)
    shape: list[int] = []
    items = [value]
    while (item_types := set(map(type, items))) & JSON_LIST_TYPES:
        if item_types == {np.ndarray} and len({item.shape for item in items}) == 1:
            return cast_array(np.array(items).reshape(*shape, *items[0].shape), dtype, error_context)
        if item_types - JSON_LIST_TYPES or len(set(map(len, items))) > 1:
            raise _create_ragged_error(items, shape, error_context)
        if len(shape) == json_numbers.MAX_RANK:
            raise InputError(f"{error_context}: expected at most {json_numbers.MAX_RANK} axes, got more")
        shape.append(len(items[0]))
        items = _chain_lists(items, item_types)

    valid_types, expected = _ELEMENT_RULES[dtype]
    if item_types - valid_types:
        index = next(index for index, item in enumerate(items) if type(item) not in valid_types)
        raise InputError(
            f"{error_context}{_format_index(index, shape)}: expected {expected}, got {format_value(items[index])}"
        )
    if dtype == "string":
        if dict not in item_types and all(map(str.isascii, items)):
            return np.array(items, object).reshape(shape)
        texts = [
            decode_utf8(
                item if type(item) is str else decode_b64_object(item, error_context), error_context, accepts_binary
            )
            for item in items
        ]
        return np.array(texts, object).reshape(shape)
    try:
        is_integral = dtype not in FLOAT_DTYPES and float not in item_types
        if dtype == "int64" and not is_integral:
            # The floats are validated separately, because a float64 array of all items would round the integers.
            cast_array(
                np.reshape([item if type(item) is float else 0.0 for item in items], shape), dtype, error_context
            )
            is_integral = True
        return cast_array(np.array(items, np.int64 if is_integral else np.float64).reshape(shape), dtype, error_context)
    except OverflowError:
        raise InputError(f"{error_context}: a number is too large for {dtype}") from None


def concatenate_json_lists(lists: Sequence[Any]) -> Any:
    """Concatenate `lists`, which are of JSON_LIST_TYPES."""
    types = set(map(type, lists))
    return _chain_lists(lists, types) if list in types else np.concatenate(lists)


def _chain_lists(lists: Sequence[Any], types: set[type]) -> list[Any]:
    if np.ndarray in types:
        lists = [items if type(items) is list else items.tolist() for items in lists]
    return list(chain.from_iterable(lists))


def cast_array(array: Array, dtype: DType, error_context: str) -> Array:
    """Cast a numeric array to `dtype`. Rounding to a float is allowed; any other change of value raises InputError.

    For int64, a float whose magnitude is at least EXACT_INTEGER_LIMIT also raises InputError.
    """
    if array.dtype == NUMPY_TYPES[dtype]:
        return array
    expected = _ELEMENT_RULES[dtype].description
    if dtype == "string" or array.dtype.kind not in "biuf":
        if not array.size:
            raise InputError(f"{error_context}: expected {expected}, got an empty array of {array.dtype}")
        raise InputError(
            f"{error_context}{_format_index(0, array.shape)}: expected {expected}, got {format_value(array.item(0))}"
        )
    converted = _cast_without_warnings(array, NUMPY_TYPES[dtype])
    if dtype not in FLOAT_DTYPES and (is_changed := converted != array).any():
        index = int(is_changed.argmax())
        if dtype != "bool":
            expected += f" that fits {dtype}"
        raise InputError(
            f"{error_context}{_format_index(index, array.shape)}: expected {expected}, got {array.flat[index]}"
        )
    if dtype == "int64" and (index := find_inexact_integer(array)) >= 0:
        raise InputError(
            f"{error_context}{_format_index(index, array.shape)}: expected an integer, got the float "
            f"{array.flat[index]}, which may be rounded; send a value of 2^53 or more as an integer, "
            "without a decimal point or an exponent"
        )
    return converted


@np.errstate(over="ignore", invalid="ignore")  # as a decorator, it costs less than in a `with` statement
def _cast_without_warnings(array: Array, dtype: Any) -> Array:
    return array.astype(dtype)


def find_inexact_integer(array: Array) -> int:
    """Return the flat index of the first float in `array` with a magnitude of at least EXACT_INTEGER_LIMIT, or -1."""
    if array.dtype.kind != "f":
        return -1
    is_inexact = np.abs(array) >= np.float64(EXACT_INTEGER_LIMIT)
    return int(is_inexact.argmax()) if is_inexact.any() else -1


def _format_index(flat_index: int, shape: Sequence[int]) -> str:
    """Return " at [i][j]..." for `flat_index` in a tensor of `shape`, or "" for a scalar."""
    return " at " + "".join(f"[{index}]" for index in np.unravel_index(flat_index, shape)) if shape else ""


def _create_ragged_error(items: list[Any], shape: list[int], error_context: str) -> InputError:
    lengths = [len(item) if isinstance(item, list | np.ndarray) else None for item in items]
    mismatch_index = next(index for index, length in enumerate(lengths) if length != lengths[0])
    first, other = (f"{format_value(items[index])}{_format_index(index, shape)}" for index in (0, mismatch_index))
    return InputError(
        f"{error_context} is ragged: it has {first} but {other}; lists at the same depth must have the same length"
    )


def _is_b64_object(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def decode_b64_object(value: Any, error_context: str) -> bytes:
    """Return the bytes of a {"b64": ...} object. Raises InputError for any other value."""
    if not _is_b64_object(value):
        raise InputError(f'{error_context}: expected a string or {{"b64": ...}}, got {format_value(value)}')
    try:
        # The base64 command writes line breaks, and TensorFlow's encoder uses the URL-safe alphabet.
        text = "".join(value["b64"].split()).rstrip("=")
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except (ValueError, AttributeError):
        raise InputError(f'{error_context}: expected base64 text in "b64", got {format_value(value["b64"])}') from None


def decode_utf8(value: str | bytes, error_context: str, accepts_binary: bool = False) -> str:
    """Return `value` as valid Unicode text. A str is checked too, since a JSON escape can be an unpaired surrogate.

    With `accepts_binary`, bytes that are not UTF-8 become surrogate escapes.
    """
    if accepts_binary and isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    try:
        return (value.encode() if isinstance(value, str) else value).decode()
    except UnicodeError:
        raise InputError(f"{error_context}: expected UTF-8 text, got other bytes") from None


def _decode_named_tensor(value: Any, spec: TensorSpec, role: str, read_files: FileDecoder | None) -> Array:
    error_context = f'{role} "{spec.name}"'
    files = value if isinstance(value, list) else [value]
    if read_files and spec.dtype != "string" and files and _is_b64_object(files[0]):
        return read_files([decode_b64_object(file, error_context) for file in files], spec)
    return decode_json_tensor(value, spec.storage_dtype, error_context, spec.accepts_binary)


def check_tensor_names(
    tensors: Mapping[str, Any], specs: Sequence[TensorSpec], role: str, error_prefix: str, *, exact: bool
) -> None:
    """Raise InputError if `tensors` lacks a name of `specs` or, with `exact`, has any other name."""
    names = [spec.name for spec in specs]
    missing_names = [name for name in names if name not in tensors]
    unknown_names = [name for name in tensors if name not in names]
    if missing_names or (unknown_names and exact):
        errors = [f"unknown {role} {format_value(name)}" for name in unknown_names[:5]]
        errors += [f'missing {role} "{name}"' for name in missing_names]
        raise InputError(f"{error_prefix}{', '.join(errors)}; expected {json.dumps(names)}")


def decode_columnar_tensors(
    value: Any, specs: Sequence[TensorSpec], role: str = "input", read_files: FileDecoder | None = None
) -> list[Array]:
    """Decode a tensor or {name: tensor} to arrays in the order of `specs`. Shapes are not validated."""
    if isinstance(value, dict) and not _is_b64_object(value):
        check_tensor_names(value, specs, role, "", exact=False)
        return [_decode_named_tensor(value[spec.name], spec, role, read_files) for spec in specs]
    if len(specs) > 1:
        names = json.dumps([spec.name for spec in specs])
        raise InputError(f"expected an object with a tensor for each {role} of {names}, got {format_value(value)}")
    return [_decode_named_tensor(value, specs[0], role, read_files)]


def decode_row_tensors(
    rows: Any, specs: Sequence[TensorSpec], role: str = "input", read_files: FileDecoder | None = None
) -> list[Array]:
    """Decode a list of examples or of {name: example} to arrays in the order of `specs`. Shapes are not validated."""
    if not isinstance(rows, list | np.ndarray) or len(rows) == 0:
        raise InputError(f"expected a list of one or more examples, got {format_value(rows)}")
    if len(specs) == 1 and (not isinstance(rows[0], dict) or _is_b64_object(rows[0])):
        return [_decode_named_tensor(rows, specs[0], role, read_files)]
    names = {spec.name for spec in specs}
    for index, row in enumerate(rows):
        if not isinstance(row, dict):
            raise InputError(
                f"example {index}: expected an object with keys {json.dumps(sorted(names))}, got {format_value(row)}"
            )
        if row.keys() != names:
            check_tensor_names(row, specs, role, f"example {index}: ", exact=True)
    return [_decode_named_tensor(list(map(itemgetter(spec.name), rows)), spec, role, read_files) for spec in specs]


class SingleTensorReader:
    """A fast parser for the most common body: only "instances" or "inputs", with float32 rows of `row_shape`.

    `read_into(body, out, start)` writes to the float32 array `out[start:]`, which must have capacity for
    `len(body) // 2` numbers. It returns the row count, negated for "inputs", or 0 for any other body.
    """

    def __init__(self, row_shape: tuple[int, ...]) -> None:
        self.row_shape = row_shape
        self.read_into = partial(json_numbers.get_request_parser(), np.array(row_shape, np.int64))

    def read_body(self, body: bytes) -> tuple[bool, Array] | None:
        """Return (is_columnar, array), or None if `body` has another form and needs `parse_json`."""
        numbers = np.empty(_compute_max_number_count(body), np.float32)
        signed_row_count = self.read_into(body, numbers, 0)
        if not signed_row_count:
            return None
        return signed_row_count < 0, np.ndarray((abs(signed_row_count), *self.row_shape), np.float32, numbers)


def warm_json_parser() -> None:
    """Compile the JSON parsers, or load them from the disk cache."""
    parse_json(b"NaN")
    json_numbers.get_request_parser()


def serialize_json(value: Any) -> bytes:
    """Serialize `value`, which may contain arrays. Each float32 is written as the shortest text that round-trips."""
    if type(value) is np.ndarray and value.ndim and value.size <= MAX_UNCHUNKED_SIZE and value.dtype.kind != "O":
        text = orjson.dumps(np.ascontiguousarray(value), option=orjson.OPT_SERIALIZE_NUMPY)
        return text if b"n" not in text else _restore_non_finite_values(text, value)  # only null has an n
    if isinstance(value, np.ndarray) and value.size > MAX_UNCHUNKED_SIZE:
        require_text_bytes([value])
        rows_per_chunk = SERIALIZE_CHUNK_SIZE * len(value) // value.size
        with bulk_text_lock:
            if not rows_per_chunk:
                return join_json_list(map(serialize_json, value))
            chunks = (value[start : start + rows_per_chunk] for start in range(0, len(value), rows_per_chunk))
            return join_json_list(serialize_json(chunk)[1:-1] for chunk in chunks)
    return orjson.dumps(_convert_to_fragments(value), option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)


def join_json_list(items: Iterable[bytes]) -> bytes:
    """Return the JSON list of the serialized `items`, with one copy, during which `bytes.join` releases the GIL."""
    parts = [part for item in items for part in (b",", item)]
    return b"".join([b"[", *parts[1:], b"]"])


def require_text_bytes(values: Sequence[Any]) -> None:
    """Reserve working memory to serialize the arrays among `values`."""
    number_count = sum([value.size for value in values if isinstance(value, np.ndarray)])
    require_working_bytes(SERIALIZED_NUMBER_BYTES * number_count, "the response")


def _restore_non_finite_values(text: bytes, array: Array) -> bytes:
    """Replace each null in `text` with the NaN, Infinity or -Infinity of `array` that orjson wrote it for."""
    non_finite = array[~np.isfinite(array)]
    literals = np.where(np.isnan(non_finite), b"NaN", np.where(non_finite > 0, b"Infinity", b"-Infinity"))
    return text.replace(b"null", b"%b") % tuple(literals.tolist())


def _convert_to_fragments(value: Any) -> Any:
    """Replace the arrays and non-finite floats in `value` with serialized `orjson.Fragment` objects."""
    if isinstance(value, dict):
        return {key: _convert_to_fragments(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_fragments(item) for item in value]
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "O":
            return _serialize_objects(value)
        return orjson.Fragment(serialize_json(value)) if value.ndim else _convert_to_fragments(value[()])
    if isinstance(value, float | np.floating) and not np.isfinite(value):
        return orjson.Fragment(json.dumps(float(value)))
    return value


def encode_b64_object(text: str) -> dict[str, str]:
    return {"b64": base64.b64encode(text.encode(errors="surrogateescape")).decode()}


def _serialize_objects(array: Array) -> orjson.Fragment:
    """Serialize an object array. A string whose bytes are not UTF-8 becomes a {"b64": ...} object."""
    try:
        return orjson.Fragment(orjson.dumps(array.tolist()))
    except orjson.JSONEncodeError:
        items = [encode_b64_object(text) if _SURROGATE_ESCAPE.search(text) else text for text in array.flat]
        return orjson.Fragment(orjson.dumps(np.array(items, object).reshape(array.shape).tolist()))
