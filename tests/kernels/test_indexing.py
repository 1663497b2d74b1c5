"""Gather, scatter, resampling, concatenation and padding."""

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.errors import InputError
from tests.kernels.harness import GraphCase


@pytest.mark.parametrize("length", [1, 5, 16, 37])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_and_scatter_add_any_axis_match_reference(length, axis):
    case = GraphCase()
    table = case.add_random_input(6, 7, length)
    ids = case.add_id_input(table.shape[axis], 3, 11)
    gathered = g.gather(table, ids, axis)
    taken = g.take_along_axis(table, case.add_id_input(length, 6, 7, 2))
    case.check_outputs(
        g.concatenate([gathered, gathered]), g.scatter_add(gathered, ids, table.shape[axis], axis), taken
    )


@pytest.mark.parametrize(("invalid_id", "dtype"), [(9, "int32"), (-1, "int32"), (2**40, "int64"), (9, "float32")])
def test_gather_out_of_range_id_reports_layer_and_id(invalid_id, dtype):
    case = GraphCase()
    with g.name_scope("words"):
        gathered = g.gather(case.create_weight(9, 64), case.add_input(np.array([[1, invalid_id] * 2000], dtype)))
    with pytest.raises(InputError, match=f'"words".*0 to 8, got {invalid_id}'):
        Engine(2).compile_graph(g.Graph(case.inputs, [gathered])).run(case.arrays)


def test_gather_nan_id_raises_input_error():
    case = GraphCase()
    gathered = g.gather(case.create_weight(9, 4), case.add_input(np.array([np.nan], np.float32)))
    with pytest.raises(InputError, match="out of range"):
        Engine(1).compile_graph(g.Graph(case.inputs, [gathered])).run(case.arrays)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("channel_count", [3, 20])
def test_resample_any_axis_matches_reference(axis, channel_count):
    case = GraphCase()
    x = case.add_random_input(4, 9, channel_count)
    case.check_outputs(g.resample(x, axis, case.rng.integers(x.shape[axis], size=(11, 3)), case.sample_normal(11, 3)))


@pytest.mark.parametrize("seed", range(20))
def test_concatenate_and_pad_written_in_place_match_reference(seed):
    case = GraphCase(seed)
    x = case.add_random_input(2, 5, case.choose_option(1, 3, 16))
    a = g.tanh(x)
    b = x @ case.create_weight(x.shape[-1], x.shape[-1])
    inner = g.concatenate([a, b, x, a], case.choose_option(0, 1, 2))
    padding = [(case.choose_option(0, 1), case.choose_option(0, 2)) for _ in range(3)]
    outer = g.concatenate([inner, g.exp(inner)], case.choose_option(0, 1, 2))
    case.check_outputs(
        g.pad(outer, padding, 0.5), g.pad(b, padding, steps=(1, 2, 3)), g.reshape(a, (-1,)), g.reduce_sum(b, 1)
    )
