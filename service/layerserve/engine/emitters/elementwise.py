"""Emitters for elementwise ops and copies.

A group of connected elementwise ops is fused into one step that passes over memory once. The step's loop nest and its
micro-kernel calls depend only on the layouts of its arrays, so they are cached.
"""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from layerserve.engine.memory import View, compute_axis_offsets, get_float32_constant, get_int32_constant
from layerserve.engine.plan import BASE_ADDRESS_TABLE_VIEW, Argument
from layerserve.engine.planner import Planner, register_emitter, register_preparer
from layerserve.engine.runtime.commands import FIRST_ARRAY_REGISTER
from layerserve.graph import Shape, Value
from layerserve.graph.ops.traits import ELEMENTWISE_OPS, GEMM_OPS, is_elementwise, is_view
from layerserve.jit.compiler import Kernel
from layerserve.jit.target import CACHE_LINE_ITEMS, LANES
from layerserve.kernels import elementwise as kernels

_MAX_GROUP_SIZE = 24
_IN_PLACE_SOURCE_OPS = GEMM_OPS | {"scatter_add"}  # the latter is the gradient of an embedding table
_BLOCK_ITEMS = 1024  # a few temporaries of this size leave most of the L1 cache to the operands
_TRANSPOSE_BLOCK_COLUMNS = 32
_MIN_SPLAT_RESULT_ITEMS = 1024  # for a smaller result, an extra step that splats a non-constant scalar costs too much
_LOGICAL_FUNCTIONS = {"logical_and": "multiply", "logical_or": "maximum"}  # equivalent on the floats 0 and 1
_DEFAULT_CYCLES_PER_VECTOR = 2
_CYCLES_PER_VECTOR = {
    "divide": 4,
    "sqrt": 5,
    "exp": 6,
    "gated": 7,
    "gated_add": 7,
    "sigmoid": 7,
    "silu": 7,
    "tanh": 8,
    "log": 10,
    "gated_tanh": 14,
    "gelu": 16,
}


class Instruction(NamedTuple):
    """One op of a fused group. An operand is a view, or the index of an earlier instruction."""

    microkernel: Kernel
    operands: tuple[View | int, ...]
    cycles_per_vector: int = _DEFAULT_CYCLES_PER_VECTOR
    out: View | None = None  # None if only later instructions use the result


class MicroOp(NamedTuple):
    """An instruction with slots instead of views. An operand is an array's slot, or `~n` for the result of op `n`."""

    microkernel: Kernel
    operands: tuple[int, ...]
    out_slot: int | None


class LoopAxis(NamedTuple):
    size: int
    strides: Shape  # of each array; the first array is the result


class LoopNest(NamedTuple):
    block_count: int
    active_lane_count: int
    plane_axes: list[LoopAxis]
    arguments: dict[str, Argument]  # for the `elementwise` kernel


LoopAxes: TypeAlias = tuple[LoopAxis, ...]


def _find_consumer_group(planner: Planner, x: Value) -> Value | None:
    """Return the root of the fusion group that holds all consumers of `x`, if there is one."""
    users = [user for user in planner.graph.users[x] if user is not None]
    roots = {planner.group_roots.get(user, user) if is_elementwise(user) else None for user in users}
    return roots.pop() if len(roots) == 1 else None


@register_preparer(*ELEMENTWISE_OPS)
def _assign_fusion_group(planner: Planner, x: Value) -> None:
    """Add `x` to its consumers' group, or start a new one. A group can run in place on one large operand."""
    if is_view(x):
        return
    root = _find_consumer_group(planner, x)
    if root is not None and root.shape == x.shape and len(planner.group_members[root]) < _MAX_GROUP_SIZE:
        planner.group_roots[x] = root
    else:
        root = x
        planner.group_members[x] = []
    planner.group_members[root].append(x)
    for source in x.inputs:
        if source.op in _IN_PLACE_SOURCE_OPS and source.shape == x.shape and root not in planner.in_place_roots:
            users = planner.graph.users[source]
            is_group_local = all(user is not None and planner.group_roots.get(user, user) is root for user in users)
            if is_group_local and source not in planner.output_buffers:
                planner.in_place_roots.add(root)
                planner.propose_output_buffer(source, planner.get_output_buffer(root))


@register_emitter(*ELEMENTWISE_OPS)
def _emit_fusion_group(planner: Planner, root: Value) -> None:
    instructions: list[Instruction] = []
    indices: dict[Value, int] = {}
    for x in reversed(planner.group_members.get(root, [root])):
        operands = [indices[source] if source in indices else planner.get_view(source) for source in x.inputs]
        name = x.attrs.get("function", "clip")
        if name == "clip":
            operands += [get_float32_constant(x.attrs[bound]) for bound in ("low", "high")]
        elif name == "logical_not":
            name = "equal"
            operands.append(get_float32_constant(0))
        operand_type = "int" if x.inputs[0].dtype == "int32" else "float"
        microkernel = kernels.get_microkernel(_LOGICAL_FUNCTIONS.get(name, name), operand_type)
        is_graph_output = None in planner.graph.users.get(x, ())
        out = planner.bind_output(x) if x is root or is_graph_output else None
        indices[x] = len(instructions)
        cycles_per_vector = _CYCLES_PER_VECTOR.get(name, _DEFAULT_CYCLES_PER_VECTOR)
        instructions.append(Instruction(microkernel, tuple(operands), cycles_per_vector, out))
    _emit_instructions(planner, instructions)


def emit_copy(planner: Planner, source: View, target: View) -> None:
    _emit_instructions(planner, [Instruction(kernels.get_microkernel("copy", "float"), (source,), out=target)])


@register_emitter("random_uniform")
def _emit_random_uniform(planner: Planner, x: Value) -> None:
    salt = hash(int(x.attrs["salt"])) % 2**31
    seed = planner.get_view(x.inputs[0])
    out = planner.bind_output(x, dense=True)
    planner.emit_parallel_for(kernels.random_uniform, x.size, x.size, out=out, size=x.size, seed=seed, salt=salt)


def _emit_instructions(planner: Planner, instructions: list[Instruction]) -> None:
    outputs = [instruction.out for instruction in reversed(instructions) if instruction.out is not None]
    out = outputs[0]
    inputs = dict.fromkeys([x for instruction in instructions for x in instruction.operands if isinstance(x, View)])
    splats = {x: splat for x in inputs if (splat := _splat_scalar(planner, x, out.size)) is not None}
    views = list(dict.fromkeys([*outputs, *[x for x in inputs if x not in splats]]))
    slots = {x: slot for slot, x in enumerate([*views, *splats])}
    arrays = [x.broadcast_to(out.shape) for x in views]
    axes = _compute_loop_axes(out.shape, tuple([x.strides for x in arrays]))
    if len(axes) > 1 and axes[-1].size < 4 * LANES:
        arrays, axes = _extend_inner_axis(arrays, axes)
    micro_ops = [
        MicroOp(
            microkernel,
            tuple([~x if isinstance(x, int) else slots[x] for x in operands]),
            None if target is None else slots[target],
        )
        for microkernel, operands, _, target in instructions
    ]
    loop_nest = _plan_loop_nest(axes, len(arrays), len(splats), tuple(micro_ops))
    cycles_per_vector = sum([instruction.cycles_per_vector for instruction in instructions]) + len(arrays)
    planner.emit_parallel_for(
        kernels.elementwise,
        loop_nest.block_count,
        out.size / loop_nest.active_lane_count * cycles_per_vector + 60 * len(instructions),
        base_table=BASE_ADDRESS_TABLE_VIEW,
        arrays=[*arrays, *splats.values()],
        plane_offsets=_build_plane_offsets(loop_nest.plane_axes, len(arrays), len(slots)),
        **loop_nest.arguments,
    )
    if out.buffer.base_register >= FIRST_ARRAY_REGISTER or len(outputs) > 1:
        planner.steps[-1].in_place_registers = _find_in_place_registers(instructions)


def _find_in_place_registers(instructions: list[Instruction]) -> tuple[tuple[int, int], ...]:
    """Return the (read, written) registers of the arrays that have equal layouts, where no read follows the write."""
    reads = [
        (index, x)
        for index, instruction in enumerate(instructions)
        for x in instruction.operands
        if isinstance(x, View) and x.buffer.base_register >= FIRST_ARRAY_REGISTER
    ]
    is_safe_by_pair: dict[tuple[int, int], bool] = {}
    for write_index, (*_, out) in enumerate(instructions):
        if out is None:
            continue
        for read_index, x in reads:
            pair = x.buffer.base_register, out.buffer.base_register
            is_safe = read_index <= write_index and x._replace(buffer=out.buffer) == out
            is_safe_by_pair[pair] = is_safe and is_safe_by_pair.get(pair, True)
    return tuple([pair for pair, is_safe in is_safe_by_pair.items() if is_safe])


def _build_plane_offsets(plane_axes: list[LoopAxis], array_count: int, slot_count: int) -> View:
    """Return the offset of each plane in each slot. The table grows with the arrays, so only its plan retains it."""
    if not plane_axes:
        return get_int32_constant((0,) * slot_count)
    plane_offsets = np.zeros((math.prod(axis.size for axis in plane_axes), slot_count), np.int32)
    for i in range(array_count):
        plane_offsets[:, i] = compute_axis_offsets([(axis.size, axis.strides[i]) for axis in plane_axes])
    return get_int32_constant(plane_offsets)


def _splat_scalar(planner: Planner, x: View, result_size: int) -> View | None:
    """Return `SPLAT_LENGTH` copies of the scalar operand `x`, or None if `x` should be read as an array."""
    if any(stride for _, stride in x.get_merged_axes()):
        return None
    if x.buffer.array is not None:
        return get_int32_constant((int(x.get_items().view(np.int32)[0]),) * kernels.SPLAT_LENGTH)
    if result_size < _MIN_SPLAT_RESULT_ITEMS:
        return None
    splat = View.create_temporary((kernels.SPLAT_LENGTH,), x.buffer.dtype)
    emit_copy(planner, x._replace(shape=(), strides=()), splat)
    return splat


@lru_cache(maxsize=1024)
def _compute_loop_axes(shape: Shape, strides_per_array: tuple[Shape, ...]) -> LoopAxes:
    strides_per_axis = zip(*strides_per_array, strict=True)
    return _merge_axes([LoopAxis(size, strides) for size, strides in zip(shape, strides_per_axis, strict=True)])


def _merge_axes(axes: list[LoopAxis]) -> LoopAxes:
    """Return the fewest axes that visit the same items, in the memory order of the result."""
    merged_axes: list[LoopAxis] = []
    for size, strides in sorted([axis for axis in axes if axis.size > 1], key=lambda axis: -abs(axis.strides[0])):
        if merged_axes and merged_axes[-1].strides == tuple([size * stride for stride in strides]):
            size *= merged_axes.pop().size
        merged_axes.append(LoopAxis(size, strides))
    return tuple(merged_axes)


def _extend_inner_axis(arrays: list[View], axes: LoopAxes) -> tuple[list[View], LoopAxes]:
    """Tile per-channel constants, so that several pixels with few channels form one row of full vectors.

    Return the arguments unchanged unless every array is contiguous over the last two axes or is such a constant.
    """
    *outer_axes, rows, columns = axes
    tiled_indices = [i for i, stride in enumerate(columns.strides) if rows.strides[i] != columns.size * stride]
    for i in tiled_indices:
        if arrays[i].buffer.array is None or columns.strides[i] != 1 or any(axis.strides[i] for axis in axes[:-1]):
            return arrays, axes
    divisors = [count for count in range(1, 65) if rows.size % count == 0]
    repeat_count = max(divisors, key=lambda count: (count * columns.size % LANES == 0, count))
    tiled_arrays = list(arrays)
    for i in tiled_indices:
        tiled_arrays[i] = View.from_array(np.tile(arrays[i].get_items()[: columns.size], repeat_count))
    rows = LoopAxis(rows.size // repeat_count, tuple(stride * repeat_count for stride in rows.strides))
    columns = LoopAxis(columns.size * repeat_count, columns.strides)
    return tiled_arrays, _merge_axes([*outer_axes, rows, columns])


@lru_cache(maxsize=256)
def _plan_loop_nest(axes: LoopAxes, array_count: int, splat_count: int, micro_ops: tuple[MicroOp, ...]) -> LoopNest:
    """Choose the blocks and encode `micro_ops`. The `splat_count` slots after the arrays have zero strides."""
    plane_axes, rows, columns = _split_axes(axes, array_count)
    is_strided = [stride != 1 for stride in columns.strides] + [False] * splat_count
    encoded_ops, temporary_count = _encode_micro_ops(micro_ops, is_strided)
    strides = [*zip(rows.strides, columns.strides, strict=True), *[(0, 0)] * splat_count]

    if any(row_stride == 1 and column_stride != 1 for row_stride, column_stride in strides):
        max_columns = _TRANSPOSE_BLOCK_COLUMNS
    else:
        max_columns = _BLOCK_ITEMS if temporary_count else 8 * _BLOCK_ITEMS
    columns_per_block = min(columns.size, max_columns)
    temporary_row_stride = -(-columns_per_block // LANES) * LANES
    max_items = _BLOCK_ITEMS if temporary_count else 4 * _BLOCK_ITEMS
    rows_per_block = min(rows.size, max(1, max_items // temporary_row_stride))

    plane_count = math.prod(axis.size for axis in plane_axes)
    block_count = plane_count * -(-rows.size // rows_per_block) * -(-columns.size // columns_per_block)
    slot_table_size = kernels.SLOT_ITEMS * (len(strides) + temporary_count) + CACHE_LINE_ITEMS
    arguments: dict[str, Argument] = {
        "scratch": slot_table_size + temporary_count * rows_per_block * temporary_row_stride,
        "array_count": len(strides),
        "strides": get_int32_constant(strides),
        "temporary_count": temporary_count,
        "micro_ops": View.from_array(np.array(encoded_ops, np.int64)),
        "micro_op_count": len(encoded_ops),
        "row_count": rows.size,
        "column_count": columns.size,
        "rows_per_block": rows_per_block,
        "columns_per_block": columns_per_block,
        "block_count": block_count,
    }
    return LoopNest(block_count, min(columns.size, LANES), plane_axes, arguments)


def _split_axes(axes: LoopAxes, array_count: int) -> tuple[list[LoopAxis], LoopAxis, LoopAxis]:
    """Return the plane axes, the row axis and the column axis, which is long and dense in the result if possible."""
    remaining_axes = list(axes) if axes else [LoopAxis(1, (1,) * array_count)]
    columns = remaining_axes[-1]
    if columns.size < 4 and max(remaining_axes).size >= 4 * LANES:
        columns = max(remaining_axes)
    remaining_axes.remove(columns)
    if not remaining_axes:
        return [], LoopAxis(1, (0,) * array_count), columns
    # An array with strided columns can be transposed in registers if the row axis is its dense axis.
    strided_indices = [i for i, stride in enumerate(columns.strides) if stride not in (0, 1)]
    transposed_axes = [axis for axis in remaining_axes if any(axis.strides[i] == 1 for i in strided_indices)]
    if transposed_axes:
        rows = transposed_axes[0]
    elif remaining_axes[-1].size * columns.size >= _BLOCK_ITEMS // 4:
        rows = remaining_axes[-1]
    else:
        rows = max(remaining_axes)
    remaining_axes.remove(rows)
    return remaining_axes, rows, columns


def _encode_copy(target_slot: int, source_slot: int) -> list[int]:
    return [kernels.copy_strided_block.address, target_slot, source_slot, source_slot, source_slot]


def _encode_micro_ops(micro_ops: tuple[MicroOp, ...], is_strided: list[bool]) -> tuple[list[list[int]], int]:
    """Return rows of (micro-kernel address, output slot, three input slots), and the count of temporary slots.

    Micro-kernels need dense columns, so each array that `is_strided` is copied to or from a temporary.
    """
    if micro_ops[0].microkernel is kernels.get_microkernel("copy", "float") and any(is_strided):
        return [_encode_copy(0, micro_ops[0].operands[0])], 0
    first_temporary = len(is_strided)
    last_uses = {operand: index for index, micro_op in enumerate(micro_ops) for operand in micro_op.operands}
    slots = {slot: slot for slot in range(first_temporary) if not is_strided[slot]}  # the dense slot of each operand
    free_slots: list[int] = []
    new_slots = itertools.count(first_temporary)

    def allocate_slot() -> int:
        return free_slots.pop() if free_slots else next(new_slots)

    encoded_ops: list[list[int]] = []
    for index, (microkernel, operands, out_slot) in enumerate(micro_ops):
        for operand in operands:
            if operand not in slots:
                slots[operand] = allocate_slot()
                encoded_ops.append(_encode_copy(slots[operand], operand))
        input_slots = [slots[operand] for operand in operands]
        free_slots.extend({slots[x] for x in operands if last_uses[x] == index and slots[x] >= first_temporary})
        result_slot = slots[~index] = allocate_slot() if out_slot is None or is_strided[out_slot] else out_slot
        encoded_ops.append([microkernel.address, result_slot, *(input_slots * 3)[:3]])
        if out_slot is not None and is_strided[out_slot]:
            encoded_ops.append(_encode_copy(out_slot, result_slot))
    return encoded_ops, next(new_slots) - first_temporary
