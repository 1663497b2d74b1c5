"""Partitioning of a graph into alternating stages of NumPy ops on the host and compiled plans."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from layerserve import graph as g
from layerserve.engine.executable import Executable, check_shapes
from layerserve.engine.memory import get_storage_dtype
from layerserve.engine.plan import Plan
from layerserve.engine.profiler import StepProfile
from layerserve.graph import Graph, Value, interpreter
from layerserve.spec import NUMPY_TYPES, Array


def has_host_stages(graph: Graph) -> bool:
    """Return whether `graph` needs a PartitionedExecutable.

    Kernels store booleans as floats, so a boolean input or output also needs a conversion on the host.
    """
    if any(x.dtype not in ("float32", "int32") for x in (*graph.inputs, *graph.outputs)):
        return True
    return any(map(interpreter.is_host_only, graph.non_constant_values))


def _narrow_gather_ids(original: Value, x: Value) -> Value:
    """Validate and convert the int64 ids of a gather on the host, so that a kernel can do the lookup."""
    if x.op != "gather" or x.inputs[1].dtype != "int64":
        return x
    table, ids = x.inputs
    validate_ids = partial(interpreter.validate_ids, x, size=table.shape[x.attrs["axis"]])
    return x.replace_inputs([table, g.host_callback(validate_ids, [ids], ids.shape, "int32")])


def _assign_levels(graph: Graph) -> dict[Value, int]:
    """Return the lowest possible level of each value. Even levels run on the host, and odd levels are compiled."""
    levels = dict.fromkeys(graph.inputs, 0)
    for x in graph.non_constant_values:
        if x not in levels:
            level = max(levels.get(source, 0) for source in x.inputs)
            is_host_level = level % 2 == 0
            levels[x] = level if is_host_level == interpreter.is_host_only(x) else level + 1
    return levels


class _Stage(NamedTuple):
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    executable: Executable | None  # None for a single op on the host


def _create_stages(graph: Graph, compile_stage: Callable[[Graph], Executable]) -> list[_Stage]:
    levels = _assign_levels(graph)
    stages: list[_Stage] = []
    for level in range(max(levels.values(), default=0) + 1):
        values = [x for x in graph.non_constant_values if levels.get(x) == level and x not in graph.inputs]
        if level % 2 == 0:
            stages += [_Stage(x.inputs, [x], None) for x in values]
        elif values:
            sources = dict.fromkeys(source for x in values for source in x.inputs)
            inputs = [source for source in sources if levels.get(source, level) < level]
            outputs = [x for x in values if any(user is None or levels[user] > level for user in graph.users[x])]
            placeholders = {x: g.placeholder(x.shape, x.dtype) for x in inputs}
            subgraph = Graph(list(placeholders.values()), g.substitute_values(outputs, placeholders))
            stages.append(_Stage(inputs, outputs, compile_stage(subgraph)))
    return stages


class PartitionedExecutable:
    """Runs a graph's host ops and compiled stages in order, from Python."""

    def __init__(
        self, graph: Graph, compile_stage: Callable[[Graph], Executable], evaluate_constant: Callable[[Value], Array]
    ) -> None:
        self._graph = graph.rewrite_values(_narrow_gather_ids)
        self._stages = _create_stages(self._graph, compile_stage)
        required_values = {*self._graph.outputs, *[x for stage in self._stages for x in stage.inputs]}
        self._constants = {x: evaluate_constant(x) for x in required_values if x.is_constant}
        self._input_shapes = [x.shape for x in graph.inputs]
        self._input_dtypes = [np.dtype(NUMPY_TYPES[x.dtype]) for x in graph.inputs]
        self.output_bytes = sum(x.size * np.dtype(NUMPY_TYPES[x.dtype]).itemsize for x in graph.outputs)
        self.plans: Sequence[Plan] = [
            plan for *_, executable in self._stages if executable for plan in executable.plans
        ]

    def run(self, arrays: Sequence[Array], out: Sequence[Array] | None = None) -> list[Array]:
        outputs = self._graph.outputs
        results = [np.empty(x.shape, NUMPY_TYPES[x.dtype]) for x in outputs] if out is None else list(out)
        arrays_by_value = self._run_stages(arrays, dict(zip(outputs, results, strict=True)))
        for result, x in zip(results, outputs, strict=True):
            if arrays_by_value[x] is not result:
                result[...] = arrays_by_value[x]
        return results

    def can_overwrite_input(self, input_index: int, output_index: int) -> bool:
        x = self._graph.inputs[input_index]
        y = self._graph.outputs[output_index]
        stages = [stage for stage in self._stages if x in stage.inputs or y in stage.outputs]
        if len(stages) != 1 or x in self._graph.outputs:
            return False
        inputs, outputs, executable = stages[0]
        if executable is None or x not in inputs or y not in outputs:
            return False
        return executable.can_overwrite_input(inputs.index(x), outputs.index(y))

    def profile_steps(self, arrays: Sequence[Array]) -> list[StepProfile]:
        arrays_by_value = self._run_stages(arrays, {})
        profiles = []
        for inputs, outputs, executable in self._stages:
            operands = [arrays_by_value[x] for x in inputs]
            if executable is not None:
                profiles += executable.profile_steps(operands)
                continue
            start_time = time.perf_counter()
            interpreter.evaluate_op(outputs[0], *operands)
            profiles.append(StepProfile(outputs[0].layer_name, "host", time.perf_counter() - start_time, 0))
        return profiles

    def _run_stages(self, arrays: Sequence[Array], destinations: dict[Value, Array]) -> dict[Value, Array]:
        """Return the arrays of the graph's inputs, its constants and every stage's outputs.

        Compiled stages write directly to `destinations`, except for booleans, which they store as floats.
        """
        check_shapes(arrays, self._input_shapes)
        arrays_by_value = self._constants.copy()
        arrays_by_value.update(zip(self._graph.inputs, map(np.asarray, arrays, self._input_dtypes), strict=True))
        for inputs, outputs, executable in self._stages:
            operands = map(arrays_by_value.__getitem__, inputs)
            if executable is None:
                arrays_by_value[outputs[0]] = interpreter.evaluate_op(outputs[0], *operands)
                continue
            out = [
                destinations[x] if x in destinations and x.dtype != "bool" else np.empty(x.shape, get_storage_dtype(x))
                for x in outputs
            ]
            for x, result in zip(outputs, executable.run(list(operands), out), strict=True):
                arrays_by_value[x] = result.astype(bool) if x.dtype == "bool" else result
        return arrays_by_value
