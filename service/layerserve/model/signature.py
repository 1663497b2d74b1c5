"""The names, shapes and dtypes of a model's inputs, outputs, states and layer outputs."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from layerserve.data.ranking import ScoreType
from layerserve.data.validation import is_label_count_compatible
from layerserve.defaults import DEFAULT_BATCH_SIZE
from layerserve.errors import InputError
from layerserve.input_specs import UnbatchedInputSpec
from layerserve.spec import TensorSpec
from layerserve.utils.formatting import quote_value, truncate_text

LayerPath: TypeAlias = tuple[str, ...]


class LayerOutputRef(NamedTuple):
    """One output of one call of a layer."""

    path: LayerPath
    call_index: int
    output_index: int


@dataclass(frozen=True, eq=False)
class ModelSignature:
    """The interface of a model. It holds no weights."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    states: list[TensorSpec] = field(default_factory=list)  # of stateful RNNs
    # A size depends on the input values, such as the token count of the longest text in a batch.
    has_dynamic_dimensions: bool = False
    # The outputs of each call of each layer, including the layers of nested models.
    layer_call_specs: dict[LayerPath, list[list[TensorSpec]]] = field(default_factory=dict)
    # The layer outputs that a request can select, by name.
    layer_outputs: dict[str, LayerOutputRef] = field(default_factory=dict)
    # For each model output (by index) and layer output that has one number per row: what its range makes it.
    single_score_types: dict[int | LayerOutputRef, ScoreType] = field(default_factory=dict)
    # The rows interact, even if the lowered graph does not show it, so batches are never split or merged.
    has_dependent_rows: bool = False
    # The rows per run if the rows interact and the call sets no batch_size. With None, a call is one run.
    default_batch_size: int | None = DEFAULT_BATCH_SIZE

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.outputs)

    @cached_property
    def fixed_batch_size(self) -> int | None:
        """The batch size that every input declares, if they all declare the same one."""
        batch_sizes = {spec.shape[0] for spec in self.inputs}
        return batch_sizes.pop() if len(batch_sizes) == 1 else None

    @cached_property
    def has_common_batch_axis(self) -> bool:
        """Whether axis 0 of every input is the same batch axis, so that a call can be split into batches."""
        is_unbatched = any(isinstance(spec, UnbatchedInputSpec) for spec in self.inputs)
        return len({spec.shape[0] for spec in self.inputs}) == 1 and not is_unbatched

    @cached_property
    def any_batch_inputs(self) -> list[TensorSpec]:
        """The inputs, with a batch axis of any size."""
        return [replace(spec, shape=(None, *spec.shape[1:])) for spec in self.inputs]

    def filter_compatible_labels(self, labels: list[str] | None) -> list[str] | None:
        """Return `labels`, or None if no output has that many classes: they then belong to another model."""
        return labels if labels is not None and is_label_count_compatible(labels, self.outputs) else None

    def select_outputs(self, names: Sequence[str] | None) -> list[int | LayerOutputRef]:
        """Return the index of each model output, or the reference to each layer output, in `names`.

        None selects all model outputs. Raises InputError if `names` is empty or holds an unknown name.
        """
        if names is None:
            return list(range(len(self.outputs)))
        if not names:
            raise InputError("outputs: expected the names of one or more outputs or layers, got none")
        return [self._select_output(name) for name in names]

    def get_output_specs(self, names: Sequence[str] | None) -> list[TensorSpec]:
        """Return the spec of each output that `select_outputs(names)` selects."""
        return [
            self.outputs[ref]
            if isinstance(ref, int)
            else self.layer_call_specs[ref.path][ref.call_index][ref.output_index]
            for ref in self.select_outputs(names)
        ]

    def find_unexposed_output(self, names: Sequence[str], exposed_names: Sequence[str]) -> str | None:
        """Return the first of `names` that is neither a model output nor an output that `exposed_names` selects.

        A layer's name exposes all of its outputs, under each of their names. Raises InputError for an unknown name.
        """
        for name in names:
            if isinstance(ref := self._select_output(name), int):
                continue
            exposed_refs = [self.layer_outputs.get(exposed_name) for exposed_name in exposed_names]
            if ref not in exposed_refs and LayerOutputRef(ref.path, 0, 0) not in exposed_refs:
                return name
        return None

    def _select_output(self, name: str) -> int | LayerOutputRef:
        if name in self.output_names:
            return self.output_names.index(name)
        if name in self.layer_outputs:
            return self.layer_outputs[name]
        message = f"unknown output {quote_value(str(name))}: expected {', '.join(self.output_names)} or a layer name"
        if similar_names := difflib.get_close_matches(truncate_text(str(name)), self.layer_outputs):
            message += f", such as {', '.join(similar_names)}"
        raise InputError(message)
