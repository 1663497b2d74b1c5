"""Pooling, its gradient, and its fusion into convolutions."""

import pytest

from layerserve import graph as g
from tests.kernels.harness import GraphCase, get_kernel_names


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("reducer", ["max", "mean"])
def test_pool_and_gradient_random_window_match_reference(seed, reducer):
    case = GraphCase(seed)
    spatial_shape = [case.choose_option(5, 8, 9) for _ in range(case.choose_option(1, 2, 3))]
    sizes, strides = ([case.choose_option(1, 2, 3) for _ in spatial_shape] for _ in range(2))
    window = g.Window.from_padding(spatial_shape, sizes, strides, padding=case.choose_option("same", "valid"))
    x = case.add_random_input(2, *spatial_shape, case.choose_option(1, 3, 16, 21))
    y = g.pool(x, reducer, window)
    case.check_outputs(y, g.pool_gradient(x, case.add_random_input(*y.shape), reducer, window))


@pytest.mark.parametrize(
    ("size", "channel_count", "filter_count"), [(15, 1, 32), (9, 3, 21), (13, 32, 64), (24, 33, 70)]
)
def test_max_pool_after_conv_is_fused(size, channel_count, filter_count):
    case = GraphCase()
    x = case.add_random_input(2, size, size + 2, channel_count)
    window = g.Window.from_padding(x.shape[1:3], (3, 3))
    y = g.conv(x, case.create_weight(3, 3, channel_count, filter_count), window) + case.create_weight(filter_count)
    pooled = g.pool(g.relu(y), "max", g.Window.from_padding(y.shape[1:3], (2, 2), (2, 2)))
    case.check_outputs(pooled)
    assert "window" not in get_kernel_names(case, pooled)
