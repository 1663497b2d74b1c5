"""The arrays that hold the weights and the optimizer slots during training."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from layerserve.engine import Executable
from layerserve.graph import Shape
from layerserve.spec import Array
from layerserve.training.train_step import VariableKey

MIN_LARGE_ITEMS = 2**18
_CACHE_LINE_ITEMS = 16  # of float32


def _allocate_array(shape: Shape) -> Array:
    """Return an uninitialized array at a cache line boundary. It is in the heap, which reuses the last step's pages."""
    size = math.prod(shape)
    buffer = np.empty(size + _CACHE_LINE_ITEMS, np.float32)
    start = -(buffer.ctypes.data // buffer.itemsize) % _CACHE_LINE_ITEMS
    return buffer[start : start + size].reshape(shape)


def _allocate_small_arrays(keys: list[VariableKey]) -> tuple[Array, list[Array]]:
    """Allocate the small variables together. Return the part that holds weights, and each view (empty if large)."""
    shapes = [weight.array.shape if weight.array.size < MIN_LARGE_ITEMS else (0,) for weight, _ in keys]
    offsets = [0, *accumulate(-(-math.prod(shape) // _CACHE_LINE_ITEMS) * _CACHE_LINE_ITEMS for shape in shapes)]
    buffer = _allocate_array((offsets[-1],))
    buffer[:] = 0
    arrays = [buffer[start:][: math.prod(shape)].reshape(shape) for start, shape in zip(offsets, shapes, strict=False)]
    weight_count = [slot_name for _, slot_name in keys].count(None)
    return buffer[: offsets[weight_count]], arrays


class Variables:
    """The arrays that a step reads, and those that it writes. The weights come first in `keys`.

    Small variables alternate between two allocations. A large one has no second array between steps: with
    `is_in_place` a step overwrites it, and otherwise each step writes a new array, which a model can then share.
    """

    def __init__(self, keys: list[VariableKey], initial_values: Sequence[Array | float], *, is_in_place: bool) -> None:
        self.keys = keys
        self._is_in_place = is_in_place
        self._large_indices = [index for index, (weight, _) in enumerate(keys) if weight.array.size >= MIN_LARGE_ITEMS]
        self._small_weights, self.arrays = _allocate_small_arrays(keys)
        self._next_small_weights, self._next_arrays = _allocate_small_arrays(keys)
        for index, ((weight, _), value) in enumerate(zip(keys, initial_values, strict=True)):
            if weight.array.size < MIN_LARGE_ITEMS:
                self.arrays[index][...] = value
            elif not is_in_place and isinstance(value, np.ndarray) and value.dtype == np.float32:
                self.arrays[index] = value
            else:
                self.arrays[index] = self._next_arrays[index] = _allocate_array(weight.array.shape)
                self.arrays[index][...] = value

    def prepare_executable(self, executable: Executable) -> None:
        """Allocate a second array for each large variable that `executable` cannot update in place."""
        for index in self._large_indices:
            is_single = self._is_in_place and self._next_arrays[index] is self.arrays[index]
            if is_single and not executable.can_overwrite_input(index, index):
                self._next_arrays[index] = _allocate_array(self.arrays[index].shape)

    def allocate_next_arrays(self) -> list[Array]:
        """Return the arrays for the next step to write."""
        if not self._is_in_place:
            for index in self._large_indices:
                self._next_arrays[index] = _allocate_array(self.arrays[index].shape)
        return self._next_arrays

    def swap_arrays(self) -> None:
        """Make the arrays that a step wrote current."""
        self.arrays, self._next_arrays = self._next_arrays, self.arrays
        self._small_weights, self._next_small_weights = self._next_small_weights, self._small_weights
        if not self._is_in_place:
            for index in self._large_indices:
                self._next_arrays[index] = self.arrays[index]  # frees the previous array

    def has_finite_weights(self, *, checks_next: bool = False) -> bool:
        arrays = self._next_arrays if checks_next else self.arrays
        large_weights = [arrays[index] for index in self._large_indices if self.keys[index][1] is None]
        # The reductions propagate NaN, and need no temporary array.
        return bool(np.isfinite(self._next_small_weights if checks_next else self._small_weights).all()) and all(
            math.isfinite(weight.min()) and math.isfinite(weight.max()) for weight in large_weights
        )

    def export_arrays(self, *, is_slot: bool) -> dict[VariableKey, Array]:
        """Return the weights or the slots. Large ones are not copied, so a later step in place changes them."""
        return {
            key: array if array.size >= MIN_LARGE_ITEMS else array.copy()
            for key, array in zip(self.keys, self.arrays, strict=True)
            if (key[1] is not None) == is_slot
        }
