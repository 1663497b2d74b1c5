"""Folded and packed weights, computed once and shared by all of a model's plans."""

import hashlib
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from layerserve import graph as g
from layerserve.engine.accounting import MemoryAccount
from layerserve.engine.memory import CACHE_LINE_BYTES, Buffer, View, allocate_aligned, get_storage_dtype
from layerserve.graph import Value, interpreter
from layerserve.spec import NUMPY_TYPES, Array
from layerserve.utils.locks import lock_key

# Packing makes weights a few times larger. A constant that grows by more than this counts as working memory.
_MAX_GROWTH_FACTOR = 16


class ConstantCache:
    """The arrays of constant values, keyed by digest: each plan has its own graph, so identity cannot be the key.

    An entry lives as long as a plan uses it. Intermediate arrays, such as a kernel before packing, are not retained.
    """

    def __init__(
        self,
        compile_graph: Callable[[g.Graph], Any],
        check_size: Callable[[Value], None],
        weight_account: MemoryAccount,
        table_account: MemoryAccount,
    ) -> None:
        self._weight_account = weight_account
        self._table_account = table_account
        self._compile_graph = compile_graph
        self._check_size = check_size
        self._buffers: WeakValueDictionary[bytes, Buffer] = WeakValueDictionary()
        self._is_finite_by_buffer: WeakKeyDictionary[Buffer, bool] = WeakKeyDictionary()

    def get_view(self, value: Value, aligned: bool = False) -> View:
        """Return a dense view of a constant value in its storage dtype, at a cache line boundary if `aligned`."""
        key = compute_digest(value) + bytes([aligned])
        buffer = self._buffers.get(key)
        if buffer is None:
            with lock_key(self, key):
                buffer = self._buffers[key] = self._buffers.get(key) or self._create_buffer(value, aligned)
        return View.from_buffer(buffer, value.shape)

    def create_host_array(self, value: Value) -> Array:
        """Return the array of a constant value for ops on the host. It is counted, but not cached."""
        array = self._evaluate_value(value)
        if not _is_weight_view(value, array):
            array = array.view()  # the graph may keep the original alive
            self._table_account.charge_object(array, array.nbytes)
        return array

    def _create_buffer(self, value: Value, aligned: bool) -> Buffer:
        array = self._evaluate_value(value)
        dtype = get_storage_dtype(value)
        alignment = CACHE_LINE_BYTES if aligned else dtype.itemsize
        if array.dtype != dtype or not array.flags.c_contiguous or array.ctypes.data % alignment:
            aligned_array = allocate_aligned(array.shape, dtype)
            aligned_array[...] = array
            array = aligned_array
        buffer = Buffer.from_array(array)
        buffer.source = value
        weight_size = sum(x.size for x in g.topological_sort([value]) if x.op == "parameter")
        buffer.is_weight = value.size <= _MAX_GROWTH_FACTOR * weight_size
        if not _is_weight_view(value, array):
            (self._weight_account if buffer.is_weight else self._table_account).charge_object(buffer, buffer.nbytes)
        return buffer

    def is_finite(self, view: View) -> bool:
        """Return whether a view from `get_view` has only finite items. A sum that overflows gives a harmless False."""
        if view.buffer not in self._is_finite_by_buffer:
            with np.errstate(all="ignore"):
                self._is_finite_by_buffer[view.buffer] = bool(np.isfinite(view.get_items().sum()))
        return self._is_finite_by_buffer[view.buffer]

    def _evaluate_value(self, value: Value) -> Array:
        """Compute the array of a constant value, without caching it. Ops that the interpreter lacks run on kernels."""
        arrays_by_value: dict[Value, Array] = {}
        ordered_values = g.topological_sort([value])
        source_size = sum(x.size for x in ordered_values if not x.inputs)
        for x in ordered_values:
            if x.size > _MAX_GROWTH_FACTOR * source_size:
                self._check_size(x)
            arrays = [arrays_by_value[source] for source in x.inputs]
            if interpreter.can_evaluate(x):
                arrays_by_value[x] = interpreter.evaluate_op(x, *arrays)
            else:
                inputs = [g.placeholder(source.shape, source.dtype) for source in x.inputs]
                arrays_by_value[x] = allocate_aligned(x.shape, NUMPY_TYPES[x.dtype])
                self._compile_graph(g.Graph(inputs, [x.replace_inputs(inputs)])).run(arrays, [arrays_by_value[x]])
        return arrays_by_value[value]


def _is_weight_view(value: Value, array: Array) -> bool:
    """Return whether `array`, the result of `value`, is in the memory of one of the model's own weights."""
    while value.inputs:
        value = value.inputs[0]
    return value.op == "parameter" and np.may_share_memory(array, value.attrs["weight"].array)


def compute_digest(value: Value) -> bytes:
    """Return a hash that is equal for constant values with the same ops, attributes and weights.

    A weight is hashed by its id(), so code that retains the digest must also retain `value`.
    """
    stack = [value]
    while not value.digest:
        x = stack[-1]
        if unhashed_inputs := [source for source in x.inputs if not source.digest]:
            stack += unhashed_inputs
            continue
        description = x.op, x.shape, x.dtype, *map(compute_fingerprint, x.attrs.values())
        input_digests = b"".join([source.digest for source in x.inputs])
        stack.pop().digest = hashlib.sha256(repr(description).encode() + input_digests).digest()
    return value.digest


def compute_fingerprint(attribute: Any) -> Any:
    """Return an object whose repr identifies an op attribute: by content if it is plain data, otherwise by id()."""
    if isinstance(attribute, np.ndarray):
        if attribute.size < 8 or attribute.dtype == object:
            return attribute.tolist()
        return hashlib.sha256(attribute.tobytes()).digest()
    return attribute if isinstance(attribute, (str, int, float, tuple, g.Window)) else id(attribute)
