"""JSON parsing within the load limits, and type checks on the parsed values."""

import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from layerserve.errors import LayerserveError, LimitError, ModelError
from layerserve.formats.containers.files import ModelFile
from layerserve.formats.containers.limits import LoadLimits

T = TypeVar("T")
_TYPE_DESCRIPTIONS: dict[type, str] = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


def read_json_file(file: ModelFile, limits: LoadLimits) -> Any:
    """Parse `file` as JSON. Its size is checked before it is read."""
    check_json_size(file.size_bytes, f'"{file.name}"', limits)
    return parse_json(file.read_bytes(), f'"{file.name}"', limits)


def parse_json(text: bytes | str, error_context: str, limits: LoadLimits) -> Any:
    """Parse `text`. A document that is a single string is parsed again, because some tools encode a topology twice.

    Raises ModelError for invalid JSON, and LimitError if the size or the nesting depth exceeds `limits`.
    """
    document: Any = text
    for _ in range(2):
        if isinstance(document, bytes | str):
            check_json_size(len(document), error_context, limits)
            try:
                document = json.loads(document)
            except RecursionError:
                raise _build_depth_error(error_context, limits) from None
            except ValueError as error:
                raise ModelError(f"{error_context} is not valid JSON: {error}") from None
    check_json_depth(document, error_context, limits)
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ModelError(f"{error_context} is not valid Unicode: a string contains an unpaired surrogate") from None
    return document


def check_json_size(size_bytes: int, error_context: str, limits: LoadLimits) -> None:
    if size_bytes > limits.max_json_bytes:
        raise LimitError(
            f"{error_context} has {size_bytes:,} bytes of JSON, and the limit is {limits.max_json_bytes:,}"
        )


def check_json_depth(document: Any, error_context: str, limits: LoadLimits) -> None:
    containers = [document] if isinstance(document, dict | list) else []
    for _ in range(limits.max_json_depth):
        items = (item for parent in containers for item in (parent.values() if isinstance(parent, dict) else parent))
        containers = [item for item in items if type(item) in (dict, list)]
    if containers:
        raise _build_depth_error(error_context, limits)


def _build_depth_error(error_context: str, limits: LoadLimits) -> LimitError:
    return LimitError(f"{error_context} is nested more than {limits.max_json_depth} levels deep")


def require_type(value: Any, expected_type: type[T], description: str) -> T:
    """Return `value` if it is an instance of `expected_type`. Otherwise raise a ModelError that names `description`."""
    if not isinstance(value, expected_type):
        raise ModelError(f"expected {description} to be {_TYPE_DESCRIPTIONS[expected_type]}, got {reprlib.repr(value)}")
    return value


@contextmanager
def convert_parsing_errors() -> Iterator[None]:
    """Raise ModelError for the built-in exceptions that a malformed document causes.

    The readers report common mistakes with specific messages. This covers a value of the wrong type anywhere else.
    """
    try:
        yield
    except LayerserveError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"the model's files are malformed: {type(error).__name__}: {error}") from error
