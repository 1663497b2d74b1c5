"""Readers of graphs whose weights are constants: a frozen GraphDef, and a tfjs graph model, which is one in JSON."""

import base64
from dataclasses import replace
from typing import Any

from google.protobuf import json_format

from layerserve.errors import ModelError
from layerserve.formats.containers.documents import require_type
from layerserve.formats.containers.files import ModelFile
from layerserve.formats.containers.limits import LimitTracker
from layerserve.formats.keras.weights.tfjs import read_tfjs_arrays
from layerserve.formats.tensorflow.graphs import (
    VARIABLE_OPS,
    GraphReader,
    NodeTable,
    count_outputs,
    create_constant,
    create_identity,
)
from layerserve.formats.tensorflow.schemas import MESSAGE_CLASSES, Message, read_message_file
from layerserve.formats.tensorflow.tensors import decode_dtype
from layerserve.graph_spec import GraphFormat, GraphSpec, NodeOutput, NodeSpec, SignatureSpec, SignatureTensor
from layerserve.spec import Array, Config, LayerSpec, ModelSpec
from layerserve.utils.formatting import format_list, quote_value, truncate_text

_INITIALIZER_PREFIX = "model_initializer/"
_TABLE_INITIALIZER_PREFIXES = ("InitializeTable", "LookupTableImport")
# Freezing leaves nodes of these ops without consumers.
_NON_OUTPUT_OPS = ("Const", "Placeholder", "PlaceholderWithDefault", "HashTable", "HashTableV2", "Switch", "Exit")
# tfjs stores every number in 32 bits, and the graph's ops expect the dtype of the node.
_WIDENED_DTYPES = ("int64", "float64", "uint8", "int8", "int16", "uint16")


def read_frozen_graph(file: ModelFile, tracker: LimitTracker) -> ModelSpec:
    graph = GraphReader(read_message_file("Graph", file), tracker)
    graph_spec = _build_graph_spec("frozen_graph", graph, {}, {})
    return ModelSpec("keras3", LayerSpec("Graph", "frozen_graph"), graph=graph_spec)


def read_tfjs_graph(
    json_file: ModelFile, document: Config, files: dict[str, ModelFile], tracker: LimitTracker
) -> ModelSpec:
    """Read a tfjs graph model. `document` is the parsed `json_file`."""
    metadata = document.get("userDefinedMetadata")
    metadata = dict(metadata) if isinstance(metadata, dict) else {}
    signature = require_type(metadata.pop("signature", None) or document.get("signature") or {}, dict, "signature")
    graph_def = _parse_graph(document.get("modelTopology", document), "modelTopology", tracker)
    arrays, _ = read_tfjs_arrays(document, files, json_file.directory, tracker)
    if initializer := document.get("modelInitializer"):
        _merge_initializer(graph_def, _parse_graph(initializer, "modelInitializer", tracker))
    graph = GraphReader(graph_def, tracker)
    graph.function_constants = {
        name: _bind_function_weights(item, arrays, tracker) for name, item in graph.library.items()
    }
    table = graph.nodes
    for name, node in table.messages.items():
        if node.op == "Const":
            table.specs[name] = _bind_weight(node, name.removeprefix(_INITIALIZER_PREFIX), arrays, tracker)
        elif node.op.startswith("HashTable") and _INITIALIZER_PREFIX + name in table.messages:
            table.specs[name] = create_identity(name, NodeOutput(_INITIALIZER_PREFIX + name))
    _bind_resources(table, signature, document.get("initializerSignature") or {})

    # Converters also list the weights and tables among the inputs.
    bound_names = set(table.specs)
    infos = _parse_json_message("Signature", signature, "signature")
    inputs = {
        key: item for key, item in _describe_tensors(table, infos.inputs).items() if item.source.node not in bound_names
    }
    graph_spec = _build_graph_spec("tfjs_graph", graph, inputs, _describe_tensors(table, infos.outputs))
    version = str(document.get("generatedBy") or "")
    return ModelSpec(
        "tfjs", LayerSpec("Graph", "tfjs_graph"), metadata=metadata, keras_version=version, graph=graph_spec
    )


def _build_graph_spec(
    graph_format: GraphFormat,
    graph: GraphReader,
    inputs: dict[str, SignatureTensor],
    outputs: dict[str, SignatureTensor],
) -> GraphSpec:
    """Return the graph with one signature. The default `outputs` have no consumer, and `inputs` are placeholders."""
    table = graph.nodes
    outputs = outputs or _find_outputs(table)
    initializers = [name for name, node in table.messages.items() if node.op.startswith(_TABLE_INITIALIZER_PREFIXES)]
    nodes = table.sort_nodes([*(item.source.node for item in (*inputs.values(), *outputs.values())), *initializers])
    if variable_names := [name for name, node in nodes.items() if node.op in VARIABLE_OPS]:
        raise ModelError(
            f"the graph is not frozen: it has no values for the variables {format_list(variable_names)}. "
            "Convert them to constants, or send a SavedModel"
        )
    placeholder_names = sorted(name for name, node in nodes.items() if node.op in ("Placeholder", "PlaceholderV2"))
    inputs = inputs or {name: table.describe_tensor(NodeOutput(name)) for name in placeholder_names}
    graph.read_functions(nodes)
    signatures = {"serving_default": SignatureSpec(inputs, outputs)}
    return GraphSpec(graph_format, nodes, signatures, graph.functions, initializers=tuple(initializers))


def _find_outputs(table: NodeTable) -> dict[str, SignatureTensor]:
    consumed_names = {text.lstrip("^").partition(":")[0] for node in table.messages.values() for text in node.input}
    outputs = {}
    for name in sorted(table.messages.keys() - consumed_names):
        if table.messages[name].op in _NON_OUTPUT_OPS or name.startswith(_INITIALIZER_PREFIX):
            continue
        node = table.read_node(name)
        # An Identity of a constant is the read of a frozen variable, and a Switch is the unused branch of a condition.
        if node.op == "Identity" and table.get_message(node.inputs[0].node).op in ("Const", "Switch"):
            continue
        output_count = 1 if "BatchNorm" in node.op else sum(count_outputs(node.op, node.attributes.get).values())
        table.tracker.add_entries(max(output_count, 0))
        for index in range(output_count):
            outputs[f"{name}:{index}" if index else name] = SignatureTensor(NodeOutput(name, index), None, None)
    if not outputs:
        raise ModelError("the graph has no outputs: expected a node whose result no other node uses")
    return dict(sorted(outputs.items()))


def _describe_tensors(table: NodeTable, infos: Message) -> dict[str, SignatureTensor]:
    """Return the tensors of a tfjs signature. As in tfjs, one whose node the converter removed is skipped."""
    sources = {key: table.resolve_output(infos[key].name or key) for key in sorted(infos)}
    return {
        key: table.describe_tensor(item, infos[key]) for key, item in sources.items() if item.node in table.messages
    }


def _parse_graph(topology: Any, description: str, tracker: LimitTracker) -> Message:
    topology = require_type(topology, dict, description)
    nodes = list(require_type(topology.get("node"), list, f"the nodes of {description}"))
    for function in (topology.get("library") or {}).get("function") or []:
        nodes += function.get("nodeDef") or []
    tracker.add_entries(len(nodes))
    for node in nodes:
        for attribute in (require_type(node, dict, "a node").get("attr") or {}).values():
            if isinstance(attribute.get("s"), list):  # converters before 1.0 wrote a string as a list of bytes
                attribute["s"] = base64.b64encode(bytes(attribute["s"])).decode()
    return _parse_json_message("Graph", topology, description)


def _parse_json_message(message_name: str, document: Config, description: str) -> Message:
    try:
        return json_format.ParseDict(document, MESSAGE_CLASSES[message_name](), ignore_unknown_fields=True)
    except json_format.Error as error:
        raise ModelError(f"{description} is invalid: {truncate_text(str(error))}") from None


def _merge_initializer(graph_def: Message, initializer: Message) -> None:
    """Append the nodes of `initializer` to `graph_def`, under a prefix because both may use the same names."""
    for node in initializer.node:
        node.name = _INITIALIZER_PREFIX + node.name
        node.input[:] = ["^" * text.startswith("^") + _INITIALIZER_PREFIX + text.lstrip("^") for text in node.input]
    graph_def.node.extend(initializer.node)
    graph_def.library.function.extend(initializer.library.function)


def _bind_weight(node: Message, weight_name: str, arrays: dict[str, Array], tracker: LimitTracker) -> NodeSpec:
    if weight_name not in arrays:
        raise ModelError(f"weightsManifest has no weight for the constant {quote_value(weight_name)}")
    array = arrays[weight_name]
    tracker.add_bound_weight(weight_name, array.nbytes)
    dtype = decode_dtype(node.attr["dtype"].type)
    constant = create_constant(node.name, array.astype(dtype) if dtype in _WIDENED_DTYPES else array)
    return replace(constant, control_inputs=tuple(text.lstrip("^") for text in node.input))


def _bind_function_weights(function: Message, arrays: dict[str, Array], tracker: LimitTracker) -> dict[str, NodeSpec]:
    """Return the constants of `function`, and remove the prefix that the converter adds to only some of their uses."""
    prefix = f"{function.signature.name}/"
    constants = {}
    for node in function.node_def:
        weight_name = node.name
        node.name = node.name.removeprefix(prefix)
        node.input[:] = [text.removeprefix(prefix) for text in node.input]
        if node.op == "Const":
            constants[node.name] = replace(_bind_weight(node, weight_name, arrays, tracker), control_inputs=())
    for key, text in list(function.ret.items()):
        function.ret[key] = text.removeprefix(prefix)
    return constants


def _bind_resources(table: NodeTable, signature: Config, initializer_signature: Config) -> None:
    """Replace each input that has a resourceId by the table that the initializer returns under that id."""
    outputs = (initializer_signature.get("outputs") or {}).values()
    sources = {info.get("resourceId"): table.resolve_output(_INITIALIZER_PREFIX + info["name"]) for info in outputs}
    for info in (signature.get("inputs") or {}).values():
        if info.get("resourceId") is not None:
            name = table.resolve_output(info["name"]).node
            table.specs[name] = create_identity(name, sources[info["resourceId"]])
