"""Decoding of Keras's tagged JSON values, and of the arguments of saved layer calls."""

import reprlib
from collections.abc import Container
from typing import Any

import numpy as np

from layerserve.errors import ModelError
from layerserve.formats.containers.documents import require_type
from layerserve.spec import CallSpec, Config, TensorRef

# Keras 2 writes a constant argument as a tensor reference with this layer name, and the value as the output index.
CONSTANT_LAYER_NAME = "_CONSTANT_VALUE"
SLICE_KEYS = ("start", "stop", "step")


def decode_tagged_values(value: Any, *, keep_tuples: bool = False) -> Any:
    """Return `value` with Keras's tagged objects converted to arrays, slices, TensorRefs and other Python values.

    A tagged tuple becomes a list unless `keep_tuples` is true.
    """
    if isinstance(value, list):
        return [
            decode_tagged_values(item, keep_tuples=keep_tuples) if isinstance(item, list | dict) else item
            for item in value
        ]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"type", "value"} and value["type"] == "ndarray":  # any NumPy value in Keras 2.2
        return value["value"]
    tag = value.get("class_name")
    if isinstance(tag, str) and (tag.startswith("__") or tag == "TensorShape"):
        match tag, value.get("config", value):
            case "__keras_tensor__", {"keras_history": history}:
                return parse_tensor_ref(history)
            case "__numpy__" | "__tensor__", {"value": items, "dtype": str(dtype)}:
                return _decode_array(items, dtype)
            case "__tuple__" | "TensorShape", {"value": list(items)} | {"items": list(items)} | list(items):
                decoded_items = decode_tagged_values(items, keep_tuples=keep_tuples)
                return tuple(decoded_items) if keep_tuples else decoded_items
            case "TensorShape", _:
                return None
            case "__slice__", dict(bounds):
                return slice(*[decode_tagged_values(bounds.get(key)) for key in SLICE_KEYS])
            case "__ellipsis__", _:
                return Ellipsis
            case "__bytes__", {"value": str(text)}:
                return text
    return {key: decode_tagged_values(item, keep_tuples=keep_tuples) for key, item in value.items()}


def _decode_array(items: Any, dtype: str) -> Any:
    if dtype.startswith(("str", "bytes", "object")):
        return np.array(decode_tagged_values(items), object)
    if not dtype.startswith(("float", "bfloat", "int", "uint", "bool")) or not dtype.isalnum():
        raise ModelError(f"expected a numeric or string constant, got dtype {dtype!r}")
    return np.array(items, "float32" if "bfloat" in dtype else dtype)


def is_tensor_ref(value: Any) -> bool:
    """Return whether `value` has the form [layer name, call index, output index], with optional keyword arguments."""
    return isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str) and type(value[1]) is int


def parse_tensor_ref(value: Any) -> TensorRef:
    if not is_tensor_ref(value) or type(value[2]) is not int:
        raise ModelError(f"expected a tensor as [layer, node, output], got {reprlib.repr(value)}")
    return TensorRef(*value[:3])


def read_call(node: Any, layer_names: Container[str], *, is_op: bool) -> CallSpec:
    """Return the call that one item of `inbound_nodes` describes.

    `layer_names` are the layers of the enclosing model. They distinguish a tensor reference from an ordinary list in
    a keyword argument.
    """
    if isinstance(node, dict) and "args" in node:
        args = decode_tagged_values(require_type(node["args"], list, "a call's args"), keep_tuples=True)
        encoded_kwargs = require_type(node.get("kwargs", {}), dict, "a call's kwargs")
        return CallSpec(tuple(args), decode_tagged_values(encoded_kwargs, keep_tuples=True))

    # Before Keras 3, a node lists the tensors of the first argument, each with a copy of all keyword arguments.
    kwargs: Config = {}

    def parse_first_argument(entry: Any) -> Any:
        if is_tensor_ref(entry):
            if len(entry) == 4:
                kwargs.update(require_type(entry[3] or {}, dict, "a call's keyword arguments"))
            if entry[0] == CONSTANT_LAYER_NAME:
                return decode_tagged_values(entry[2], keep_tuples=True)
            return parse_tensor_ref(entry)
        if isinstance(entry, dict):
            return {key: parse_first_argument(item) for key, item in entry.items()}
        return [parse_first_argument(item) for item in require_type(entry, list, "a call's inputs")]

    def parse_keyword_value(value: Any) -> Any:
        if is_tensor_ref(value) and value[0] in layer_names:
            return parse_tensor_ref(value)
        if isinstance(value, list | tuple):
            return type(value)(map(parse_keyword_value, value))
        if not isinstance(value, dict):
            return value
        if value.keys() == set(SLICE_KEYS):
            return slice(*[parse_keyword_value(value[key]) for key in SLICE_KEYS])
        return {key: parse_keyword_value(item) for key, item in value.items()}

    first_argument = parse_first_argument(node)
    if isinstance(node, list) and len(node) == 1 and not is_op:
        first_argument = first_argument[0]
    return CallSpec((first_argument,), parse_keyword_value(decode_tagged_values(kwargs, keep_tuples=True)))
