"""Reductions, softmax, layer normalization, argmax and argsort."""

import numpy as np
import pytest

from layerserve import graph as g
from tests.kernels.harness import GraphCase

LENGTHS = (1, 2, 7, 8, 9, 31, 32, 33, 65, 300)  # around the vector and strip widths


@pytest.mark.parametrize("reducer", ["sum", "max", "min", "prod"])
@pytest.mark.parametrize("seed", range(12))
def test_reduce_and_cumulative_reduce_random_axes_match_reference(reducer, seed):
    case = GraphCase(seed)
    shape = case.rng.permutation(
        [case.choose_option(*LENGTHS), case.choose_option(1, 3, 40), case.choose_option(1, 2, 5)]
    ).tolist()
    x = case.add_input(1 + case.sample_normal(*shape) / 100)
    axes = case.choose_option([0], [1], [2], [0, 1], [1, 2], [0, 2], None)
    case.check_outputs(g.reduce(x, reducer, axes), g.cumulative_reduce(x, reducer, axes[0] if axes else -1))


def test_reduce_sum_long_axis_keeps_precision():
    case = GraphCase()
    x = case.add_input(np.full((300_000, 3), 0.1, np.float32))
    case.check_outputs(g.reduce_sum(x, 0), g.reduce_sum(x))


def test_reduce_sum_empty_axis_returns_zero():
    case = GraphCase()
    case.check_outputs(
        g.reduce_sum(case.add_random_input(3, 0, 5), 1),
        g.reduce_sum(case.add_random_input(3, 0), 1),
        g.tanh(case.add_random_input(0, 4)),
    )


@pytest.mark.parametrize("length", [*LENGTHS, 5000])
def test_rowwise_kernels_any_length_match_reference(length):
    case = GraphCase(length)
    x = case.add_random_input(2, 5, length)
    normalized = g.layer_norm(x + 3.0, 1e-3) * case.create_weight(length) + case.create_weight(length)
    case.check_outputs(g.softmax(x * 30.0), g.softmax(x, 1), normalized, g.argmax(x), g.argsort(g.floor(x * 3.0)))


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_kernels_non_finite_input_propagates_only_within_row(invalid_value):
    case = GraphCase()
    data = case.sample_normal(7, 40)
    data[3, 17] = invalid_value
    x = case.add_input(data)
    product = x @ case.create_weight(40, 20)
    images = g.reshape(x, (7, 10, 4))
    pooled = g.pool(images, "max", g.Window.from_padding([10], [2], [2]))
    case.check_outputs(g.relu(product), g.softmax(x), g.layer_norm(x, 1e-3), g.reduce_max(x, 1), g.argmax(x), pooled)
