"""The signatures of a graph: the resolution of their names, and their compilation on first use."""

from contextlib import suppress
from typing import NamedTuple

from layerserve.errors import InputError, LayerserveError, ModelError, UnsupportedError
from layerserve.graph_spec import GraphSpec, SignatureSpec
from layerserve.layers.graph_import.program import LoadedGraph
from layerserve.model.compiled_model import CompiledModel
from layerserve.model.graph_definition import GraphDefinition
from layerserve.model.graph_probing import read_tensor_spec
from layerserve.spec import TensorSpec, Weight, deduplicate_names
from layerserve.utils.formatting import format_list, format_value

DEFAULT_SIGNATURE_NAME = "serving_default"


class SignatureInfo(NamedTuple):
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    method_name: str = SignatureSpec.method_name


def list_declared_signatures(graph: GraphSpec) -> dict[str, SignatureInfo]:
    """Return the signatures as the file declares them, without those whose dtypes or shapes are not supported."""
    signatures = {}
    for name, signature in graph.signatures.items():
        with suppress(ModelError):
            inputs, outputs = (
                [read_tensor_spec(key, tensor) for key, tensor in tensors.items()]
                for tensors in (signature.inputs, signature.outputs)
            )
            signatures[name] = SignatureInfo(inputs, outputs, signature.method_name)
    return signatures


def resolve_signature_name(graph: GraphSpec | None, name: object) -> str:
    """Return the key of the signature `name`. None, "" and "serving_default" select the default one."""
    names = list(graph.signatures) if graph else [DEFAULT_SIGNATURE_NAME]
    if isinstance(name, str) and name in names:
        return name
    if graph and isinstance(name, str) and name in graph.unsupported_signatures:
        raise UnsupportedError(f"signature {format_value(name)}: {graph.unsupported_signatures[name]}")
    if name not in (None, "", DEFAULT_SIGNATURE_NAME):
        raise InputError(f"signature_name: expected {format_list(names)}, got {format_value(name)}")
    return names[0]


class GraphSignatures:
    """The CompiledModel of each signature that was used. It is thread-safe, and the copies of a Model share it."""

    def __init__(self, graph: GraphSpec, thread_count: int | None, max_workspace_bytes: int | None) -> None:
        self._graph = LoadedGraph(graph)
        self._limits = thread_count, max_workspace_bytes
        self._models: dict[str, CompiledModel] = {}
        self._errors: dict[str, tuple[type[LayerserveError], str]] = {}

    def compile_signature(self, name: str | None) -> CompiledModel:
        """Return the model for the signature `name`. Raises ModelError if it cannot be served."""
        name = resolve_signature_name(self._graph.spec, name)
        if name in self._errors:
            error_class, message = self._errors[name]
            raise error_class(message)
        if name not in self._models:
            try:
                definition = GraphDefinition.from_graph(self._graph, name)
            except LayerserveError as error:
                self._errors[name] = type(error), str(error)
                raise
            self._models.setdefault(name, CompiledModel(definition, *self._limits))
        return self._models[name]

    def get_variables(self) -> dict[str, Weight]:
        """Return the variables by name."""
        weights = self._graph.variable_weights
        return dict(zip(deduplicate_names(weight.name for weight in weights), weights, strict=True))

    def count_other_bytes(self, current: CompiledModel) -> int:
        """Return the memory of the signatures other than `current`, without the weights, which they share."""
        return sum(model.engine.nbytes for model in list(self._models.values()) if model is not current)
