"""The real Fourier transform of audio models, and the raw ops that convert its result to real numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from layerserve import graph as g
from layerserve.errors import ShapeError
from layerserve.graph import Value
from layerserve.layers.framework_ops.definition import graph_op, require_dtype
from layerserve.spec import Array

# The only ops that take or return complex numbers.
COMPLEX_OPS = ("RFFT", "Real", "Imag", "ComplexAbs", "Angle")


@dataclass(frozen=True, eq=False)
class Spectrum:
    real: Value
    imaginary: Value


@graph_op("RFFT")
def compute_spectrum(x: Value, fft_length: Sequence[int]) -> Spectrum:
    require_dtype(["float32", "float64"], x)
    (length,) = fft_length
    if not 0 < length <= x.shape[-1]:
        raise ShapeError(f"expected an fft_length from 1 to {x.shape[-1]}, got {length}")

    def transform_frames(frames: Array) -> Array:
        spectrum = np.fft.rfft(frames, length)
        return np.stack([spectrum.real, spectrum.imag], -1)

    parts = g.host_callback(transform_frames, [x], (*x.shape[:-1], length // 2 + 1, 2), x.dtype, rowwise=x.rank > 1)
    return Spectrum(parts[..., 0], parts[..., 1])


@graph_op("Real")
def get_real_part(x: Spectrum) -> Value:
    return x.real


@graph_op("Imag")
def get_imaginary_part(x: Spectrum) -> Value:
    return x.imaginary


@graph_op("ComplexAbs")
def compute_magnitude(x: Spectrum) -> Value:
    return g.sqrt(x.real * x.real + x.imaginary * x.imaginary)


@graph_op("Angle")
def compute_phase(x: Spectrum) -> Value:
    return g.elementwise("arctan2", x.imaginary, x.real)
