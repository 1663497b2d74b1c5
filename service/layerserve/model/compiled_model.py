"""CompiledModel: the only code that validates prediction inputs, splits them into batches and runs them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import chain
from time import perf_counter
from typing import Any, Protocol, TypeAlias

import numpy as np

from layerserve.data import Batch, concatenate_batches, resize_batches
from layerserve.data.validation import order_by_name, validate_input_arrays, validate_inputs, validate_tensor
from layerserve.defaults import DEFAULT_BATCH_SIZE
from layerserve.engine import Engine, NativeCall, Runner
from layerserve.errors import InputError, LimitError, ModelError
from layerserve.graph import Graph
from layerserve.layers import LoweredModel
from layerserve.model.definition import ModelDefinition
from layerserve.model.dynamic_shapes import DynamicShapeResolver, DynamicShapeRunner, DynamicSizes, Shapes
from layerserve.spec import Array
from layerserve.utils.formatting import format_repr

OutputNames: TypeAlias = tuple[str, ...] | None  # of model outputs or layers; None selects all model outputs
State: TypeAlias = dict[str, Array]

RUNNER_CACHE_SIZE = 16
WARMUP_SIZES = (8, 32, 64, 128, 256)  # tried in order on unknown axes: the smallest valid size plans fastest
# A cancellable call runs in chunks, which start at INITIAL_CHUNK_ROWS and grow until one takes about CHUNK_SECONDS.
INITIAL_CHUNK_ROWS = 32
CHUNK_GROWTH_FACTOR = 8
CHUNK_SECONDS = 0.1
UNLIMITED_BYTES = sys.maxsize
MAX_UNRESERVED_OUTPUT_BYTES = 64 * 1024


class BatchObserver(Protocol):
    """Receives a call before and after each batch of `CompiledModel.run_batches`."""

    def on_batch_begin(self, batch_index: int, batch_count: int) -> None: ...

    def on_batch_end(self, batch_index: int, completed_row_count: int, outputs: list[Array]) -> bool:
        """Return True to skip the remaining batches."""


class CompiledModel:
    """A ModelDefinition and the engine that runs it. It is immutable apart from its caches, and thread-safe."""

    def __init__(
        self, definition: ModelDefinition, thread_count: int | None = None, max_workspace_bytes: int | None = None
    ) -> None:
        self.definition = definition
        self.signature = definition.signature
        self._constructor_arguments = definition, thread_count, max_workspace_bytes
        self.create_engine = partial(Engine, thread_count, max_workspace=max_workspace_bytes)
        self.engine = self.create_engine()
        # The caches hold no reference to `self`, so deleting the model frees its weights without garbage collection.
        self.resolve_dynamic_sizes = None
        if self.signature.has_dynamic_dimensions:
            self.resolve_dynamic_sizes = DynamicShapeResolver(self.engine, partial(_lower_for_inputs, definition))
        self._get_runner = lru_cache(RUNNER_CACHE_SIZE)(
            partial(_create_runner, self.engine, definition, self.resolve_dynamic_sizes)
        )
        self.runner = self._get_runner(None, False)  # for the model's outputs, without states

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the engine, whose plans hold addresses in this process."""
        return CompiledModel, self._constructor_arguments

    @property
    def nbytes(self) -> int:
        """The size of the weights, the packed weights and the plans."""
        return self.weight_bytes + self.engine.nbytes

    @cached_property
    def weight_bytes(self) -> int:
        """The size of the model's own weights. The engine counts everything else against the memory budget itself."""
        return sum(weight.array.nbytes for weight in self.definition.weights)

    def get_runner(self, output_names: OutputNames) -> Runner | DynamicShapeRunner:
        """Return the runner for `output_names`. Raises InputError for an unknown name."""
        return self.runner if output_names is None else self._get_runner(output_names, False)

    def warm_up(self) -> None:
        """Plan one row, and compile the kernels for any row count, so that no call waits for that."""
        specs = self.signature.inputs
        has_unknown_axes = any(None in spec.shape[1:] for spec in specs)
        tolerated_errors = (InputError, LimitError) if has_unknown_axes else (InputError,)
        for assumed_size in WARMUP_SIZES if has_unknown_axes else WARMUP_SIZES[:1]:
            shapes = tuple((spec.shape[0] or 1, *(size or assumed_size for size in spec.shape[1:])) for spec in specs)
            with suppress(*tolerated_errors):
                self.runner.get_executable(shapes)
                break
        self.engine.precompile_batch_kernels()

    def validate_inputs(self, x: Any) -> list[Array]:
        """Convert an array, a list of inputs or a dict by input name to one valid array per input."""
        if self.signature.fixed_batch_size is None:
            return validate_inputs(x, self.signature.inputs)
        return self._check_batch_multiple(validate_inputs(x, self.signature.any_batch_inputs))

    def validate_input_arrays(self, arrays: list[Array]) -> list[Array]:
        """Do the same as `validate_inputs` for a list that already has one array per input."""
        if self.signature.fixed_batch_size is None:
            return validate_input_arrays(arrays, self.signature.inputs)
        return self._check_batch_multiple(validate_input_arrays(arrays, self.signature.any_batch_inputs))

    def _check_batch_multiple(self, inputs: list[Array]) -> list[Array]:
        batch_size = self.signature.fixed_batch_size or 1
        if remainder := len(inputs[0]) % batch_size:
            raise InputError(
                f'input "{self.signature.inputs[0].name}": the model has a fixed batch size of {batch_size}, '
                f"got {remainder} row(s) in the last batch"
            )
        return inputs

    def has_independent_rows(self, inputs: Sequence[Array], output_names: OutputNames = None) -> bool:
        """Return whether calls with these row shapes can be split or merged without changing any row's outputs."""
        if self.signature.states or not self.signature.has_common_batch_axis:
            return False
        return self.get_runner(output_names).has_independent_rows(tuple([array.shape for array in inputs]))

    def get_native_call(self, x: Array) -> NativeCall | None:
        """Return a function that predicts valid arrays of the shape and dtype of `x`, and returns None for others.

        Return None unless the model has one numeric input and one output, and `x` is one batch. An input with a
        narrower declared dtype is excluded too, because validation checks or rounds its values.
        """
        signature = self.signature
        is_single_tensor = len(signature.inputs) == len(signature.outputs) == 1 and x.dtype != object
        if not is_single_tensor or signature.inputs[0].declared_dtype != signature.inputs[0].dtype:
            return None
        if isinstance(self.runner, Runner) and self._choose_batch_size([x], None, None) >= len(x):
            return self.runner.get_native_call(x)
        return None

    def run_batches(
        self,
        inputs: list[Array],
        output_names: OutputNames = None,
        batch_size: int | None = None,
        state: Mapping[str, Any] | None = None,
        *,
        return_state: bool = False,
        observer: BatchObserver | None = None,
        check_cancelled: Callable[[], None] | None = None,
        max_output_bytes: int = UNLIMITED_BYTES,
        reserve_output_bytes: Callable[[int], None] | None = None,
    ) -> tuple[list[Array], State]:
        """Predict validated `inputs`, and return the outputs and the final state (empty without `return_state`).

        If the model's rows interact, the batches are Keras's: of the model's fixed batch size, or else of `batch_size`
        or 32 rows. Otherwise the batching cannot affect the result. A stateful model starts from `state`, or from
        zeros, and carries its state from batch to batch.

        `check_cancelled` is called between chunks, and raises to end the call. Raises LimitError if the outputs exceed
        `max_output_bytes`, where possible before they are computed. If they exceed MAX_UNRESERVED_OUTPUT_BYTES,
        `reserve_output_bytes` is called once with their size, as soon as that is known.
        """
        row_count = len(inputs[0])
        rows_per_run = row_count
        grows_chunks = False
        if batch_size is not None or observer or row_count > (self.signature.fixed_batch_size or DEFAULT_BATCH_SIZE):
            rows_per_run = self._choose_batch_size(inputs, output_names, batch_size, is_observed=observer is not None)
        if check_cancelled:
            check_cancelled()
            is_large = rows_per_run == row_count > 2 * INITIAL_CHUNK_ROWS
            if is_large and not observer and self.has_independent_rows(inputs, output_names):
                rows_per_run = INITIAL_CHUNK_ROWS
                grows_chunks = True

        if rows_per_run >= row_count and state is None and not return_state and not observer:
            runner = self.runner if output_names is None else self.get_runner(output_names)
            if reserve_output_bytes and isinstance(runner, Runner):
                output_bytes = runner.get_executable(tuple([array.shape for array in inputs])).output_bytes
                _reserve_outputs(output_bytes, max_output_bytes, reserve_output_bytes)
                return runner.run(inputs), {}
            outputs = runner.run(inputs)
            # The common case makes no function call here: each costs a small request 1% of its time.
            if reserve_output_bytes or len(outputs) > 1 or outputs[0].nbytes > max_output_bytes:
                _reserve_outputs(count_bytes(outputs), max_output_bytes, reserve_output_bytes)
            return outputs, {}

        states = self._validate_state(state)
        state_count = len(self.signature.states)
        runner = self._get_runner(output_names, True) if state_count else self.get_runner(output_names)
        collector = _OutputCollector(row_count, max_output_bytes, preallocates=grows_chunks)
        batch_count = -(-row_count // rows_per_run)
        batch_index = start = 0
        while start < row_count:
            end = min(start + rows_per_run, row_count)
            batch = inputs if end - start == row_count else [array[start:end] for array in inputs]
            if observer:
                observer.on_batch_begin(batch_index, batch_count)
            start_time = perf_counter()
            outputs = runner.run([*batch, *states])
            if state_count:
                states = outputs[-state_count:]
                outputs = outputs[:-state_count]
            if reserve_output_bytes and not start:
                estimated_bytes = count_bytes(outputs) * row_count // end
                # Only with independent rows is the estimate exact. The collector checks the actual size.
                reserved_bytes = estimated_bytes if grows_chunks else min(estimated_bytes, max_output_bytes)
                _reserve_outputs(reserved_bytes, max_output_bytes, reserve_output_bytes)
            collector.add_outputs(outputs, start, end)
            if observer and observer.on_batch_end(batch_index, end, outputs):
                break
            if check_cancelled:
                check_cancelled()
            if grows_chunks and (perf_counter() - start_time) * CHUNK_GROWTH_FACTOR < CHUNK_SECONDS:
                rows_per_run *= CHUNK_GROWTH_FACTOR
            batch_index += 1
            start = end
        final_state = {spec.name: value for spec, value in zip(self.signature.states, states, strict=True)}
        return collector.get_outputs(), final_state if return_state else {}

    def run_stream(
        self,
        batches: Iterable[Batch],
        output_names: OutputNames = None,
        batch_size: int | None = None,
        *,
        check_cancelled: Callable[[], None] | None = None,
        max_bytes: int = UNLIMITED_BYTES,
    ) -> Iterator[list[Array]]:
        """Yield, in parts, the outputs that `run_batches` returns for all rows of `batches` together.

        Memory use is constant, except for padded outputs without a `batch_size`: then all rows form one batch.
        `max_bytes` limits the inputs and the outputs of one batch.
        """
        remaining = iter(batches)
        if (first_batch := next(remaining, None)) is None:
            return
        remaining = chain([first_batch], remaining)
        batch_size = self.get_stream_batch_size(batch_size)
        if self.signature.fixed_batch_size or not self.has_independent_rows(first_batch.inputs, output_names):
            if batch_size is None and self._has_padded_outputs(output_names):
                remaining = iter([_collect_rows(remaining, max_bytes)])
            else:
                remaining = resize_batches(remaining, batch_size or DEFAULT_BATCH_SIZE)
        # Without a fixed batch size, `run_batches` starts every row from zeros, so no batch continues another.
        carries_state = bool(self.signature.states and self.signature.fixed_batch_size)
        state = None
        for batch in remaining:
            outputs, state = self.run_batches(
                self.validate_input_arrays(batch.inputs),
                output_names,
                batch_size,
                state or None,
                return_state=carries_state,
                check_cancelled=check_cancelled,
                max_output_bytes=max_bytes,
            )
            yield outputs

    def get_stream_batch_size(self, batch_size: int | None) -> int | None:
        """Return the size of the batches to read from a data set: the model's fixed one, or else `batch_size`."""
        return next((spec.shape[0] for spec in self.signature.inputs if spec.shape[0]), batch_size)

    def _choose_batch_size(
        self, inputs: list[Array], output_names: OutputNames, batch_size: int | None, *, is_observed: bool = False
    ) -> int:
        if batch_size is not None and (not isinstance(batch_size, int | np.integer) or batch_size < 1):
            raise InputError(f"batch_size: expected a positive integer, got {format_repr(batch_size)}")
        signature = self.signature
        row_count = len(inputs[0])
        batch_size = int(signature.fixed_batch_size or batch_size or signature.default_batch_size or row_count)
        if batch_size >= row_count or not signature.has_common_batch_axis:
            return row_count
        if self.has_independent_rows(inputs, output_names):
            return batch_size if is_observed else row_count
        if not signature.fixed_batch_size and (signature.states or self._has_padded_outputs(output_names)):
            return row_count  # a shorter last batch would not fit the state, or the other batches' outputs
        return batch_size

    def _has_padded_outputs(self, output_names: OutputNames) -> bool:
        """Return whether an output is padded to the longest text of its batch, so batches cannot be concatenated."""
        if not self.signature.has_dynamic_dimensions:
            return False
        return any(None in spec.shape[1:] for spec in self.signature.get_output_specs(output_names))

    def _validate_state(self, state: Mapping[str, Any] | None) -> list[Array]:
        """Return the arrays of `state` in signature order. An empty list stands for zeros."""
        if state is not None and not isinstance(state, Mapping):
            raise InputError(f"state: expected the dict that an earlier call returned, got {type(state).__name__}")
        if not state:
            return []
        specs = self.signature.states
        values = order_by_name(state, specs, "state")
        return [validate_tensor(value, spec, "state") for value, spec in zip(values, specs, strict=True)]


class _OutputCollector:
    """Concatenates the outputs of consecutive batches, within a size limit."""

    def __init__(self, row_count: int, max_bytes: int, *, preallocates: bool) -> None:
        """`preallocates` requires one output row per input row, so that the first batch determines the total size."""
        self._row_count = row_count
        self._max_bytes = max_bytes
        self._preallocates = preallocates
        self._size_bytes = 0
        self._batches: list[list[Array]] = []

    def add_outputs(self, outputs: list[Array], start: int, end: int) -> None:
        """Add the outputs for the input rows from `start` to `end`."""
        batch_bytes = count_bytes(outputs)
        if not self._preallocates:
            self._size_bytes += batch_bytes
            check_output_size(self._size_bytes, self._max_bytes)
            self._batches.append(outputs)
            return
        if not self._batches:
            check_output_size(batch_bytes * self._row_count // (end - start), self._max_bytes)
            self._batches = [[np.empty((self._row_count, *output.shape[1:]), output.dtype) for output in outputs]]
        for destination, output in zip(self._batches[0], outputs, strict=True):
            destination[start:end] = output

    def get_outputs(self) -> list[Array]:
        if len(self._batches) == 1:
            return self._batches[0]
        outputs = []
        for parts in zip(*self._batches, strict=True):
            if mismatch := next((part.shape for part in parts if part.shape[1:] != parts[0].shape[1:]), None):
                raise InputError(
                    f"batch_size: the batches have outputs of shapes {list(parts[0].shape)} and {list(mismatch)}, "
                    f"which cannot be concatenated; set batch_size={self._row_count} to run them as one batch"
                )
            outputs.append(np.concatenate([np.atleast_1d(part) for part in parts]))
        return outputs


def count_bytes(arrays: list[Array]) -> int:
    return sum([array.nbytes for array in arrays])


def check_output_size(size_bytes: int, max_bytes: int) -> None:
    """Raise LimitError if the outputs of one call, of `size_bytes`, exceed `max_bytes`."""
    if size_bytes > max_bytes:
        raise LimitError(
            f"output size of {size_bytes:,} bytes exceeds max_body_bytes={max_bytes:,}; "
            "reduce the row count, or stream the rows as NDJSON or CSV with a batch_size"
        )


def _reserve_outputs(size_bytes: int, max_bytes: int, reserve_bytes: Callable[[int], None] | None) -> None:
    check_output_size(size_bytes, max_bytes)
    if reserve_bytes and size_bytes > MAX_UNRESERVED_OUTPUT_BYTES:
        reserve_bytes(size_bytes)


def _collect_rows(batches: Iterable[Batch], max_bytes: int) -> Batch:
    """Concatenate all `batches`. Raises LimitError as soon as their inputs exceed `max_bytes`."""
    collected = []
    size_bytes = 0
    for batch in batches:
        for array in batch.inputs:
            size_bytes += array.nbytes
            if array.dtype == object:  # `nbytes` counts only the pointers to the strings
                size_bytes += sum(map(len, array.flat))
        if size_bytes > max_bytes:
            raise LimitError(
                "an output is padded to the longest text, so the data set is one batch, and it exceeds "
                f"max_body_bytes={max_bytes:,}; set batch_size"
            )
        collected.append(batch)
    return concatenate_batches(collected)


def _lower_for_inputs(
    definition: ModelDefinition, shapes: Shapes, dynamic_sizes: DynamicSizes, *, carry_state: bool = False
) -> LoweredModel:
    """Lower for a call. The model was valid for other shapes at load, so a failure here is an InputError."""
    try:
        return definition.lower_to_graph(shapes, carry_state=carry_state, dynamic_sizes=dynamic_sizes)
    except ModelError as error:
        shape_text = " and ".join(str(list(shape)) for shape in shapes)
        raise InputError(f"the model cannot take {shape_text}: {error}") from None


def _create_runner(
    engine: Engine,
    definition: ModelDefinition,
    resolve_dynamic_sizes: DynamicShapeResolver | None,
    output_names: OutputNames,
    returns_state: bool,
) -> Runner | DynamicShapeRunner:
    """Return a runner from the inputs, and optionally the initial states, to the outputs and any final states."""
    input_count = len(definition.signature.inputs)
    output_refs = definition.signature.select_outputs(output_names)

    def build_graph(dynamic_sizes: DynamicSizes, shapes: Shapes) -> Graph:
        state_shapes = shapes[input_count:]
        lowered = _lower_for_inputs(definition, shapes[:input_count], dynamic_sizes, carry_state=bool(state_shapes))
        inputs = list(lowered.inputs)
        for (name, state), shape in zip(lowered.states.items(), state_shapes, strict=False):
            if state.initial.shape != shape:
                raise InputError(
                    f'state "{name}": expected {list(state.initial.shape)} for these inputs, got {list(shape)}'
                )
            inputs.append(state.initial)
        outputs = [
            lowered.outputs[ref]
            if isinstance(ref, int)
            else lowered.layer_outputs[ref.path][ref.call_index][ref.output_index]
            for ref in output_refs
        ]
        if returns_state:
            outputs += [state.final for state in lowered.states.values()]
        return Graph(inputs, outputs)

    create_runner = partial(engine.create_runner, has_dependent_rows=definition.signature.has_dependent_rows)
    if resolve_dynamic_sizes is None:
        return create_runner(partial(build_graph, ()))
    return DynamicShapeRunner(
        lambda arrays: resolve_dynamic_sizes(arrays[:input_count]),
        lambda dynamic_sizes: create_runner(partial(build_graph, dynamic_sizes)),
    )
