"""The processor that kernels are compiled for, and the vector, cache and tile sizes that depend on it."""

import os
import platform
from pathlib import Path

from llvmlite import binding

_V2_FEATURES = ("cx16", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3_FEATURES = (*_V2_FEATURES, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4_FEATURES = (*_V3_FEATURES, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
CPU_LEVELS = {"x86-64-v4": _V4_FEATURES, "x86-64-v3": _V3_FEATURES, "x86-64-v2": _V2_FEATURES, "generic": ()}


def _get_host_features() -> set[str]:
    try:
        return {name for name, is_supported in binding.get_host_cpu_features().items() if is_supported}
    except RuntimeError:  # LLVM cannot detect the features of every processor
        return set()


def _set_cpu_level(level: str) -> None:
    """Make numba compile for a microarchitecture `level` instead of the host's CPU model.

    A container image needs this, because it is built on one machine and runs on others.
    """
    if level == "auto":
        level = next(name for name, features in CPU_LEVELS.items() if _get_host_features().issuperset(features))
    if level not in CPU_LEVELS:
        raise ValueError(f"LAYERSERVE_CPU_LEVEL: expected auto or one of {', '.join(CPU_LEVELS)}, got {level!r}")
    os.environ["NUMBA_CPU_NAME"] = level
    os.environ["NUMBA_CPU_FEATURES"] = ",".join(f"+{feature}" for feature in CPU_LEVELS[level])


if _level := os.environ.get("LAYERSERVE_CPU_LEVEL"):
    _set_cpu_level(_level)


def _get_target_id() -> tuple[str, str, str]:
    """Return the target triple, the CPU name and the feature string that numba compiles for."""
    from numba.core.registry import cpu_target

    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, name, features


def _read_cache_bytes(cache_index: int, default: int) -> int:
    """Return the size of the CPU cache with this sysfs `cache_index`, or `default` if it is unknown."""
    try:
        text = Path(f"/sys/devices/system/cpu/cpu0/cache/index{cache_index}/size").read_text()
        return int(text.strip().removesuffix("K")) * 1024 or default
    except (OSError, ValueError):
        return default


TARGET_ID = _get_target_id()
_FEATURES = TARGET_ID[2].split(",")
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_AVX2 = "+avx2" in _FEATURES
HAS_FMA = "+fma" in _FEATURES or not IS_X86


def _get_lane_count() -> int:
    # LAYERSERVE_TEST_LANES runs the code for wider vectors on a processor that lacks them: LLVM splits each vector.
    if override := os.environ.get("LAYERSERVE_TEST_LANES"):
        return int(override)
    if "+avx512f" in _FEATURES:
        return 16
    return 8 if "+avx" in _FEATURES else 4


LANES = _get_lane_count()  # float32 items in a vector
VECTOR_REGISTER_COUNT = 32 if LANES == 16 or not IS_X86 else 16
CACHE_LINE_ITEMS = 16  # float32 items in a cache line
L1_BYTES = _read_cache_bytes(0, default=32 << 10)
L2_BYTES = _read_cache_bytes(2, default=1 << 20)

# The row count of the register tile for each width in vectors, fastest first. A tile, one row of weights and one input
# must fit in the vector registers, and a pointer to each row in the general-purpose registers. Eight rows of three
# vectors fit in theory, but LLVM loads all their inputs at once and then spills accumulators to the stack.
TILE_HEIGHTS = {4: 6, 3: 6, 2: 8, 1: 8} if VECTOR_REGISTER_COUNT == 32 else {2: 6, 3: 4, 1: 8}
