"""Fused elementwise ops, constant fills and random numbers.

A fused step runs a list of micro-kernels block by block, so that intermediate results stay in the L1 cache. A
micro-kernel applies one function to a block of rows by columns. Each of its operands is described by a slot of three
words: address, row stride and column stride. Booleans are the floats 0 and 1, and integers are passed as their bits.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from layerserve.jit.compiler import KernelFunction, kernel, kernel_template
from layerserve.jit.intrinsics import as_float_pointer, as_int64_pointer, call_address, get_address
from layerserve.jit.operands import resolve_argument
from layerserve.jit.simd import (
    F32,
    I1,
    I32,
    FloatPointer,
    Int32Pointer,
    Int64Pointer,
    Vector,
    get_lane_indices,
    jit_intrinsic,
    prevent_unrolling,
    splat,
)
from layerserve.jit.target import CACHE_LINE_ITEMS, LANES
from layerserve.kernels import vector_math
from layerserve.kernels.tiles import Pointers, load_vector, store_vector

_ADDRESS, _ROW_STRIDE, _COLUMN_STRIDE, _SLOT_WORDS = range(4)
SLOT_ITEMS = 2 * _SLOT_WORDS  # the size of a slot in float32 items
_MICRO_OP_WORDS = 5
_ITEM_BYTES = 4

_VectorFunction = Callable[..., Vector]
_COMMON_FUNCTIONS: dict[str, _VectorFunction] = {
    "abs": operator.abs,
    "add": operator.add,
    "equal": Vector.equal,
    "floor_divide": vector_math.floor_divide,
    "less": operator.lt,
    "less_equal": operator.le,
    "maximum": vector_math.maximum,
    "minimum": vector_math.minimum,
    "mod": vector_math.mod,
    "multiply": operator.mul,
    "negative": operator.neg,
    "not_equal": Vector.not_equal,
    "sign": vector_math.sign,
    "subtract": operator.sub,
}
_VECTOR_MATH_NAMES = (
    *("erf", "exp", "expm1", "gated", "gated_tanh", "gelu", "log", "log1p", "power", "sigmoid", "silu", "softplus"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
)
_FLOAT_FUNCTIONS: dict[str, _VectorFunction] = {
    **_COMMON_FUNCTIONS,
    **{name: getattr(vector_math, name) for name in _VECTOR_MATH_NAMES},
    **{name: lambda x, name=name: x.call_intrinsic(name) for name in ("ceil", "floor", "rint", "sqrt", "trunc")},
    "cast": lambda x: x.not_equal(x).select(-(2**31), x.astype(I32)),  # NaN must never become a valid id
    "clip": lambda x, low, high: x.maximum(low).minimum(high),
    "copy": lambda x: x,
    "divide": operator.truediv,
    "gated_add": lambda gate, x, addend: vector_math.gated(gate, x) + addend,
    "multiply_add": Vector.multiply_add,
    "multiply_add_relu": lambda x, y, z: x.multiply_add(y, z).maximum(0.0),
    "where": lambda condition, x, y: condition.not_equal(0.0).select(x, y),
}
_INTEGER_FUNCTIONS: dict[str, _VectorFunction] = {
    **_COMMON_FUNCTIONS,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "cast": lambda x: x.astype(F32),
    "left_shift": lambda x, y: x << y.maximum(0).minimum(31),
    "right_shift": lambda x, y: x >> y.maximum(0).minimum(31),
}
# How many vectors a micro-kernel processes per iteration, if more than one. Long formulas need several to hide latency.
_UNROLL_FACTORS = {
    **dict.fromkeys(("exp", "gated", "gated_add", "gated_tanh", "sigmoid", "silu", "tanh"), 4),
    **dict.fromkeys(("add", "clip", "copy", "gelu", "multiply", "multiply_add", "multiply_add_relu"), 2),
}
SPLAT_LENGTH = max(_UNROLL_FACTORS.values()) * LANES  # a scalar operand is stored this many times


@kernel_template(
    "microkernel", [*((name, "float") for name in _FLOAT_FUNCTIONS), *((name, "int") for name in _INTEGER_FUNCTIONS)]
)
def get_microkernel(name: str, operand_type: str) -> KernelFunction:
    """Return the micro-kernel of the function `name`, for an `operand_type` of "float" or "int".

    The output's column stride must be 1. An input's column stride must be 1, or 0 for a scalar that is stored
    `SPLAT_LENGTH` times.
    """
    function = (_FLOAT_FUNCTIONS if operand_type == "float" else _INTEGER_FUNCTIONS)[name]
    arity = sum(parameter.default is parameter.empty for parameter in inspect.signature(function).parameters.values())
    unroll_factor = _UNROLL_FACTORS.get(name, 1)

    def store_result(out: FloatPointer, operands: list[Vector], item_count: int | None) -> None:
        result = function(*[operand.bitcast(F32 if operand_type == "float" else I32) for operand in operands])
        out.store_vector(result.select(1.0, 0.0) if result.element_type == I1 else result, item_count)

    @jit_intrinsic
    def process_wide_vector(out: FloatPointer, inputs: Pointers, strides: tuple[int, ...], column: int) -> None:
        target = out + column
        operands = [(inputs[i] + column * strides[i]).load_wide_vector(unroll_factor) for i in range(arity)]
        store_result(target, operands, None)

    @jit_intrinsic
    def process_vector(
        out: FloatPointer, inputs: Pointers, strides: tuple[int, ...], column: int, item_count: int | None
    ) -> None:
        target = out + column
        # Unused lanes hold 1.0, which no function treats as a slow special case.
        operands = [(inputs[i] + column * strides[i]).load_vector(item_count, 1.0) for i in range(arity)]
        store_result(target, operands, item_count)

    def run_microkernel(
        out: Int64Pointer, a: Int64Pointer, b: Int64Pointer, c: Int64Pointer, row_count: int, column_count: int
    ) -> int:
        column_strides = (a[_COLUMN_STRIDE], b[_COLUMN_STRIDE], c[_COLUMN_STRIDE])
        target_row_stride = out[_ROW_STRIDE]
        row_strides = (a[_ROW_STRIDE], b[_ROW_STRIDE], c[_ROW_STRIDE])
        target = as_float_pointer(out[_ADDRESS])
        inputs = (as_float_pointer(a[_ADDRESS]), as_float_pointer(b[_ADDRESS]), as_float_pointer(c[_ADDRESS]))
        for _ in range(row_count):
            column = 0
            while column + unroll_factor * LANES <= column_count:
                prevent_unrolling()
                process_wide_vector(target, inputs, column_strides, column)
                column += unroll_factor * LANES
            while unroll_factor > 1 and column + LANES <= column_count:
                prevent_unrolling()
                process_vector(target, inputs, column_strides, column, None)
                column += LANES
            if column < column_count:
                process_vector(target, inputs, column_strides, column, column_count - column)
            target = target + target_row_stride
            inputs = (inputs[0] + row_strides[0], inputs[1] + row_strides[1], inputs[2] + row_strides[2])
        return 0

    return run_microkernel


@jit_intrinsic
def _transpose_block(out: FloatPointer, out_stride: int, source: FloatPointer, source_stride: int) -> None:
    """Transpose a block of `LANES` by `LANES` items in registers."""
    rows = [(source + source_stride * row).load_vector() for row in range(LANES)]
    half = LANES // 2
    interleaved_lanes = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [
            a.shuffle_lanes(b, [lane + start for lane in interleaved_lanes]) for a, b in pairs for start in (0, half)
        ]
    for index, row in enumerate(rows):
        (out + out_stride * index).store_vector(row)


@jit_intrinsic
def _load_splat(source: FloatPointer) -> Vector:
    return splat(source[0])


@kernel
def copy_strided_block(
    out: Int64Pointer, a: Int64Pointer, b: Int64Pointer, c: Int64Pointer, row_count: int, column_count: int
) -> int:
    """Copy `a` to `out`. This is the only micro-kernel that accepts any strides."""
    target = as_float_pointer(out[_ADDRESS])
    source = as_float_pointer(a[_ADDRESS])
    out_row_stride = out[_ROW_STRIDE]
    out_column_stride = out[_COLUMN_STRIDE]
    row_stride = a[_ROW_STRIDE]
    column_stride = a[_COLUMN_STRIDE]
    if out_column_stride == 1 and column_stride == 0 and column_count >= LANES:
        for row in range(row_count):
            vector = _load_splat(source + row * row_stride)
            for column in range(0, column_count, LANES):
                store_vector(target + (row * out_row_stride + min(column, column_count - LANES)), vector)
    elif out_column_stride == 1 and row_stride == 1 and min(row_count, column_count) >= LANES:
        for row in range(0, row_count, LANES):
            for column in range(0, column_count, LANES):
                i = min(row, row_count - LANES)
                j = min(column, column_count - LANES)
                _transpose_block(
                    target + (i * out_row_stride + j), out_row_stride, source + (i + j * column_stride), column_stride
                )
    else:
        for row in range(row_count):
            for column in range(column_count):
                item = source[row * row_stride + column * column_stride]
                target[row * out_row_stride + column * out_column_stride] = item
    return 0


@kernel
def elementwise(
    task_index: int,
    scratch: FloatPointer,
    base_table: Int64Pointer,
    arrays: Int64Pointer,
    array_count: int,
    strides: Int32Pointer,
    plane_offsets: Int32Pointer,
    temporary_count: int,
    micro_ops: Int64Pointer,
    micro_op_count: int,
    row_count: int,
    column_count: int,
    rows_per_block: int,
    columns_per_block: int,
    block_count: int,
    items_per_task: int,
) -> int:
    """Run `micro_ops` on each block of a sequence of planes of `row_count` by `column_count` items.

    A micro-op is (micro-kernel address, output slot, three input slots). The first slots describe `arrays`, each of
    which has a row and a column stride in `strides`, and an offset for every plane in `plane_offsets`. The remaining
    slots are temporaries of one block. `scratch` holds the slots, followed by the temporaries.
    """
    slots = as_int64_pointer(get_address(scratch))
    temporary_row_stride = -(-columns_per_block // LANES) * LANES
    slot_line_count = ((array_count + temporary_count) * SLOT_ITEMS + (CACHE_LINE_ITEMS - 1)) // CACHE_LINE_ITEMS
    temporaries = scratch + slot_line_count * CACHE_LINE_ITEMS
    for index in range(temporary_count):
        prevent_unrolling()
        slot = slots + _SLOT_WORDS * (array_count + index)
        slot[_ADDRESS] = get_address(temporaries + index * rows_per_block * temporary_row_stride)
        slot[_ROW_STRIDE] = temporary_row_stride
        slot[_COLUMN_STRIDE] = 1
    plane = row = column = 0
    first_block = task_index * items_per_task
    if first_block:
        column_block_count = -(-column_count // columns_per_block)
        row_block_count = -(-row_count // rows_per_block)
        plane = first_block // (column_block_count * row_block_count)
        row = first_block // column_block_count % row_block_count * rows_per_block
        column = first_block % column_block_count * columns_per_block
    for _ in range(first_block, min(first_block + items_per_task, block_count)):
        for index in range(array_count):
            prevent_unrolling()
            slot = slots + _SLOT_WORDS * index
            slot[_ROW_STRIDE], slot[_COLUMN_STRIDE] = strides[2 * index], strides[2 * index + 1]
            plane_offset = plane_offsets[plane * array_count + index]
            offset = plane_offset + row * slot[_ROW_STRIDE] + column * slot[_COLUMN_STRIDE]
            slot[_ADDRESS] = resolve_argument(arrays[index], base_table) + _ITEM_BYTES * offset
        height = min(rows_per_block, row_count - row)
        width = min(columns_per_block, column_count - column)
        for index in range(micro_op_count):
            prevent_unrolling()
            micro_op = micro_ops + _MICRO_OP_WORDS * index
            call_address(
                micro_op[0],
                slots + _SLOT_WORDS * micro_op[1],
                slots + _SLOT_WORDS * micro_op[2],
                slots + _SLOT_WORDS * micro_op[3],
                slots + _SLOT_WORDS * micro_op[4],
                height,
                width,
            )
        column += columns_per_block
        if column >= column_count:
            row += rows_per_block
            column = 0
            if row >= row_count:
                plane += 1
                row = 0
    return 0


@kernel
def fill_runs(
    task_index: int,
    scratch: FloatPointer,
    out: FloatPointer,
    runs: Int32Pointer,
    run_count: int,
    items_per_task: int,
    fill_vector: FloatPointer,
) -> int:
    """Write the constant in `fill_vector` over `runs` of (offset, length), such as the padding of an array."""
    vector = load_vector(fill_vector)
    for run_index in range(task_index * items_per_task, min((task_index + 1) * items_per_task, run_count)):
        target = out + runs[2 * run_index]
        length = runs[2 * run_index + 1]
        if length < LANES:
            store_vector(target, vector, length)
        else:
            for offset in range(0, length, LANES):
                prevent_unrolling()
                store_vector(target + min(offset, length - LANES), vector)
    return 0


def _hash_bits(bits: Vector) -> Vector:
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        bits = (bits ^ bits.logical_right_shift(shift)) * factor
    return bits ^ bits.logical_right_shift(15)


@jit_intrinsic
def _generate_uniform_vector(seed: Any, salt: Any, first_index: int) -> Vector:
    key = _hash_bits(_hash_bits(splat(seed.astype(I32))) + salt)
    bits = _hash_bits(_hash_bits(get_lane_indices() + first_index + key) ^ key)
    return bits.logical_right_shift(8).astype(F32) * 2.0**-24


@kernel
def random_uniform(
    task_index: int,
    scratch: FloatPointer,
    out: FloatPointer,
    size: int,
    items_per_task: int,
    seed: Int32Pointer,
    salt: int,
) -> int:
    """Set each item to a hash of `seed`, `salt` and its index, which is independent of threads and vector widths."""
    end = min((task_index + 1) * items_per_task, size)
    for index in range(task_index * items_per_task, end, LANES):
        if index + LANES <= end:
            store_vector(out + index, _generate_uniform_vector(seed[0], salt, index))
        else:
            store_vector(out + index, _generate_uniform_vector(seed[0], salt, index), end - index)
    return 0
