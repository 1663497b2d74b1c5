"""The Batch type, and functions that concatenate and resize batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from layerserve.errors import InputError
from layerserve.spec import Array


class Batch(NamedTuple):
    """Rows of a data set: one array per model input and, for labeled data, one per model output."""

    inputs: list[Array]
    targets: list[Array] | None = None
    sample_weight: Array | None = None

    @property
    def row_count(self) -> int:
        return len(self.inputs[0])

    @property
    def arrays(self) -> list[Array]:
        return [*self.inputs, *(self.targets or []), *([] if self.sample_weight is None else [self.sample_weight])]

    def get_row_shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each of `arrays`, without its batch axis."""
        return [array.shape[1:] for array in self.arrays]

    def select_rows(self, rows: slice | Array) -> "Batch":
        return Batch(
            [x[rows] for x in self.inputs],
            None if self.targets is None else [y[rows] for y in self.targets],
            None if self.sample_weight is None else self.sample_weight[rows],
        )


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Return the rows of `batches` as one batch. Raises InputError if their row shapes differ."""
    first = batches[0]
    if len(batches) == 1:
        return first
    arrays = [_concatenate_rows(parts) for parts in zip(*(batch.arrays for batch in batches), strict=True)]
    sample_weight = None if first.sample_weight is None else arrays.pop()
    input_count = len(first.inputs)
    return Batch(arrays[:input_count], None if first.targets is None else arrays[input_count:], sample_weight)


def _concatenate_rows(parts: Sequence[Array]) -> Array:
    for part in parts:
        if part.shape[1:] != parts[0].shape[1:]:
            raise InputError(
                f"all rows of a batch must have the same shape, got {list(parts[0].shape[1:])} and "
                f"{list(part.shape[1:])}; pad them, or use a batch size of 1"
            )
    return np.concatenate(parts)


def resize_batches(batches: Iterable[Batch], batch_size: int) -> Iterator[Batch]:
    """Yield the same rows in batches of `batch_size`, except that the last may be smaller.

    Rows are copied only for a batch that spans several source batches.
    """
    buffered: list[Batch] = []
    missing_count = batch_size
    for batch in batches:
        start = 0
        while batch.row_count - start >= missing_count:
            yield concatenate_batches([*buffered, batch.select_rows(slice(start, start + missing_count))])
            start += missing_count
            buffered = []
            missing_count = batch_size
        if start < batch.row_count:
            buffered.append(batch.select_rows(slice(start, None)))
            missing_count -= batch.row_count - start
    if buffered:
        yield concatenate_batches(buffered)
