import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.errors import InputError
from layerserve.graph.passes import optimize_graph
from layerserve.layers.preprocessing.encoding import encode_ids
from layerserve.spec import Weight
from tests.kernels.harness import GraphCase, add_random_epilogue, get_kernel_names


@pytest.mark.parametrize("seed", range(25))
def test_fold_one_hot_random_dense_layer_matches_reference_without_host_stage(seed):
    case = GraphCase(seed)
    row_shape = case.choose_option((1,), (13,), (3, 5))

    def build_one_hot():
        depth = case.choose_option(1, 3, 40)
        ids = case.rng.choice(np.array([*range(-2, depth + 2), 2**31 - 1, -(2**31)], np.int32), (*row_shape, 1))
        return encode_ids(g.cast(case.add_input(ids), "int64"), "one_hot", depth)

    parts = [build_one_hot() for _ in range(case.choose_option(1, 3))]
    parts += [case.add_random_input(*row_shape, size) for size in case.choose_option((), (1,), (2, 9))]
    case.rng.shuffle(parts)
    x = g.concatenate([g.concatenate(parts[:2]), *parts[2:]])
    y = add_random_epilogue(case, x @ case.create_weight(x.shape[-1], case.choose_option(1, 20)))
    case.check_outputs(y)
    assert "gather" in get_kernel_names(case, y)


def test_fold_one_hot_infinite_weight_gives_nan_for_other_ids():
    case = GraphCase()
    weights = g.parameter(Weight("weight", np.array([[1], [np.inf]], np.float32)))
    (y,) = case.check_outputs(encode_ids(case.add_input(np.array([[0], [1]], np.int32)), "one_hot", 2) @ weights)
    np.testing.assert_array_equal(y, [[np.nan], [np.inf]])


def test_narrow_ids_masked_embedding_needs_no_int64():
    case = GraphCase()
    ids = g.concatenate([g.cast(case.add_id_input(4, 5, 3), "int64") for _ in range(2)])[:, 1:]
    y = g.gather(case.create_weight(4, 2), ids) * g.not_equal(ids, 0)[..., None] + g.cast(ids, "float32")[..., None]
    case.check_outputs(y)
    assert all(x.dtype != "int64" for x in optimize_graph(g.Graph(case.inputs, [y])).non_constant_values)


def test_narrow_ids_results_outside_int32_stay_exact():
    case = GraphCase()
    ids = g.cast(case.add_input(np.array([0, 2**31 - 1], np.int32)), "int64")
    case.check_outputs(ids, ids + 1, g.equal(ids, 2**32), g.cast(ids, "float64"))


def test_narrow_ids_out_of_range_id_is_named():
    case = GraphCase()
    y = g.gather(case.create_weight(4, 2), g.cast(case.add_input(np.array([1, -7], np.int32)), "int64"))
    with pytest.raises(InputError, match="expected 0 to 3, got -7"):
        Engine(1).compile_graph(g.Graph(case.inputs, [y])).run(case.arrays)
