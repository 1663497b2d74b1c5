"""A model's summary, as JSON and as the text table of Keras 2."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from layerserve.errors import InputError
from layerserve.model.definition import ModelDefinition
from layerserve.model.graph_definition import GraphDefinition
from layerserve.model.signature import ModelSignature
from layerserve.spec import Config, LayerSpec, ModelSpec, TensorRef, TensorSpec, Weight
from layerserve.utils.formatting import escape_unprintable


class _TableLayout(NamedTuple):
    line_length: int
    positions: Sequence[float]  # the right edge of each column, as a fraction of `line_length`


_COLUMN_HEADERS = ("Layer (type)", "Output Shape", "Param #", "Connected to")
_SEQUENTIAL_LAYOUT = _TableLayout(65, (0.45, 0.85, 1.0))
_GRAPH_LAYOUT = _TableLayout(98, (0.33, 0.55, 0.67, 1.0))
_MIN_LINE_LENGTH = 20
_MAX_LINE_LENGTH = 1000


class _Row(NamedTuple):
    """A layer, or a name scope of a graph."""

    name: str
    class_name: str
    outputs_by_call: Sequence[Sequence[TensorSpec]]
    parameter_count: int
    is_trainable: bool
    inputs: Sequence[TensorRef]


def _list_rows(spec: ModelSpec, definition: ModelDefinition) -> list[_Row]:
    network = spec.network
    specs = definition.signature.layer_call_specs
    if isinstance(definition, GraphDefinition):
        return [_Row(x.name, "InputLayer", [[x]], 0, False, []) for x in definition.signature.inputs] + [
            _Row(name, main_op, specs[(name,)], parameter_count, is_trainable, list(map(TensorRef, inputs)))
            for name, main_op, inputs, parameter_count, is_trainable in definition.scopes
        ]
    inputs_by_layer = _get_layer_inputs(network)
    return [
        _Row(
            name=layer.name,
            class_name=layer.class_name,
            outputs_by_call=specs[(layer.name,)],
            parameter_count=_count_parameters(layer.list_weights()),
            is_trainable=network.trainable and layer.trainable,
            inputs=inputs_by_layer[layer],
        )
        for layer in _get_listed_layers(network)
    ]


def describe_model(spec: ModelSpec, definition: ModelDefinition) -> Config:
    """Return the summary as a JSON-compatible dict."""
    network = spec.network
    signature = definition.signature
    total_count = _count_parameters(definition.weights)
    trainable_count = _count_parameters(network.list_trainable_weights())
    layers = [
        {
            "name": row.name,
            "class_name": row.class_name,
            "output_shapes": [list(output.shape) for outputs in row.outputs_by_call for output in outputs],
            "params": row.parameter_count,
            "trainable": row.is_trainable,
            "inputs": list(dict.fromkeys(source.layer for source in row.inputs)),
        }
        for row in _list_rows(spec, definition)
    ]
    graph_fields = {"format": spec.graph.format, "signatures": list(spec.graph.signatures)} if spec.graph else {}
    return {
        "name": network.name,
        "class_name": network.class_name,
        **graph_fields,
        "dialect": spec.dialect,
        "inputs": _serialize_tensor_specs(signature.inputs),
        "outputs": _serialize_tensor_specs(signature.outputs),
        "states": _serialize_tensor_specs(signature.states),
        "layers": layers,
        "params": {"total": total_count, "trainable": trainable_count, "non_trainable": total_count - trainable_count},
        "labels": signature.filter_compatible_labels(spec.labels),
    }


def _serialize_tensor_specs(specs: Sequence[TensorSpec]) -> list[Config]:
    return [{"name": spec.name, "shape": list(spec.shape), "dtype": spec.dtype} for spec in specs]


def _count_parameters(weights: Sequence[Weight]) -> int:
    return sum(weight.array.size for weight in weights)


def _get_listed_layers(network: LayerSpec) -> list[LayerSpec]:
    """Return the layers that the summary lists. As in Keras, a Sequential omits its input layer."""
    return network.layers[1:] if network.class_name == "Sequential" else network.layers


def _get_layer_inputs(network: LayerSpec) -> dict[LayerSpec, list[TensorRef]]:
    if network.class_name == "Sequential":
        return {layer: [TensorRef(previous.name)] for previous, layer in itertools.pairwise(network.layers)}
    return {layer: [source for call in layer.calls for source in call.sources] for layer in network.layers}


def _is_sequential_like(signature: ModelSignature, rows: Sequence[_Row]) -> bool:
    """Return whether the model has at most one input, and each layer at most one input and one consumer."""
    consumer_counts = Counter(source.layer for row in rows for source in row.inputs)
    return (
        len(signature.inputs) <= 1
        and all(len(row.inputs) <= 1 for row in rows)
        and all(count <= 1 for count in consumer_counts.values())
    )


def format_summary_table(
    spec: ModelSpec, definition: ModelDefinition, line_length: int | None, positions: Sequence[float] | None
) -> str:
    """Return the summary as a table. `line_length` and `positions` are as in Keras's `Model.summary`."""
    network = spec.network
    rows = _list_rows(spec, definition)
    default_layout = _SEQUENTIAL_LAYOUT if _is_sequential_like(definition.signature, rows) else _GRAPH_LAYOUT
    width, column_widths = _resolve_layout(default_layout, line_length, positions)

    lines = [
        f'Model: "{escape_unprintable(network.name)}"',
        "_" * width,
        *_format_row([[header] for header in _COLUMN_HEADERS], column_widths),
        "=" * width,
    ]
    for index, row in enumerate(rows):
        if index > 0:
            lines.append("_" * width)
        cells = [
            [f"{row.name} ({row.class_name})"],
            [_format_output_shapes(row.outputs_by_call)],
            [str(row.parameter_count)],
            [f"{source.layer}[{source.call}][{source.index}]" for source in row.inputs],
        ]
        lines += _format_row(cells, column_widths)
    total_count = _count_parameters(definition.weights)
    trainable_count = _count_parameters(network.list_trainable_weights())
    lines += [
        "=" * width,
        f"Total params: {total_count:,}",
        f"Trainable params: {trainable_count:,}",
        f"Non-trainable params: {total_count - trainable_count:,}",
        "_" * width,
    ]
    return "\n".join(lines)


def _resolve_layout(
    default: _TableLayout, line_length: int | None, positions: Sequence[float] | None
) -> tuple[int, list[int]]:
    """Return the line length and the width of each column, in characters.

    `positions` are fractions of the line length if the last one is at most 1, and otherwise character offsets.
    """
    column_count = len(default.positions)
    if line_length is None:
        line_length = default.line_length
    if not positions:
        positions = default.positions
    if line_length not in range(_MIN_LINE_LENGTH, _MAX_LINE_LENGTH + 1):
        raise InputError(f"expected line_length to be from {_MIN_LINE_LENGTH} to {_MAX_LINE_LENGTH}, got {line_length}")
    if len(positions) < column_count or not all(0 < position <= _MAX_LINE_LENGTH for position in positions):
        raise InputError(
            f"expected {column_count} positions from 0 to {_MAX_LINE_LENGTH} for this model, got {list(positions)}"
        )
    scale = line_length if positions[-1] <= 1 else 1
    offsets = [int(position * scale) for position in positions[:column_count]]
    column_widths = [right - left for left, right in itertools.pairwise([0, *offsets])]
    if min(column_widths) < 2:
        raise InputError(f"expected increasing positions, at least 2 characters apart, got {list(positions)}")
    return int(line_length), column_widths


def _format_output_shapes(outputs_by_call: Sequence[Sequence[TensorSpec]]) -> str:
    """Return the output shapes of a layer, or "multiple" if they differ between its calls."""
    distinct_shapes = {tuple(output.shape for output in outputs) for outputs in outputs_by_call}
    if len(distinct_shapes) != 1:
        return "multiple"
    (shapes,) = distinct_shapes
    return str(shapes[0]) if len(shapes) == 1 else str(list(shapes))


def _format_row(cells: Sequence[Sequence[str]], column_widths: Sequence[int]) -> list[str]:
    """Return the lines of one row. Each string of a cell starts a new line, and wraps if it exceeds the column."""
    columns = []
    for cell, column_width in zip(cells, column_widths, strict=False):
        text_width = column_width - 1
        texts = map(escape_unprintable, cell)
        columns.append(
            [text[start : start + text_width] for text in texts for start in range(0, len(text), text_width)]
        )
    return [
        "".join(text.ljust(column_width) for text, column_width in zip(line, column_widths, strict=True))
        for line in itertools.zip_longest(*columns, fillvalue="")
    ]
