"""Evaluation of a translated function, on Values and on Python numbers.

A function is a list of steps. A step is a kind followed by its operands, in which `*` marks indices of earlier steps.
Snapshots store the steps, so their meaning must not change.

    parameter NAME     closure INDEX       global NAME        import MODULE        attribute NAME *
    constant VALUE     ellipsis            tuple *...         list *...            slice *...
    dict *KEY *VALUE...                    merge *DICT...     chain TYPE *...      unpack LENGTH *
    operator SYMBOL *...                   call * *ARGS *KWARGS                    return *
"""

import inspect
import reprlib
from typing import Any

import numpy as np

from layerserve.errors import LayerserveError, ShapeError
from layerserve.layers.lambdas.functions import call_function, get_attribute, get_items
from layerserve.layers.lambdas.names import (
    BUILTIN_NAMES,
    MODULE_ALIASES,
    PLUGIN_CONSTANTS,
    PLUGIN_FUNCTIONS,
    Symbol,
    resolve_name,
)
from layerserve.layers.lambdas.nodes import NodeBuilder
from layerserve.layers.lambdas.operators import MAX_INTEGER, apply_operator
from layerserve.spec import Config
from layerserve.utils.nest import map_structure

MAX_NESTING_DEPTH = 32
# For the limit on the size of the graph, an array counts as one value for this many elements.
_ELEMENTS_PER_VALUE = 128
_KINDS_WITHOUT_LITERAL = ("ellipsis", "tuple", "list", "slice", "dict", "merge", "call", "return")


class UndefinedGlobalError(NotImplementedError):
    """The function reads a global variable, whose value is not in the file."""


def evaluate_program(builder: NodeBuilder, args: list[Any], kwargs: Config) -> Any:
    """Return the result of the function of `builder`. Raises NotImplementedError, with the name at fault."""
    arguments = _bind_arguments(builder.origin, args, kwargs)
    results: list[Any] = []
    for kind, *operands in builder.origin["steps"]:
        literal: Any = None if kind in _KINDS_WITHOUT_LITERAL else operands.pop(0)
        operands = [results[index] for index in operands]
        if kind != "attribute":
            _reject_modules(operands)
        try:
            result = arguments[literal] if kind == "parameter" else _evaluate_step(builder, kind, literal, operands)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, LayerserveError) and not isinstance(error, ShapeError):
                raise
            is_call = kind == "call" and isinstance(operands[0], Symbol)
            description = operands[0].name if is_call else f"{kind} {literal or ''}".strip()
            raise ShapeError(f"{description}: {error}") from error
        results.append(result.item() if isinstance(result, np.generic) else result)
        _count_elements(builder, results[-1], 0)
    return results[-1]


def resolve_saved_value(value: Any) -> Any:
    """Return an argument, a default or a closure variable. Keras 3 saves a function in one by name."""
    match value:
        case {"class_name": "function", "config": str(name)}:
            return resolve_function(str(value.get("module")), name)
    return value


def resolve_function(module: str, name: str) -> Any:
    """Return the Symbol of a function that was saved by name. Only a framework's module selects an implementation."""
    symbol = resolve_name(f"{module}.{name}")
    is_in_framework = isinstance(symbol, Symbol) and symbol.name.startswith(("keras.", "tf."))
    return symbol if is_in_framework else Symbol(f"plugin.{name.rpartition('>')[2] or name}")


def _bind_arguments(function: Config, args: list[Any], kwargs: Config) -> Config:
    parameters = []
    kind: Any = inspect.Parameter.POSITIONAL_OR_KEYWORD
    for name in function["parameters"]:
        if name.startswith("**"):
            parameters.append(inspect.Parameter(name[2:], inspect.Parameter.VAR_KEYWORD))
        elif name.startswith("*"):
            parameters += [inspect.Parameter(name[1:], inspect.Parameter.VAR_POSITIONAL)] if name[1:] else []
            kind = inspect.Parameter.KEYWORD_ONLY
        else:
            parameters.append(inspect.Parameter(name, kind))
    positional_count = sum(parameter.kind == parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    for index, default in zip(reversed(range(positional_count)), reversed(function["defaults"]), strict=False):
        parameters[index] = parameters[index].replace(default=resolve_saved_value(default))
    bound = inspect.Signature(parameters).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _evaluate_step(builder: NodeBuilder, kind: str, literal: Any, operands: list[Any]) -> Any:
    match kind:
        case "constant":
            return literal
        case "closure":
            return resolve_saved_value(builder.origin["closure"][literal])
        case "ellipsis":
            return Ellipsis
        case "global":
            return _resolve_global(literal)
        case "import":
            return resolve_name(literal)
        case "attribute":
            return get_attribute(builder, operands[0], literal)
        case "tuple" | "list":
            return tuple(operands) if kind == "tuple" else operands
        case "slice":
            return slice(*operands)
        case "dict":
            return dict(zip(operands[::2], operands[1::2], strict=True))
        case "merge":
            builder.count_values(sum(map(len, operands)))
            return {key: value for mapping in operands for key, value in mapping.items()}
        case "chain":
            items = [item for operand in operands for item in get_items(builder, operand)]
            return tuple(items) if literal == "tuple" else items
        case "unpack":
            if len(items := get_items(builder, operands[0])) != literal:
                raise ValueError(f"expected {literal} values, got {len(items)}")
            return items
        case "operator":
            return apply_operator(builder, literal, *operands)
        case "call":
            if not isinstance(operands[0], Symbol):
                raise NotImplementedError(f"calling the saved value {reprlib.repr(operands[0])}")
            args, kwargs = map_structure(operands[1:], Symbol, lambda symbol: symbol.dtype or symbol)
            return call_function(builder, operands[0], list(args), kwargs)
        case "return":
            return operands[0]
    raise ValueError("expected a known kind of step")


def _resolve_global(name: str) -> Any:
    if name in PLUGIN_CONSTANTS:
        return PLUGIN_CONSTANTS[name]
    if name in PLUGIN_FUNCTIONS:
        return Symbol(f"plugin.{name}")
    if name in MODULE_ALIASES:
        return Symbol(MODULE_ALIASES[name], global_name=name)
    if name in BUILTIN_NAMES:
        return Symbol(name, global_name=name)
    if name == "Ellipsis":
        return Ellipsis
    raise UndefinedGlobalError(name)


def _reject_modules(operands: list[Any]) -> None:
    """Reject an alias such as `k` that is used as a value or a function, because it then is another global."""
    for operand in operands:
        if isinstance(operand, Symbol) and operand.global_name in MODULE_ALIASES:
            raise UndefinedGlobalError(operand.global_name)


def _count_elements(builder: NodeBuilder, value: Any, depth: int) -> None:
    """Bound a result. A short program can otherwise double the size of a nested list or an integer in each step."""
    builder.count_values(1 + (value.size // _ELEMENTS_PER_VALUE if isinstance(value, np.ndarray) else 0))
    if depth > MAX_NESTING_DEPTH or (isinstance(value, int) and abs(value) > MAX_INTEGER):
        raise NotImplementedError(f"an integer of more than 64 bits, or nesting deeper than {MAX_NESTING_DEPTH},")
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    elif isinstance(value, dict | Symbol):
        value = tuple(value.items()) if isinstance(value, dict) else value.bound_args
    if isinstance(value, list | tuple):
        for item in value:
            _count_elements(builder, item, depth + 1)
