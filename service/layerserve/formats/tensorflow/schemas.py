"""The fields of TensorFlow's protobuf messages that the readers use. A parser skips all others."""

import re
from typing import Any, TypeAlias

from google.protobuf import message, text_format

from layerserve.errors import LimitError, ModelError
from layerserve.formats.containers.files import ModelFile
from layerserve.utils.formatting import truncate_text
from layerserve.utils.protobuf_schemas import build_message_classes

Message: TypeAlias = Any

# TensorFlow's DataType enum, from 0. The type of a reference variable is 100 more.
_DATA_TYPE_NAMES = (
    "INVALID FLOAT DOUBLE INT32 UINT8 INT16 INT8 STRING COMPLEX64 INT64 BOOL QINT8 QUINT8 QINT32 BFLOAT16 QINT16 "
    "QUINT16 UINT16 COMPLEX128 HALF RESOURCE VARIANT UINT32 UINT64"
)
DATA_TYPES = _DATA_TYPE_NAMES.split()
REFERENCE_TYPE_OFFSET = 100
_MAX_MESSAGE_BYTES = 2**31 - 1
# The text format may spell out a packed message under the URL of its type. It is read as the field `expanded`.
_TYPE_URL_PATTERN = re.compile(rb"^ *\[type\.googleapis\.com/[\w.]+\]", re.MULTILINE)

_MESSAGES = {
    "Dim": "size 1 int64",
    "Shape": "dim 2 Dim[], unknown_rank 3 bool",
    "Tensor": "dtype 1 DataType, tensor_shape 2 Shape, tensor_content 4 bytes, float_val 5 float[], "
    "double_val 6 double[], int_val 7 int32[], string_val 8 bytes[], scomplex_val 9 float[], int64_val 10 int64[], "
    "bool_val 11 bool[], dcomplex_val 12 double[], half_val 13 int32[], uint32_val 16 uint32[], uint64_val 17 uint64[]",
    "FunctionName": "name 1 string",
    "AttrList": "s 2 bytes[], i 3 int64[], f 4 float[], b 5 bool[], type 6 DataType[], shape 7 Shape[], "
    "tensor 8 Tensor[], func 9 FunctionName[]",
    "Attr": "list 1 AttrList, s 2 bytes, i 3 int64, f 4 float, b 5 bool, type 6 DataType, shape 7 Shape, "
    "tensor 8 Tensor, func 10 FunctionName",
    "Node": "name 1 string, op 2 string, input 3 string[], attr 5 Attr{}",
    "Argument": "name 1 string, type 3 DataType",
    "FunctionSignature": "name 1 string, input_arg 2 Argument[], output_arg 3 Argument[]",
    "Function": "signature 1 FunctionSignature, node_def 3 Node[], ret 4 string{}, control_ret 6 string{}",
    "Library": "function 1 Function[]",
    "Versions": "producer 1 int32",
    "Graph": "node 1 Node[], library 2 Library, versions 4 Versions",
    "TensorInfo": "name 1 string, dtype 2 DataType, tensor_shape 3 Shape",
    "Signature": "inputs 1 TensorInfo{}, outputs 2 TensorInfo{}, method_name 3 string",
    "AssetFile": "tensor_info 1 TensorInfo, filename 2 string",
    "Strings": "value 1 string[]",
    "Blobs": "value 1 bytes[]",
    "Packed": "value 2 bytes, expanded 1000 AssetFile",
    "PackedList": "value 1 Packed[]",
    "Collection": "node_list 1 Strings, bytes_list 2 Blobs, any_list 5 PackedList",
    "CollectedVariable": "variable_name 1 string",
    "SavedVariable": "trainable 3 bool, name 6 string",
    "SavedObject": "variable 7 SavedVariable",
    "ObjectGraph": "nodes 1 SavedObject[]",
    "MetaInfo": "tags 4 string[], tensorflow_version 5 string",
    "Saver": "restore_op_name 3 string",
    "MetaGraph": "meta_info_def 1 MetaInfo, graph_def 2 Graph, saver_def 3 Saver, collection_def 4 Collection{}, "
    "signature_def 5 Signature{}, asset_file_def 6 AssetFile[], object_graph_def 7 ObjectGraph",
    "SavedModel": "meta_graphs 2 MetaGraph[]",
    "BundleHeader": "num_shards 1 int32, endianness 2 int32",
    "Extent": "start 1 int64, length 2 int64",
    "Slice": "extent 1 Extent[]",
    "BundleEntry": "dtype 1 DataType, shape 2 Shape, shard_id 3 int32, offset 4 int64, size 5 int64, "
    "crc32c 6 fixed32, slices 7 Slice[]",
}
_DATA_TYPE_NUMBERS = {
    f"DT_{name}{suffix}": number + offset
    for suffix, offset in (("", 0), ("_REF", REFERENCE_TYPE_OFFSET))
    for number, name in enumerate(DATA_TYPES)
}
MESSAGE_CLASSES = build_message_classes(_MESSAGES, ["Attr"], {"DataType": _DATA_TYPE_NUMBERS})


def parse_message(message_name: str, content: bytes, error_context: str) -> Message:
    try:
        return MESSAGE_CLASSES[message_name].FromString(content)
    except message.DecodeError:
        raise ModelError(f"{error_context} is corrupt or incomplete: it is not a valid protobuf message") from None


def read_message_file(message_name: str, file: ModelFile) -> Message:
    """Parse `file`, which has protobuf's text format if its name ends in .pbtxt. Its size is checked first."""
    is_text = file.name.lower().endswith(".pbtxt")
    max_bytes = file.tracker.limits.max_json_bytes if is_text else _MAX_MESSAGE_BYTES
    if file.size_bytes > max_bytes:
        raise LimitError(f'"{file.name}" has {file.size_bytes:,} bytes, and the limit is {max_bytes:,}')
    content = file.read_bytes()
    if not is_text:
        return parse_message(message_name, content, f'"{file.name}"')
    try:
        text = _TYPE_URL_PATTERN.sub(b"expanded", content).decode()
        return text_format.Parse(text, MESSAGE_CLASSES[message_name](), allow_unknown_field=True)
    except (text_format.Error, UnicodeError, RecursionError) as error:
        raise ModelError(f'"{file.name}" is not valid protobuf text: {truncate_text(str(error))}') from None
