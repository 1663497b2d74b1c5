"""Translation of straight-line stack code to steps, which `layers/lambdas/program.py` defines."""

import re
from typing import Any

from layerserve.errors import UnsupportedError
from layerserve.formats.keras.lambdas.code_objects import MAX_DEPTH, CodeObject
from layerserve.formats.keras.lambdas.instructions import Instruction
from layerserve.formats.keras.lambdas.readings import InvalidReadingError
from layerserve.layers.lambdas.operators import MAX_INTEGER

MAX_STEPS = 10_000
_NULL = -1  # the stack entry that accompanies a callable that is not a bound method
_VAR_POSITIONAL_FLAG = 0x04
_VAR_KEYWORD_FLAG = 0x08
_GENERATOR_FLAGS = 0x2A0
# In the order of the argument of BINARY_OP. The names are the suffixes of the opcodes before Python 3.11.
_OPERATOR_NAMES = "ADD AND FLOOR_DIVIDE LSHIFT MATRIX_MULTIPLY MULTIPLY MODULO OR POWER RSHIFT SUBTRACT TRUE_DIVIDE XOR"
_OPERATOR_SYMBOLS = "+ & // << @ * % | ** >> - / ^"
_OPERATORS = dict(zip(_OPERATOR_NAMES.split(), _OPERATOR_SYMBOLS.split(), strict=True))
_BINARY_OP_SYMBOLS = (*_OPERATORS.values(), *(f"{symbol}=" for symbol in _OPERATORS.values()), "[]")
_SYMBOLS_BY_OPCODE = {
    **{f"BINARY_{suffix}": symbol for suffix, symbol in _OPERATORS.items()},
    **{f"INPLACE_{suffix}": f"{symbol}=" for suffix, symbol in _OPERATORS.items()},
    "BINARY_SUBSCR": "[]",
}
_COMPARISONS = ("<", "<=", "==", "!=", ">", ">=")
_COMPARISON_MASKS = (2, 10, 8, 7, 4, 12)
_COMMON_CONSTANTS = {7: None, 8: "", 9: True, 10: False, 11: -1}
_ROTATION_SIZES = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
_UNARY_POSITIVE_INTRINSIC = 5
_LIST_TO_TUPLE_INTRINSIC = 6
# These follow an unsupported instruction, or occur only outside functions. To reach one rules a reading out.
_UNREACHABLE_OPCODES = ("CALL_FINALLY", "POP_FINALLY", "WITH_CLEANUP_FINISH", "LOAD_NAME", "LOAD_LOCALS")
_CONSTRUCTS_BY_OPCODE_PATTERN = {
    "ITER|LOOP|BACKWARD|AND_CLEAR": "a loop or a comprehension",
    "JUMP|TO_BOOL|UNARY_NOT|IS_OP|CONTAINS_OP|COMPARE_OP": "a condition (if, and, or, not, is, in or assert)",
    "CLOSURE|MAKE_CELL|STORE_DEREF": "a nested function or a comprehension",
    "WITH|LOAD_SPECIAL|SETUP_": "a with or try statement",
    "STORE_|DELETE_": "an assignment to an item, an attribute or a global, or a del statement",
    "FORMAT|CONVERT_VALUE": "a formatted string",
    "RAISE|ASSERTION": "a raise statement",
    "YIELD|GEN_START|GENERATOR": "a yield or async statement",
    "SET": "a set",
    "UNPACK_EX": "a starred assignment",
}


def list_parameters(code: CodeObject) -> list[str]:
    """Return the parameters as in a `def` statement, with "*args" or "*" before keyword-only ones, and "**kwargs"."""
    end = code.positional_count + code.keyword_only_count
    parameters = [code.local_names[index] for index in range(end)]
    has_var_positional = bool(code.flags & _VAR_POSITIONAL_FLAG)
    if has_var_positional or code.keyword_only_count:
        parameters.insert(code.positional_count, f"*{code.local_names[end] if has_var_positional else ''}")
    if code.flags & _VAR_KEYWORD_FLAG:
        parameters.append(f"**{code.local_names[end + has_var_positional]}")
    return parameters


def translate_instructions(code: CodeObject, instructions: list[Instruction], minor_version: int) -> list[list[Any]]:
    """Return the steps of a function. Raises UnsupportedError, which names the construct, or InvalidReadingError."""
    translator = _Translator(code, minor_version)
    for name, argument in instructions:
        if name == "RETURN_CONST":
            translator.translate_instruction("LOAD_CONST", argument)
        if name in ("RETURN_VALUE", "RETURN_CONST"):
            return translator.finish_steps()
        translator.translate_instruction(name, argument)
    raise InvalidReadingError


def _create_construct_error(construct: str) -> UnsupportedError:
    return UnsupportedError(f"it contains {construct}, and only straight-line code is supported")


class _Translator:
    """Tracks the index of the step that computes each stack entry and each local variable."""

    def __init__(self, code: CodeObject, minor_version: int) -> None:
        self._code = code
        self._minor_version = minor_version
        self._steps: list[list[Any]] = []
        self._stack: list[int] = []
        self._keyword_names: Any = ()
        names = [parameter.lstrip("*") for parameter in list_parameters(code) if parameter != "*"]
        self._variables = {name: self._add_step("parameter", name) for name in names}
        self._variables |= {name: self._add_step("closure", index) for index, name in enumerate(code.free_names)}

    def finish_steps(self) -> list[list[Any]]:
        self._add_step("return", *self._pop(1))
        if self._stack:
            raise InvalidReadingError
        if self._code.has_exception_table or self._code.flags & _GENERATOR_FLAGS:
            raise _create_construct_error("a try, yield or async statement")
        return self._steps

    def _add_step(self, *step: Any) -> int:
        if len(self._steps) == MAX_STEPS:
            raise UnsupportedError(f"it has more than {MAX_STEPS:,} operations")
        self._steps.append(list(step))
        return len(self._steps) - 1

    def _push(self, *step: Any) -> None:
        self._stack.append(self._add_step(*step))

    def _pop(self, count: int, *, allows_null: bool = False) -> list[int]:
        start = len(self._stack) - count
        entries = self._stack[start:]
        if start < 0 or (_NULL in entries and not allows_null):
            raise InvalidReadingError
        del self._stack[start:]
        return entries

    def _add_constant(self, value: Any, depth: int = 0) -> int:
        if isinstance(value, tuple | slice) and depth < MAX_DEPTH:
            items = value if isinstance(value, tuple) else (value.start, value.stop, value.step)
            return self._add_step(type(value).__name__, *[self._add_constant(item, depth + 1) for item in items])
        if value is Ellipsis:
            return self._add_step("ellipsis")
        if isinstance(value, CodeObject):
            raise _create_construct_error("a nested function or a comprehension")
        if not isinstance(value, int | float | str | None) or (isinstance(value, int) and abs(value) > MAX_INTEGER):
            raise UnsupportedError(f"it contains an unsupported {type(value).__name__} constant")
        return self._add_step("constant", value)

    def _get_constant(self, index: int) -> Any:
        """Return the value of the step at `index`, which the compiler built from a constant or a flat tuple."""
        kind, *operands = self._steps[index]
        steps = [self._steps[operand] for operand in operands] if kind == "tuple" else [self._steps[index]]
        if any(step[0] != "constant" for step in steps):
            raise InvalidReadingError
        return tuple(step[1] for step in steps) if kind == "tuple" else operands[0]

    def _load_variable(self, name: str) -> None:
        if name not in self._variables:
            raise InvalidReadingError
        self._stack.append(self._variables[name])

    def translate_instruction(self, name: str, argument: int) -> None:
        translators = (self._translate_access, self._translate_stack_op, self._translate_operator)
        if any(
            translate(name, argument) for translate in (*translators, self._translate_display, self._translate_call)
        ):
            return
        if name in _UNREACHABLE_OPCODES:
            raise InvalidReadingError
        constructs = (text for pattern, text in _CONSTRUCTS_BY_OPCODE_PATTERN.items() if re.search(pattern, name))
        raise _create_construct_error(next(constructs, f"the instruction {name}"))

    def _translate_access(self, name: str, argument: int) -> bool:
        code = self._code
        match name.replace("_BORROW", ""):
            case "LOAD_CONST":
                self._stack.append(self._add_constant(code.constants[argument]))
            case "LOAD_SMALL_INT":
                self._push("constant", argument)
            case "LOAD_COMMON_CONSTANT" if argument in _COMMON_CONSTANTS:
                self._push("constant", _COMMON_CONSTANTS[argument])
            case "LOAD_FAST" | "LOAD_FAST_CHECK":
                self._load_variable(code.local_names[argument])
            case "LOAD_DEREF":
                self._load_variable(code.cell_names[argument])
            case "STORE_FAST":
                (self._variables[code.local_names[argument]],) = self._pop(1)
            case "LOAD_FAST_LOAD_FAST" | "STORE_FAST_LOAD_FAST" | "STORE_FAST_STORE_FAST":
                for half, index in zip(re.findall("[A-Z]+_FAST", name), divmod(argument, 16), strict=True):
                    self._translate_access(half, index)
            case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_METHOD":
                is_global = name == "LOAD_GLOBAL"
                has_flag = self._minor_version >= (11 if is_global else 12)
                index, pushes_null = divmod(argument, 2) if has_flag else (argument, name == "LOAD_METHOD")
                self._push("global" if is_global else "attribute", code.names[index], *self._pop(0 if is_global else 1))
                if pushes_null:  # below the value before Python 3.13, and above it since
                    self._stack.insert(len(self._stack) - (self._minor_version < 13), _NULL)
            case "IMPORT_NAME":
                level, imported_names = map(self._get_constant, self._pop(2))
                module = code.names[argument >> 2 if self._minor_version >= 15 else argument]
                if level != 0:
                    raise UnsupportedError(f"it contains a relative import of {module!r}")
                self._push("import", module if imported_names else module.partition(".")[0])
            case "IMPORT_FROM":
                self._stack += self._pop(1) * 2
                self._push("attribute", code.names[argument], *self._pop(1))
            case _:
                return False
        return True

    def _translate_stack_op(self, name: str, argument: int) -> bool:
        stack = self._stack
        match name:
            case "NOP" | "RESUME" | "PRECALL" | "COPY_FREE_VARS":
                pass
            case "PUSH_NULL":
                stack.append(_NULL)
            case "POP_TOP":
                self._pop(1)
            case "DUP_TOP" | "COPY":
                stack.append(stack[-argument if name == "COPY" else -1])
            case "DUP_TOP_TWO":
                stack += self._pop(2) * 2
            case "SWAP":
                stack[-1], stack[-argument] = stack[-argument], stack[-1]
            case "ROT_TWO" | "ROT_THREE" | "ROT_FOUR" | "ROT_N":
                entries = self._pop(_ROTATION_SIZES.get(name, argument))
                stack += [entries[-1], *entries[:-1]]
            case "UNPACK_SEQUENCE":
                sequence = self._add_step("unpack", argument, *self._pop(1))
                for index in reversed(range(argument)):
                    self._push("operator", "[]", sequence, self._add_constant(index))
            case _:
                return False
        return True

    def _translate_operator(self, name: str, argument: int) -> bool:
        if name in _SYMBOLS_BY_OPCODE or name == "BINARY_OP":
            self._push("operator", _SYMBOLS_BY_OPCODE.get(name) or _BINARY_OP_SYMBOLS[argument], *self._pop(2))
        elif name == "COMPARE_OP" and self._minor_version >= 12:
            index = argument >> (4 if self._minor_version == 12 else 5)
            if argument % 16 != _COMPARISON_MASKS[index]:  # on Windows, Python 3.12's >= would read as ==
                raise InvalidReadingError
            self._push("operator", _COMPARISONS[index], *self._pop(2))
        elif name == "COMPARE_OP" and argument < len(_COMPARISONS):
            self._push("operator", _COMPARISONS[argument], *self._pop(2))
        elif name == "BINARY_SLICE":
            key = self._add_step("slice", *self._pop(2))
            self._push("operator", "[]", *self._pop(1), key)
        elif name in ("UNARY_NEGATIVE", "UNARY_INVERT"):
            self._push("operator", "~" if name == "UNARY_INVERT" else "negative", *self._pop(1))
        elif name == "UNARY_POSITIVE" or (name, argument) == ("CALL_INTRINSIC_1", _UNARY_POSITIVE_INTRINSIC):
            self._stack += self._pop(1)
        else:
            return False
        return True

    def _translate_display(self, name: str, argument: int) -> bool:
        """Translate the instructions that build a tuple, a list, a slice or a dict."""
        match name, argument:
            case "BUILD_TUPLE" | "BUILD_LIST" | "BUILD_SLICE", _:
                self._push(name.removeprefix("BUILD_").lower(), *self._pop(argument))
            case "BUILD_MAP", _:
                self._push("dict", *self._pop(2 * argument))
            case "BUILD_CONST_KEY_MAP", _:
                keys = self._get_constant(*self._pop(1))
                self._stack.append(self._add_dict(keys, self._pop(argument)))
            case "BUILD_LIST_UNPACK", _:
                self._push("chain", "list", *self._pop(argument))
            case "BUILD_TUPLE_UNPACK" | "BUILD_TUPLE_UNPACK_WITH_CALL", _:
                self._push("chain", "tuple", *self._pop(argument))
            case ("LIST_TO_TUPLE", _) | ("CALL_INTRINSIC_1", _) if (
                name == "LIST_TO_TUPLE" or argument == _LIST_TO_TUPLE_INTRINSIC
            ):
                self._push("chain", "tuple", *self._pop(1))
            case "LIST_APPEND" | "LIST_EXTEND", 1:
                if name == "LIST_APPEND":
                    self._push("list", *self._pop(1))
                self._push("chain", "list", *self._pop(2))
            case "DICT_MERGE" | "DICT_UPDATE", 1:
                self._push("merge", *self._pop(2))
            case "BUILD_MAP_UNPACK" | "BUILD_MAP_UNPACK_WITH_CALL", _:
                self._push("merge", *self._pop(argument % 256))  # Python 3.5 has a stack index in the high byte
            case _:
                return False
        return True

    def _add_dict(self, keys: Any, values: list[int]) -> int:
        if not isinstance(keys, tuple) or len(keys) != len(values):
            raise InvalidReadingError
        pairs = zip(map(self._add_constant, keys), values, strict=True)
        return self._add_step("dict", *[index for pair in pairs for index in pair])

    def _translate_call(self, name: str, argument: int) -> bool:
        if name == "KW_NAMES":
            self._keyword_names = self._code.constants[argument]
            return True
        if name.startswith("CALL_FUNCTION") and self._minor_version == 5:
            keyword_count, positional_count = divmod(argument, 256)
            extra_kwargs = self._pop(name.endswith("_KW"))
            extra_args = self._pop("_VAR" in name)
            kwargs = self._add_step("merge", self._add_step("dict", *self._pop(2 * keyword_count)), *extra_kwargs)
            args = self._add_step("chain", "tuple", self._add_step("tuple", *self._pop(positional_count)), *extra_args)
        elif name == "CALL_FUNCTION_EX":
            entries = self._pop(1 if self._minor_version >= 14 else argument & 1, allows_null=True)
            kwargs = self._add_step("merge", *[entry for entry in entries if entry != _NULL])
            args = self._add_step("chain", "tuple", *self._pop(1))
        elif name in ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW"):
            keys = self._get_constant(*self._pop(1)) if name.endswith("_KW") else self._keyword_names
            self._keyword_names = ()
            if not isinstance(keys, tuple) or len(keys) > argument:
                raise InvalidReadingError
            kwargs = self._add_dict(keys, self._pop(len(keys)))
            args = self._add_step("tuple", *self._pop(argument - len(keys)))
        else:
            return False
        entry_count = 2 if self._minor_version >= 11 or name == "CALL_METHOD" else 1
        callables = [entry for entry in self._pop(entry_count, allows_null=True) if entry != _NULL]
        if len(callables) != 1:
            raise InvalidReadingError
        self._push("call", *callables, args, kwargs)
        return True
