"""The reader of SavedModels.

TensorFlow 1 and 2 both save a main graph with signatures, a restore op and an init op, which is what TensorFlow Serving
runs. So one reader handles both, without TensorFlow 2's object graph.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from layerserve.errors import ModelError, UnsupportedError
from layerserve.formats.containers.files import MissingFilesError, ModelFile, normalize_file_name
from layerserve.formats.containers.limits import LimitTracker
from layerserve.formats.tensorflow.checkpoint import read_checkpoint
from layerserve.formats.tensorflow.graphs import VARIABLE_OPS, GraphReader, NodeTable, create_constant, create_identity
from layerserve.formats.tensorflow.restore import ASSIGN_OPS, SavedTensor, trace_restore_op
from layerserve.formats.tensorflow.schemas import Message, parse_message, read_message_file
from layerserve.formats.tensorflow.tensors import get_dtype_name
from layerserve.graph_spec import GraphSpec, NodeOutput, NodeSpec, SignatureSpec, SignatureTensor, VariableSpec
from layerserve.spec import Array, LayerSpec, ModelSpec
from layerserve.utils.formatting import format_list, format_repr, quote_value

_INIT_SIGNATURE = "__saved_model_init_op"
_INTERNAL_SIGNATURES = (_INIT_SIGNATURE, "__saved_model_train_op")
# In order of preference. Without any of them, the default is the first by name.
_DEFAULT_SIGNATURES = ("serving_default", "serve", "predict", "default")


def read_saved_model(graph_file: ModelFile, files: dict[str, ModelFile], tracker: LimitTracker) -> ModelSpec:
    """Read the SavedModel whose saved_model.pb is `graph_file`. Its variables and assets are looked up in `files`."""
    meta_graph = _select_meta_graph(read_message_file("SavedModel", graph_file), graph_file.name)
    graph = GraphReader(meta_graph.graph_def, tracker)
    directory = _ModelDirectory(files, graph_file.directory)
    asset_names = _bind_assets(meta_graph, graph.nodes)
    restore_op_name = meta_graph.saver_def.restore_op_name
    saved_tensors = trace_restore_op(graph, restore_op_name) if restore_op_name else {}
    signatures, unsupported_signatures = _read_signatures(meta_graph, graph.nodes)
    initializers = _list_initializers(meta_graph)
    _inline_unsaved_variables(graph.nodes, initializers, saved_tensors)

    tensors = [tensor for item in signatures.values() for tensor in (*item.inputs.values(), *item.outputs.values())]
    nodes = graph.nodes.sort_nodes([*(tensor.source.node for tensor in tensors), *initializers])
    graph.read_functions(nodes)
    assets = directory.read_assets(sorted({name for node_name, name in asset_names.items() if node_name in nodes}))
    arrays = directory.read_saved_tensors({name: saved_tensors[name] for name in nodes if name in saved_tensors})
    for name, node_arrays in arrays.items():
        tracker.add_bound_weight(name, sum(array.nbytes for array in node_arrays))
    variables = _build_variables(meta_graph, nodes.values(), arrays)
    for name in [name for name in arrays if name not in variables]:
        import_nodes = _build_table_import(name, arrays[name])
        nodes |= {node.name: node for node in import_nodes}
        initializers.append(import_nodes[-1].name)
    graph_spec = GraphSpec(
        "saved_model",
        nodes,
        signatures,
        graph.functions,
        variables,
        tuple(initializers),
        assets,
        unsupported_signatures,
    )
    version = meta_graph.meta_info_def.tensorflow_version
    return ModelSpec("keras3", LayerSpec("Graph", "saved_model"), keras_version=version, graph=graph_spec)


class _ModelDirectory:
    """The directory of a saved_model.pb. Uploads often lose subdirectories, so a file directly in it also matches."""

    def __init__(self, files: dict[str, ModelFile], directory: str) -> None:
        self._files = files
        self._directory = directory

    def _find_files(self, subdirectory: str, names: Iterable[str]) -> list[ModelFile]:
        """Return the files `names` in `subdirectory`. Raises MissingFilesError with all that are absent."""
        files = []
        missing_names = []
        for name in map(normalize_file_name, names):
            if name.partition("/")[0] == "..":
                raise ModelError(f"expected the name of a file in {subdirectory}/, got {quote_value(name)}")
            if file := self._files.get(f"{self._directory}{subdirectory}/{name}") or self._files.get(
                self._directory + name
            ):
                files.append(file)
            else:
                missing_names.append(f"{subdirectory}/{name}")
        if missing_names:
            raise MissingFilesError(
                f"the SavedModel is incomplete: it lacks {format_list(missing_names)}. "
                f"Send its whole directory, with {subdirectory}/, or a zip of it",
                missing_names,
            )
        return files

    def read_assets(self, names: list[str]) -> dict[str, bytes]:
        return {name: file.read_bytes() for name, file in zip(names, self._find_files("assets", names), strict=True)}

    def read_saved_tensors(self, tensors: dict[str, list[SavedTensor]]) -> dict[str, list[Array]]:
        if not tensors:
            return {}

        def find_files(suffixes: list[str]) -> list[ModelFile]:
            return self._find_files("variables", (f"variables{suffix}" for suffix in suffixes))

        arrays = read_checkpoint(find_files, {tensor.key for items in tensors.values() for tensor in items})
        return {name: [item.select_values(arrays[item.key]) for item in items] for name, items in tensors.items()}


def _select_meta_graph(saved_model: Message, file_name: str) -> Message:
    """Return the only meta graph, or else the one for serving on a CPU: it has "serve" and the minimum tag count."""
    meta_graphs = saved_model.meta_graphs
    if not meta_graphs:
        raise ModelError(f'"{file_name}" is empty or corrupt: it contains no graph')
    if len(meta_graphs) == 1:
        return meta_graphs[0]
    candidates = [meta_graph for meta_graph in meta_graphs if "serve" in meta_graph.meta_info_def.tags]
    if not candidates:
        tags = [list(meta_graph.meta_info_def.tags) for meta_graph in meta_graphs[:10]]
        raise ModelError(f'expected a graph with the tag "serve" in "{file_name}", got the tags {format_repr(tags)}')
    return min(candidates, key=lambda item: ("tpu" in item.meta_info_def.tags, len(item.meta_info_def.tags)))


def _read_signatures(meta_graph: Message, table: NodeTable) -> tuple[dict[str, SignatureSpec], dict[str, str]]:
    """Return the signatures, with the default first, and the reason why each other one cannot be served."""
    names = sorted(name for name in meta_graph.signature_def if name not in _INTERNAL_SIGNATURES)
    if not names:
        raise UnsupportedError(
            "the SavedModel has no signature, so it states no inputs or outputs. "
            "Save it with model.export(), or pass signatures= to tf.saved_model.save()"
        )
    default_name = next((name for name in _DEFAULT_SIGNATURES if name in names), names[0])

    def describe_tensors(infos: Message) -> dict[str, SignatureTensor]:
        return {key: table.describe_tensor(table.resolve_output(infos[key].name), infos[key]) for key in sorted(infos)}

    signatures: dict[str, SignatureSpec] = {}
    reasons: dict[str, str] = {}
    for name in dict.fromkeys([default_name, *names]):
        signature = meta_graph.signature_def[name]
        inputs = signature.inputs
        outputs = signature.outputs
        if composite_keys := sorted(key for infos in (inputs, outputs) for key in infos if not infos[key].name):
            reasons[name] = f"expected dense tensors, got the sparse or ragged {format_list(composite_keys)}"
        else:
            method_name = signature.method_name or SignatureSpec.method_name
            signatures[name] = SignatureSpec(describe_tensors(inputs), describe_tensors(outputs), method_name)
    if default_name in reasons:
        raise UnsupportedError(f"signature {quote_value(default_name)}: {reasons[default_name]}")
    return signatures, reasons


def _list_initializers(meta_graph: Message) -> list[str]:
    collections = meta_graph.collection_def
    names = (
        [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
        or collections["saved_model_main_op"].node_list.value
        or collections["legacy_init_op"].node_list.value
    )
    return [name.partition(":")[0] for name in names]


def _bind_assets(meta_graph: Message, table: NodeTable) -> dict[str, str]:
    """Replace each node that TensorFlow feeds with an asset's path by the asset's name. Return the names by node."""
    packed_assets = meta_graph.collection_def["saved_model_assets"].any_list.value
    assets = meta_graph.asset_file_def or [
        parse_message("AssetFile", item.value, "an asset") if item.value else item.expanded for item in packed_assets
    ]
    names = {asset.tensor_info.name.partition(":")[0]: asset.filename for asset in assets}
    table.specs |= {node: create_constant(node, np.array(name, object)) for node, name in names.items()}
    return names


def _inline_unsaved_variables(table: NodeTable, initializers: list[str], saved_names: Iterable[str]) -> None:
    """Replace each variable that only `initializers` assign by its value. TensorFlow 2 holds an asset's path in one."""
    nodes = table.sort_nodes(initializers)
    assignments = {node.inputs[0].node: node for node in nodes.values() if node.op in ASSIGN_OPS}
    inlined_names = assignments.keys() - saved_names
    for name in inlined_names:
        assignment = assignments[name]
        table.specs[name] = create_identity(name, assignment.inputs[1])
        table.specs[assignment.name] = create_identity(assignment.name, assignment.inputs[1])
    for name, message in table.messages.items():
        if message.op == "ReadVariableOp" and message.input[0] in inlined_names:
            table.specs[name] = replace(table.read_node(name), op="Identity", attributes={})


def _build_variables(
    meta_graph: Message, nodes: Iterable[NodeSpec], arrays: dict[str, list[Array]]
) -> dict[str, VariableSpec]:
    trainable_names = {item.variable.name for item in meta_graph.object_graph_def.nodes if item.variable.trainable}
    for content in meta_graph.collection_def["trainable_variables"].bytes_list.value:
        trainable_names.add(parse_message("CollectedVariable", content, "a variable").variable_name.partition(":")[0])
    variables = {}
    for node in (node for node in nodes if node.op in VARIABLE_OPS):
        if node.name not in arrays:
            raise ModelError(f"the SavedModel does not restore a value to variable {quote_value(node.name)}")
        array = arrays[node.name][0]
        _check_variable_type(node, array)
        # TensorFlow 2 adds a suffix to the name of the node if two variables have the same name.
        is_trainable = not trainable_names.isdisjoint((node.name, node.name.rpartition("_")[0]))
        variables[node.name] = VariableSpec(node.name, array, is_trainable)
    return variables


def _check_variable_type(node: NodeSpec, array: Array) -> None:
    dtype = str(node.attributes.get("dtype")).replace("bfloat16", "float32").removeprefix("q")
    shape = node.attributes.get("shape") or array.shape  # an old graph also writes an unknown shape as empty
    has_shape = len(shape) == array.ndim and all(size in (None, array.shape[axis]) for axis, size in enumerate(shape))
    if not has_shape or dtype != get_dtype_name(array):
        raise ModelError(
            f"expected {dtype} {list(shape)} for variable {quote_value(node.name)}, got {get_dtype_name(array)} "
            f"{list(array.shape)}. The checkpoint belongs to another model"
        )


def _build_table_import(table_name: str, arrays: list[Array]) -> list[NodeSpec]:
    """Return the nodes that fill a mutable hash table with its saved keys and values."""
    parts = [
        create_constant(f"{table_name}:{key}", array) for key, array in zip(("keys", "values"), arrays, strict=True)
    ]
    inputs = (NodeOutput(table_name), *(NodeOutput(part.name) for part in parts))
    attributes = {"Tin": parts[0].attributes["dtype"], "Tout": parts[1].attributes["dtype"]}
    return [*parts, NodeSpec(f"{table_name}:import", "LookupTableImportV2", inputs, attributes)]
