"""Compares the engine with the NumPy reference ops, with guard zones around all memory that kernels may access."""

import ctypes
import mmap
from unittest import mock

import numpy as np

from layerserve import graph as g
from layerserve.engine import Engine, plan, workspaces
from layerserve.engine.memory import ITEM_BYTES, allocate_aligned
from layerserve.jit.target import CACHE_LINE_ITEMS
from layerserve.spec import NUMPY_TYPES, Weight
from tests import reference_ops

# Relative to the largest expected value. It covers float32 sums of a few thousand terms, and Winograd.
TOLERANCE = 2e-5
SENTINEL = 0x7FC0BEEF  # a NaN, so that an out-of-bounds read also corrupts the result


def copy_with_guard_page(array):
    """Return a copy that ends at an inaccessible page, so that an access past its end crashes the test."""
    if array.dtype.kind not in "fi" or not hasattr(mmap, "PROT_READ"):
        return array
    data_bytes = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, data_bytes + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + data_bytes), mmap.PAGESIZE, 0) == 0
    copy = pages[data_bytes - array.nbytes : data_bytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_with_guard_zones(graph, arrays):
    """Run `graph` on one thread without buffer reuse, and check the guard zones after each buffer and the scratch."""
    guard_zones = []
    acquired_workspaces = []

    def assign_disjoint_offsets(lifetimes):
        guard_zones.clear()
        offset = CACHE_LINE_ITEMS
        for buffer in lifetimes:
            buffer.byte_offset = ITEM_BYTES * offset
            buffer_end = offset + buffer.size
            offset += -(-buffer.size // CACHE_LINE_ITEMS) * CACHE_LINE_ITEMS + 4 * CACHE_LINE_ITEMS
            guard_zones.append(slice(buffer_end, offset))
        return offset

    def acquire_sentinel_workspace(self, size):
        array = allocate_aligned((size + 64 * CACHE_LINE_ITEMS,), np.int32)
        array[:] = SENTINEL
        acquired_workspaces.append((array, size))
        return workspaces.Workspace(array)

    with (
        mock.patch.object(plan, "assign_buffer_offsets", assign_disjoint_offsets),
        mock.patch.object(workspaces.WorkspacePool, "acquire_workspace", acquire_sentinel_workspace),
        mock.patch.object(workspaces.WorkspacePool, "release_workspace"),
        mock.patch("layerserve.engine.executable.MAX_STACK_WORKSPACE_ITEMS", -1),
    ):
        executable = Engine(1).compile_graph(graph)
        acquired_workspaces.clear()
        outputs = [copy_with_guard_page(np.zeros(y.shape, NUMPY_TYPES[y.dtype])) for y in graph.outputs]
        executable.run([copy_with_guard_page(x) for x in arrays], outputs)
    for array, size in acquired_workspaces[-1:]:
        for zone in (slice(0, CACHE_LINE_ITEMS), *guard_zones, slice(size, None)):
            assert (array[zone] == SENTINEL).all(), f"a kernel wrote outside its buffers, in guard zone {zone}"
    return outputs


def assert_close(actual, expected, tolerance=TOLERANCE):
    """Compare floats within `tolerance` times the largest finite expected magnitude, and other dtypes exactly."""
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
    else:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


class GraphCase:
    """The placeholders of a graph under test, with seeded input arrays."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.inputs = []
        self.arrays = []

    def add_input(self, array):
        self.inputs.append(g.placeholder(array.shape, g.infer_dtype(array)))
        self.arrays.append(array)
        return self.inputs[-1]

    def sample_normal(self, *shape):
        return np.asarray(self.rng.standard_normal(shape), np.float32)

    def add_random_input(self, *shape):
        return self.add_input(self.sample_normal(*shape))

    def add_id_input(self, id_limit, *shape):
        """Add an int32 input with values in [0, `id_limit`)."""
        return self.add_input(self.rng.integers(id_limit, size=shape, dtype=np.int32))

    def create_weight(self, *shape):
        return g.parameter(Weight("weight", self.sample_normal(*shape)))

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def check_outputs(self, *outputs, tolerance=TOLERANCE):
        """Compare `outputs` with the reference ops, and return the computed arrays.

        The first run has guard zones and one thread. A second run, with buffer reuse and small tasks on three threads,
        must be bit-identical to it.
        """
        graph = g.Graph(self.inputs, outputs)
        results = run_with_guard_zones(graph, self.arrays)
        for actual, expected in zip(results, reference_ops.evaluate_graph(graph, self.arrays), strict=True):
            assert_close(actual, expected, tolerance)
        with mock.patch("layerserve.engine.planner.MIN_TASK_CYCLES", 50):
            parallel_results = Engine(3).compile_graph(graph).run(self.arrays)
        for actual, expected in zip(parallel_results, results, strict=True):
            np.testing.assert_array_equal(actual, expected)
        return results


def add_random_epilogue(case, y):
    """Append a random selection of the ops that fuse into a GEMM: bias, scale, residual sum and clipping."""
    if case.choose_option(True, False):
        y = y + case.choose_option(case.create_weight, case.add_random_input)(y.shape[-1])
    if case.choose_option(True, False):
        y = (y - case.create_weight(y.shape[-1])) * case.create_weight(y.shape[-1])
    if case.choose_option(True, False):
        y = y + case.add_random_input(*y.shape[case.choose_option(0, 0, 1) :])
    return case.choose_option(y, g.relu(y), g.clip(y, -2, 6))


def get_kernel_names(case, y):
    """Return the names of the kernels that compute `y`, as one string."""
    return " ".join(step.kernel.name for step in Engine(1).compile_graph(g.Graph(case.inputs, [y])).plan.steps)
