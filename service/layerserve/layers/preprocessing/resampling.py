"""Image resizing that matches TensorFlow. For each axis, a method gives a table of source indices and weights."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Literal, TypeAlias

import numpy as np

from layerserve import graph as g
from layerserve.errors import LimitError, ShapeError
from layerserve.graph import Value
from layerserve.spec import Array

# The source position of output pixel i: pixel centers aligned, first and last pixels aligned, or i * scale. These
# strings are also normalized config values.
Alignment: TypeAlias = Literal["centres", "corners", "origin"]
ResampleTable: TypeAlias = tuple[Array, Array]

MAX_IMAGE_SIZE = 2**17
# TensorFlow reads its bicubic weights from a table with this many steps.
CUBIC_STEPS = 1024


def _evaluate_keys_cubic(x: Array) -> Array:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


def _evaluate_mitchell_cubic(x: Array) -> Array:
    return np.where(x < 1, (7 / 6 * x - 2) * x * x + 8 / 9, ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9)


# Each filter's radius, and its weight as a function of the distance within that radius.
FILTERS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _evaluate_keys_cubic),
    "mitchellcubic": (2, _evaluate_mitchell_cubic),
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x)),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
}
RESIZE_METHODS = ("nearest", "area", *FILTERS)


def resize(
    x: Value,
    size: Sequence[int],
    method: str = "bilinear",
    *,
    antialias: bool = False,
    alignment: Alignment = "centres",
) -> Value:
    """Resize `x`, of shape [..., height, width, channels], to `size`.

    Only the nearest, bilinear, bicubic and area methods support an `alignment` other than the default.
    """
    if method not in RESIZE_METHODS or len(size) != 2 or min(*size, *x.shape[-3:-1]) < 1 or x.rank < 3:
        raise ShapeError(f"cannot resize {list(x.shape)} to {list(size)} by the method {method!r}")
    if max(*size, *x.shape[-3:-1]) > MAX_IMAGE_SIZE:
        raise LimitError(
            f"resizing supports a height and width of up to {MAX_IMAGE_SIZE:,}, got {list(x.shape)} to {list(size)}"
        )
    # The axis that shrinks most is resized first, which minimizes the input of the second pass.
    for axis, length in sorted(zip((-3, -2), size, strict=True), key=lambda pair: pair[1] / x.shape[pair[0]]):
        if length != x.shape[axis] or method in ("gaussian", "mitchellcubic"):
            indices, weights = build_resample_table(x.shape[axis], length, method, antialias, alignment)
            x = g.resample(x, axis, indices, weights)
    return g.cast(x, "float32")


@lru_cache(maxsize=16)
def build_resample_table(
    input_size: int, output_size: int, method: str, antialias: bool, alignment: Alignment
) -> ResampleTable:
    # Positions are float32, as in TensorFlow: their rounding determines the nearest pixel.
    if alignment == "corners" and output_size > 1:
        scale = np.float32(input_size - 1) / np.float32(output_size - 1)
    else:
        scale = np.float32(input_size / output_size)
    center_offset = np.float32(0.5 if alignment == "centres" else 0)
    positions = (np.arange(output_size, dtype=np.float32) + center_offset) * scale
    indices: Array
    centers: Array = positions - center_offset
    if method == "nearest":
        indices = np.floor(positions + (0.5 if alignment == "corners" else 0.0))[:, None]
        weights = np.ones((output_size, 1))
    elif method == "area":
        indices, weights = _build_area_table(output_size, float(scale))
    elif method == "bilinear" and not antialias:
        indices = np.floor(centers)[:, None] + np.arange(2)
        weights = 1 - abs(indices - centers[:, None])
    elif method == "bicubic" and alignment != "centres":  # TensorFlow 1's filter, which repeats the edge pixels
        indices = np.floor(centers)[:, None] + np.arange(-1, 3)
        x = abs(indices - np.rint(centers * CUBIC_STEPS)[:, None] / CUBIC_STEPS)
        weights = np.where(x < 1, (1.25 * x - 2.25) * x * x + 1, ((-0.75 * x + 3.75) * x - 6) * x + 3)
    else:
        if method == "bicubic" and not antialias:
            centers = np.rint(centers * CUBIC_STEPS) / CUBIC_STEPS
        indices, weights = _build_filter_table(centers, input_size, method, max(float(scale), 1) if antialias else 1)
    return np.clip(indices, 0, input_size - 1).astype(np.int32), weights.astype(np.float32)


def _build_area_table(output_size: int, scale: float) -> ResampleTable:
    starts = np.arange(output_size)[:, None] * scale
    indices = np.floor(starts) + np.arange(math.ceil(scale) + 1)
    weights = np.maximum(np.minimum(indices + 1, starts + scale) - np.maximum(indices, starts), 0) / scale
    # TensorFlow selects pixels in float32. A rounding error's weight on any other pixel would propagate its NaN.
    edges = np.arange(output_size + 1, dtype=np.float32)[:, None] * np.float32(scale)
    return indices, np.where((indices >= np.floor(edges[:-1])) & (indices < np.ceil(edges[1:])), weights, 0)


def _build_filter_table(centers: Array, input_size: int, method: str, filter_scale: float) -> ResampleTable:
    """Return the table of a filter in FILTERS. Pixels outside the image have weight 0, and each row sums to 1."""
    radius, filter_function = FILTERS[method]
    indices = np.floor(centers - radius * filter_scale)[:, None] + 1 + np.arange(math.ceil(2 * radius * filter_scale))
    distances = abs(indices - centers[:, None]) / filter_scale
    weights = np.where((distances < radius) & (indices >= 0) & (indices < input_size), filter_function(distances), 0)
    return indices, weights / weights.sum(1, keepdims=True)


def crop_center(x: Value, height: int, width: int) -> Value:
    top = (x.shape[-3] - height) // 2
    left = (x.shape[-2] - width) // 2
    return x[..., top : top + height, left : left + width, :]


def _compute_aspect_sizes(x: Value, size: Sequence[int]) -> tuple[int, int]:
    """Return the height, and alternatively the width, that would give `x` the aspect ratio of `size`."""
    return x.shape[-2] * size[0] // size[1], x.shape[-3] * size[1] // size[0]


def crop_to_aspect(x: Value, size: Sequence[int]) -> Value:
    height, width = _compute_aspect_sizes(x, size)
    return crop_center(x, min(x.shape[-3], max(height, 1)), min(x.shape[-2], max(width, 1)))


def pad_to_aspect(x: Value, size: Sequence[int], fill_value: float) -> Value:
    padding = [
        max(side - input_size, 0) // 2
        for side, input_size in zip(_compute_aspect_sizes(x, size), x.shape[-3:-1], strict=True)
    ]
    return g.pad(g.cast(x, "float32"), [(width, width) for width in (*[0] * (x.rank - 3), *padding, 0)], fill_value)
