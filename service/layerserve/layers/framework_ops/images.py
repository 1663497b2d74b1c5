"""The ops of tf.image and keras.ops.image. keras.ops.image.resize is the Resizing layer."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from layerserve import graph as g
from layerserve.errors import LimitError, ShapeError
from layerserve.graph import Value
from layerserve.layers.framework_ops.arithmetic import register_unary_op
from layerserve.layers.framework_ops.definition import graph_op, op
from layerserve.layers.framework_ops.nn import Sizes, apply_in_data_format, build_window
from layerserve.layers.preprocessing import resampling
from layerserve.spec import FLOAT_DTYPES

LUMA_WEIGHTS = np.array([[0.2989], [0.587], [0.114]], np.float32)
MAX_PATCH_PIXELS = 4096

register_unary_op(("", "image.flip_left_right", ""), lambda x: g.flip(x, -2))
register_unary_op(("", "image.flip_up_down", ""), lambda x: g.flip(x, -3))
register_unary_op(("", "image.grayscale_to_rgb", ""), lambda x: g.broadcast(x, (*x.shape[:-1], 3)))


@op("RGBToGrayscale", "image.rgb_to_grayscale")
def rgb_to_grayscale(x: Value, data_format: str = "") -> Value:
    if x.dtype not in FLOAT_DTYPES:
        raise NotImplementedError("grayscale conversion of integer pixels")
    return apply_in_data_format(x, data_format, lambda x: x @ LUMA_WEIGHTS)


@op(tf="image.per_image_standardization")
def per_image_standardization(x: Value) -> Value:
    centered = x - g.reduce_mean(x, (-3, -2, -1), keep_dims=True)
    stddev = g.sqrt(g.reduce_mean(centered * centered, (-3, -2, -1), keep_dims=True))
    return centered / g.maximum(stddev, math.prod(x.shape[-3:]) ** -0.5)


@op(tf="image.resize")
def resize(x: Value, size: Sequence[int], method: str = "bilinear", antialias: bool = False) -> Value:
    y = resampling.resize(x, size, method, antialias=antialias)
    return g.cast(y, x.dtype) if method == "nearest" else y


def _build_v1_resize(method: str) -> Callable[..., Value]:
    def resize_v1(
        x: Value, size: Sequence[int], align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Value:
        alignment: resampling.Alignment = "origin"
        if align_corners:
            alignment = "corners"
        elif half_pixel_centers:
            alignment = "centres"
        y = resampling.resize(x, size, method, alignment=alignment)
        return g.cast(y, x.dtype) if method == "nearest" else y

    return resize_v1


op(tf="image.resize_bilinear", raw="ResizeBilinear")(_build_v1_resize("bilinear"))
op(tf="image.resize_nearest_neighbor", raw="ResizeNearestNeighbor")(_build_v1_resize("nearest"))
graph_op("ResizeBicubic")(_build_v1_resize("bicubic"))
graph_op("ResizeArea")(_build_v1_resize("area"))


@graph_op("ScaleAndTranslate")
def scale_and_translate(
    x: Value,
    size: Sequence[int],
    scale: Sequence[float],
    translation: Sequence[float],
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Value:
    """Resize `x`. This is the op of tf.image.resize for antialiasing, and for the methods that have no op."""
    method = {"triangle": "bilinear", "keyscubic": "bicubic"}.get(kernel_type, kernel_type)
    if method not in resampling.FILTERS:
        raise NotImplementedError(f"the kernel_type {kernel_type}")
    if any(translation) or not np.allclose(np.multiply(scale, x.shape[1:3]), size, rtol=1e-6):
        raise NotImplementedError("a translation, or a scale other than the ratio of the sizes,")
    return resampling.resize(x, size, method, antialias=antialias)


@graph_op("AdjustContrastv2")
def adjust_contrast(x: Value, factor: Value) -> Value:
    mean = g.reduce_mean(x, (-3, -2), keep_dims=True)
    return (x - mean) * factor + mean


@op("ExtractPatches", "image.extract_patches", sizes="size", rates="dilation_rate")
@graph_op("ExtractImagePatches ExtractVolumePatches", ksizes="size", rates="dilation_rate")
def extract_patches(
    x: Value, size: Sizes, strides: Sizes = 0, dilation_rate: Sizes = 1, padding: str = "valid", data_format: str = ""
) -> Value:
    def extract_channels_last(x: Value) -> Value:
        window = build_window(x.shape, padding, data_format, size, strides or size, dilation_rate)
        if math.prod(window.size) > MAX_PATCH_PIXELS:
            raise LimitError(f"expected a patch of at most {MAX_PATCH_PIXELS:,} pixels, got size {list(window.size)}")
        output_size = window.compute_output_size(x.shape[1:-1])
        padded = g.pad(x, [(0, 0), *window.pads, (0, 0)])
        tap_slices = [
            [slice(tap * dilation, tap * dilation + (count - 1) * stride + 1, stride) for tap in range(tap_count)]
            for tap_count, dilation, stride, count in zip(
                window.size, window.dilations, window.strides, output_size, strict=True
            )
        ]
        if x.rank == 4 and window.size == window.strides == window.dilated_size:
            return _move_blocks_to_depth(
                padded[:, : output_size[0] * window.size[0], : output_size[1] * window.size[1]], *window.size
            )
        return g.concatenate([padded[:, *slices] for slices in itertools.product(*tap_slices)])

    return apply_in_data_format(x, data_format, extract_channels_last)


def _move_blocks_to_depth(x: Value, block_height: int, block_width: int) -> Value:
    row_count, height, width, channel_count = x.shape
    shape = (row_count, height // block_height, block_height, width // block_width, block_width * channel_count)
    blocks = g.swap_axes(g.reshape(x, shape), 2, 3)
    return g.reshape(blocks, (*blocks.shape[:3], block_height * block_width * channel_count))


@op("SpaceToDepth", "nn.space_to_depth space_to_depth", "SpaceToDepth")
def space_to_depth(x: Value, block_size: int, data_format: str = "") -> Value:
    _check_block_data_format(data_format)
    return apply_in_data_format(x, data_format, lambda x: _move_blocks_to_depth(x, block_size, block_size))


@op("DepthToSpace", "nn.depth_to_space depth_to_space", "DepthToSpace")
def depth_to_space(x: Value, block_size: int, data_format: str = "") -> Value:
    _check_block_data_format(data_format)
    return apply_in_data_format(x, data_format, lambda x: _move_depth_to_blocks(x, block_size))


def _move_depth_to_blocks(x: Value, block_size: int) -> Value:
    row_count, height, width, channel_count = x.shape
    blocks = g.swap_axes(g.reshape(x, (row_count, height, width, block_size, channel_count // block_size)), 2, 3)
    return g.reshape(blocks, (row_count, height * block_size, width * block_size, channel_count // block_size**2))


def _check_block_data_format(data_format: str) -> None:
    if data_format not in ("", "NHWC", "NCHW", "channels_last"):
        raise NotImplementedError(f"the data_format {data_format}")


def _resolve_edge_widths(before: int | None, after: int | None, total: int) -> tuple[int, int]:
    """Return (`before`, `after`). One that is None is computed from the other and `total`, their sum."""
    widths = (total - (after or 0) if before is None else before, total - (before or 0) if after is None else after)
    if min(widths) < 0:
        raise ShapeError(f"expected non-negative padding or cropping widths, got {list(widths)}")
    return widths


def _register_pad_or_crop(name: str, argument_suffix: str, sign: int) -> None:
    @op(name, **{f"{side}_{argument_suffix}": side for side in ("top", "bottom", "left", "right")})
    def pad_or_crop(
        x: Value,
        top: int | None = None,
        bottom: int | None = None,
        left: int | None = None,
        right: int | None = None,
        target_height: int = 0,
        target_width: int = 0,
        data_format: str = "",
    ) -> Value:
        def transform_images(x: Value) -> Value:
            _, height, width, _ = x.shape
            vertical = _resolve_edge_widths(top, bottom, sign * (target_height - height))
            horizontal = _resolve_edge_widths(left, right, sign * (target_width - width))
            if sign > 0:
                return g.pad(x, [(0, 0), vertical, horizontal, (0, 0)])
            return x[:, vertical[0] : height - vertical[1], horizontal[0] : width - horizontal[1]]

        return apply_in_data_format(x, data_format, transform_images)


_register_pad_or_crop("PadImages", "padding", 1)
_register_pad_or_crop("CropImages", "cropping", -1)
