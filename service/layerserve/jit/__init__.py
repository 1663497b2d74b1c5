"""Compilation with numba: decorators, vector types, intrinsics and the disk cache."""

# Imported first, because it selects the target processor before numba is imported.
from layerserve.jit import target

__all__ = ["target"]
