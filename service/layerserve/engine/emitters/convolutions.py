"""Kernel selection for convolutions: depthwise, Winograd, or a GEMM that reads its input in place.

A 2x2 max pooling that follows a convolution can be fused into the last two.
"""

from layerserve import graph as g
from layerserve.engine.emitters import winograd
from layerserve.engine.emitters.depthwise import emit_depthwise, emit_depthwise_kernel_gradient, is_depthwise
from layerserve.engine.emitters.gemm import GemmEmitter, can_skip_zeros, get_addend_view, is_narrow_gemm
from layerserve.engine.emitters.movement import prepare_padding
from layerserve.engine.emitters.pooling import emit_pool, get_input_windows, get_window_padding
from layerserve.engine.memory import View
from layerserve.engine.planner import Planner, register_emitter, register_preparer
from layerserve.graph import Value
from layerserve.graph.ops.epilogue import Epilogue

_FUSIBLE_POOL_ATTRS = {"reducer": "max", "window": g.Window.from_padding((2, 2), (2, 2), (2, 2))}
# The pooled GEMM tile has fewer rows. At a greater depth, that costs more than the separate pooling pass.
_MAX_POOLED_GEMM_DEPTH = 100


def _split_groups(view: View, group_count: int) -> View:
    """View [*axes, groups * channels] as [groups, *axes, channels]."""
    group_size = view.shape[-1] // group_count
    shape = (group_count, *view.shape[:-1], group_size)
    return View(view.buffer, view.offset, shape, (group_size * view.strides[-1], *view.strides))


def _reshape_to_group_matrices(x: Value, group_count: int) -> Value:
    """Reshape [*axes, groups * columns] to [groups, product of axes, columns]."""
    return g.swap_axes(g.reshape(x, (-1, group_count, x.shape[-1] // group_count)), 0, 1)


def _can_fuse_pool(planner: Planner, pool: Value) -> bool:
    """Return whether the convolution before `pool` can store only the window maxima."""
    x = pool.inputs[0]
    if x.op != "conv" or pool.attrs != _FUSIBLE_POOL_ATTRS or len(planner.graph.users[x]) > 1:
        return False
    if x.is_constant or x.attrs["groups"] > 1 or Epilogue.from_value(x).addend is not None:
        return False
    if x.shape[1] % 2 or x.shape[2] % 2:
        return False
    if (scheme := winograd.choose_scheme(x)) is not None:
        return min(transform.output_count for transform in scheme) > 1 and x.attrs["window"].dilations == (1, 1)
    weights = x.inputs[1]
    depth = weights.size // x.shape[-1]
    return depth <= _MAX_POOLED_GEMM_DEPTH and not is_narrow_gemm(depth, weights.shape[-2], x.shape[-1])


@register_preparer("pool")
def _prepare_pool(planner: Planner, x: Value) -> None:
    if _can_fuse_pool(planner, x):
        planner.group_roots[x.inputs[0]] = x
    else:
        prepare_padding(planner, x, get_window_padding(x))


@register_emitter("pool")
def _emit_pool(planner: Planner, x: Value) -> None:
    if planner.group_roots.get(x.inputs[0]) is x:
        _emit_conv(planner, x.inputs[0], pool=x)
    else:
        emit_pool(planner, x)


@register_preparer("conv")
def _prepare_conv(planner: Planner, x: Value) -> None:
    scheme = winograd.choose_scheme(x)
    prepare_padding(planner, x, get_window_padding(x) if scheme is None else winograd.compute_padding(x, scheme))


@register_emitter("conv")
def _emit_conv(planner: Planner, x: Value, pool: Value | None = None) -> None:
    """Emit the convolution `x`. If `pool` is given, store that pooling of `x` instead of `x`."""
    planner.layer_name = x.layer_name or planner.layer_name
    if is_depthwise(x):
        emit_depthwise(planner, x)
    elif (scheme := winograd.choose_scheme(x)) is not None:
        winograd.emit_winograd(planner, x, scheme, pool)
    else:
        _emit_direct_conv(planner, x, pool)


def _emit_direct_conv(planner: Planner, x: Value, pool: Value | None) -> None:
    group_count = x.attrs["groups"]
    windows = get_input_windows(planner, x, x.shape[1:-1])
    epilogue = Epilogue.from_value(x)
    if epilogue.bias is not None:
        epilogue = epilogue._replace(bias=g.reshape(epilogue.bias, (group_count, -1)))
    weights = _reshape_to_group_matrices(x.inputs[1], group_count)
    addend = get_addend_view(planner, x)
    out = planner.bind_output(x if pool is None else pool)
    if pool is not None:  # reorder the GEMM rows, so that the four pixels of each pooling window are consecutive
        batch_stride, row_stride, pixel_stride, *tap_strides = windows.strides
        shape = (*pool.shape[:-1], 2, 2)
        strides = (batch_stride, 2 * row_stride, 2 * pixel_stride, row_stride, pixel_stride, *tap_strides)
        windows = windows._replace(shape=shape + windows.shape[3:], strides=strides)
        out = out._replace(shape=shape + out.shape[3:], strides=(*out.strides[:3], 0, 0, out.strides[3]))
    emitter = GemmEmitter(
        planner,
        x=_split_groups(windows, group_count),
        weights=weights,
        out=_split_groups(out, group_count),
        group_rank=1,
        epilogue=epilogue,
        addend=None if addend is None else _split_groups(addend, group_count),
        is_pooled=pool is not None,
    )
    emitter.emit_step(allow_sparse=pool is None and can_skip_zeros(x), allow_narrow=group_count == 1)


@register_emitter("conv_kernel_gradient")
def _emit_kernel_gradient(planner: Planner, x: Value) -> None:
    """Emit a GEMM whose rows are the filter's taps and input channels, and whose depth runs over all pixels."""
    if is_depthwise(x):
        emit_depthwise_kernel_gradient(planner, x)
        return
    gradient = x.inputs[1]
    group_count = x.attrs["groups"]
    spatial_rank = x.rank - 2
    windows = _split_groups(get_input_windows(planner, x, gradient.shape[1:-1]), group_count)
    pixel_axes = range(1, spatial_rank + 2)
    filter_axes = range(spatial_rank + 2, 2 * spatial_rank + 3)
    emitter = GemmEmitter(
        planner,
        x=windows.select_axes([0, *filter_axes, *pixel_axes]),
        weights=_reshape_to_group_matrices(gradient, group_count),
        out=_split_groups(planner.bind_output(x), group_count),
        group_rank=1,
        epilogue=Epilogue(),
        addend=None,
    )
    emitter.emit_step()
