"""Running a model with data-dependent dimensions, such as the token count of the longest text in a batch."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TypeAlias

from layerserve.engine import Engine, Runner, StepProfile
from layerserve.graph import Graph, Shape
from layerserve.layers import LoweredModel
from layerserve.spec import Array

Shapes: TypeAlias = tuple[Shape, ...]
DynamicSizes: TypeAlias = tuple[int, ...]
LowerFunction: TypeAlias = Callable[[Shapes, DynamicSizes], LoweredModel]

CACHE_SIZE = 64


class DynamicShapeResolver:
    """Computes the sizes of the data-dependent dimensions for given inputs. Each may depend on the earlier ones."""

    def __init__(self, engine: Engine, lower: LowerFunction) -> None:
        self._get_size_function = lru_cache(CACHE_SIZE)(partial(_build_size_function, engine, lower))

    def __call__(self, inputs: Sequence[Array]) -> DynamicSizes:
        shapes = tuple(array.shape for array in inputs)
        sizes: list[int] = []
        while compute_size := self._get_size_function(shapes, tuple(sizes)):
            sizes.append(compute_size(inputs))
        return tuple(sizes)


def _build_size_function(
    engine: Engine, lower: LowerFunction, shapes: Shapes, resolved_sizes: DynamicSizes
) -> Callable[[Sequence[Array]], int] | None:
    """Return the function that computes the size after `resolved_sizes` from the inputs, or None if none is left."""
    lowered = lower(shapes, resolved_sizes)
    if len(resolved_sizes) == len(lowered.dynamic_dimensions):
        return None
    compute_size, value = lowered.dynamic_dimensions[len(resolved_sizes)]
    if value in lowered.inputs:
        input_index = lowered.inputs.index(value)
        return lambda inputs: compute_size(inputs[input_index])
    executable = engine.compile_graph(Graph(lowered.inputs, [value]))
    return lambda inputs: compute_size(executable.run(inputs)[0])


class DynamicShapeRunner:
    """Has the interface of Runner, and delegates to one Runner per tuple of dynamic sizes."""

    def __init__(
        self, resolve_sizes: Callable[[Sequence[Array]], DynamicSizes], create_runner: Callable[[DynamicSizes], Runner]
    ) -> None:
        self._resolve_sizes = resolve_sizes
        self._get_runner = lru_cache(CACHE_SIZE)(create_runner)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return self._get_runner(self._resolve_sizes(arrays)).run(arrays)

    def profile_steps(self, arrays: Sequence[Array]) -> list[StepProfile]:
        return self._get_runner(self._resolve_sizes(arrays)).profile_steps(arrays)

    def has_independent_rows(self, shapes: Shapes) -> bool:
        """Return False: the longest text of a batch sets the padding of every other row."""
        return False

    def is_planned(self, shapes: Shapes) -> bool:
        """Return False: the plan depends on the values, not only on `shapes`."""
        return False

    def get_executable(self, shapes: Shapes) -> object:
        """Plan for `shapes` with assumed sizes, which compiles the kernels that any other sizes need."""
        return self._get_runner(()).get_executable(shapes)
