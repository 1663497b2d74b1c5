"""Recognition of TensorFlow's protobuf files by their first bytes."""

import re

from layerserve.formats.containers.directories import SAVED_MODEL_FILE_NAMES
from layerserve.formats.containers.files import ModelFile

_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
# The schema version, and the first meta graph, which starts with its meta_info_def.
_SAVED_MODEL_PATTERN = re.compile(rb"\x08\x01\x12" + _VARINT + rb"\x0a")
# The first node, which starts with its name and its op.
_GRAPH_PATTERN = re.compile(rb"\x0a" + _VARINT + rb"\x0a" + _VARINT + rb"[\w./>-]+\x12[\x01-\x7f][A-Z_]\w")
_TEXT_GRAPH_PATTERN = re.compile(rb"\s*node\s*:?\s*\{")


def is_saved_model(file: ModelFile) -> bool:
    if file.base_name.lower() in SAVED_MODEL_FILE_NAMES:
        return not is_binary_graph(file) and not is_text_graph(file)  # frozen graphs are also published by this name
    return _SAVED_MODEL_PATTERN.match(file.header) is not None


def is_binary_graph(file: ModelFile) -> bool:
    return _GRAPH_PATTERN.match(file.header) is not None


def is_text_graph(file: ModelFile) -> bool:
    return file.name.lower().endswith(".pbtxt") and _TEXT_GRAPH_PATTERN.match(file.header) is not None
