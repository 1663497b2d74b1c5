"""The pass that folds and fuses ops, so that the same computation makes fewer passes over memory.

A rewrite that changes rounding must not depend on the batch size, or a row's result would depend on the other rows.
"""

import math
from collections import defaultdict

from layerserve.graph.ops.convolution import Window
from layerserve.graph.ops.elementwise import broadcast_shapes, silu
from layerserve.graph.ops.epilogue import Epilogue
from layerserve.graph.ops.shape import broadcast, full, reshape, transpose
from layerserve.graph.ops.traits import ELEMENTWISE_OPS, GEMM_OPS
from layerserve.graph.value import Graph, Value, name_scope

# Layer normalization takes a scale and an offset in the same way as a GEMM takes weights and a bias.
_EPILOGUE_OPS = GEMM_OPS | {"layer_norm"}
_SIMPLIFIED_OPS = ELEMENTWISE_OPS | {"transpose", "reshape", "conv", "layer_norm"}


def fuse_ops(graph: Graph) -> Graph:
    """Return `graph` with scales folded into weights, epilogues and gates fused, and opposite transposes removed."""
    return graph.rewrite_values(_FusionPass(graph).rewrite_value)


def _strip_broadcast(x: Value) -> Value:
    return x.inputs[0] if x.op == "broadcast" else x


def _is_function(x: Value, function: str) -> bool:
    return x.op == "map" and x.attrs["function"] == function


def _create_fused_map(function: str, *operands: Value) -> Value:
    return Value("map", operands, broadcast_shapes(*(x.shape for x in operands)), "float32", function=function)


class _FusionPass:
    """Each `_try_` method returns a replacement for a value, or None if its rewrite does not apply."""

    def __init__(self, graph: Graph) -> None:
        self._users = graph.users
        self._use_counts = defaultdict(int, {x: len(self._users[x]) for x in graph.inputs})  # in the rewritten graph

    def rewrite_value(self, original: Value, x: Value) -> Value:
        if x.op == "stop_gradient":
            x = x.inputs[0]
            self._use_counts[x] -= 1
        elif x.op in _SIMPLIFIED_OPS:
            with name_scope(x.layer_name):
                x = self._simplify_value(x)
        self._use_counts[x] += len(self._users[original])
        return x

    def _has_single_use(self, x: Value) -> bool:
        """Return whether `x` can be fused into its user. A value with other users would be computed twice."""
        return self._use_counts[x] <= 1

    def _simplify_value(self, x: Value) -> Value:
        source = x.inputs[0]
        if x.op in ("transpose", "reshape"):
            merged = transpose(source, x.attrs["order"]) if x.op == "transpose" else reshape(source, x.shape)
            if source.op == x.op:
                # The other users of `source` keep it alive. If the two ops cancel, its use of its input goes too.
                removed_use_count = 2 if merged is source.inputs[0] else 1
                self._use_counts[source.inputs[0]] += self._use_counts[source] - removed_use_count
            return merged
        if x.op == "conv":
            return _fuse_padding(x)
        if x.op == "layer_norm":  # a scale of ones, into which later factors are folded
            return x.replace_inputs([source, full(x.shape[-1:], 1)])
        if x.dtype != "float32" or source.dtype != "float32":
            return x
        for try_rewrite in (self._try_move_before_transpose, self._try_fuse_into_gemm, self._try_fuse_maps):
            if (replacement := try_rewrite(x)) is not None:
                return replacement
        return x

    def _try_move_before_transpose(self, x: Value) -> Value | None:
        """Move an elementwise op before a transpose, so that the transposes around channels-first layers cancel."""
        non_constant_inputs = [source for source in x.inputs if not source.is_constant]
        first_input = non_constant_inputs[0]
        if not all(
            source.op == "transpose" and source.shape == x.shape and source.attrs == first_input.attrs
            for source in non_constant_inputs
        ):
            return None
        order = first_input.attrs["order"]
        inverse_order = sorted(range(x.rank), key=order.__getitem__)
        for source in non_constant_inputs:
            self._use_counts[source.inputs[0]] += self._use_counts[source] - 1
        inputs = [
            transpose(reshape(source, (1,) * (x.rank - source.rank) + source.shape), inverse_order)
            if source.rank
            else source
            for source in x.inputs
        ]
        untransposed = Value(x.op, inputs, first_input.inputs[0].shape, x.dtype, **x.attrs)
        return transpose(self._simplify_value(untransposed), order)

    def _try_fuse_into_gemm(self, x: Value) -> Value | None:
        function = x.attrs.get("function", "clip")
        if function not in ("clip", "add", "subtract", "multiply", "divide"):
            return None
        # The second operand is tried first: in a residual sum, it is usually the one that was just computed.
        for input_index in (1, 0) if function in ("add", "multiply") else (0,):
            source = x.inputs[input_index]
            gemm = source.inputs[0] if source.op == "reshape" else source
            if gemm.op not in _EPILOGUE_OPS or gemm.is_constant:
                continue
            if source.shape != x.shape or not (self._has_single_use(source) and self._has_single_use(gemm)):
                continue
            if function == "clip":
                fused = _try_fuse_clip(gemm, x.attrs["low"], x.attrs["high"])
            else:
                fused = _try_fuse_arithmetic(gemm, function, _strip_broadcast(x.inputs[1 - input_index]), x)
            if fused is not None:
                return reshape(fused, x.shape)
        return None

    def _try_fuse_maps(self, x: Value) -> Value | None:
        if x.op == "clip":
            source = x.inputs[0]
            is_relu = x.attrs == {"low": 0, "high": math.inf}
            if is_relu and _is_function(source, "multiply_add") and self._has_single_use(source):
                return _create_fused_map("multiply_add_relu", *source.inputs)
            return None
        if len(x.inputs) != 2:
            return None
        for source, other in (x.inputs, x.inputs[::-1]):
            if source.is_constant or not self._has_single_use(source):
                continue
            if _is_function(x, "add") and _is_function(source, "multiply"):
                return _create_fused_map("multiply_add", *source.inputs, other)
            if _is_function(x, "add") and _is_function(source, "gated"):
                return _create_fused_map("gated_add", *source.inputs, other)
            if _is_function(x, "multiply") and _is_function(source, "sigmoid"):
                return self._try_fuse_gate(source.inputs[0], other)
        return None

    def _try_fuse_gate(self, gate: Value, x: Value) -> Value | None:
        """Fuse sigmoid(gate) * x, which is most of the elementwise work of a recurrent cell."""
        if gate is x:
            return silu(x)
        if gate.shape[1:] != x.shape[1:] or gate.rank != x.rank:  # a broadcast gate is faster if computed once
            return None
        if _is_function(x, "tanh") and self._has_single_use(x):
            return _create_fused_map("gated_tanh", gate, x.inputs[0])
        return _create_fused_map("gated", gate, x)


def _try_fuse_arithmetic(gemm: Value, function: str, operand: Value, result: Value) -> Value | None:
    """Fuse `result = function(gemm, operand)` into the bias, the weights or the addend of `gemm`, or return None."""
    epilogue = Epilogue.from_value(gemm)
    if epilogue.has_bounds or epilogue.addend is not None:
        return None
    weights = gemm.inputs[1]
    is_grouped = gemm.attrs.get("groups", 1) > 1
    column_values = None
    if operand.is_constant or operand.rank == 1 < result.rank:
        column_values = _try_extract_column_values(operand, result, gemm)
    if column_values is not None and function in ("add", "subtract") and (operand.is_constant or epilogue.bias is None):
        bias = column_values if function == "add" else -column_values
        return epilogue._replace(bias=bias if epilogue.bias is None else epilogue.bias + bias).attach_to_op(gemm)
    if column_values is not None and function in ("multiply", "divide"):
        if not (operand.is_constant and weights.is_constant) or (is_grouped and gemm.op != "conv"):
            return None
        factors = column_values if function == "multiply" else 1.0 / column_values
        weights = weights * (factors[:, None] if gemm.op == "conv_transpose" else factors)
        return Epilogue(None if epilogue.bias is None else epilogue.bias * factors).attach_to_op(gemm, weights)
    if function != "add" or gemm.op == "layer_norm" or is_grouped:
        return None
    if operand.shape[-1:] != result.shape[-1:] or (result.shape != gemm.shape and operand.shape != result.shape):
        return None
    addend = operand if result.shape == gemm.shape else reshape(operand, gemm.shape)
    return epilogue._replace(addend=addend).attach_to_op(gemm)


def _try_extract_column_values(operand: Value, result: Value, gemm: Value) -> Value | None:
    """Return `operand` as one element per column of `gemm`, or None if it also varies along other axes."""
    if not gemm.size:
        return None
    column_count = gemm.shape[-1]
    for trailing_rank in range(result.rank + 1):
        trailing_shape = result.shape[result.rank - trailing_rank :]
        leading_rank = max(operand.rank - trailing_rank, 0)
        if column_count % math.prod(trailing_shape) == 0 and math.prod(operand.shape[:leading_rank]) == 1:
            pattern = reshape(operand, operand.shape[leading_rank:])
            repeat_count = column_count // math.prod(trailing_shape)
            return reshape(broadcast(pattern, (repeat_count, *trailing_shape)), (column_count,))
    return None


def _try_fuse_clip(gemm: Value, low: float, high: float) -> Value | None:
    epilogue = Epilogue.from_value(gemm)
    if gemm.op == "layer_norm" or epilogue.has_bounds:
        return None
    return epilogue._replace(low=low, high=high).attach_to_op(gemm)


def _fuse_padding(conv: Value) -> Value:
    """Move a zero padding of the spatial axes before `conv` into its window."""
    source = conv.inputs[0]
    if source.op != "pad" or source.attrs["fill"] != 0 or set(source.attrs["steps"]) != {1}:
        return conv
    batch_widths, *spatial_widths, channel_widths = source.attrs["widths"]
    if any(batch_widths) or any(channel_widths):
        return conv
    window = conv.attrs["window"]
    pads = tuple(
        (before + extra_before, after + extra_after)
        for (before, after), (extra_before, extra_after) in zip(window.pads, spatial_widths, strict=True)
    )
    padded_window = Window(window.size, window.strides, window.dilations, pads)
    return conv.replace_inputs([source.inputs[0], *conv.inputs[1:]], window=padded_window)
