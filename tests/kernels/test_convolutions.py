"""Direct, Winograd and depthwise convolutions, and their gradients."""

import pytest

from layerserve import graph as g
from layerserve.engine.emitters import winograd
from layerserve.kernels.winograd import IDENTITY_TRANSFORM, WinogradTransform
from tests.kernels.harness import GraphCase, add_random_epilogue, get_kernel_names


def create_random_window(case, spatial_shape):
    size = [case.choose_option(1, 2, 3, 3, 5) for _ in spatial_shape]
    strides = [case.choose_option(1, 1, 2, 3) for _ in spatial_shape]
    dilations = [case.choose_option(1, 1, 1, 2) for _ in spatial_shape]
    fits_input = all((k - 1) * d < n for k, d, n in zip(size, dilations, spatial_shape, strict=True))
    padding = case.choose_option("same", "causal", "valid" if fits_input else "same")
    return g.Window.from_padding(spatial_shape, size, strides, dilations, padding)


def create_random_conv(case):
    """Return the input shape, the kernel, the window and the group count of a random convolution."""
    spatial_shape = [case.choose_option(4, 7, 9) for _ in range(case.choose_option(1, 2, 2, 3))]
    group_count, channel_count, filter_count = case.choose_option(
        (1, 1, 9), (1, 3, 1), (1, 17, 24), (3, 2, 5), (19, 1, 1), (3, 1, 1), (5, 1, 2)
    )
    window = create_random_window(case, spatial_shape)
    create_kernel = case.choose_option(case.create_weight, case.add_random_input)
    kernel = create_kernel(*window.size, channel_count, group_count * filter_count)
    return (case.choose_option(1, 2), *spatial_shape, group_count * channel_count), kernel, window, group_count


@pytest.mark.parametrize("seed", range(60))
def test_conv_random_window_matches_reference(seed):
    case = GraphCase(seed)
    shape, kernel, window, group_count = create_random_conv(case)
    y = g.conv(g.tanh(case.add_random_input(*shape)), kernel, window, group_count)
    case.check_outputs(add_random_epilogue(case, y))


@pytest.mark.parametrize("seed", range(40))
def test_conv_gradients_random_window_match_reference(seed):
    case = GraphCase(seed)
    shape, kernel, window, group_count = create_random_conv(case)
    y = case.add_random_input(shape[0], *window.compute_output_size(shape[1:-1]), kernel.shape[-1])
    transposed = add_random_epilogue(case, g.conv_transpose(y, kernel, window, shape[1:-1], group_count))
    case.check_outputs(transposed, g.conv_kernel_gradient(case.add_random_input(*shape), y, window, group_count))


@pytest.mark.parametrize("seed", range(40))
def test_conv_chain_with_unused_pixels_matches_reference(seed):
    case = GraphCase(seed)
    x = case.add_random_input(2, case.choose_option(9, 12), case.choose_option(10, 15), 3)
    for _ in range(4):
        window = create_random_window(case, x.shape[1:3])
        if case.choose_option(False, False, True) and set(window.dilations) == {1}:
            y = g.pool(x, "mean", window)
        else:
            y = g.conv(x, case.create_weight(*window.size, 3, 3), window)
        x = g.tanh(y + x) if y.shape == x.shape else g.tanh(y * case.create_weight(*y.shape[2:]))
    case.check_outputs(x)


@pytest.mark.parametrize(
    ("spatial_shape", "size", "dilation", "channel_count", "filter_count", "scheme"),
    [
        ((22, 19), (3, 3), 1, 64, 64, (WinogradTransform(4, 3), WinogradTransform(4, 3))),
        ((33, 30), (3, 3), 2, 37, 53, (WinogradTransform(4, 3), WinogradTransform(4, 3))),
        ((5, 12, 12), (3, 3, 3), 1, 16, 64, (IDENTITY_TRANSFORM, WinogradTransform(4, 3), WinogradTransform(4, 3))),
        ((7, 6), (3, 3), 1, 256, 96, (WinogradTransform(2, 3), WinogradTransform(2, 3))),
        ((18, 17), (5, 5), 1, 32, 64, (IDENTITY_TRANSFORM, WinogradTransform(4, 5))),
        ((101,), (3,), 1, 70, 64, (WinogradTransform(4, 3),)),
        ((150,), (9,), 1, 32, 64, (WinogradTransform(4, 5),)),
        ((16, 9), (7, 1), 1, 64, 128, (WinogradTransform(4, 5), IDENTITY_TRANSFORM)),
    ],
)
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_winograd_each_scheme_matches_reference(
    monkeypatch, spatial_shape, size, dilation, channel_count, filter_count, scheme, padding
):
    monkeypatch.setattr(winograd, "choose_scheme", lambda x: scheme)  # the cost model's choice varies by processor
    case = GraphCase(len(padding))
    window = g.Window.from_padding(spatial_shape, size, dilations=[dilation] * len(size), padding=padding)
    x = case.add_random_input(2, *spatial_shape, channel_count)
    y = g.conv(x, case.create_weight(*size, channel_count, filter_count), window) + case.create_weight(filter_count)
    y = g.relu(y + case.add_random_input(*y.shape) if padding == "same" else y)
    case.check_outputs(y)
    assert "winograd" in get_kernel_names(case, y)


def test_winograd_non_constant_weights_matches_reference():
    case = GraphCase()
    window = g.Window.from_padding((20, 20), (3, 3), padding="same")
    y = g.conv(case.add_random_input(8, 20, 20, 35), case.add_random_input(3, 3, 35, 50), window)
    case.check_outputs(y)
    assert "winograd" in get_kernel_names(case, y)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)])
@pytest.mark.parametrize(("width", "channel_count"), [(14, 16), (31, 21)])
def test_depthwise_each_variant_matches_reference(size, stride, width, channel_count):
    case = GraphCase()
    window = g.Window.from_padding((5, width), (size, size), (stride, stride), padding="same")
    x = case.add_random_input(2, 5, width, channel_count)
    y = g.conv(x, case.create_weight(size, size, 1, channel_count), window, channel_count)
    case.check_outputs(
        g.clip(y + case.create_weight(channel_count), 0, 6),
        g.conv_kernel_gradient(x, case.add_random_input(*y.shape), window, channel_count),
    )
