"""The memory that a plan uses: buffers, strided views of them, and small constant tables.

Sizes, offsets and strides count items, unless their names end in `_bytes` or start with `byte_`.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from layerserve.engine.runtime.commands import ABSOLUTE_REGISTER, ARENA_REGISTER
from layerserve.graph import Shape, Value
from layerserve.jit.target import CACHE_LINE_ITEMS
from layerserve.spec import Array

FLOAT32: np.dtype[Any] = np.dtype(np.float32)
INT32: np.dtype[Any] = np.dtype(np.int32)
ITEM_BYTES = FLOAT32.itemsize  # the unit of arena, scratch and workspace sizes
CACHE_LINE_BYTES = CACHE_LINE_ITEMS * ITEM_BYTES
# The gap between regions that different threads write. Without it, one core's prefetcher loads the other's lines.
FALSE_SHARING_PADDING_ITEMS = 1024 + CACHE_LINE_ITEMS
_MAX_TILE_HEIGHT = 8
# Arrays of this size get their own mapping: in the heap, long-lived arrays would keep the gaps between them resident.
_MIN_MMAP_BYTES = 256 * 1024

_StridedAxes: TypeAlias = tuple[tuple[int, int], ...]  # (size, stride) of each axis


def get_storage_dtype(x: Value) -> np.dtype[Any]:
    """Return the dtype in which kernels store `x`. Booleans are stored as the floats 0 and 1."""
    return INT32 if x.dtype == "int32" else FLOAT32


def allocate_aligned(shape: Sequence[int], dtype: Any = np.float32) -> Array:
    """Return an uninitialized array at a cache line boundary: a load that spans two lines takes twice as long."""
    size = math.prod(shape)
    itemsize = np.dtype(dtype).itemsize
    if size * itemsize >= _MIN_MMAP_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        try:
            mapping = mmap.mmap(-1, size * itemsize, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot map {size * itemsize:,} bytes") from error
        with suppress(OSError):  # the operating system may lack huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, dtype).reshape(shape)
    unaligned = np.empty(size + CACHE_LINE_BYTES // itemsize, dtype)
    start = -unaligned.ctypes.data % CACHE_LINE_BYTES // itemsize
    return unaligned[start : start + size].reshape(shape)


class Buffer:
    """A memory region: a part of the arena, an array that the plan owns, or memory whose address each run provides."""

    def __init__(self, size: int, base_register: int = ARENA_REGISTER, dtype: np.dtype[Any] = FLOAT32) -> None:
        self.size = size
        self.base_register = base_register
        self.dtype = dtype
        self.itemsize = dtype.itemsize
        self.byte_offset = 0  # from the base register; in the arena, it is assigned once all steps are known
        self.array: Array | None = None
        self.source: object = None  # a constant's graph value, kept alive because cache keys contain its weights' ids
        self.is_weight = False  # whether it is a constant that plans for other input shapes are likely to share

    @staticmethod
    def from_array(array: Array) -> Buffer:
        buffer = Buffer(array.size, ABSOLUTE_REGISTER, array.dtype)
        buffer.array = array
        buffer.byte_offset = array.ctypes.data
        return buffer

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize


class View(NamedTuple):
    """A strided array within a buffer."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def from_buffer(buffer: Buffer, shape: Shape) -> View:
        return View(buffer, 0, shape, compute_dense_strides(shape))

    @staticmethod
    def from_array(array: Array) -> View:
        return View.from_buffer(Buffer.from_array(np.ascontiguousarray(array)), array.shape)

    @staticmethod
    def create_temporary(shape: Shape, dtype: np.dtype[Any] = FLOAT32) -> View:
        """Return a dense view of a new buffer in the arena."""
        return View.from_buffer(Buffer(math.prod(shape), ARENA_REGISTER, dtype), shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.buffer.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.buffer.itemsize

    @property
    def is_dense(self) -> bool:
        axes = self.get_merged_axes()
        return not axes or (len(axes) == 1 and axes[0][1] == 1)

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    def get_merged_axes(self) -> _StridedAxes:
        """Return (size, stride) of the fewest axes that visit the same items in the same order."""
        return _merge_axes(self.shape, self.strides)

    def get_items(self) -> Array:
        """Return the flat array behind a view of a constant, from the view's first item on."""
        assert self.buffer.array is not None
        return self.buffer.array.reshape(-1)[self.offset :]

    def has_same_items(self, other: View) -> bool:
        return (
            self.buffer is other.buffer
            and self.offset == other.offset
            and self.get_merged_axes() == other.get_merged_axes()
        )

    def try_reshape(self, shape: Shape) -> View | None:
        """Return a view of the same items with `shape`, or None if that requires a copy."""
        if 0 in shape:
            return View.from_buffer(self.buffer, shape)
        axes = list(self.get_merged_axes())
        strides = []
        remaining_size = 1  # of the merged axis that is being split
        stride = 1
        for size in reversed(shape):
            if remaining_size == 1 and size > 1:
                remaining_size, stride = axes.pop()
            if remaining_size % size:
                return None
            strides.append(stride)
            remaining_size //= size
            stride *= size
        return View(self.buffer, self.offset, shape, tuple(reversed(strides)))

    def select_axes(self, axes: Sequence[int]) -> View:
        """Return a view of `axes` in the given order, at index 0 of all other axes."""
        buffer, offset, shape, strides = self
        return View(buffer, offset, tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes]))

    def slice_axes(self, ranges: Sequence[range]) -> View:
        """Return a view of one range of indices per axis."""
        axes = list(zip(ranges, self.strides, strict=True))
        offset = self.offset + sum([indices.start * stride for indices, stride in axes])
        strides = tuple([indices.step * stride for indices, stride in axes])
        return View(self.buffer, offset, tuple(map(len, ranges)), strides)

    def broadcast_to(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.buffer, self.offset, shape, (0,) * (len(shape) - len(strides)) + tuple(strides))

    def compute_offsets(self, start: int = 0, stop: int | None = None) -> Array:
        """Return the offset, from the view's first item, of every index on the axes from `start` to `stop`."""
        return compute_axis_offsets(_merge_axes(self.shape[start:stop], self.strides[start:stop]))

    def get_offset_table(self, start: int = 0, stop: int | None = -1) -> View:
        """Return `compute_offsets(start, stop)` as a kernel argument; by default, the offsets of the rows.

        The last offset is repeated after the table's end, so that a kernel can read a full tile.
        """
        axes = _merge_axes(self.shape[start:stop], self.strides[start:stop])
        buffer = _offset_tables.get(axes)
        if buffer is None:
            offsets = compute_axis_offsets(axes)
            buffer = Buffer.from_array(np.concatenate([offsets, offsets[-1:].repeat(_MAX_TILE_HEIGHT)]))
            _offset_tables[axes] = buffer
        return View(buffer, 0, (buffer.size - _MAX_TILE_HEIGHT,), (1,))


_offset_tables: WeakValueDictionary[_StridedAxes, Buffer] = WeakValueDictionary()


@lru_cache(maxsize=4096)
def compute_dense_strides(shape: Shape) -> Shape:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


@lru_cache(maxsize=4096)
def _merge_axes(shape: Shape, strides: Shape) -> _StridedAxes:
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == size * stride:
            size *= axes.pop()[0]
        axes.append((size, stride))
    return tuple(axes)


def compute_axis_offsets(axes: Sequence[tuple[int, int]]) -> Array:
    """Return the int32 offset of every index on the (size, stride) `axes`, in row-major order."""
    offsets: Array = np.zeros(1, np.int32)
    for size, stride in axes:
        offsets = (offsets[:, None] + np.arange(size, dtype=np.int32) * np.int32(stride)).ravel()
    return offsets


def get_int32_constant(values: Any) -> View:
    """Return an int32 table as a kernel argument. It is cached if `values` is a tuple."""
    if isinstance(values, tuple):
        return _get_cached_constant(values, "int32")
    return View.from_array(np.asarray(values, np.int32))


def get_float32_constant(*values: float) -> View:
    """Return a cached float32 table as a kernel argument."""
    # As cache keys, hexadecimal strings distinguish -0.0 from 0.0, and make NaN equal to NaN.
    return _get_cached_constant(tuple(map(float.hex, map(float, values))), "float32")


@lru_cache(maxsize=4096)
def _get_cached_constant(values: tuple[Any, ...], dtype: str) -> View:
    with np.errstate(over="ignore"):
        return View.from_array(np.array(list(map(float.fromhex, values)) if dtype == "float32" else values, dtype))
