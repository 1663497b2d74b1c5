"""The Bidirectional and TimeDistributed wrappers."""

from collections.abc import Callable
from typing import Any

from layerserve import graph as g
from layerserve.graph import Value
from layerserve.layers.layer_context import Layer
from layerserve.layers.recurrent import RNN_CLASSES, get_step_mask, run_recurrent_layer
from layerserve.layers.registry import layer
from layerserve.utils.nest import flatten_structure, map_structure

MERGE_MODES: dict[str, Callable[[Value, Value], Value]] = {
    "concat": lambda a, b: g.concatenate([a, b], -1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) * 0.5,
}


@layer("Bidirectional", ignores=("repeats_masked",))
def bidirectional(
    layer: Layer, sequences: Value, initial_state: Any = None, constants: Any = None
) -> Value | list[Value]:
    if constants is not None:
        layer.raise_unsupported("the argument constants")
    directions = [layer.create_sublayer(layer.get_child_spec(key)) for key in ("forward_layer", "backward_layer")]
    returns_sequences = directions[0].flag("return_sequences")
    returns_state = directions[0].flag("return_state")
    zeroes_masked = layer.flag("zero_masked", True) and returns_sequences
    initial_states = [] if initial_state is None else flatten_structure(initial_state)
    middle = len(initial_states) // 2
    states_by_direction = [initial_states[:middle], initial_states[middle:]] if initial_states else [None, None]
    outputs = []
    final_states = []
    for rnn, states, is_backward in zip(directions, states_by_direction, (False, True), strict=True):
        if rnn.spec.class_name not in RNN_CLASSES or rnn.flag("time_major"):
            layer.raise_unsupported(f"wrapping a time-major RNN or a {rnn.spec.class_name}")
        mask = get_step_mask(layer, sequences, initial_state)
        result = run_recurrent_layer(rnn, sequences, states, mask, zero_masked=zeroes_masked)
        # Keras reverses the output of a layer with go_backwards, and reverses that of the backward layer again.
        sequence = result.outputs if rnn.flag("go_backwards") == is_backward else g.flip(result.outputs, 1)
        outputs.append(sequence if returns_sequences else result.last_output)
        final_states += result.states
        if layer.lowered.weight_specs is not None:
            rnn.reject_unread_keys("state_hides_mask", "takes_stale_mask")
    # A null merge_mode does not select the default: it disables merging.
    if layer.has_value("merge_mode") or "merge_mode" not in layer.config:
        outputs = [MERGE_MODES[layer.choice("merge_mode", MERGE_MODES, "concat")](*outputs)]
    results = [layer.masked(y, layer.mask if returns_sequences else None) for y in outputs]
    if returns_state:
        results += final_states
    return results if len(results) > 1 else results[0]


@layer("TimeDistributed")
def time_distributed(layer: Layer, inputs: Any) -> Any:
    """Apply the wrapped layer with the time axis merged into the batch axis."""
    first_input = flatten_structure(inputs)[0]
    if not isinstance(first_input, Value) or first_input.rank < 2:
        layer.raise_error("expected an input that starts with a batch and a time axis")
    mask = layer.mask

    def merge_time_axis(x: Value) -> Value:
        return g.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))

    def prepare_input(x: Value) -> Value:
        input_mask = layer.mask_of(x)
        if input_mask is None or input_mask.rank <= 2:
            return layer.masked(merge_time_axis(x), None)
        return layer.masked(merge_time_axis(x), merge_time_axis(input_mask))

    def restore_time_axis(y: Value) -> Value:
        output_mask = None if mask is None else g.reduce_max(mask, range(2, mask.rank))
        if (step_mask := layer.mask_of(y)) is not None:
            output_mask = g.reshape(step_mask, (*first_input.shape[:2], *step_mask.shape[1:]))
        return layer.masked(g.reshape(y, (*first_input.shape[:2], *y.shape[1:])), output_mask)

    outputs = layer.call_sublayer(layer.get_child_spec("layer"), map_structure(inputs, Value, prepare_input))
    return map_structure(outputs, Value, restore_time_axis)
