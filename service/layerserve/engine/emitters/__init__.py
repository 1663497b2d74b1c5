"""The emitters, which lower each graph op to kernel calls. Importing this package registers them with the planner."""

from layerserve.engine.emitters import convolutions, elementwise, gemm, movement, pooling, recurrence, reductions

__all__ = ["convolutions", "elementwise", "gemm", "movement", "pooling", "recurrence", "reductions"]
