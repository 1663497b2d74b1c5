"""Recurrent layers: cells scanned along the time axis, with masks, initial states and stateful mode."""

from itertools import islice
from typing import Any, NamedTuple

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Value
from layerserve.layers.cells import CELL_BUILDERS, RnnCell, build_conv_lstm_cell
from layerserve.layers.layer_context import Layer
from layerserve.layers.lowered_model import RecurrentState
from layerserve.layers.registry import layer
from layerserve.layers.spatial import get_spatial_rank, is_channels_first
from layerserve.spec import LayerSpec
from layerserve.utils.nest import flatten_structure

CONV_LSTM_CLASSES = ("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")
RNN_CLASSES = ("RNN", *CELL_BUILDERS, *CONV_LSTM_CLASSES)
CELL_CLASSES = (*(f"{name}Cell" for name in CELL_BUILDERS), "StackedRNNCells")


class RnnResult(NamedTuple):
    """`outputs` is in input order for either direction. `last_output` is that of the step that ran last."""

    outputs: Value
    last_output: Value
    states: list[Value]


def _create_cell_layers(layer: Layer, spec: LayerSpec) -> list[Layer]:
    """Return the context of the cell `spec`, or of each of its cells if it is a stack."""
    if spec.class_name not in CELL_CLASSES:
        layer.raise_unsupported(f"a cell of the class {spec.class_name}")
    sublayer = layer.create_sublayer(spec)
    if spec.class_name != "StackedRNNCells":
        return [sublayer]
    if not spec.layers:
        sublayer.raise_error("expected at least one cell, got none")
    return [cell for cell_spec in spec.layers for cell in _create_cell_layers(sublayer, cell_spec)]


def _run_cells(
    layer: Layer, cell_layers: list[Layer], x: Value, initial_states: list[Value] | None, mask: Value | None
) -> RnnResult:
    """Run each of `cell_layers` over the full sequence in turn, which is equivalent to interleaving their steps."""
    goes_backwards = layer.flag("go_backwards")
    state_counts = [2 if "LSTM" in cell_layer.spec.class_name else 1 for cell_layer in cell_layers]
    state_order = list(range(len(cell_layers)))
    if layer.spec.children.get("cell", layer.spec).config.get("reverse_state_order"):
        state_order.reverse()
    initial_states_by_cell = {}
    if initial_states is not None:
        if len(initial_states) != sum(state_counts):
            layer.raise_error(f"expected {sum(state_counts)} initial state(s), got {len(initial_states)}")
        remaining = iter(initial_states)
        initial_states_by_cell = {index: list(islice(remaining, state_counts[index])) for index in state_order}
    final_states_by_cell = []
    for index, cell_layer in enumerate(cell_layers):
        class_name = cell_layer.spec.class_name
        build_cell = CELL_BUILDERS.get(class_name.removesuffix("Cell"), build_conv_lstm_cell)
        cell = build_cell(cell_layer, "" if class_name in CELL_CLASSES else "cell/", x)
        if cell_layer is not layer and layer.lowered.weight_specs is not None:
            cell_layer.reject_unread_keys()
        if index in initial_states_by_cell:
            states, x = _scan_cell(cell, initial_states_by_cell[index], mask, goes_backwards)
        elif layer.flag("stateful"):
            states, x = _scan_stateful_cell(cell_layer, cell, mask, goes_backwards)
        else:
            states, x = _scan_cell(cell, [g.full(shape) for shape in cell.state_shapes], mask, goes_backwards)
        final_states_by_cell.append(states)
    final_states = [state for index in state_order for state in final_states_by_cell[index]]
    return RnnResult(x, final_states_by_cell[-1][0], final_states)


def _scan_cell(
    cell: RnnCell, initial_states: list[Value], mask: Value | None, goes_backwards: bool
) -> tuple[list[Value], Value]:
    """Return the final states and the output sequence of `cell`. Masked steps keep the previous states."""
    if [state.shape for state in initial_states] != cell.state_shapes:
        expected = [list(shape) for shape in cell.state_shapes]
        actual = [list(state.shape) for state in initial_states]
        raise ShapeError(f"expected initial states of shapes {expected}, got {actual}")

    def run_step(states: list[Value], step_inputs: list[Value]) -> tuple[list[Value], list[Value]]:
        next_states = cell.step(step_inputs[0], states)
        if mask is not None:
            next_states = [g.where(step_inputs[1], new, old) for new, old in zip(next_states, states, strict=True)]
        return next_states, next_states[:1]

    sequences = [cell.projected_inputs] if mask is None else [cell.projected_inputs, mask]
    states, (outputs,) = g.scan(
        run_step, [g.cast(state, "float32") for state in initial_states], sequences, goes_backwards
    )
    return states, outputs


def _scan_stateful_cell(
    layer: Layer, cell: RnnCell, mask: Value | None, goes_backwards: bool
) -> tuple[list[Value], Value]:
    """Scan `cell`, and record its states in `lowered.states`.

    The model stores no state between calls: initial states are zeros or graph inputs, and final states are outputs.
    """
    lowered = layer.lowered
    names = ["/".join((*layer.path, letter)) for letter in "hc"[: len(cell.state_shapes)]]
    for name, shape in zip(names, cell.state_shapes, strict=True):
        initial = g.placeholder(shape, name=name) if lowered.carry_state else g.full(shape)
        lowered.states.setdefault(name, RecurrentState(initial, initial))
    states, outputs = _scan_cell(cell, [lowered.states[name].final for name in names], mask, goes_backwards)
    for name, final in zip(names, states, strict=True):
        lowered.states[name] = RecurrentState(lowered.states[name].initial, final)
    return states, outputs


def run_recurrent_layer(
    layer: Layer, x: Value, initial_state: Any, mask: Value | None, *, zero_masked: bool
) -> RnnResult:
    """Run a layer of RNN_CLASSES on `x`, of shape [batch, time, ...].

    With `zero_masked`, the output is zero at every masked step.
    """
    layer.ignore_keys("unroll", "use_cudnn", "stateful", "return_sequences", "return_state", "zero_output_for_mask")
    initial_states = None if initial_state is None else flatten_structure(initial_state)
    channels_first = False
    if layer.spec.class_name in CONV_LSTM_CLASSES:
        if x.rank != get_spatial_rank(layer) + 3:
            layer.raise_error(f"expected an input with {get_spatial_rank(layer) + 3} axes, got {list(x.shape)}")
        if channels_first := is_channels_first(layer):
            x = g.move_axis(x, 2, -1)
            if initial_states is not None:
                initial_states = [g.move_axis(state, 1, -1) for state in initial_states]
    if mask is not None:
        if mask.shape[:2] != x.shape[:2] or mask.rank > x.rank:
            raise ShapeError(f"expected a mask of shape {list(x.shape[:2])}, got {list(mask.shape)}")
        mask = g.expand_dims(mask, range(mask.rank, x.rank))
    cell_layers = [layer]
    if layer.spec.class_name == "RNN":
        cell_layers = _create_cell_layers(layer, layer.get_child_spec("cell"))
    outputs, last_output, states = _run_cells(layer, cell_layers, x, initial_states, mask)

    repeats_masked = layer.flag("repeats_masked")
    goes_backwards = layer.flag("go_backwards")
    if mask is not None and not repeats_masked and (zero_masked or initial_states or layer.flag("stateful")):
        # Masked steps hold the carried state, but Keras outputs zeros: always, or until the first unmasked step.
        output_mask = mask if zero_masked else _mask_leading_steps(mask, goes_backwards)
        outputs = g.where(output_mask, outputs, 0.0)
        last_output = g.where(output_mask[:, 0 if goes_backwards else -1], last_output, 0.0)
    if channels_first:
        return RnnResult(
            g.move_axis(outputs, -1, 2),
            g.move_axis(last_output, -1, 1),
            [g.move_axis(state, -1, 1) for state in states],
        )
    return RnnResult(outputs, last_output, states)


def _mask_leading_steps(mask: Value, goes_backwards: bool) -> Value:
    """Return a mask that is false only before the first unmasked step, in processing order."""
    has_started = g.cumulative_reduce(g.cast(g.flip(mask, 1) if goes_backwards else mask, "float32"), "sum", 1) > 0.0
    return g.flip(has_started, 1) if goes_backwards else has_started


def get_step_mask(layer: Layer, x: Value, initial_state: Any) -> Value | None:
    """Return the mask that selects the steps to process.

    This is the input's mask, with two exceptions. tfjs uses an earlier layer's mask if the input has none, and Keras 3
    ignores an implicit mask if there is an `initial_state`.
    """
    stale_mask = layer.lowered.latest_mask
    if layer.flag("takes_stale_mask") and layer.mask is None and stale_mask is not None:
        # In a model with several inputs, the mask that tfjs retains depends on its execution order.
        is_unambiguous = len(layer.path) == 1 and len(layer.lowered.inputs) == 1
        return stale_mask if is_unambiguous and stale_mask.shape == x.shape[:2] else None
    is_hidden = layer.flag("state_hides_mask") and initial_state is not None and not layer.has_explicit_mask
    return None if is_hidden else layer.mask


@layer(*RNN_CLASSES)
def recurrent(layer: Layer, sequences: Value, initial_state: Any = None, constants: Any = None) -> Value | list[Value]:
    if constants is not None:
        layer.raise_unsupported("the argument constants")
    x = sequences
    mask = get_step_mask(layer, sequences, initial_state)
    time_major = layer.flag("time_major")
    if time_major:
        x = g.swap_axes(x, 0, 1)
        mask = None if mask is None else g.swap_axes(mask, 0, 1)
    result = run_recurrent_layer(layer, x, initial_state, mask, zero_masked=layer.flag("zero_output_for_mask"))
    y = result.last_output
    if layer.flag("return_sequences"):
        y = g.flip(result.outputs, 1) if layer.flag("go_backwards") else result.outputs
        y = layer.masked(g.swap_axes(y, 0, 1) if time_major else y, layer.mask)
    return [y, *result.states] if layer.flag("return_state") else y


@layer(*CELL_CLASSES, ignores=("reverse_state_order",))
def rnn_cell(layer: Layer, inputs: Value, states: Any) -> list[Value]:
    """Run one step of a cell that the model calls directly, as decoders do."""
    cell_layers = [layer]
    if layer.spec.class_name == "StackedRNNCells":
        cell_layers = [cell for cell_spec in layer.spec.layers for cell in _create_cell_layers(layer, cell_spec)]
    result = _run_cells(layer, cell_layers, g.expand_dims(inputs, 1), flatten_structure(states), None)
    return [result.last_output, *result.states]
