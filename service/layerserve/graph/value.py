"""Value, the node of a graph, and Graph, which names a set of values as inputs and outputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeAlias

from layerserve.spec import Array, DType

Shape: TypeAlias = tuple[int, ...]

_current_layer_name: ContextVar[str] = ContextVar("current_layer_name", default="")


class name_scope:
    """A context manager that sets `layer_name` on the values created inside it, for error messages and profiles."""

    def __init__(self, layer_name: str) -> None:
        self._layer_name = layer_name

    def __enter__(self) -> None:
        self._token = _current_layer_name.set(self._layer_name)

    def __exit__(self, *exception_info: object) -> None:
        _current_layer_name.reset(self._token)


def get_scope_name() -> str:
    """Return the name of the innermost `name_scope`."""
    return _current_layer_name.get()


class Value:
    """The result of one op. It is immutable, hashed by identity, and always has a fully known `shape` and `dtype`.

    Create values with the functions in `layerserve.graph`, which check shapes. Arithmetic, ordering comparisons, `@`,
    `&`, `|`, `~` and basic indexing work as in NumPy. `==` compares identity: use `equal` to compare elements.
    """

    __slots__ = ("attrs", "digest", "dtype", "inputs", "is_constant", "layer_name", "op", "rank", "shape", "size")
    __array_ufunc__ = None  # makes NumPy defer `array * value` to __rmul__

    def __init__(self, op: str, inputs: Sequence[Value], shape: Shape, dtype: DType, /, **attrs: Any) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.shape = shape
        self.rank = len(shape)
        self.size = math.prod(shape)
        self.dtype: DType = dtype
        self.attrs = attrs
        self.layer_name = _current_layer_name.get()
        self.digest = b""  # the engine's cache key for a constant value, computed on first use
        # A constant value is the same on every run, so it can be computed once.
        self.is_constant: bool = op not in ("placeholder", "scan")
        for source in inputs:
            if not source.is_constant:
                self.is_constant = False

    def replace_inputs(self, inputs: Sequence[Value], **attrs: Any) -> Value:
        """Return a copy of this value with `attrs` updated and with `inputs`, which must have the same shapes."""
        clone = Value(self.op, inputs, self.shape, self.dtype)
        clone.attrs = self.attrs | attrs if attrs else self.attrs
        clone.layer_name = self.layer_name
        return clone

    def __repr__(self) -> str:
        return f"<{self.attrs.get('function', self.op)} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value; use `is None` or `where`")

    def __getitem__(self, key: Any) -> Value:
        from layerserve.graph.ops.shape import get_item

        return get_item(self, key)

    def __matmul__(self, other: Operand) -> Value:
        from layerserve.graph.ops.linalg import matmul

        return matmul(self, other)

    def __neg__(self) -> Value:
        return _apply_elementwise("negative", self)

    def __invert__(self) -> Value:
        return _apply_elementwise("logical_not", self)

    def __add__(self, other: Operand) -> Value:
        return _apply_elementwise("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return _apply_elementwise("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return _apply_elementwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _apply_elementwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _apply_elementwise("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return _apply_elementwise("multiply", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return _apply_elementwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _apply_elementwise("divide", other, self)

    def __pow__(self, other: Operand) -> Value:
        return _apply_elementwise("power", self, other)

    def __and__(self, other: Operand) -> Value:
        return _apply_elementwise("logical_and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _apply_elementwise("logical_or", self, other)

    def __lt__(self, other: Value | float) -> Value:
        return _apply_elementwise("less", self, other)

    def __le__(self, other: Value | float) -> Value:
        return _apply_elementwise("less_equal", self, other)

    def __gt__(self, other: Value | float) -> Value:
        return _apply_elementwise("less", other, self)

    def __ge__(self, other: Value | float) -> Value:
        return _apply_elementwise("less_equal", other, self)


Operand: TypeAlias = Value | Array | float | int | bool


def _apply_elementwise(function: str, *operands: Operand) -> Value:
    from layerserve.graph.ops.elementwise import elementwise

    return elementwise(function, *operands)


def topological_sort(
    outputs: Iterable[Value], stop: Container[Value] = (), *, include_constants: bool = True
) -> list[Value]:
    """Return `outputs` and every value that they depend on, each after its inputs.

    Values in `stop` are included, but their inputs are not visited.
    """
    ordered_values: list[Value] = []
    visited: set[Value] = set()
    path: list[Value] = []
    input_iterators = [iter(outputs)]
    while input_iterators:
        for value in input_iterators[-1]:
            if value not in visited and (include_constants or not value.is_constant):
                visited.add(value)
                if value.inputs and value not in stop:
                    path.append(value)
                    input_iterators.append(iter(value.inputs))
                    break
                ordered_values.append(value)
        else:
            del input_iterators[-1]
            if path:
                ordered_values.append(path.pop())
    return ordered_values


class Graph:
    """A function from arrays to arrays.

    Inputs are placeholders or parameters. A parameter that is an input is passed on every run, as training requires.
    Any other parameter is constant, so the engine may fold and pack it.
    """

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)

    @cached_property
    def values(self) -> list[Value]:
        """All values, in topological order."""
        return topological_sort(self.outputs)

    @cached_property
    def non_constant_values(self) -> list[Value]:
        """The values that are not constant, in topological order."""
        return topological_sort(self.outputs, include_constants=False)

    @cached_property
    def users(self) -> dict[Value, list[Value | None]]:
        """For each value, the non-constant values that read it, once per use. None marks a use as a graph output."""
        users: dict[Value, list[Value | None]] = defaultdict(list)
        for value in self.non_constant_values:
            for source in value.inputs:
                users[source].append(value)
        for value in self.outputs:
            users[value].append(None)
        return users

    def __call__(self, *arguments: Value) -> list[Value]:
        """Return the outputs, with `arguments` substituted for the inputs."""
        return substitute_values(self.outputs, dict(zip(self.inputs, arguments, strict=True)))

    def rewrite_values(self, rewrite_value: Callable[[Value, Value], Value]) -> Graph:
        """Return a graph in which `rewrite_value(original, rebuilt)` replaces each non-constant value that has inputs.

        Values are visited in topological order. `rebuilt` is the op of `original` on the rewritten inputs.
        """
        replacements: dict[Value, Value] = {}
        for value in self.non_constant_values:
            if value.inputs and (replacement := rewrite_value(value, _rebuild_value(value, replacements))) is not value:
                replacements[value] = replacement
        if not replacements:
            return self
        return Graph(self.inputs, [replacements.get(value, value) for value in self.outputs])

    def replace_parameter_inputs(self) -> Graph:
        """Return the same function with a placeholder for each parameter input, so that it is not constant."""
        placeholders = {x: Value("placeholder", (), x.shape, x.dtype, name="") for x in self.inputs if x.is_constant}
        if not placeholders:
            return self
        return Graph([placeholders.get(x, x) for x in self.inputs], substitute_values(self.outputs, placeholders))


def _rebuild_value(value: Value, replacements: Mapping[Value, Value]) -> Value:
    if replacements.keys().isdisjoint(value.inputs):
        return value
    return value.replace_inputs([replacements.get(source, source) for source in value.inputs])


def substitute_values(outputs: Sequence[Value], replacements: Mapping[Value, Value]) -> list[Value]:
    """Return `outputs`, rebuilt with each key of `replacements` replaced by its value."""
    all_replacements = dict(replacements)
    for value in topological_sort(outputs, replacements, include_constants=any(x.is_constant for x in replacements)):
        if value not in all_replacements and (rebuilt := _rebuild_value(value, all_replacements)) is not value:
            all_replacements[value] = rebuilt
    return [all_replacements.get(value, value) for value in outputs]
