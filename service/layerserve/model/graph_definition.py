"""GraphDefinition, the ModelDefinition of one signature of a TensorFlow graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from layerserve import graph as g
from layerserve.errors import InputError, ModelError
from layerserve.graph import Shape, Value
from layerserve.layers import LoweredModel
from layerserve.layers.graph_import.program import GraphProgram, LoadedGraph
from layerserve.layers.lowered_model import RecurrentState
from layerserve.model.definition import infer_single_score_types, infer_specs, name_layer_outputs
from layerserve.model.graph_probing import (
    find_state_variables,
    has_dependent_rows,
    infer_output_specs,
    lower_with_trial_sizes,
    mark_unbatched_inputs,
)
from layerserve.model.name_scopes import NameScope, group_by_name_scope
from layerserve.model.pixel_range import rescales_pixels
from layerserve.model.signature import LayerPath, ModelSignature
from layerserve.spec import Array, TensorSpec, Weight


@dataclass(frozen=True)
class GraphDefinition:
    program: GraphProgram
    signature: ModelSignature
    scopes: list[NameScope]
    state_variables: dict[str, str]  # the node of each state, by the state's name
    rescales_pixels: bool

    @classmethod
    def from_graph(cls, graph: LoadedGraph, signature_name: str) -> Self:
        """Infer the signature `signature_name`. Raises ModelError if it cannot be served."""
        program = GraphProgram(graph, signature_name)
        try:
            inputs, first, second = lower_with_trial_sizes(program)
        except ModelError:
            program.reject_unsupported_ops()
            raise
        if first.resolved_scalars:  # the trials did not take every branch that the data can select
            program.reject_unsupported_ops()
        if state_variables := find_state_variables(first):
            batch_size = first.lowered.inputs[0].shape[0]
            inputs = [replace(spec, shape=(batch_size, *spec.shape[1:])) for spec in inputs]
        outputs = infer_output_specs(program, first, second)
        inputs = mark_unbatched_inputs(program, inputs, first)
        scopes = group_by_name_scope(first)
        other_outputs = {scope.name: y for scope, y in group_by_name_scope(second).items()}
        layer_call_specs: dict[LayerPath, list[list[TensorSpec]]] = {}
        for scope, y in scopes.items():
            first.lowered.layer_outputs[(scope.name,)] = [[y]]
            layer_call_specs[(scope.name,)] = [infer_specs([scope.name], [y], [other_outputs.get(scope.name, y)])]
        signature = ModelSignature(
            inputs=inputs,
            outputs=outputs,
            states=[TensorSpec(name, first.variables[node].shape, "float32") for name, node in state_variables.items()],
            has_dynamic_dimensions=bool(first.lowered.dynamic_dimensions or second.lowered.dynamic_dimensions),
            layer_call_specs=layer_call_specs,
            layer_outputs=name_layer_outputs(layer_call_specs),
            single_score_types=infer_single_score_types(first.lowered, outputs, layer_call_specs),
            has_dependent_rows=has_dependent_rows(program, inputs, first),
            default_batch_size=None,
        )
        is_rescaling = rescales_pixels(g.Graph(first.lowered.inputs, first.lowered.outputs))
        return cls(program, signature, list(scopes), state_variables, is_rescaling)

    @property
    def input_count(self) -> int:
        return len(self.signature.inputs)

    @property
    def weights(self) -> Sequence[Weight]:
        return list(self.program.graph.resources.weights.values())

    def lower_to_graph(
        self,
        input_shapes: Sequence[Shape],
        *,
        training: bool = False,
        carry_state: bool = False,
        dynamic_sizes: tuple[int, ...] = (),
    ) -> LoweredModel:
        for spec, shape in zip(self.signature.inputs, input_shapes, strict=True):
            if spec.shape[0] not in (None, shape[0]):
                raise ModelError(f'input "{spec.name}": expected {spec.shape[0]} on axis 0, got {shape[0]}')
        lowered = LoweredModel(carry_state=carry_state, dynamic_sizes=dynamic_sizes)
        initial_states = {node: self.program.graph.resources.variables[node] for node in self.state_variables.values()}
        if carry_state:
            initial_states = {node: g.placeholder(x.shape, x.dtype) for node, x in initial_states.items()}
        lowering = self.program.lower_signature(lowered, input_shapes, initial_states)
        if len(lowered.dynamic_dimensions) > len(dynamic_sizes) and not self.signature.has_dynamic_dimensions:
            raise ModelError("for these shapes, a condition or a size depends on the data")
        for name, node in self.state_variables.items():
            lowered.states[name] = RecurrentState(initial_states[node], lowering.variables[node])
        lowered.layer_outputs = _ScopeOutputs(
            {(scope.name,): [[y]] for scope, y in group_by_name_scope(lowering).items()}
        )
        if self.signature.has_dependent_rows:
            lowered.outputs = list(map(_mark_rows_dependent, lowered.outputs))
            for calls in lowered.layer_outputs.values():
                calls[0][0] = _mark_rows_dependent(calls[0][0])
        return lowered


class _ScopeOutputs(dict[LayerPath, list[list[Value]]]):
    def __missing__(self, path: LayerPath) -> list[list[Value]]:
        raise InputError(f'outputs: the name scope "{path[0]}" computes nothing for these inputs')


def _mark_rows_dependent(y: Value) -> Value:
    """Return `y` through an op that prevents the engine from splitting the batch, and the batcher from merging it."""
    marked = g.host_callback(_return_array, [y], y.shape, y.dtype, rowwise=False)
    return marked.replace_inputs([y], is_identity=True)


def _return_array(array: Array) -> Array:
    return array
