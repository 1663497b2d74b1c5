"""RNN cells. Each projects the full input sequence at once, so its step contains only the recurrent part."""

from collections.abc import Callable
from typing import NamedTuple

from layerserve import graph as g
from layerserve.graph import Shape, Value, Window
from layerserve.layers.activations import get_activation
from layerserve.layers.convolutions import read_window
from layerserve.layers.layer_context import Layer
from layerserve.layers.noise import apply_dropout, build_dropout_scale
from layerserve.spec import Array


class RnnCell(NamedTuple):
    """`step` maps one time step of `projected_inputs` and the states to the next states.

    The first state is also the output.
    """

    projected_inputs: Value
    state_shapes: list[Shape]
    step: Callable[[Value, list[Value]], list[Value]]


def _prepare_inputs(layer: Layer, x: Value, rank: int = 3) -> Value:
    """Validate the rank of the sequence `x`, and apply the same dropout mask at every step."""
    if x.rank != rank:
        layer.raise_error(f"expected an input with {rank} axes, starting with batch and time, got {list(x.shape)}")
    layer.ignore_keys("implementation")
    return apply_dropout(layer, "dropout", x, (x.shape[0], 1, *x.shape[2:]))


def _build_state_dropout(layer: Layer, shape: Shape) -> Callable[[Value], Value]:
    scale = build_dropout_scale(layer, "recurrent_dropout", shape)
    return lambda h: h if scale is None else h * scale


def _get_kernels(
    layer: Layer, weight_prefix: str, feature_count: int, units: int, gate_count: int, window_size: Shape = ()
) -> tuple[Value, Value]:
    """Return the input kernel and the recurrent kernel."""
    shape = (*window_size, feature_count, gate_count * units)
    kernel = layer.weight(f"{weight_prefix}kernel", shape, option_prefix="kernel")
    shape = (*window_size, units, gate_count * units)
    recurrent_kernel = layer.weight(
        f"{weight_prefix}recurrent_kernel", shape, initializer="orthogonal", option_prefix="recurrent"
    )
    return kernel, recurrent_kernel


def _get_bias(layer: Layer, weight_prefix: str, shape: Shape, *, has_forget_gate: bool = False) -> Value | None:
    has_unit_forget_bias = has_forget_gate and layer.flag("unit_forget_bias", True)

    def initialize_forget_gate(bias: Array) -> Array:
        if has_unit_forget_bias:
            bias.reshape(4, -1)[1] = 1
        return bias

    if not layer.flag("use_bias", True):
        return None
    return layer.weight(
        f"{weight_prefix}bias",
        shape,
        initializer="zeros",
        option_prefix="bias",
        transform_initial=initialize_forget_gate,
    )


def _add_optional_bias(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


def build_simple_cell(layer: Layer, weight_prefix: str, x: Value) -> RnnCell:
    x = _prepare_inputs(layer, x)
    units = layer.integer("units")
    kernel, recurrent_kernel = _get_kernels(layer, weight_prefix, x.shape[-1], units, 1)
    activation = get_activation(layer, default="tanh")
    drop_state = _build_state_dropout(layer, (x.shape[0], units))
    projected_inputs = _add_optional_bias(x @ kernel, _get_bias(layer, weight_prefix, (units,)))

    def run_step(step_input: Value, states: list[Value]) -> list[Value]:
        return [activation(step_input + drop_state(states[0]) @ recurrent_kernel)]

    return RnnCell(projected_inputs, [(x.shape[0], units)], run_step)


def build_gru_cell(layer: Layer, weight_prefix: str, x: Value) -> RnnCell:
    x = _prepare_inputs(layer, x)
    units = layer.integer("units")
    resets_after = layer.flag("reset_after", True)
    kernel, recurrent_kernel = _get_kernels(layer, weight_prefix, x.shape[-1], units, 3)
    bias = _get_bias(layer, weight_prefix, (2, 3 * units) if resets_after else (3 * units,))
    input_bias, state_bias = (bias[0], bias[1]) if resets_after and bias is not None else (bias, None)
    activation = get_activation(layer, default="tanh")
    recurrent_activation = get_activation(layer, "recurrent_activation", "sigmoid")
    drop_state = _build_state_dropout(layer, (x.shape[0], units))

    def run_step(step_input: Value, states: list[Value]) -> list[Value]:
        h = drop_state(states[0])
        x_update, x_reset, x_new = g.split(step_input, 3)
        if resets_after:
            h_update, h_reset, h_new = g.split(_add_optional_bias(h @ recurrent_kernel, state_bias), 3)
            h_new = recurrent_activation(x_reset + h_reset) * h_new
        else:
            h_update, h_reset = g.split(h @ recurrent_kernel[:, : 2 * units], 2)
            h_new = (recurrent_activation(x_reset + h_reset) * h) @ recurrent_kernel[:, 2 * units :]
        update = recurrent_activation(x_update + h_update)
        return [update * states[0] + (1.0 - update) * activation(x_new + h_new)]

    return RnnCell(_add_optional_bias(x @ kernel, input_bias), [(x.shape[0], units)], run_step)


def _build_lstm_from_projection(
    layer: Layer, projected_inputs: Value, project_state: Callable[[Value], Value]
) -> RnnCell:
    """Return an LSTM cell in which `project_state` applies the recurrent kernel."""
    shape = (projected_inputs.shape[0], *projected_inputs.shape[2:-1], projected_inputs.shape[-1] // 4)
    activation = get_activation(layer, default="tanh")
    recurrent_activation = get_activation(layer, "recurrent_activation", "sigmoid")
    drop_state = _build_state_dropout(layer, shape)

    def run_step(step_input: Value, states: list[Value]) -> list[Value]:
        input_gate, forget_gate, candidate, output_gate = g.split(step_input + project_state(drop_state(states[0])), 4)
        retained_state = recurrent_activation(forget_gate) * states[1]
        cell_state = retained_state + recurrent_activation(input_gate) * activation(candidate)
        return [recurrent_activation(output_gate) * activation(cell_state), cell_state]

    return RnnCell(projected_inputs, [shape, shape], run_step)


def build_lstm_cell(layer: Layer, weight_prefix: str, x: Value) -> RnnCell:
    x = _prepare_inputs(layer, x)
    units = layer.integer("units")
    kernel, recurrent_kernel = _get_kernels(layer, weight_prefix, x.shape[-1], units, 4)
    projected_inputs = _add_optional_bias(
        x @ kernel, _get_bias(layer, weight_prefix, (4 * units,), has_forget_gate=True)
    )
    return _build_lstm_from_projection(layer, projected_inputs, lambda h: h @ recurrent_kernel)


def build_conv_lstm_cell(layer: Layer, weight_prefix: str, x: Value) -> RnnCell:
    """Return a convolutional LSTM cell for `x`, of shape [batch, time, *spatial axes, channels]."""
    x = _prepare_inputs(layer, x, x.rank)
    filters = layer.integer("filters")
    window = read_window(layer, x.shape[2:-1])
    kernel, recurrent_kernel = _get_kernels(layer, weight_prefix, x.shape[-1], filters, 4, window.size)
    frames = g.conv(g.reshape(x, (-1, *x.shape[2:])), kernel, window)
    frames = _add_optional_bias(frames, _get_bias(layer, weight_prefix, (4 * filters,), has_forget_gate=True))
    recurrent_window = Window.from_padding(frames.shape[1:-1], window.size, padding="same")
    projected_inputs = g.reshape(frames, (*x.shape[:2], *frames.shape[1:]))
    return _build_lstm_from_projection(layer, projected_inputs, lambda h: g.conv(h, recurrent_kernel, recurrent_window))


CELL_BUILDERS: dict[str, Callable[[Layer, str, Value], RnnCell]] = {
    "SimpleRNN": build_simple_cell,
    "GRU": build_gru_cell,
    "LSTM": build_lstm_cell,
}
