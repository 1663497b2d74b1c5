"""ModelDefinition, which is all that prediction needs from a model format, and its implementation for Keras layers."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from layerserve.data.ranking import ScoreType
from layerserve.errors import ModelError
from layerserve.graph import Shape, Value
from layerserve.layers import LoweredModel, get_input_specs, infer_shapes, lower_model
from layerserve.model.score_types import infer_score_types
from layerserve.model.signature import LayerOutputRef, LayerPath, ModelSignature
from layerserve.spec import LayerSpec, TensorSpec, Weight, deduplicate_names


class ModelDefinition(Protocol):
    """An immutable description of a computation and its weights. Edits and exports need a KerasDefinition."""

    @property
    def signature(self) -> ModelSignature: ...

    @property
    def weights(self) -> Sequence[Weight]: ...

    def lower_to_graph(
        self,
        input_shapes: Sequence[Shape],
        *,
        training: bool = False,
        carry_state: bool = False,
        dynamic_sizes: tuple[int, ...] = (),
    ) -> LoweredModel:
        """Build the graph for `input_shapes`, or raise ModelError if the model cannot take them.

        With `carry_state`, the initial states are placeholders instead of zeros. `dynamic_sizes` are the sizes of the
        data-dependent dimensions that are already resolved.
        """


@dataclass(frozen=True)
class KerasDefinition:
    """A Sequential or Functional model whose layers hold their weights."""

    network: LayerSpec
    signature: ModelSignature

    @classmethod
    def from_network(cls, network: LayerSpec) -> Self:
        """Infer the signature of `network`. Raises ModelError if its layers do not form a valid model."""
        return cls(network, _infer_signature(network))

    @property
    def weights(self) -> Sequence[Weight]:
        return self.network.list_weights()

    def lower_to_graph(
        self,
        input_shapes: Sequence[Shape],
        *,
        training: bool = False,
        carry_state: bool = False,
        dynamic_sizes: tuple[int, ...] = (),
    ) -> LoweredModel:
        return lower_model(
            self.network, input_shapes, training=training, carry_state=carry_state, dynamic_sizes=dynamic_sizes
        )


def _infer_signature(network: LayerSpec) -> ModelSignature:
    """Lower `network` with two different sizes on each unknown axis, and compare the resulting shapes."""
    if not network.layers:
        return ModelSignature([], [])
    lowerings = infer_shapes(network)
    first = lowerings[0]
    second = lowerings[-1]
    for path, calls in first.layer_outputs.items():
        if path and list(map(len, calls)) != list(map(len, second.layer_outputs[path])):
            raise ModelError(f'layer "{path[-1]}" gives a number of outputs that depends on an axis of unknown size')

    output_names = list(network.outputs) or _name_sequential_outputs(network, len(first.outputs))
    outputs = infer_specs(output_names, first.outputs, second.outputs)
    states = infer_specs(
        list(first.states),
        [state.final for state in first.states.values()],
        [state.final for state in second.states.values()],
    )
    layer_call_specs = {
        path: [
            infer_specs([path[-1]] * len(first_values), first_values, second_values)
            for first_values, second_values in zip(
                first.layer_outputs.get(path, []), second.layer_outputs.get(path, []), strict=True
            )
        ]
        for path in _iter_layer_paths(network, ())
    }
    return ModelSignature(
        inputs=get_input_specs(network),
        outputs=outputs,
        states=states,
        has_dynamic_dimensions=bool(first.dynamic_dimensions),
        layer_call_specs=layer_call_specs,
        layer_outputs=name_layer_outputs(layer_call_specs),
        single_score_types=infer_single_score_types(first, outputs, layer_call_specs),
    )


def infer_single_score_types(
    lowered: LoweredModel, outputs: Sequence[TensorSpec], layer_call_specs: Mapping[LayerPath, list[list[TensorSpec]]]
) -> dict[int | LayerOutputRef, ScoreType]:
    """Return the score type of each model output and layer output that has one number per row."""

    def is_single_number(spec: TensorSpec) -> bool:
        return all(size == 1 for size in spec.shape[1:])

    values: dict[int | LayerOutputRef, Value] = {
        LayerOutputRef(path, call_index, output_index): lowered.layer_outputs[path][call_index][output_index]
        for path, calls in layer_call_specs.items()
        for call_index, specs in enumerate(calls)
        for output_index, spec in enumerate(specs)
        if is_single_number(spec)
    }
    values |= {index: lowered.outputs[index] for index, spec in enumerate(outputs) if is_single_number(spec)}
    score_types = infer_score_types(values.values())
    return {ref: score_types[value] for ref, value in values.items()}


def infer_specs(
    names: Sequence[str], first_values: Sequence[Value], second_values: Sequence[Value]
) -> list[TensorSpec]:
    """Return a spec per name, with None for each axis whose size differs between the two lowerings."""
    specs = []
    for name, first, second in zip(names, first_values, second_values, strict=True):
        shape = tuple(size if size == other else None for size, other in zip(first.shape, second.shape, strict=False))
        specs.append(TensorSpec(name, shape, first.dtype))
    return specs


def _name_sequential_outputs(network: LayerSpec, output_count: int) -> list[str]:
    last_layer = network.layers[-1]
    if output_count and last_layer.output_structure == "dict":
        return list(last_layer.outputs)
    return deduplicate_names([last_layer.name] * output_count)


def name_layer_outputs(layer_call_specs: Mapping[LayerPath, list[list[TensorSpec]]]) -> dict[str, LayerOutputRef]:
    """Name a layer's first output "name", and its further outputs "name:1", "name:2" and so on.

    A layer of a nested model is "model/name", and also "name" if no other layer has that name.
    """
    name_counts = Counter(path[-1] for path in layer_call_specs)
    refs_by_name: dict[str, LayerOutputRef] = {}
    for path in sorted(layer_call_specs, key=len):
        refs = [
            LayerOutputRef(path, call_index, output_index)
            for call_index, specs in enumerate(layer_call_specs[path])
            for output_index in range(len(specs))
        ]
        names = ["/".join(path)]
        if name_counts[path[-1]] == 1:
            names.append(path[-1])
        for name in names:
            for index, ref in enumerate(refs):
                refs_by_name.setdefault(f"{name}:{index}" if index else name, ref)
    return refs_by_name


def _iter_layer_paths(network: LayerSpec, prefix: LayerPath) -> Iterator[LayerPath]:
    for layer in network.layers:
        yield (*prefix, layer.name)
        if layer.class_name in ("Sequential", "Functional"):
            yield from _iter_layer_paths(layer, (*prefix, layer.name))
