"""The epilogue of a GEMM: work on its sums while they are still in registers. Only passes add one to an op."""

import math
from typing import NamedTuple

from layerserve.graph.value import Value


class Epilogue(NamedTuple):
    """clip(bias + GEMM result + addend, low, high). The bias has one element per column, and the addend broadcasts."""

    bias: Value | None = None
    addend: Value | None = None
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def from_value(gemm: Value) -> "Epilogue":
        """Return the epilogue of `gemm`, which is empty if the op has none."""
        if "bounds" not in gemm.attrs:
            return Epilogue()
        bias = gemm.inputs[2] if gemm.attrs["has_bias"] else None
        addend = gemm.inputs[-1] if gemm.attrs["has_addend"] else None
        return Epilogue(bias, addend, *gemm.attrs["bounds"])

    @property
    def has_bounds(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    def attach_to_op(self, gemm: Value, weights: Value | None = None) -> Value:
        """Return `gemm` with this epilogue instead of its own, and with `weights` as its second input if provided."""
        epilogue_inputs = [x for x in (self.bias, self.addend) if x is not None]
        return gemm.replace_inputs(
            [gemm.inputs[0], gemm.inputs[1] if weights is None else weights, *epilogue_inputs],
            has_bias=self.bias is not None,
            has_addend=self.addend is not None,
            bounds=(self.low, self.high),
        )
