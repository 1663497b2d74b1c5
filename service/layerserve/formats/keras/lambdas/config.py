"""Conversion of a Lambda layer's config, as any Keras release writes it, to the form that the layer function reads."""

import base64
import re
import reprlib
from contextlib import suppress
from typing import Any

import numpy as np

from layerserve.errors import ModelError, UnsupportedError
from layerserve.formats.containers.documents import require_type
from layerserve.formats.containers.limits import LimitTracker
from layerserve.formats.keras.dialects import Producer
from layerserve.formats.keras.lambdas.code_objects import LAYOUTS, CodeObject, parse_code_object
from layerserve.formats.keras.lambdas.instructions import decode_instructions
from layerserve.formats.keras.lambdas.readings import (
    BACKSLASH,
    SLASH,
    Reading,
    create_ambiguity_error,
    iter_valid_readings,
)
from layerserve.formats.keras.lambdas.translation import list_parameters, translate_instructions
from layerserve.spec import Config
from layerserve.utils.nest import flatten_structure

MAX_CODE_BYTES = 2**16
# Each reading counts as one stored object, and as one more for this many bytes. That bounds the work for a whole file.
_BYTES_PER_ENTRY = 256
# The output shape is computed from the function, so a saved one is never decoded.
_CONSUMED_KEY_PATTERN = re.compile(r"(function|mask|output_shape)(_type|_module)?|module")
# The multi-backend Keras 2 does not save the module of a function, but the code has the path of its source file.
_KERAS_SOURCE_PATTERN = re.compile(r"keras(?:/src)?[/_](applications/\w+|backend/tensorflow_backend)\.py$")


def convert_lambda_config(config: Config, layer_name: str, producer: Producer, tracker: LimitTracker) -> Config:
    """Return `config`, whose tagged values are decoded, with its function and its mask function translated."""
    converted = {key: value for key, value in config.items() if not _CONSUMED_KEY_PATTERN.fullmatch(key)}
    for key, module_key in (("function", "module"), ("mask", "mask_module")):
        if key == "function" or config.get(key) is not None:
            function = _read_function(config.get(key), config.get(f"{key}_type"), producer, tracker)
            if function is None:
                raise ModelError(
                    f'layer "{layer_name}" (Lambda): expected {key} to be Python bytecode or the name of a function, '
                    f"got {reprlib.repr(config.get(key))}"
                )
            for list_key in function.keys() & {"defaults", "closure"}:
                function[list_key] = list(map(_restore_array, function[list_key]))
            converted[key] = _describe_origin(config, module_key, producer) | function
    arguments = require_type(config.get("arguments") or {}, dict, f'the arguments of layer "{layer_name}"')
    return converted | {"arguments": {key: _restore_array(value) for key, value in arguments.items()}}


def _restore_array(value: Any) -> Any:
    """Keras 2 saves an array as a list. A list of floats is no shape, so arithmetic on it is that of an array."""
    leaf_types = set(map(type, flatten_structure(value))) if isinstance(value, list) else set()
    with suppress(ValueError):  # the rows differ in length
        if float in leaf_types and leaf_types <= {int, float}:
            return np.array(value, float)
    return value


def _describe_origin(config: Config, module_key: str, producer: Producer) -> Config:
    """Return the module of a function, and the major versions of its frameworks. None stands for TensorFlow 1 or 2."""
    is_keras3 = producer.dialect == "keras3" or isinstance(config.get("function"), dict)
    is_tf_keras = "module" in config  # the multi-backend releases of Keras 2 do not save it
    version = producer.version if producer.dialect == "keras2" else ()
    tensorflow_version = None
    if is_keras3 or version >= ((2, 3) if is_tf_keras else (2, 4)):
        tensorflow_version = 2
    elif () < version < ((2, 2) if is_tf_keras else (2, 3)):
        tensorflow_version = 1
    return {
        "module": str(config.get(module_key) or ""),
        "keras_version": 3 if is_keras3 else 2,
        "tensorflow_version": tensorflow_version,
        "is_multi_backend": not (is_keras3 or is_tf_keras),
    }


def _read_function(value: Any, function_type: Any, producer: Producer, tracker: LimitTracker) -> Config | None:
    match value:
        case {"name": str(), "keras_version": int()}:  # the result of this function, from Model.get_config
            return dict(value)
        case {"class_name": "function", "config": str(name)}:
            return {"name": name, "module": str(value.get("module") or "")}
        case str(name) if function_type != "lambda":
            return {"name": name}
        case (
            {"class_name": "__lambda__", "config": {"code": str(text), "defaults": defaults, "closure": closure}}
            | {"class_name": "__lambda__", "config": {"value": [str(text), defaults, closure]}}
            | [str(text), defaults, closure]
        ) if isinstance(defaults, list | None) and isinstance(closure, list | None):
            pass
        case str(text):
            defaults = closure = None
        case _:
            return None
    data = _decode_text(text)
    is_recent_release = len(producer.version) == 3 and producer.version >= (3, 13)  # a shorter version is a guess
    may_be_altered = SLASH in data and BACKSLASH not in data and not is_recent_release
    code, function = _translate_code(data, may_be_altered, tracker)
    origin = _identify_code(code, closure or []) if code else {"name": ""}
    return function | origin | {"defaults": defaults or [], "closure": closure or []}


def _identify_code(code: CodeObject, closure: list[Any]) -> Config:
    """Return the name of the function, and its module if the code is from a source file of Keras."""
    name = code.name
    closure_names = {value for value in closure if isinstance(value, str)}
    if code.positional_count == 0 and code.local_names[:2] == ("args", "kwargs") and len(closure_names) == 1:
        (name,) = closure_names  # a decorator's wrapper. Keras 2 saves the wrapped function by name
    if name == "op_dispatch_handler":
        return {"name": "", "error": "it is TensorFlow's wrapper of a function, whose name the file does not contain"}
    source_match = _KERAS_SOURCE_PATTERN.search(code.file_name.replace("\\", "/"))
    return {"name": name} | ({"module": f"keras.{source_match[1].replace('/', '.')}"} if source_match else {})


def _decode_text(text: str) -> bytes:
    """Return the bytes of base64 `text`, or of the raw string that Keras wrote before release 2.1."""
    if re.fullmatch(r"[A-Za-z0-9+/\s]*[=\s]*", text[:MAX_CODE_BYTES], re.ASCII):
        return base64.b64decode(text.encode() + b"==")
    return text.encode("raw_unicode_escape")


def _translate_code(data: bytes, may_be_altered: bool, tracker: LimitTracker) -> tuple[CodeObject | None, Config]:
    """Return the code object in `data`, and its parameters and steps or the `error` that prevents their translation.

    The error is raised only when the layer is lowered, because a plugin may define the function.
    """
    if len(data) > MAX_CODE_BYTES:
        return None, {"error": f"its bytecode has {len(data):,} bytes, and the limit is {MAX_CODE_BYTES:,}"}
    code_objects: list[CodeObject] = []

    def read_program(reading: Reading) -> Config:
        tracker.add_entries(1 + len(data) // _BYTES_PER_ENTRY)
        layout = reading.choose_option(LAYOUTS)
        code = parse_code_object(data, layout, reading)
        code_objects.append(code)
        minor_version = reading.choose_option(layout)
        instructions = decode_instructions(code.bytecode, minor_version, reading)
        return {"parameters": list_parameters(code), "steps": translate_instructions(code, instructions, minor_version)}

    def find_program(restores_backslashes: bool) -> Config | None:
        programs = iter_valid_readings(read_program, restores_backslashes=restores_backslashes)
        program = next(programs, None)
        if any(repr(other) != repr(program) for other in programs):  # unlike ==, repr distinguishes 1 from 1.0
            raise create_ambiguity_error()
        return program

    try:
        program = find_program(restores_backslashes=False)
        # Only on other systems than Windows does the path of a source file start with one slash.
        if may_be_altered and not (program and re.match("/[^/]", code_objects[0].file_name)):
            program = find_program(restores_backslashes=True)
        program = program or {"error": "its bytecode is corrupt, or was not written by Python 3.5 to 3.15"}
    except UnsupportedError as error:
        program = {"error": str(error)}
    return next(iter(code_objects), None), program
