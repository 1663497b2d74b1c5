"""Explicit vectors and pointers for numba, whose auto-vectorizer reaches only a third of the peak throughput.

A kernel's loops are ordinary numba code. Its straight-line vector code is in `@jit_intrinsic` functions, which run as
Python while the kernel compiles. Each operation on a `Vector` emits one instruction, so the loops of such a function
are unrolled and its tuples stay in registers. Integers and floats that the kernel passes arrive as scalar `Vector`s.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer, infer_global
from numba.extending import lower_builtin, models, register_model

from layerserve.jit.target import HAS_FMA, LANES

F32 = ir.FloatType()
F64 = ir.DoubleType()
I1 = ir.IntType(1)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Item = TypeVar("_Item")
_builder_stack: list[Any] = []  # needs no lock, because numba compiles under a global lock


def get_builder() -> Any:
    """Return the IR builder of the intrinsic that is being compiled."""
    return _builder_stack[-1]


def emit_call(name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call of the LLVM intrinsic or C function `name` with IR values, and return the IR result."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return get_builder().call(cgutils.get_or_insert_function(get_builder().module, signature, name), arguments)


def _get_type_suffix(ir_type: Any) -> str:
    """Return the suffix that selects the overload of an LLVM intrinsic for `ir_type`, such as "v8f32"."""
    if isinstance(ir_type, ir.VectorType):
        return f"v{ir_type.count}{ir_type.element.intrinsic_name}"
    return str(ir_type.intrinsic_name)


def _define_arithmetic(
    float_instruction: str, integer_instruction: str, is_reflected: bool = False
) -> Callable[[Vector, Operand], Vector]:
    def apply_operator(self: Vector, other: Operand) -> Vector:
        left, right = self._match_operands(other)
        emit_instruction = getattr(get_builder(), float_instruction if self.is_float else integer_instruction)
        return Vector(emit_instruction(right, left) if is_reflected else emit_instruction(left, right))

    return apply_operator


def _define_comparison(predicate: str) -> Callable[[Vector, Operand], Vector]:
    def compare_operands(self: Vector, other: Operand) -> Vector:
        builder = get_builder()
        compare_floats = builder.fcmp_unordered if predicate == "!=" else builder.fcmp_ordered
        emit_comparison = compare_floats if self.is_float else builder.icmp_signed
        return Vector(emit_comparison(predicate, *self._match_operands(other)))

    return compare_operands


class Vector:
    """An IR value of floats, integers or booleans: either a scalar or a vector, normally of `LANES` lanes."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.is_scalar = not isinstance(value.type, ir.VectorType)
        self.element_type = value.type if self.is_scalar else value.type.element
        self.lane_count: int = 1 if self.is_scalar else value.type.count
        self.is_float = not isinstance(self.element_type, ir.IntType)

    def _build_type(self, element_type: Any) -> Any:
        return element_type if self.is_scalar else ir.VectorType(element_type, self.lane_count)

    def convert_operand(self, other: Operand) -> Any:
        """Return `other` as an IR value of this vector's type."""
        if isinstance(other, Vector):
            if other.is_scalar == self.is_scalar:
                return other.value
            return splat(other.astype(self.element_type), self.lane_count).value
        constant = float(np.float32(other)) if self.element_type == F32 else other
        return ir.Constant(self.value.type, constant if self.is_scalar else [constant] * self.lane_count)

    def _match_operands(self, other: Operand) -> tuple[Any, Any]:
        """Return `self` and `other` as IR values of one type. A scalar is broadcast to the other operand's lanes."""
        if isinstance(other, Vector) and self.is_scalar and not other.is_scalar:
            return other.convert_operand(self), other.value
        return self.value, self.convert_operand(other)

    __add__ = __radd__ = _define_arithmetic("fadd", "add")
    __mul__ = __rmul__ = _define_arithmetic("fmul", "mul")
    __sub__ = _define_arithmetic("fsub", "sub")
    __rsub__ = _define_arithmetic("fsub", "sub", is_reflected=True)
    __truediv__ = _define_arithmetic("fdiv", "sdiv")
    __rtruediv__ = _define_arithmetic("fdiv", "sdiv", is_reflected=True)
    __and__ = _define_arithmetic("", "and_")
    __or__ = _define_arithmetic("", "or_")
    __xor__ = _define_arithmetic("", "xor")
    __lshift__ = _define_arithmetic("", "shl")
    __rshift__ = _define_arithmetic("", "ashr")
    logical_right_shift = _define_arithmetic("", "lshr")
    fmod = _define_arithmetic("frem", "srem")
    __lt__ = _define_comparison("<")
    __le__ = _define_comparison("<=")
    __gt__ = _define_comparison(">")
    __ge__ = _define_comparison(">=")
    equal = _define_comparison("==")
    not_equal = _define_comparison("!=")

    def __neg__(self) -> Vector:
        return Vector(get_builder().fneg(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> Vector:
        return self.call_intrinsic("fabs") if self.is_float else (self < 0).select(-self, self)

    def call_intrinsic(self, name: str, *others: Operand) -> Vector:
        """Emit `llvm.<name>`, whose operands and result all have this vector's type."""
        ir_type = self.value.type
        operands = map(self.convert_operand, others)
        return Vector(emit_call(f"llvm.{name}.{_get_type_suffix(ir_type)}", ir_type, self.value, *operands))

    def multiply_add(self, factor: Operand, addend: Operand) -> Vector:
        """Return `self * factor + addend`. Fusion is explicit, so that every tile shape rounds identically."""
        return self.call_intrinsic("fma", factor, addend) if HAS_FMA else self * factor + addend

    def select(self, if_true: Operand, if_false: Operand) -> Vector:
        """Use this vector as a mask, and return `if_true` in its true lanes and `if_false` in the others."""
        vectors = [operand for operand in (if_true, if_false) if isinstance(operand, Vector)]
        convert_operand = (vectors[0] if vectors else splat(0.0, self.lane_count)).convert_operand
        return Vector(get_builder().select(self.value, convert_operand(if_true), convert_operand(if_false)))

    def maximum(self, bound: Operand) -> Vector:
        """Return the maximum in one instruction. A NaN in `self` propagates, and a NaN in `bound` is ignored."""
        return (self < bound).select(bound, self)

    def minimum(self, bound: Operand) -> Vector:
        """Return the minimum in one instruction. A NaN in `self` propagates, and a NaN in `bound` is ignored."""
        return (self > bound).select(bound, self)

    def astype(self, element_type: Any) -> Vector:
        """Convert each lane to `element_type`. Conversion from float to integer truncates and saturates."""
        if element_type == self.element_type:
            return self
        result_type = self._build_type(element_type)
        if isinstance(element_type, ir.IntType):
            if self.is_float:
                name = f"llvm.fptosi.sat.{_get_type_suffix(result_type)}.{_get_type_suffix(self.value.type)}"
                return Vector(emit_call(name, result_type, self.value))
            instruction = "sext" if element_type.width > self.element_type.width else "trunc"
        elif self.is_float:
            instruction = "fpext" if element_type == F64 else "fptrunc"
        else:
            instruction = "sitofp"
        return Vector(getattr(get_builder(), instruction)(self.value, result_type))

    def bitcast(self, element_type: Any) -> Vector:
        return Vector(get_builder().bitcast(self.value, self._build_type(element_type)))

    def shuffle_lanes(self, other: Vector, indices: Sequence[int]) -> Vector:
        """Return the lanes at the constant `indices` in the concatenation of `self` and `other`."""
        mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
        return Vector(get_builder().shuffle_vector(self.value, other.value, mask))

    def permute_lanes(self, indices: Vector) -> Vector:
        """Return the lanes at the run-time `indices`. This requires AVX2 and eight float32 lanes."""
        return Vector(emit_call("llvm.x86.avx2.permps", self.value.type, self.value, indices.value))

    def reduce_lanes(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Reduce all lanes with `combine` in a fixed order, and return the result in every lane."""
        result = self
        distance = self.lane_count
        while distance := distance // 2:
            result = combine(result, result.shuffle_lanes(result, [lane ^ distance for lane in range(self.lane_count)]))
        return result

    def compress_lanes(self, mask: Vector) -> Vector:
        """Move the lanes in which `mask` is true to the front. The remaining lanes are undefined."""
        ir_type = self.value.type
        name = f"llvm.experimental.vector.compress.{_get_type_suffix(ir_type)}"
        return Vector(emit_call(name, ir_type, self.value, mask.value, ir.Constant(ir_type, ir.Undefined)))

    def extract_lane(self, index: int) -> Any:
        return Vector(get_builder().extract_element(self.value, I32(index)))

    def pack_bits(self) -> Any:
        """Return an int64 whose bit `i` is lane `i` of this boolean vector."""
        bits = get_builder().bitcast(self.value, ir.IntType(self.lane_count))
        return Vector(get_builder().zext(bits, I64))

    def any(self) -> Any:
        return Vector(get_builder().bitcast(self.value, ir.IntType(self.lane_count))).not_equal(0)


Operand: TypeAlias = Vector | float


def splat(scalar: Operand, lane_count: int = LANES) -> Vector:
    """Return a vector with `scalar` in every lane."""
    if not isinstance(scalar, Vector):
        return Vector(ir.Constant(ir.VectorType(F32, lane_count), [float(np.float32(scalar))] * lane_count))
    zeros = ir.Constant(ir.VectorType(scalar.element_type, lane_count), None)
    vector = Vector(get_builder().insert_element(zeros, scalar.value, I32(0)))
    return vector.shuffle_lanes(vector, [0] * lane_count)


def get_lane_indices() -> Vector:
    return Vector(ir.Constant(ir.VectorType(I32, LANES), list(range(LANES))))


def convert_to_int64(scalar: Any) -> Vector:
    return scalar.astype(I64) if isinstance(scalar, Vector) else Vector(I64(scalar))


def emit_unlikely_branch(condition: Vector, default: Vector, compute_alternative: Callable[[], Vector]) -> Vector:
    """Return `default`, or the result of `compute_alternative`, whose code runs only if `condition` is true."""
    builder = get_builder()
    entry_block = builder.block
    with builder.if_then(condition.value, likely=False):
        alternative = compute_alternative()
        alternative_block = builder.block
    phi = builder.phi(default.value.type)
    phi.add_incoming(default.value, entry_block)
    phi.add_incoming(alternative.value, alternative_block)
    return Vector(phi)


def call_per_lane(name: str, *operands: Vector) -> Vector:
    """Call the float32 C library function `name` on each lane. This is slow, so use it only for rare arguments."""
    result = splat(0.0).value
    for lane in range(LANES):
        value = emit_call(name, F32, *[operand.extract_lane(lane).value for operand in operands])
        result = get_builder().insert_element(result, value, ir.Constant(I32, lane))
    return Vector(result)


class Pointer(Generic[_Item]):
    """A typed address whose offsets count items.

    Kernels can add to a pointer and index it. Its other methods are available only in `@jit_intrinsic` functions.
    """

    def __init__(self, value: Any, item_type: Any) -> None:
        self.value = value
        self.item_type = item_type

    def __add__(self, offset: int) -> Pointer[_Item]:
        return Pointer(get_builder().gep(self.value, [convert_to_int64(offset).value]), self.item_type)

    def __getitem__(self, offset: int) -> Any:
        item = Vector(get_builder().load((self + offset).value))
        return item if item.is_float else item.astype(I64)

    def __setitem__(self, offset: int, item: Any) -> None:
        get_builder().store(item.astype(self.item_type).value, (self + offset).value)

    def _cast_to_vector_pointer(self, lane_count: int = LANES) -> tuple[Any, Any]:
        """Return the vector type with `lane_count` items, and this address as a pointer to that type."""
        vector_type = ir.VectorType(self.item_type, lane_count)
        return vector_type, get_builder().bitcast(self.value, vector_type.as_pointer())

    def load_vector(self, item_count: int | None = None, fill_value: Operand = 0.0) -> Vector:
        """Load one vector. Lanes from `item_count` on are `fill_value`, and their memory is not accessed."""
        vector_type, address = self._cast_to_vector_pointer()
        if item_count is None:
            return Vector(get_builder().load(address, align=4))
        passthrough = Vector(ir.Constant(vector_type, None)).convert_operand(fill_value)
        name = f"llvm.masked.load.{_get_type_suffix(vector_type)}.p0"
        return Vector(emit_call(name, vector_type, address, I32(4), _build_prefix_mask(item_count), passthrough))

    def load_wide_vector(self, vector_count: int) -> Vector:
        """Load `vector_count` vectors as one. LLVM interleaves their instructions, which hides latency."""
        _, address = self._cast_to_vector_pointer(vector_count * LANES)
        return Vector(get_builder().load(address, align=4))

    def store_vector(self, vector: Vector, item_count: int | None = None) -> None:
        """Store `vector`, or only its first `item_count` lanes."""
        vector_type, address = self._cast_to_vector_pointer(vector.lane_count)
        value = vector.bitcast(self.item_type).value
        if item_count is None:
            get_builder().store(value, address, align=4)
        else:
            name = f"llvm.masked.store.{_get_type_suffix(vector_type)}.p0"
            emit_call(name, ir.VoidType(), value, address, I32(4), _build_prefix_mask(item_count))

    def prefetch_line(self, for_write: bool = False) -> None:
        address = get_builder().bitcast(self.value, ir.IntType(8).as_pointer())
        locality = 3 if for_write else 2
        emit_call("llvm.prefetch.p0", ir.VoidType(), address, I32(int(for_write)), I32(locality), I32(1))

    def get_address(self) -> Any:
        return Vector(get_builder().ptrtoint(self.value, I64))


def _build_prefix_mask(item_count: int) -> Any:
    return (get_lane_indices() < convert_to_int64(item_count).minimum(LANES)).value


def create_pointer(address: int, item_type: Any) -> Pointer[Any]:
    return Pointer(get_builder().inttoptr(convert_to_int64(address).value, item_type.as_pointer()), item_type)


FloatPointer: TypeAlias = Pointer[np.float32]
Int32Pointer: TypeAlias = Pointer[np.int32]
Int64Pointer: TypeAlias = Pointer[np.int64]


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, ir_type: Any) -> None:
        self.ir_type = ir_type
        super().__init__(_get_type_suffix(ir_type))


class _PointerType(types.CPointer):  # type: ignore[misc]
    def __init__(self, item_type: Any) -> None:
        super().__init__(item_type)
        self.name = f"{item_type}_pointer"


register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, numba_type.ir_type))
register_model(_PointerType)(models.PointerModel)
_NUMBA_SCALAR_TYPES = {F32: types.float32, F64: types.float64, I1: types.boolean, I32: types.int32, I64: types.int64}
_IR_SCALAR_TYPES = {numba_type: ir_type for ir_type, numba_type in _NUMBA_SCALAR_TYPES.items()}
NUMBA_TYPES = {  # for each annotation that a kernel parameter can have
    int: types.int64,
    FloatPointer: _PointerType(types.float32),
    Int32Pointer: _PointerType(types.int32),
    Int64Pointer: _PointerType(types.int64),
}


def _wrap_argument(numba_type: Any, value: Any) -> Any:
    """Convert an IR `value` to an intrinsic's argument. If it is None, return a placeholder for type inference."""
    if isinstance(numba_type, types.BaseTuple):
        return tuple(
            _wrap_argument(item_type, None if value is None else get_builder().extract_value(value, index))
            for index, item_type in enumerate(numba_type)
        )
    if isinstance(numba_type, types.NoneType):
        return None
    if isinstance(numba_type, _PointerType):
        item_type = _IR_SCALAR_TYPES[numba_type.dtype]
        return Pointer(ir.Constant(item_type.as_pointer(), None) if value is None else value, item_type)
    ir_type = numba_type.ir_type if isinstance(numba_type, _VectorType) else _IR_SCALAR_TYPES[numba_type]
    vector = Vector(ir.Constant(ir_type, None) if value is None else value)
    return vector.astype(I64) if numba_type == types.int32 else vector


def _infer_numba_type(result: Any) -> Any:
    if isinstance(result, tuple):
        return types.Tuple([_infer_numba_type(item) for item in result])
    if isinstance(result, Pointer):
        return _PointerType(_NUMBA_SCALAR_TYPES[result.item_type])
    if result is None:
        return types.none
    return _NUMBA_SCALAR_TYPES[result.element_type] if result.is_scalar else _VectorType(result.value.type)


def _unwrap_result(context: Any, result: Any) -> Any:
    if isinstance(result, tuple):
        items = [_unwrap_result(context, item) for item in result]
        return context.make_tuple(get_builder(), _infer_numba_type(result), items)
    return context.get_dummy_value() if result is None else result.value


def _register_intrinsic(key: Any, function: Callable[..., Any], *type_pattern: Any) -> None:
    """Make numba compile calls of `key` whose argument types match `type_pattern` by running `function`."""

    def infer_signature(self: Any, argument_types: Any, keyword_types: Any) -> Any:
        argument_types = [types.unliteral(argument_type) for argument_type in argument_types]
        if isinstance(type_pattern[0], type) and not isinstance(argument_types[0], type_pattern[0]):
            return None
        # The return type is found by emitting the code into a function that is then discarded.
        dummy_function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "dummy")
        _builder_stack.append(ir.IRBuilder(dummy_function.append_basic_block()))
        try:
            result = function(*[_wrap_argument(argument_type, None) for argument_type in argument_types])
            return _infer_numba_type(result)(*argument_types)
        finally:
            _builder_stack.pop()

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _builder_stack.append(builder)
        try:
            return _unwrap_result(context, function(*map(_wrap_argument, signature.args, values)))
        finally:
            _builder_stack.pop()

    template = type(function.__name__, (AbstractTemplate,), {"key": staticmethod(key), "generic": infer_signature})
    infer_global(key, types.Function(infer(template)))
    lower_builtin(key, *type_pattern)(lower_call)


def jit_intrinsic(function: _Function) -> _Function:
    """Make a function of `Vector`s, `Pointer`s and tuples of them callable from kernels. See the module docstring."""
    _register_intrinsic(function, function, types.VarArg(types.Any))
    return function


@jit_intrinsic
def prevent_unrolling() -> None:
    """Stop LLVM from unrolling or cloning the enclosing loops, which would make a tuned loop spill registers."""
    marker = get_builder().asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=False)
    set.update(marker.attributes, ("noduplicate", "nounwind"))  # llvmlite accepts noduplicate only on functions


@jit_intrinsic
def pin_pointer(pointer: Pointer[_Item]) -> Pointer[_Item]:
    """Return `pointer` as an opaque value in one register, so that LLVM cannot reassociate its address arithmetic."""
    ir_type = pointer.value.type
    opaque = get_builder().asm(ir.FunctionType(ir_type, [ir_type]), "", "=r,0", [pointer.value], side_effect=False)
    set.update(opaque.attributes, ("readnone", "nounwind"))
    return Pointer(opaque, pointer.item_type)


_register_intrinsic(operator.add, operator.add, _PointerType, types.Integer)
_register_intrinsic(operator.iadd, operator.add, _PointerType, types.Integer)
