"""Conversion of labeled data, in any accepted form, to validated batches, in memory independent of the data size.

In these batches, `targets` holds the float32 targets of each output that has a loss or a metric, followed by the sample
weights of each, if the data has any. Both are therefore sliced, concatenated and shuffled together with their rows.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from layerserve.config_reader import ConfigReader
from layerserve.data.batches import Batch, resize_batches
from layerserve.data.dataset import Dataset
from layerserve.data.validation import encode_class_labels, get_class_id
from layerserve.defaults import DEFAULT_BATCH_SIZE
from layerserve.errors import InputError, LimitError
from layerserve.objectives.loss import Loss
from layerserve.objectives.objective import Objective
from layerserve.spec import Array, TensorSpec
from layerserve.utils.formatting import format_repr

MAX_STREAMED_BATCH_BYTES = 2**30
SHUFFLE_BUFFER_BYTES = 2**26  # a stream is shuffled in windows of this size
# Large enough to amortize NumPy's per-call overhead, and small enough to be in the CPU cache when the steps read it.
_GATHER_BYTES = 2**19
_MAX_CLASS_ID_DIGITS = 9


class DataSignature(NamedTuple):
    """The properties of a model against which labeled data is validated."""

    validate_inputs: Callable[[Any], list[Array]]
    outputs: Sequence[TensorSpec]
    labels: Sequence[str] | None


@dataclass(frozen=True)
class DataAdapter:
    """Labeled data: arrays in memory, or a stream. Each call of `read_batches` starts a new pass."""

    read_batches: Callable[[], Iterable[Batch]]
    in_memory_batch: Batch | None = None
    is_reiterable: bool = True
    is_deterministic: bool = False  # every pass yields the same rows

    @staticmethod
    def from_batch(batch: Batch) -> "DataAdapter":
        return DataAdapter(lambda: [batch], batch, is_deterministic=True)

    @property
    def row_count(self) -> int | None:
        """None for a stream."""
        return None if self.in_memory_batch is None else self.in_memory_batch.row_count

    def count_rows(self) -> int:
        """Return the number of rows. For a stream, this takes one pass."""
        return sum(batch.row_count for batch in self.read_batches())

    def map_batches(self, transform: Callable[[Batch], Batch]) -> "DataAdapter":
        if self.in_memory_batch is not None:
            return DataAdapter.from_batch(transform(self.in_memory_batch))
        return replace(self, read_batches=lambda: map(transform, self.read_batches()))

    def slice_rows(self, start: int, stop: int) -> "DataAdapter":
        """Return the rows from index `start` up to, and excluding, index `stop`."""
        if self.in_memory_batch is not None:
            return DataAdapter.from_batch(self.in_memory_batch.select_rows(slice(start, stop)))

        def read_batches() -> Iterator[Batch]:
            offset = 0
            for batch in self.read_batches():
                if offset + batch.row_count > start:
                    yield batch.select_rows(slice(max(start - offset, 0), stop - offset))
                offset += batch.row_count
                if offset >= stop:
                    return

        return replace(self, read_batches=read_batches)

    def iter_blocks(self, batch_size: int, choose_block_size: Callable[[Batch], int]) -> Iterator[Batch]:
        """Yield blocks of one or more full batches. The end of the data, or a change of row shape, ends a block early.

        `choose_block_size` receives the first rows of each shape, and returns the preferred row count of a block.
        Raises InputError if there are no rows, and LimitError if a streamed batch exceeds MAX_STREAMED_BATCH_BYTES.
        """
        is_empty = True
        for _, batches in itertools.groupby(self.read_batches(), Batch.get_row_shapes):
            is_empty = False
            first_batch = next(batches)
            block_size = max(choose_block_size(first_batch) // batch_size, 1) * batch_size
            row_limit = block_size
            if self.in_memory_batch is None:
                row_limit = min(block_size, MAX_STREAMED_BATCH_BYTES // _compute_row_bytes(first_batch) + 1)
            for block in resize_batches(itertools.chain([first_batch], batches), row_limit):
                if row_limit < block_size and block.row_count == row_limit:
                    raise LimitError(
                        f"a batch of {batch_size} rows exceeds {MAX_STREAMED_BATCH_BYTES:,} bytes; reduce batch_size"
                    )
                yield block
        if is_empty:
            raise InputError("the data has no rows")

    def iter_training_batches(self, batch_size: int, shuffle_rng: np.random.Generator | None) -> Iterator[list[Array]]:
        """Yield the arrays of each batch of one epoch.

        With `shuffle_rng`, in-memory data is shuffled entirely, and a stream in windows of SHUFFLE_BUFFER_BYTES.
        """
        if self.in_memory_batch is not None:
            windows: Iterable[Batch] = [self.in_memory_batch]
        else:
            window_bytes = SHUFFLE_BUFFER_BYTES if shuffle_rng else _GATHER_BYTES
            windows = self.iter_blocks(batch_size, lambda batch: window_bytes // _compute_row_bytes(batch))
        for window in windows:
            blocks = _iter_shuffled_blocks(window, batch_size, shuffle_rng) if shuffle_rng else [window.arrays]
            for arrays in blocks:
                for start in range(0, len(arrays[0]), batch_size):
                    yield [array[start : start + batch_size] for array in arrays]


def _compute_row_bytes(batch: Batch) -> int:
    return max(sum(array.nbytes for array in batch.arrays) // batch.row_count, 1)


def _iter_shuffled_blocks(window: Batch, batch_size: int, rng: np.random.Generator) -> Iterator[list[Array]]:
    permutation = rng.permutation(window.row_count)
    block_size = max(_GATHER_BYTES // _compute_row_bytes(window) // batch_size, 1) * batch_size
    for start in range(0, window.row_count, block_size):
        yield [array.take(permutation[start : start + block_size], axis=0) for array in window.arrays]


def resolve_batch_size(batch_size: int | None, input_specs: Sequence[TensorSpec]) -> int:
    """Return `batch_size`, or by default the model's fixed batch size or DEFAULT_BATCH_SIZE.

    Raises InputError if `batch_size` differs from a fixed batch size.
    """
    fixed_size = next((spec.shape[0] for spec in input_specs if spec.shape[0]), None)
    if batch_size is None:
        return fixed_size or DEFAULT_BATCH_SIZE
    if fixed_size not in (None, batch_size):
        raise InputError(f"batch_size: the model has a fixed batch size of {fixed_size}, got {batch_size}")
    return batch_size


def create_training_adapter(
    signature: DataSignature, objective: Objective, x: Any, y: Any, sample_weight: Any, class_weight: Any
) -> DataAdapter:
    """Return an adapter as `create_data_adapter` does, with `class_weight` multiplied into the sample weights."""
    data = create_data_adapter(signature, objective, x, y, sample_weight)
    if class_weight is None:
        return data
    return data.map_batches(_create_class_weight_transform(class_weight, signature, objective))


def create_validation_adapter(signature: DataSignature, objective: Objective, validation_data: Any) -> DataAdapter:
    """Return an adapter for `validation_data`, which is (x, y), (x, y, sample_weight) or a stream."""
    is_arrays = (
        isinstance(validation_data, tuple | list)
        and len(validation_data) in (2, 3)
        and not isinstance(validation_data[0], tuple)
    )
    try:
        return create_data_adapter(signature, objective, *(validation_data if is_arrays else [validation_data]))
    except InputError as error:
        raise InputError(f"validation_data: {error}") from None


def create_data_adapter(
    signature: DataSignature, objective: Objective, x: Any, y: Any = None, sample_weight: Any = None
) -> DataAdapter:
    """Return an adapter for the `x`, `y` and `sample_weight` arguments of `Model.evaluate` and `Model.fit`.

    Arrays are validated immediately, and the items of a stream when they are read.
    """
    if y is not None:
        batch = _convert_batch(signature, objective, x, y, sample_weight)
        if batch.row_count == 0:
            raise InputError("the data has no rows")
        return DataAdapter.from_batch(batch)
    if isinstance(x, np.ndarray | Mapping | str) or not isinstance(x, Iterable):
        raise _create_missing_targets_error(signature)
    if sample_weight is not None:
        raise InputError("sample_weight: expected None when x is a stream; yield (inputs, targets, sample_weight)")

    def read_batches() -> Iterator[Batch]:
        for item in x:
            if not isinstance(item, tuple) or len(item) not in (2, 3) or item[1] is None:
                raise _create_missing_targets_error(signature)
            batch = _convert_batch(signature, objective, *item)
            if batch.row_count > 0:
                yield batch

    return DataAdapter(read_batches, is_reiterable=not isinstance(x, Iterator), is_deterministic=isinstance(x, Dataset))


def _create_missing_targets_error(signature: DataSignature) -> InputError:
    output_names = [spec.name for spec in signature.outputs]
    return InputError(f"expected targets for {output_names}: pass y, or batches of (inputs, targets) as x")


def _convert_batch(signature: DataSignature, objective: Objective, x: Any, y: Any, sample_weight: Any = None) -> Batch:
    inputs = signature.validate_inputs(x)
    row_count = len(inputs[0])
    output_objectives = objective.output_objectives
    arrays = []
    for output, value in zip(
        output_objectives, _split_by_output(y, "targets", signature, objective, row_count), strict=True
    ):
        error_context = f'targets of output "{output.output_name}"'
        if value is None:
            output_names = [output_objective.output_name for output_objective in output_objectives]
            raise InputError(f"{error_context}: missing; expected targets for each of the outputs {output_names}")
        targets = _convert_to_float32(value, error_context, row_count, signature.labels)
        _check_class_ids(targets, output.loss, signature.outputs[output.output_index], error_context)
        arrays.append(targets)
    if sample_weight is None:
        return Batch(inputs, arrays)

    if isinstance(sample_weight, Mapping) or _is_per_output_list(sample_weight, signature, objective, row_count):
        output_weights = _split_by_output(sample_weight, "sample_weight", signature, objective, row_count)
    else:
        output_weights = [sample_weight] * len(output_objectives)
    for value in output_weights:
        if value is None:
            arrays.append(np.ones(row_count, np.float32))
        else:
            arrays.append(_convert_to_float32(value, "sample_weight", row_count, None))
    return Batch(inputs, arrays)


def _check_class_ids(targets: Array, loss: Loss | None, output_spec: TensorSpec, error_context: str) -> None:
    """Check the class ids of a [batch, classes] output before anything runs.

    The engine checks the ids of every output, but its message is less specific.
    """
    if loss is None or loss.target_type not in ("class_ids", "one_hot"):
        return
    if len(output_spec.shape) != 2 or targets.size != len(targets):
        return
    class_count = output_spec.shape[1]
    if class_count is None or class_count < 2:
        return
    is_invalid = ~((targets >= 0) & (targets < class_count) & (targets == np.trunc(targets)))
    if loss.ignored_class is not None:
        is_invalid &= targets != loss.ignored_class
    if is_invalid.any():
        raise InputError(
            f"{error_context}: expected class ids from 0 to {class_count - 1}, got {targets[is_invalid][0]:g}"
        )


def _has_per_output_length(value: Any, signature: DataSignature, objective: Objective) -> bool:
    """Return whether `value` is a list as long as all outputs, or as the outputs that have a loss or a metric."""
    return isinstance(value, list | tuple) and len(value) in (len(signature.outputs), len(objective.output_objectives))


def _is_per_output_list(value: Any, signature: DataSignature, objective: Objective, row_count: int) -> bool:
    """Return whether `value` is a list with an entry for each output, as opposed to a single tensor."""
    if not _has_per_output_length(value, signature, objective):
        return False
    # With one output, a nested list is a list of rows: only an array can be the single entry of a per-output list.
    has_multiple_outputs = len(signature.outputs) > 1
    return all(
        item is None
        or (isinstance(item, np.ndarray) and item.shape[:1] == (row_count,))
        or (has_multiple_outputs and isinstance(item, list) and len(item) == row_count)
        for item in value
    )


def _split_by_output(
    value: Any, parameter_name: str, signature: DataSignature, objective: Objective, row_count: int
) -> list[Any]:
    """Return the entry of `value` (a tensor, a list or a dict) for each output that has a loss or a metric."""
    output_names = [spec.name for spec in signature.outputs]
    output_objectives = objective.output_objectives
    if isinstance(value, Mapping):
        if unknown_keys := [key for key in value if key not in output_names]:
            raise InputError(
                f"{parameter_name}: expected outputs among {output_names}, got {format_repr(unknown_keys[0])}"
            )
        return [value.get(output.output_name) for output in output_objectives]
    if len(output_objectives) == 1 and not _is_per_output_list(value, signature, objective, row_count):
        return [value]
    if not _has_per_output_length(value, signature, objective):
        raise InputError(
            f"{parameter_name}: expected a list or a dict with an entry for each of the outputs {output_names}"
        )
    if len(value) == len(output_names):
        return [value[output.output_index] for output in output_objectives]
    return list(value)


def _convert_to_float32(value: Any, error_context: str, row_count: int, labels: Sequence[str] | None) -> Array:
    """Return `value` as a float32 array of `row_count` rows. Strings are replaced by their index in `labels`."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"{error_context}: expected rows of one shape, got a ragged list") from None
    if array.dtype.kind in "UO" and array.size and all(isinstance(item, str) for item in array.flat):
        array = encode_class_labels(array, labels, error_context)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{error_context}: expected numbers, got values of type {array.dtype}")
    if array.shape[:1] != (row_count,):
        raise InputError(f"{error_context}: expected {row_count} rows, as in the inputs, got shape {list(array.shape)}")
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


def _create_class_weight_transform(
    class_weight: Any, signature: DataSignature, objective: Objective
) -> Callable[[Batch], Batch]:
    """Return a function that multiplies each sample weight of a batch by the weight of the row's class.

    `class_weight` maps class ids or labels to weights. A class that it omits has weight 1.
    """
    if len(objective.output_objectives) != 1:
        raise InputError(
            f"class_weight: expected a model with 1 output that has a loss or a metric, got "
            f"{len(objective.output_objectives)}; pass sample_weight by output instead"
        )
    weights_by_id = _parse_class_weight(class_weight, signature.labels)
    # The leading -1 gives every lookup a valid index.
    sorted_ids = np.array([-1, *sorted(weights_by_id)])
    sorted_weights = np.array([1, *map(weights_by_id.get, sorted(weights_by_id))], np.float32)
    loss = objective.output_objectives[0].loss
    has_sparse_loss = loss is not None and loss.target_type == "class_ids"

    def apply_class_weights(batch: Batch) -> Batch:
        targets, *sample_weights = batch.arrays[len(batch.inputs) :]
        if has_sparse_loss or targets.ndim == 1 or targets.shape[-1] == 1:
            class_ids = targets.round()
        else:
            class_ids = targets.argmax(-1)
        indices = np.maximum(np.searchsorted(sorted_ids, class_ids, side="right") - 1, 0)
        weights = np.where(sorted_ids[indices] == class_ids, sorted_weights[indices], np.float32(1))
        if sample_weights:
            weights = _multiply_weights(sample_weights[0], weights)
        return Batch(batch.inputs, [targets, weights])

    return apply_class_weights


def _parse_class_weight(class_weight: Any, labels: Sequence[str] | None) -> dict[int, float]:
    if not isinstance(class_weight, Mapping):
        raise InputError(f"class_weight: expected a dict from class to weight, got a {type(class_weight).__name__}")
    weights_by_id = {}
    for key, weight in class_weight.items():
        name = str(key)
        if name.isdecimal() and len(name) <= _MAX_CLASS_ID_DIGITS:
            index = int(name)
        else:
            index = get_class_id(name, labels, "class_weight")
        reader = ConfigReader(
            {name: weight.item() if isinstance(weight, np.generic) else weight}, "class_weight", InputError
        )
        weights_by_id[index] = reader.number(name, low=0)
    return weights_by_id


def _multiply_weights(sample_weights: Array, class_weights: Array) -> Array:
    """Return the product of the two arrays, broadcast with their leading axes aligned."""
    sizes = zip(sample_weights.shape, class_weights.shape, strict=False)
    if any(left != right and 1 not in (left, right) for left, right in sizes):
        raise InputError(
            f"sample_weight: shape {list(sample_weights.shape)} is incompatible with class ids of shape "
            f"{list(class_weights.shape)}"
        )
    rank = max(sample_weights.ndim, class_weights.ndim)
    left, right = (array.reshape(array.shape + (1,) * (rank - array.ndim)) for array in (sample_weights, class_weights))
    product: Array = left * right
    return product
