"""The emitter for matrix multiplication: kernel selection, weight packing, cache blocking and task partitioning."""

import itertools
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from layerserve import graph as g
from layerserve.engine.memory import ITEM_BYTES, View, get_float32_constant, get_int32_constant
from layerserve.engine.plan import Argument
from layerserve.engine.planner import Planner, register_emitter
from layerserve.graph import Value
from layerserve.graph.ops.epilogue import Epilogue
from layerserve.jit.target import CACHE_LINE_ITEMS, L1_BYTES, L2_BYTES, LANES, TILE_HEIGHTS
from layerserve.kernels import gemm, narrow_gemm, sparse_gemm
from layerserve.kernels.epilogue import HAS_ADDEND, HAS_LOWER_BOUND, HAS_UPPER_BOUND
from layerserve.spec import Array

# Block sizes. Except for the sparse pass, halving or doubling one changes the benchmark models' times by at most 2%.
_PASS_BYTES = 2 * L1_BYTES  # the weights that one pass reads from a panel, before its sums are saved to scratch
_STRIDED_PASS_DEPTH = 128  # used instead when each item of an input row is on a different cache line
_SPARSE_PASS_BYTES = L1_BYTES * 2 // 3
_BLOCK_BYTES = L2_BYTES // 2  # the input rows of a block, which stay in L2 while every panel reads them
_MAX_ROWS_PER_BLOCK = 192
_MIN_ROWS_PER_SPARSE_BLOCK = 64

SPARSE_TIME_RATIO = 0.75  # the sparse kernel's time over the dense kernel's, when half of the inputs are zero
_COMPRESS_PERMUTATIONS = get_int32_constant(sparse_gemm.COMPRESS_PERMUTATIONS)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _compute_block_size(count: int, max_size: int, multiple: int = 1) -> int:
    """Return the size of the fewest equal blocks of at most `max_size` that cover `count`, rounded up to `multiple`."""
    block_count = math.ceil(count / max(max_size, multiple))
    return _round_up(math.ceil(count / block_count), multiple)


def split_range(count: int, part_count: int, alignment: int = 1) -> list[tuple[int, int]]:
    """Split `count` items into at most `part_count` similar (start, end) ranges aligned to `alignment`."""
    unit_count = math.ceil(count / alignment)
    boundaries = {min(-(-unit_count * part // part_count) * alignment, count) for part in range(part_count + 1)}
    return list(itertools.pairwise(sorted(boundaries)))


@lru_cache(maxsize=1024)
def choose_dense_vector_count(column_count: int) -> int:
    """Return the panel width in vectors that minimizes the padded column count times the relative cost of the tile."""
    # Tiles later in TILE_HEIGHTS are slightly slower, and a tile of one vector is much slower.
    costs = {count: 1.3 if count == 1 else 1 + 0.04 * rank for rank, count in enumerate(TILE_HEIGHTS)}
    return min(costs, key=lambda count: _round_up(column_count, count * LANES) * costs[count])


def _choose_sparse_vector_count(column_count: int) -> int:
    return min(sparse_gemm.VECTOR_COUNTS, key=lambda count: math.ceil(column_count / (count * LANES)) * (count + 1))


def _pad_columns(x: Value, multiple: int) -> Value:
    padding = -x.shape[-1] % multiple
    return g.pad(x, [(0, 0)] * (x.rank - 1) + [(0, padding)]) if padding else x


def _split_into_panels(weights: Value, panel_width: int) -> Value:
    """Rearrange [*groups, depth, columns] as [*groups, panels, depth, panel_width]."""
    return g.swap_axes(g.reshape(_pad_columns(weights, panel_width), (*weights.shape[:-1], -1, panel_width)), -3, -2)


def _is_relu_output(x: Value) -> bool:
    """Return whether most of `x` comes from a relu that can be expected to produce many zeros."""
    while x.op in ("reshape", "slice", "pad"):
        x = x.inputs[0]
    if x.op in ("concatenate", "interleave"):
        return 2 * sum(part.size for part in x.inputs if part.op != x.op and _is_relu_output(part)) > x.size
    epilogue = Epilogue.from_value(x)
    return (
        x.attrs.get("function") == "multiply_add_relu"
        or (epilogue.low == 0 and epilogue.addend is None)  # a residual sum is mostly positive, so it has few zeros
        or x.attrs.get("low") == 0
    )


def can_skip_zeros(x: Value) -> bool:
    """Return whether the matmul or convolution `x` is a candidate for the sparse kernel."""
    inputs, weights = x.inputs[:2]
    if not weights.is_constant or x.attrs.get("groups", 1) > 1 or inputs.shape[-1] < 4 * LANES:
        return False
    column_count = x.shape[-1]
    padded_column_count = _round_up(column_count, _choose_sparse_vector_count(column_count) * LANES)
    return padded_column_count < 1.3 * column_count and _is_relu_output(inputs)


def is_narrow_gemm(depth: int, channel_count: int, column_count: int) -> bool:
    """Return whether the narrow kernel is faster. It sums across lanes for each column, so it needs enough `depth`."""
    has_few_columns = column_count in narrow_gemm.TILE_HEIGHT_BY_COLUMN_COUNT and column_count % LANES != 0
    return has_few_columns and channel_count >= LANES and depth >= 2 * LANES + 12 * (column_count - 1)


def get_addend_view(planner: Planner, x: Value) -> View | None:
    """Return the addend in the epilogue of `x`, broadcast to the shape of `x`, or None if it has none."""
    addend = Epilogue.from_value(x).addend
    return None if addend is None else planner.get_dense_rows_view(addend).broadcast_to(x.shape)


def build_epilogue_arguments(epilogue: Epilogue) -> dict[str, Argument]:
    flags = 0
    if epilogue.addend is not None:
        flags |= HAS_ADDEND
    if epilogue.low > -math.inf:
        flags |= HAS_LOWER_BOUND
    if epilogue.high < math.inf:
        flags |= HAS_UPPER_BOUND
    return {"epilogue_flags": flags, "bounds": get_float32_constant(epilogue.low, epilogue.high)}


def _compute_max_row_count(tasks: list[tuple[int, ...]]) -> int:
    return max(task[gemm.ROW_END] - task[gemm.ROW_START] for task in tasks)


@dataclass
class GemmEmitter:
    """Emits `out` [*groups, *rows, columns] = `x` [*groups, *rows, *depth] @ `weights` [*groups, depth, columns].

    The group axes of `weights` broadcast. The bias has shape [columns] or [*groups, columns], and `addend` has the
    shape of `out`.
    """

    planner: Planner
    x: View
    weights: Value
    out: View
    group_rank: int
    epilogue: Epilogue
    addend: View | None
    is_pooled: bool = False  # each four consecutive rows share one row of `out`, which receives their maximum

    def __post_init__(self) -> None:
        self.group_shape = self.out.shape[: self.group_rank]
        self.group_count = math.prod(self.group_shape)
        self.depth_axis = len(self.out.shape) - 1  # the first depth axis of `x`
        self.row_count = math.prod(self.out.shape[self.group_rank : -1])
        self.depth, self.column_count = self.weights.shape[-2:]

    def emit_step(self, allow_sparse: bool = False, allow_narrow: bool = False) -> None:
        """Select a kernel and emit its step.

        The narrow kernel sums in a different order, so `allow_narrow` must not depend on the batch size.
        """
        if allow_narrow and is_narrow_gemm(self.depth, self.x.shape[-1], self.column_count):
            self._emit_narrow_step()
            return
        if allow_sparse and self.group_count == 1 and self.x.has_dense_rows:
            vector_count = _choose_sparse_vector_count(self.column_count)
            panels = self.planner.get_dense_view(_split_into_panels(self.weights, vector_count * LANES), aligned=True)
            if self.planner.context.constants.is_finite(panels):  # zero times infinity is NaN, so it cannot be skipped
                self._emit_sparse_step(panels, vector_count)
                return
        self._emit_dense_step()

    def _get_bias_view(self, multiple: int) -> View:
        bias = g.full((self.column_count,)) if self.epilogue.bias is None else self.epilogue.bias
        return self.planner.get_dense_view(_pad_columns(bias, multiple), aligned=True)

    def _get_addend_argument(self) -> View:
        """Return `addend`, or `out` as a valid pointer that the kernel does not read."""
        return self.out if self.addend is None else self.addend

    def _build_common_arguments(self) -> dict[str, Argument]:
        addend = self._get_addend_argument()
        return {
            "multiply_adds": self.group_count * self.row_count * self.depth * self.column_count,
            "x": self.x,
            "x_row_offsets": self.x.get_offset_table(self.group_rank, self.depth_axis),
            "addend": addend,
            "addend_row_offsets": addend.get_offset_table(self.group_rank),
            **build_epilogue_arguments(self.epilogue),
            "out": self.out,
            "out_row_offsets": self.out.get_offset_table(self.group_rank),
        }

    def _partition_work(
        self, cycles: float, tile_height: int, tile_width: int, max_column_parts: int = 1 << 30
    ) -> list[tuple[int, ...]]:
        """Return the rows of the kernels' `tasks` table.

        Each task reads all of the operand that is not split. Splitting rows is preferred: input rows cost more to read
        than weights, because other cores have just written them.
        """
        group_count = self.group_count
        thread_count = self.planner.thread_count
        row_tile_count = math.ceil(self.row_count / tile_height)
        column_tile_count = math.ceil(self.column_count / tile_width)
        task_count = self.planner.choose_task_count(cycles, group_count * row_tile_count * column_tile_count)
        if task_count == 1:
            return [(0, group_count, 0, self.row_count, 0, self.column_count)]
        group_parts = min(group_count, task_count)
        are_groups_balanced = group_count % thread_count == 0
        tasks_per_group = 1 if are_groups_balanced else math.ceil(task_count / group_parts)
        if 3 * self.row_count >= self.column_count:
            row_parts = min(tasks_per_group, row_tile_count)
            column_parts = tasks_per_group // row_parts
        else:
            column_parts = min(tasks_per_group, column_tile_count, max_column_parts)
            row_parts = min(tasks_per_group, max_column_parts) // column_parts
        ranges = itertools.product(
            split_range(group_count, group_parts),
            split_range(self.row_count, row_parts, tile_height),
            split_range(self.column_count, column_parts, tile_width),
        )
        return [(*groups, *rows, *columns) for groups, rows, columns in ranges]

    def _build_x_vectors(self) -> Array:
        """Return the kernels' `x_vectors` table, which ends with a sentinel row whose fields are the depth."""
        run_length = self.x.shape[-1]
        run_offsets = self.x.compute_offsets(self.depth_axis, -1)
        starts = np.arange(0, run_length, LANES)
        table = np.full((len(run_offsets) * len(starts) + 1, gemm.VECTOR_FIELD_COUNT), self.depth, np.int32)
        by_run = table[:-1].reshape(len(run_offsets), len(starts), gemm.VECTOR_FIELD_COUNT)
        by_run[..., gemm.VECTOR_OFFSET] = run_offsets[:, None] + starts
        by_run[..., gemm.VECTOR_ITEM_COUNT] = np.minimum(LANES, run_length - starts)
        by_run[..., gemm.VECTOR_DEPTH_INDEX] = np.arange(0, self.depth, run_length)[:, None] + starts
        return table

    def _emit_narrow_step(self) -> None:
        column_count = self.column_count
        x_vectors = self._build_x_vectors()
        by_column = _pad_columns(g.reshape(g.swap_axes(self.weights), (column_count, -1, self.x.shape[-1])), LANES)
        packed_weights = g.swap_axes(g.reshape(by_column, (column_count, -1, LANES)), 0, 1)
        cycles = self.row_count * column_count * (4 + len(x_vectors) * 0.7)
        tasks = self._partition_work(cycles, narrow_gemm.TILE_HEIGHT_BY_COLUMN_COUNT[column_count], column_count)
        self.planner.emit_step(
            narrow_gemm.get_narrow_gemm_kernel(column_count),
            cycles,
            task_count=len(tasks),
            **self._build_common_arguments(),  # type: ignore[arg-type]
            x_vectors=get_int32_constant(x_vectors),
            x_vector_count=len(x_vectors) - 1,
            weights=self.planner.get_dense_view(packed_weights, aligned=True),
            bias=self._get_bias_view(1),
            tasks=get_int32_constant(tuple(tasks)),
        )

    def _emit_sparse_step(self, panels: View, vector_count: int) -> None:
        panel_width = vector_count * LANES
        x_vectors = self._build_x_vectors()
        x_vector_count = len(x_vectors) - 1
        vectors_per_pass = x_vector_count
        if self.row_count > 1:
            max_vectors = _SPARSE_PASS_BYTES // (panels.itemsize * panel_width * LANES)
            vectors_per_pass = _compute_block_size(x_vector_count, max_vectors)
        cycles = SPARSE_TIME_RATIO * self.row_count * self.depth * panels.shape[-3] * vector_count / 2
        # Tasks that share rows each compress them again, so columns are split into at most one part per thread.
        tasks = self._partition_work(cycles, 1, panel_width, max_column_parts=self.planner.thread_count)

        rows_in_cache = _BLOCK_BYTES // (self.x.itemsize * self.depth)
        max_rows = min(max(rows_in_cache, _MIN_ROWS_PER_SPARSE_BLOCK), _MAX_ROWS_PER_BLOCK)
        rows_per_block = _compute_block_size(_compute_max_row_count(tasks), max_rows)
        nonzero_capacity = _round_up((rows_per_block * vectors_per_pass + 1) * LANES, CACHE_LINE_ITEMS)
        pass_scratch_size = 2 * nonzero_capacity + rows_per_block + CACHE_LINE_ITEMS
        prefetch_stride = 0
        if rows_per_block > 4 and panels.nbytes > L2_BYTES / 4:
            lines_per_row = math.ceil(vectors_per_pass * LANES * panel_width / CACHE_LINE_ITEMS / rows_per_block)
            prefetch_stride = lines_per_row * CACHE_LINE_ITEMS
        self.planner.emit_step(
            sparse_gemm.get_sparse_gemm_kernel(vector_count),
            cycles,
            task_count=len(tasks),
            scratch=rows_per_block * panel_width + math.ceil(x_vector_count / vectors_per_pass) * pass_scratch_size,
            **self._build_common_arguments(),  # type: ignore[arg-type]
            x_vectors=get_int32_constant(x_vectors),
            x_vector_count=x_vector_count,
            vectors_per_pass=vectors_per_pass,
            permutations=_COMPRESS_PERMUTATIONS,
            weights=panels,
            panel_stride=panels.strides[-3],
            bias=self._get_bias_view(panel_width),
            tasks=get_int32_constant(tuple(tasks)),
            rows_per_block=rows_per_block,
            nonzero_capacity=nonzero_capacity,
            prefetch_stride=prefetch_stride,
        )

    def _get_panels_view(self, panel_width: int) -> View:
        panels = _split_into_panels(self.weights, panel_width)
        if not self.planner.is_invariant(panels):
            view = self.planner.get_view(panels)
            # Packing non-constant weights costs a copy, which is wasted on few rows or on a panel that fits in L1.
            panel_bytes = view.itemsize * view.shape[-2] * abs(view.strides[-2])
            if view.has_dense_rows and (self.row_count < 32 or panel_bytes <= L1_BYTES):
                return view
        return self.planner.get_dense_view(panels, aligned=True)

    def _choose_pass_depth(self, panel_width: int) -> int:
        if self.row_count == 1:
            return self.depth
        depth_axes = self.x.select_axes(range(self.depth_axis, len(self.x.shape))).get_merged_axes()
        _, item_stride = depth_axes[-1] if depth_axes else (1, 1)
        if abs(item_stride) >= CACHE_LINE_ITEMS:
            return _compute_block_size(self.depth, _STRIDED_PASS_DEPTH)
        return _compute_block_size(self.depth, _PASS_BYTES // (ITEM_BYTES * panel_width))

    def _choose_max_rows_per_block(self, pass_depth: int) -> int:
        row_stride = abs(self.x.strides[self.depth_axis - 1]) if self.depth_axis > self.group_rank else self.depth
        new_items_per_row = max(min(pass_depth, 2 * row_stride), 1)  # adjacent rows of a convolution mostly overlap
        max_rows = _MAX_ROWS_PER_BLOCK if self.depth > 64 else _MAX_ROWS_PER_BLOCK // 2
        return min(_BLOCK_BYTES // (self.x.itemsize * new_items_per_row), max_rows)

    def _build_group_table(self, panels: View, bias: View) -> View:
        if self.group_count == 1:
            return get_int32_constant((0,) * gemm.GROUP_FIELD_COUNT)
        operands = self.x, panels, bias, self._get_addend_argument(), self.out
        return get_int32_constant(np.stack([view.compute_offsets(0, self.group_rank) for view in operands], 1))

    def _emit_dense_step(self) -> None:
        if self.is_pooled:
            mode = "pooled"
        elif self.row_count == 1:
            mode = "row"
        else:
            mode = "tile"
        vector_count = choose_dense_vector_count(self.column_count)
        if mode == "row":
            self.planner.context.batch_kernels.add(gemm.get_gemm_kernel(vector_count, "tile"))
        tile_height, panel_count = gemm.get_tile_shape(vector_count, mode)
        panel_width = vector_count * LANES
        tile_width = panel_width * panel_count
        panels = self._get_panels_view(panel_width)
        panels = panels.broadcast_to((*self.group_shape, *panels.shape[-3:]))
        bias = self._get_bias_view(tile_width)
        bias = bias.broadcast_to((*self.group_shape, bias.shape[-1]))

        tiles_per_group = math.ceil(self.row_count / tile_height) * math.ceil(self.column_count / tile_width)
        cycles = self.group_count * tiles_per_group * (30 + self.depth * max(4, tile_height * vector_count / 2))
        tasks = self._partition_work(cycles, tile_height, tile_width)
        pass_depth = self._choose_pass_depth(panel_width)
        max_rows = self._choose_max_rows_per_block(pass_depth)
        rows_per_block = _compute_block_size(_compute_max_row_count(tasks), max_rows, tile_height)
        tiles_per_block = rows_per_block // tile_height
        scratch_tile_count = 1
        if pass_depth < self.depth:  # the partial sums of a whole block are saved between passes
            max_column_count = max(task[gemm.COLUMN_END] - task[gemm.COLUMN_START] for task in tasks)
            scratch_tile_count = (tiles_per_block + 1) * math.ceil(max_column_count / tile_width)

        self.planner.emit_step(
            gemm.get_gemm_kernel(vector_count, mode),
            cycles,
            task_count=len(tasks),
            scratch=scratch_tile_count * tile_height * tile_width,
            **self._build_common_arguments(),  # type: ignore[arg-type]
            x_item_offsets=self.x.get_offset_table(self.depth_axis, None),
            depth=self.depth,
            pass_depth=pass_depth,
            weights=panels,
            weight_row_stride=panels.strides[-2],
            panel_stride=panels.strides[-3],
            bias=bias,
            groups=self._build_group_table(panels, bias),
            tasks=get_int32_constant(tuple(tasks)),
            rows_per_block=rows_per_block,
            prefetch_stride=min(CACHE_LINE_ITEMS, math.ceil(panel_width / tiles_per_block)),
            reverse_columns=self.planner.iteration_parity,
        )


def _is_row_dot(x: Value) -> bool:
    """Return whether `x` is one inner product per group, for which a GEMM would pad each operand to a panel."""
    left, right, *epilogue_inputs = x.inputs
    if right.rank < 3 or x.shape[-2:] != (1, 1) or left.is_constant or right.is_constant or epilogue_inputs:
        return False
    return left.size == right.size == x.size * left.shape[-1] > 0 and not Epilogue.from_value(x).has_bounds


@register_emitter("matmul")
def _emit_matmul(planner: Planner, x: Value) -> None:
    left, right = x.inputs[:2]
    if _is_row_dot(x):
        planner.emit_parallel_for(
            narrow_gemm.dot_rows,
            x.size,
            2 * left.size,
            multiply_adds=left.size,
            x=planner.get_dense_view(left),
            y=planner.get_dense_view(right),
            out=planner.bind_output(x, dense=True),
            row_count=x.size,
            depth=left.shape[-1],
        )
        return
    if not left.size:  # the depth is zero: multiply zeros of depth one instead, so that the epilogue still runs
        left = g.full((*left.shape[:-1], 1))
        right = g.full((1, right.shape[-1]))
    group_rank = 0 if math.prod(right.shape[:-2]) == 1 else x.rank - 2
    if group_rank == 0:
        right = g.reshape(right, right.shape[-2:])
    allow_narrow = group_rank == 0 and right.is_constant
    needs_dense_rows = allow_narrow and x.shape[-1] < 2 * LANES
    left_view = planner.get_dense_rows_view(left) if needs_dense_rows else planner.get_view(left)
    emitter = GemmEmitter(
        planner,
        x=left_view.broadcast_to((*x.shape[:-1], left.shape[-1])),
        weights=right,
        addend=get_addend_view(planner, x),
        out=planner.bind_output(x),
        group_rank=group_rank,
        epilogue=Epilogue.from_value(x),
    )
    emitter.emit_step(allow_sparse=can_skip_zeros(x), allow_narrow=allow_narrow)
