"""Mutations of TensorFlow graphs and checkpoints that keep their encoding and their checksums valid."""

import json

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor

from layerserve.formats.tensorflow.crc32c import compute_masked_crc32c
from layerserve.formats.tensorflow.schemas import MESSAGE_CLASSES
from layerserve.layers.framework_ops.definition import OP_DEFINITIONS
from tests.formats.tensorflow.graph_files import parse_index_table, write_index_table

INTEGERS = (0, 1, -1, -2, 2, 3, 5, 64, 10**5, 2**31 - 1, -(2**31), 2**40, 2**63 - 1)
FLOATS = (0.0, -1.0, 0.5, 1e-40, 1e38, float("nan"), float("inf"))
TEXTS = (
    "",
    "x",
    "x:9",
    "x:y:z",
    "^x",
    "../x",
    "SAME",
    "VALID",
    "EXPLICIT",
    "NCHW",
    "BiasAdd",
    "Relu",
    "ab,bc->ac",
    "é",
)
STRUCTURAL_OPS = (
    *("Const", "Placeholder", "Identity", "IdentityN", "NoOp", "PartitionedCall", "While", "StatelessIf", "Case"),
    *("Switch", "Merge", "Enter", "Exit", "NextIteration", "VarHandleOp", "ReadVariableOp", "AssignVariableOp"),
    *("HashTableV2", "LookupTableFindV2", "ParseExampleV2", "TensorListReserve", "TensorListStack", "RestoreV2"),
)
OPS = (*STRUCTURAL_OPS, *sorted(name.removeprefix("tf.raw_ops.") for name in OP_DEFINITIONS if ".raw_ops." in name))


def mutate_graph_file(file_name, content, rng):
    """Return a mutation of a saved_model.pb, a frozen graph or the JSON of a tfjs graph model."""
    if file_name.endswith(".json"):
        document = json.loads(content)
        graph = json_format.ParseDict(document["modelTopology"], MESSAGE_CLASSES["Graph"](), ignore_unknown_fields=True)
        _mutate_graph(graph, rng)
        return json.dumps(document | {"modelTopology": json_format.MessageToDict(graph)}).encode()
    message = MESSAGE_CLASSES["SavedModel" if file_name == "saved_model.pb" else "Graph"].FromString(content)
    if file_name != "saved_model.pb":
        _mutate_graph(message, rng)
    elif rng.random() < 0.8:
        _mutate_graph(message.meta_graphs[-1].graph_def, rng)
    else:
        meta_graph = message.meta_graphs[-1]
        signatures = [meta_graph.signature_def[name] for name in sorted(meta_graph.signature_def)]
        _mutate_message(rng.choice([meta_graph, *signatures, *meta_graph.asset_file_def]), rng)
    return message.SerializeToString(deterministic=True)


def mutate_checkpoint(files, rng, mutate_bytes):
    """Return the changed files after a mutation of one entry of the index, or of one tensor's bytes."""
    index_name = "variables/variables.index"
    table = parse_index_table(files[index_name])
    key = rng.choice(list(table))
    entry = MESSAGE_CLASSES["BundleEntry" if key else "BundleHeader"].FromString(table[key])
    changed_files = {}
    if key and rng.random() < 0.4:
        shard_name = next(name for name in files if f".data-{entry.shard_id:05}" in name)
        shard = bytearray(files[shard_name])
        region = slice(entry.offset, entry.offset + entry.size)
        shard[region] = mutate_bytes(shard[region], rng).ljust(entry.size, b"\xff")[: entry.size]
        entry.crc32c = compute_masked_crc32c(bytes(shard[region]))
        changed_files[shard_name] = bytes(shard)
    else:
        _mutate_message(entry, rng)
    table[key] = entry.SerializeToString()
    if rng.random() < 0.2:
        table[key] = mutate_bytes(table[key], rng)
    return changed_files | {index_name: write_index_table(table)}


def _list_used_functions(graph):
    """Return the functions that the main graph calls, except for saving. Most others are for training."""
    library = {item.signature.name: item for item in graph.library.function if "traced_save" not in item.signature.name}
    functions = []
    node_lists = [graph.node]
    for nodes in node_lists:
        for name in sorted({attribute.func.name for node in nodes for attribute in node.attr.values()} & set(library)):
            functions.append(library.pop(name))
            node_lists.append(functions[-1].node_def)
    return functions


def _mutate_graph(graph, rng):
    """Mutate up to three nodes or functions."""
    functions = _list_used_functions(graph)
    node_counts = [min(len(item.node_def), 5 if "traced_restore" in item.signature.name else 50) for item in functions]
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        [function] = rng.choices([None, *functions], [10, *node_counts])
        nodes = graph.node if function is None else function.node_def
        if not nodes or (function is not None and rng.random() < 0.1):
            _mutate_message(function or graph, rng)
            continue
        node = rng.choice(nodes)
        other_node = rng.choice(nodes)
        match rng.randrange(8):
            case 0:
                node.op = rng.choice(rng.choice((OPS, OPS, [other_node.op])))
            case 1 if node.input:
                node.input[rng.randrange(len(node.input))] = rng.choice([other_node.name, *other_node.input])
            case 2 if other_node.attr and other_node is not node:
                key = rng.choice(sorted(other_node.attr))
                node.attr[rng.choice([key, *sorted(node.attr)])].CopyFrom(other_node.attr[key])
            case 3 | 4 if constants := [item for item in nodes if "value" in item.attr]:
                _mutate_tensor(rng.choice(constants).attr["value"].tensor, rng)
            case _:
                node.attr.pop("_output_shapes", None)  # never read
                _mutate_message(node, rng)


def _mutate_tensor(tensor, rng):
    """Replace one 32-bit element, because shapes, axes and loop bounds are int32 constants."""
    if len(content := bytearray(tensor.tensor_content)) >= 4:
        offset = 4 * rng.randrange(len(content) // 4)
        content[offset : offset + 4] = (rng.choice(INTEGERS) % 2**32).to_bytes(4, "little")
        tensor.tensor_content = bytes(content)
    elif tensor.int_val:
        tensor.int_val[0] = rng.choice(INTEGERS[:-2])
    else:
        _mutate_message(tensor, rng)


def _mutate_message(message, rng):
    """Set, remove or duplicate one field of `message` or of a message in it."""
    set_fields = [field for field, _ in message.ListFields()]
    field = rng.choice(set_fields if set_fields and rng.random() < 0.9 else list(message.DESCRIPTOR.fields))
    value = getattr(message, field.name)
    is_map = field.message_type is not None and field.message_type.GetOptions().map_entry
    is_list = hasattr(value, "extend")
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif is_map or is_list:
        key = rng.choice(sorted(value) if is_map else range(len(value))) if value else None
        if key is not None and rng.random() < 0.2:
            del value[key]
        elif key is None or (is_list and rng.random() < 0.2):
            if is_list:
                value.append(value[key] if value else _draw_value(field, rng))
        elif hasattr(value[key], "ListFields"):
            _mutate_message(value[key], rng)
        else:
            value[key] = rng.choice(TEXTS) if is_map else _draw_value(field, rng)
    elif field.message_type is not None:
        _mutate_message(value, rng)
    else:
        setattr(message, field.name, _draw_value(field, rng))


def _draw_value(field, rng):
    match field.cpp_type:
        case FieldDescriptor.CPPTYPE_MESSAGE:
            return MESSAGE_CLASSES[field.message_type.name]()
        case FieldDescriptor.CPPTYPE_STRING:
            return rng.choice(TEXTS).encode()
        case FieldDescriptor.CPPTYPE_FLOAT | FieldDescriptor.CPPTYPE_DOUBLE:
            return rng.choice(FLOATS)
        case FieldDescriptor.CPPTYPE_BOOL:
            return rng.random() < 0.5
        case FieldDescriptor.CPPTYPE_ENUM:
            return rng.randrange(26)
        case FieldDescriptor.CPPTYPE_INT64:
            return rng.choice(INTEGERS)
        case FieldDescriptor.CPPTYPE_INT32:
            return rng.choice(INTEGERS[:-2])
    return rng.choice(INTEGERS) % 2**32
