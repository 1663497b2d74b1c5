"""Validation of model names and version labels, and the encoding of user-provided names as names in the store."""

import re
from urllib.parse import unquote

from layerserve.errors import InputError
from layerserve.utils.formatting import format_repr

EXAMPLE_MODEL_NAME = "digits"

_MAX_MODEL_NAME_LENGTH = 128
_MAX_DIRECTORY_NAME_LENGTH = 240
_UNESCAPED_BYTES = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789_-.")
_SAFE_FILE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_LABEL_PATTERN = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def is_model_name(name: str) -> bool:
    return (
        0 < len(name) <= _MAX_MODEL_NAME_LENGTH
        and name.isprintable()
        and not name.startswith(".")
        and not any(character in name for character in "/\\:")
        and len(encode_model_name(name)) <= _MAX_DIRECTORY_NAME_LENGTH
    )


def check_model_name(name: str) -> None:
    if not is_model_name(name):
        raise InputError(
            f"model name: expected up to {_MAX_MODEL_NAME_LENGTH} printable characters (fewer if they are not "
            f"lowercase ASCII), with no '/', '\\' or ':' and no leading '.', got {format_repr(name)}"
        )


def check_label(label: str) -> None:
    if not _LABEL_PATTERN.fullmatch(label) or not label.strip("."):
        raise InputError(f"label: expected 1 to 64 letters, digits, '_', '-' or '.', got {format_repr(label)}")


def encode_model_name(name: str) -> str:
    """Percent-encode `name`, including uppercase letters, which would collide on a case-insensitive file system."""
    return "".join(chr(byte) if byte in _UNESCAPED_BYTES else f"%{byte:02X}" for byte in name.encode())


def decode_model_name(directory_name: str) -> str:
    return unquote(directory_name)


def choose_stored_file_name(name: str, used_names: set[str]) -> str:
    """Return `name` if it is safe and not among the lowercase `used_names`, or else a generated name.

    Most bundles therefore keep their original file names, and other tools can open them.
    """
    if _SAFE_FILE_NAME_PATTERN.fullmatch(name) and name.lower() not in used_names:
        return name
    return f"_{len(used_names)}"
