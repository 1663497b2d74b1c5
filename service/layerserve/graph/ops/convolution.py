"""Convolution and pooling over [batch, *spatial axes, channels], with any number of spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from layerserve.errors import ShapeError
from layerserve.graph.ops.elementwise import cast
from layerserve.graph.value import Shape, Value


@dataclass(frozen=True)
class Window:
    """The geometry of a sliding window, with one entry per spatial axis. `pads` holds (before, after) pairs."""

    size: Shape
    strides: Shape
    dilations: Shape
    pads: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        factors = (*self.size, *self.strides, *self.dilations)
        ranks = {len(self.size), len(self.strides), len(self.dilations), len(self.pads)}
        if len(ranks) > 1 or min(factors, default=0) < 1 or min(map(min, self.pads)) < 0:
            raise ShapeError(f"expected a positive size, stride and dilation for each axis, got {self}")

    @staticmethod
    def from_padding(
        spatial_shape: Sequence[int],
        size: Sequence[int],
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        padding: str = "valid",
    ) -> "Window":
        """Return the window for inputs of `spatial_shape` and a Keras `padding` of "valid", "same" or "causal".

        `strides` and `dilations` default to 1. If "same" needs an odd total padding, the extra element is at the end.
        """
        ones = (1,) * len(size)
        unpadded = Window(
            tuple(size),
            tuple(strides) if strides else ones,
            tuple(dilations) if dilations else ones,
            ((0, 0),) * len(size),
        )
        unpadded._check_rank(spatial_shape)
        if padding == "valid":
            return unpadded
        if padding == "causal":
            pads = tuple((dilated_size - 1, 0) for dilated_size in unpadded.dilated_size)
        elif padding == "same":
            axes = zip(spatial_shape, unpadded.strides, unpadded.dilated_size, strict=True)
            totals = [
                max((length - 1) // stride * stride + dilated_size - length, 0) for length, stride, dilated_size in axes
            ]
            pads = tuple((total // 2, total - total // 2) for total in totals)
        else:
            raise ShapeError(f"expected padding valid, same or causal, got {padding!r}")
        return Window(unpadded.size, unpadded.strides, unpadded.dilations, pads)

    @property
    def dilated_size(self) -> Shape:
        """On each axis, the number of elements from the first filter tap to the last."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations, strict=True))

    def compute_output_size(self, spatial_shape: Sequence[int]) -> Shape:
        """Return the number of window positions on each axis of `spatial_shape`."""
        self._check_rank(spatial_shape)
        axes = zip(spatial_shape, self.pads, self.dilated_size, self.strides, strict=True)
        output_size = tuple(
            (length + sum(pads) - dilated_size) // stride + 1 for length, pads, dilated_size, stride in axes
        )
        if min(output_size) < 1:
            raise ShapeError(
                f"a window of size {list(self.dilated_size)} on an input of size {list(spatial_shape)} "
                "gives a negative dimension"
            )
        return output_size

    def _check_rank(self, spatial_shape: Sequence[int]) -> None:
        if len(spatial_shape) != len(self.size):
            raise ShapeError(f"expected {len(self.size)} spatial axes, got sizes {list(spatial_shape)}")


def _compute_conv_shape(input_shape: Shape, kernel_shape: Shape, window: Window, groups: int) -> Shape:
    output_size = window.compute_output_size(input_shape[1:-1])
    if (
        kernel_shape[:-2] != window.size
        or groups < 1
        or kernel_shape[-2] * groups != input_shape[-1]
        or kernel_shape[-1] % groups
    ):
        raise ShapeError(
            f"kernel shape {list(kernel_shape)} with groups={groups} is incompatible with input {list(input_shape)}"
        )
    return (input_shape[0], *output_size, kernel_shape[-1])


def _check_shape(value: Value, expected_shape: Shape) -> None:
    if value.shape != expected_shape:
        raise ShapeError(f"expected shape {list(expected_shape)}, got {list(value.shape)}")


def conv(x: Value, kernel: Value, window: Window, groups: int = 1) -> Value:
    """Cross-correlate `x` [batch, *spatial axes, channels] with `kernel` [*window.size, channels / groups, filters].

    A depthwise convolution has one group per channel.
    """
    shape = _compute_conv_shape(x.shape, kernel.shape, window, groups)
    return Value("conv", (cast(x, "float32"), kernel), shape, "float32", window=window, groups=groups)


def conv_transpose(y: Value, kernel: Value, window: Window, spatial_shape: Sequence[int], groups: int = 1) -> Value:
    """Return the transposed convolution of `y`, with spatial axes `spatial_shape`: the input gradient of `conv`.

    `kernel`, `window` and `groups` are those of the `conv` that maps the result's shape to that of `y`.
    """
    shape = (y.shape[0], *spatial_shape, kernel.shape[-2] * groups)
    _check_shape(y, _compute_conv_shape(shape, kernel.shape, window, groups))
    return Value("conv_transpose", (cast(y, "float32"), kernel), shape, "float32", window=window, groups=groups)


def conv_kernel_gradient(x: Value, gradient: Value, window: Window, groups: int = 1) -> Value:
    """Return the kernel gradient of `conv`, from its input `x` and the `gradient` of its result."""
    shape = (*window.size, x.shape[-1] // groups, gradient.shape[-1])
    _check_shape(gradient, _compute_conv_shape(x.shape, shape, window, groups))
    return Value("conv_kernel_gradient", (x, gradient), shape, "float32", window=window, groups=groups)


def pool(x: Value, reducer: Literal["max", "mean"], window: Window) -> Value:
    """Return the "max" or "mean" of each window of `x` [batch, *spatial axes, channels].

    Padding is ignored: a mean divides by the number of elements inside the input.
    """
    output_size = window.compute_output_size(x.shape[1:-1])
    shape = (x.shape[0], *output_size, x.shape[-1])
    return Value("pool", (cast(x, "float32"),), shape, "float32", reducer=reducer, window=window)


def pool_gradient(x: Value, gradient: Value, reducer: Literal["max", "mean"], window: Window) -> Value:
    """Return the input gradient of `pool`. With "max", each window's gradient goes to its first maximum."""
    _check_shape(gradient, pool(x, reducer, window).shape)
    return Value("pool_gradient", (x, gradient), x.shape, "float32", reducer=reducer, window=window)
