"""Intrinsics for the compiled text parsers, which work on bytes and doubles instead of vectors of floats."""

from collections.abc import Callable
from typing import Any, cast

import numba.extending
from llvmlite import ir
from numba import types
from numba.core import cgutils

DIGIT_RUN_BYTES = 32


def _define_intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], numba.extending.intrinsic(function))


@_define_intrinsic
def get_byte_pointer(_: Any, text: Any) -> Any:
    """Return a pointer to the first byte of `text`, a `bytes` object or a uint8 array."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(text)(context, builder, arguments[0]).data

    return types.CPointer(types.uint8)(text), generate_code


@_define_intrinsic
def read_digit_run(_: Any, text: Any, offset: Any) -> Any:
    """Parse the leading digits of the `DIGIT_RUN_BYTES` bytes at `text + offset`, all of which must be readable.

    Return the digit count and the values of the first three groups of eight digits. Positions after the last digit
    count as zeros.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def build_constant(lane_bits: int, value: Any = 0) -> Any:
            return ir.Constant(ir.VectorType(ir.IntType(lane_bits), DIGIT_RUN_BYTES * 8 // lane_bits), value)

        zeros = build_constant(8)
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), zeros.type.as_pointer())
        digits = builder.sub(builder.load(address, align=1), build_constant(8, ord("0")))
        is_non_digit = builder.icmp_unsigned(">", digits, build_constant(8, 9))
        digit_count = builder.cttz(builder.bitcast(is_non_digit, ir.IntType(DIGIT_RUN_BYTES)), cgutils.false_bit)
        counts = builder.insert_element(zeros, builder.trunc(digit_count, ir.IntType(8)), cgutils.int32_t(0))
        counts = builder.shuffle_vector(counts, counts, ir.Constant(ir.VectorType(cgutils.int32_t, DIGIT_RUN_BYTES), 0))
        is_in_run = builder.icmp_signed("<", build_constant(8, list(range(DIGIT_RUN_BYTES))), counts)
        groups = builder.select(is_in_run, digits, zeros)
        # Merge adjacent groups into 2, 4 and 8 digits. The more significant group is the low half of a lane.
        for lane_bits in (16, 32, 64):
            pairs = builder.bitcast(groups, build_constant(lane_bits).type)
            leading = builder.and_(pairs, build_constant(lane_bits, 2 ** (lane_bits // 2) - 1))
            scaled = builder.mul(leading, build_constant(lane_bits, 10 ** (lane_bits // 16)))
            groups = builder.add(scaled, builder.lshr(pairs, build_constant(lane_bits, lane_bits // 2)))
        values = [builder.extract_element(groups, cgutils.int32_t(lane)) for lane in range(3)]
        return context.make_tuple(builder, signature.return_type, [builder.zext(digit_count, ir.IntType(64)), *values])

    return types.UniTuple(types.int64, 4)(text, types.int64), generate_code


def define_stack_allocator(item_count: int) -> Callable[[], Any]:
    """Return an intrinsic that allocates `item_count` int64 items in its caller's stack frame and returns a pointer."""

    def allocate_on_stack(_: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return cgutils.alloca_once(builder, ir.IntType(64), size=item_count)

        return types.CPointer(types.int64)(), generate_code

    return _define_intrinsic(allocate_on_stack)


@_define_intrinsic
def fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c` in float64, rounded once."""
    return types.float64(a, b, c), lambda context, builder, signature, arguments: builder.fma(*arguments)


@_define_intrinsic
def load_uint64(_: Any, text: Any, offset: Any) -> Any:
    """Return the little-endian word at the byte pointer `text + offset`, which need not be aligned."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), ir.IntType(64).as_pointer())
        return builder.load(address, align=1)

    return types.uint64(text, types.int64), generate_code
