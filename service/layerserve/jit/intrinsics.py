"""Intrinsics other than arithmetic: addresses, indirect calls, atomics and floating-point modes."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from layerserve.jit.simd import (
    F32,
    I32,
    I64,
    FloatPointer,
    Int32Pointer,
    Int64Pointer,
    Pointer,
    Vector,
    convert_to_int64,
    create_pointer,
    emit_call,
    get_builder,
    jit_intrinsic,
)
from layerserve.jit.target import IS_X86

_FLUSH_DENORMALS_BITS = 0x8040  # FTZ and DAZ in the MXCSR register


@jit_intrinsic
def as_int64_pointer(address: int) -> Int64Pointer:
    return create_pointer(address, I64)


@jit_intrinsic
def as_float_pointer(address: int) -> FloatPointer:
    return create_pointer(address, F32)


@jit_intrinsic
def as_int32_pointer(address: int) -> Int32Pointer:
    return create_pointer(address, I32)


@jit_intrinsic
def get_address(source: Pointer[Any]) -> Any:
    return source.get_address()


@jit_intrinsic
def allocate_stack_words(word_count: int) -> Int64Pointer:
    return Pointer(get_builder().alloca(I64, convert_to_int64(word_count).value), I64)


@jit_intrinsic
def call_address(address: int, *arguments: Any) -> Any:
    """Call the C function at `address` with integer and pointer `arguments`, and return its int64 result.

    The callee ignores extra arguments in every ABI that numba supports.
    """
    values = [(x.get_address() if isinstance(x, Pointer) else convert_to_int64(x)).value for x in arguments]
    function = get_builder().inttoptr(
        convert_to_int64(address).value, ir.FunctionType(I64, [I64] * len(values)).as_pointer()
    )
    return Vector(get_builder().call(function, values))


@jit_intrinsic
def atomic_load(word: Int64Pointer) -> Any:
    return Vector(get_builder().load_atomic(word.value, "seq_cst", 8, typ=I64))


@jit_intrinsic
def atomic_store_release(word: Int64Pointer, value: int) -> None:
    """Store `value` in `word`, ordered after all earlier stores."""
    get_builder().store_atomic(convert_to_int64(value).value, word.value, "release", 8)


@jit_intrinsic
def atomic_exchange(word: Int64Pointer, value: int) -> Any:
    return Vector(get_builder().atomic_rmw("xchg", word.value, convert_to_int64(value).value, "seq_cst"))


@jit_intrinsic
def atomic_fetch_add(word: Int64Pointer, amount: int) -> Any:
    return Vector(get_builder().atomic_rmw("add", word.value, convert_to_int64(amount).value, "seq_cst"))


@jit_intrinsic
def pause_processor() -> None:
    if IS_X86:
        emit_call("llvm.x86.sse2.pause", ir.VoidType())


def _emit_mxcsr_instruction(instruction: str, mode_pointer: Any) -> None:
    emit_call(
        f"llvm.x86.sse.{instruction}", ir.VoidType(), get_builder().bitcast(mode_pointer, ir.IntType(8).as_pointer())
    )


@jit_intrinsic
def set_float_mode(mode: int) -> None:
    if IS_X86:
        _emit_mxcsr_instruction(
            "ldmxcsr", cgutils.alloca_once_value(get_builder(), convert_to_int64(mode).astype(I32).value)
        )


@jit_intrinsic
def flush_denormals() -> Any:
    """Treat magnitudes below 1e-38 as zero, as TensorFlow does, and return the previous mode.

    x86 processors are many times slower on denormal values.
    """
    if not IS_X86:
        return convert_to_int64(0)
    mode_pointer = cgutils.alloca_once(get_builder(), I32)
    _emit_mxcsr_instruction("stmxcsr", mode_pointer)
    mode = Pointer(mode_pointer, I32)[0]
    set_float_mode(mode | _FLUSH_DENORMALS_BITS)
    return mode
