"""A loop of multiply-adds with no memory access, which measures the peak throughput of the processor."""

from typing import Any

from layerserve.jit.compiler import define_entry_point
from layerserve.jit.simd import jit_intrinsic, splat
from layerserve.jit.target import LANES
from layerserve.kernels.tiles import TileRow

_CHAIN_COUNT = 12  # independent dependency chains: more multiply-adds than any current core keeps in flight
MULTIPLY_ADDS_PER_ITERATION = _CHAIN_COUNT * LANES


@jit_intrinsic
def _initialize_chains(seed: int) -> TileRow:
    return tuple(splat(float(index)) + seed for index in range(_CHAIN_COUNT))


@jit_intrinsic
def _advance_chains(chains: TileRow) -> TileRow:
    return tuple(x.multiply_add(0.999, 1.0) for x in chains)


@jit_intrinsic
def _is_sum_positive(chains: TileRow) -> Any:
    return (sum(chains[1:], chains[0]) > 0.0).any()


def _run_multiply_add_loop(iteration_count: int) -> bool:
    chains = _initialize_chains(iteration_count)
    for _ in range(iteration_count):
        chains = _advance_chains(chains)
    is_positive: bool = _is_sum_positive(chains)  # depends on every chain, so that LLVM cannot remove the loop
    return is_positive


get_multiply_add_loop = define_entry_point(_run_multiply_add_loop, "boolean(int64)", nogil=True)
