"""Tensors of an imported graph whose shape depends on the data: tokens, sparse indices and ragged values.

A Value has a fixed shape, and planning for every token count would be slow. So an op on such a tensor is one host
callback, which lowers the op for the actual arrays and interprets it. While the model is lowered, the op runs on three
samples instead, with no, few and many elements. A result that has the same shape in all of them, such as a padded
sequence, is a Value again; that shape is checked at run time.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from layerserve import graph as g
from layerserve.errors import InputError, LimitError, ShapeError
from layerserve.graph import Shape, Value, interpreter
from layerserve.graph.ops.traits import VIEW_OPS
from layerserve.graph.value import get_scope_name
from layerserve.layers.framework_ops.static import (
    MAX_HOST_SIZE,
    MAX_STATIC_SIZE,
    DataDependentError,
    check_host_size,
    evaluate_constants,
)
from layerserve.layers.lowered_model import LoweredModel
from layerserve.spec import FLOAT_DTYPES, NUMPY_TYPES, Array, DType
from layerserve.utils.working_memory import require_working_bytes

# Lowers one node for the given inputs, and returns its outputs.
NodeFunction: TypeAlias = Callable[[list[Any]], list[Value]]

SAMPLE_COUNT = 3
# Longer than the sequences to which models pad their texts.
_LONG_SAMPLE_LENGTH = 1031
_MAX_SAMPLE_SIZE = 2**22
MAX_RETAINED_BYTES = 2**30
_OPERAND_ERRORS = (ShapeError, ArithmeticError, LookupError, TypeError, ValueError)
SAMPLE_ERRORS = (LimitError, *_OPERAND_ERRORS)


@dataclass(eq=False)
class DynamicTensor:
    """Element `index` of the list of arrays in the scalar `results`. A sample is None if its op failed."""

    results: Value
    index: int
    dtype: DType
    rank: int
    samples: list[Array | None]
    static_value: Value | None = None

    @property
    def shape(self) -> list[int | None]:
        """The sizes on which all samples agree. They can be empty on an axis just because nothing was selected."""
        sizes = zip(*(sample.shape for sample in self.samples if sample is not None), strict=True)
        return [axis_sizes[0] if min(axis_sizes) == max(axis_sizes) > 0 else None for axis_sizes in sizes]

    @property
    def is_sequence_batch(self) -> bool:
        """Whether this is like a batch of embedded texts. A decoded image has two unknown sizes."""
        return len(self.shape) > 2 and self.shape.count(None) == 1


def get_sample_lengths(sample_index: int, row_count: int) -> list[int]:
    """Return the number of elements in each row of a ragged sample."""
    return [_LONG_SAMPLE_LENGTH if sample_index == 2 and not row else sample_index for row in range(row_count)]


def convert_array_to_value(array: Array) -> Value:
    return g.constant(array, "float64" if array.dtype == np.float64 else None)


class NodeContext:
    """The state that the nodes of one lowering share."""

    def __init__(self, lowered: LoweredModel, assets: Mapping[str, bytes]) -> None:
        self.lowered = lowered
        self.assets = assets
        # If so, the rows of a batch are not independent.
        self.has_deferred_nodes = False
        # The padded input and the block shape of each SpaceToBatchND, by its result.
        self.space_to_batch_operands: dict[Value, tuple[Value, list[int]]] = {}
        self._retained_bytes = 0
        self._samples: list[dict[Value, Array]] = [{} for _ in range(SAMPLE_COUNT)]
        # The values whose samples are made up, because they depend on the contents of the inputs.
        self._arbitrary_values: set[Value] = set()

    def count_retained_bytes(self, size_bytes: int) -> None:
        """Count an array that lives as long as the lowering. Raises LimitError if they are too large in total."""
        self._retained_bytes += size_bytes
        if self._retained_bytes > MAX_RETAINED_BYTES:
            raise LimitError(f"planning the model needs more than {MAX_RETAINED_BYTES:,} bytes of computed arrays")
        require_working_bytes(self._retained_bytes, "planning the model")

    def convert_to_static(self, x: Any) -> Any:
        """Return a DynamicTensor as a Value, for each of whose shapes the model is planned. Return any other `x`."""
        if not isinstance(x, DynamicTensor):
            return x
        if x.static_value is None:
            shape = tuple(size or self._add_dynamic_dimension(x, axis) for axis, size in enumerate(x.shape))
            unpack = partial(_unpack_result, get_scope_name(), x.index, shape)
            x.static_value = g.host_callback(unpack, [x.results], shape, x.dtype, rowwise=False)
        return x.static_value

    def _add_dynamic_dimension(self, x: DynamicTensor, axis: int) -> int:
        lowered = self.lowered
        index = len(lowered.dynamic_dimensions)
        lowered.dynamic_dimensions.append((partial(_get_result_size, x.index, axis), x.results))
        return lowered.dynamic_sizes[index] if index < len(lowered.dynamic_sizes) else lowered.trial_size

    def defer_node(
        self, lower: NodeFunction, inputs: Sequence[Any], create_sample: Callable[[int, list[Any]], list[Any]] | None
    ) -> list[Value | DynamicTensor]:
        """Return the outputs of a node that is lowered at run time. Raises one of SAMPLE_ERRORS if it cannot be."""
        samples: list[list[Array] | None] = [None] * SAMPLE_COUNT
        error: Exception = DataDependentError("expected a result whose rank does not depend on the data")
        for index in (0, 2, 1):  # the error of the most typical sample is reported
            operands = [self._get_sample(x, index) for x in inputs]
            try:
                if all(operand is not None for operand in operands):
                    operands = create_sample(index, operands) if create_sample else operands
                    samples[index] = _interpret_node(lower, operands, _MAX_SAMPLE_SIZE if index == 2 else MAX_HOST_SIZE)
            except SAMPLE_ERRORS as sample_error:
                error = sample_error
        valid_samples = [sample for sample in samples if sample is not None]
        if len(valid_samples) < 2 or len({tuple(array.ndim for array in sample) for sample in valid_samples}) > 1:
            raise error

        self.has_deferred_nodes = True
        tensors = [x.results if isinstance(x, DynamicTensor) else x for x in inputs]
        # The callback must not keep the samples alive, so it holds only the index of a DynamicTensor.
        sources = [x.index if isinstance(x, DynamicTensor) else None if isinstance(x, Value) else x for x in inputs]
        run = partial(_run_node, get_scope_name(), lower, sources)
        results = g.host_callback(run, [x for x in tensors if isinstance(x, Value)], (), "string", rowwise=False)
        return [
            self._create_output(
                results, index, [self._retain_sample(sample[index]) if sample else None for sample in samples]
            )
            for index in range(len(valid_samples[0]))
        ]

    def _retain_sample(self, array: Array) -> Array:
        """Return `array`, or a broadcast of one element if the others cannot affect a shape."""
        if array.size > MAX_STATIC_SIZE and (array.dtype.kind == "f" or (array == array.flat[0]).all()):
            return np.broadcast_to(np.array(array.flat[0], array.dtype), array.shape)
        self.count_retained_bytes(array.nbytes)
        return array

    def _create_output(self, results: Value, index: int, samples: list[Array | None]) -> Value | DynamicTensor:
        arrays = [sample for sample in samples if sample is not None]
        tensor = DynamicTensor(results, index, convert_array_to_value(arrays[0]).dtype, arrays[0].ndim, samples)
        if None in tensor.shape:
            return tensor
        value: Value = self.convert_to_static(tensor)
        if _keeps_samples(value):
            for arrays_by_value, sample in zip(self._samples, samples, strict=True):
                arrays_by_value[value] = arrays[-1] if sample is None else sample
        return value

    def has_arbitrary_samples(self, x: Any) -> bool:
        self._get_sample(x, 0)
        return x in self._arbitrary_values

    def _get_sample(self, x: Any, index: int) -> Any:
        """Return sample `index` of `x`, computed from the samples of its inputs if that is possible and useful."""
        if not isinstance(x, Value):
            return x.samples[index] if isinstance(x, DynamicTensor) else x
        arrays = self._samples[index]
        pending = [x]
        while pending:
            value = pending.pop()
            if value in arrays:
                continue
            if (_keeps_samples(value) or not value.inputs) and value.op != "host" and interpreter.can_evaluate(value):
                if missing := [source for source in value.inputs if source not in arrays]:
                    pending += [value, *missing]
                    continue
                if not self._arbitrary_values.isdisjoint(value.inputs):
                    self._arbitrary_values.add(value)
                # A size that is computed from arbitrary data could be the same in all samples by chance.
                if value.size != 1 or value.op in VIEW_OPS or value not in self._arbitrary_values:
                    with suppress(InputError):
                        array = interpreter.evaluate_op(value, *[arrays[source] for source in value.inputs])
                        arrays[value] = self._retain_sample(array) if value.inputs else array
            if value not in arrays:
                self._arbitrary_values.add(value)
                arrays[value] = _create_arbitrary_sample(value, index, offset=len(arrays))
        return arrays[x]


def _keeps_samples(x: Value) -> bool:
    """Return whether `x` could determine a shape. Floats do only as a few scale factors."""
    return x.size <= (16 if x.dtype in FLOAT_DTYPES else _MAX_SAMPLE_SIZE)


def _create_arbitrary_sample(x: Value, index: int, offset: int) -> Array:
    """Return zeros, ones, or for the last sample small numbers that vary with the element and with `offset`."""
    numbers = np.array(index)
    if index == SAMPLE_COUNT - 1 and x.size <= MAX_STATIC_SIZE:
        numbers = (np.arange(x.size) % 3 if x.size > 1 else np.array(2 + offset % 3)).reshape(x.shape)
    return np.broadcast_to(
        (numbers.astype(str) if x.dtype == "string" else numbers).astype(NUMPY_TYPES[x.dtype]), x.shape
    )


def _interpret_node(lower: NodeFunction, operands: list[Any], max_size: int) -> list[Array]:
    inputs = [convert_array_to_value(x) if isinstance(x, np.ndarray) else x for x in operands]
    results = evaluate_constants(lower(inputs), max_size)
    for array in results:
        check_host_size(array.shape, max_size)
    return results


def _run_node(node_name: str, lower: NodeFunction, sources: list[Any], *arrays: Array) -> Array:
    """Run a node. Each of `sources` is None for an array, an index for a list of arrays, or else the input itself."""
    remaining_arrays = iter(arrays)
    operands = [
        next(remaining_arrays) if x is None else next(remaining_arrays).item()[x] if isinstance(x, int) else x
        for x in sources
    ]
    results = np.empty((), object)
    try:
        with g.name_scope(node_name):
            results[()] = _interpret_node(lower, operands, MAX_HOST_SIZE)
    except InputError:
        raise
    except _OPERAND_ERRORS as error:
        raise InputError(f'node "{node_name}": {error}') from None
    # The results of all nodes are kept until the run ends.
    require_working_bytes(sum(array.nbytes for array in results.item()), f'node "{node_name}"')
    return results


def _get_result_size(index: int, axis: int, results: Array) -> int:
    return int(results.item()[index].shape[axis])


def _unpack_result(node_name: str, index: int, shape: Shape, results: Array) -> Array:
    array: Array = results.item()[index]
    if array.shape != shape:
        raise InputError(
            f'node "{node_name}": expected inputs that give a tensor of shape {list(shape)}, got {list(array.shape)}'
        )
    return array
