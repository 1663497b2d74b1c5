"""The dense, sparse and narrow matrix multiplication kernels."""

import numpy as np
import pytest

from layerserve import graph as g
from tests.kernels.harness import GraphCase, add_random_epilogue, get_kernel_names

TILE_EDGE_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 33, 47, 48, 63, 64, 65, 130)


@pytest.mark.parametrize("seed", range(60))
def test_matmul_tile_edge_sizes_match_reference(seed):
    case = GraphCase(seed)
    row_count, depth, column_count = (case.choose_option(*TILE_EDGE_SIZES) for _ in range(3))
    weights = case.choose_option(case.create_weight, case.add_random_input)(depth, column_count)
    case.check_outputs(add_random_epilogue(case, case.add_random_input(row_count, depth) @ weights))


@pytest.mark.parametrize(
    ("row_count", "depth", "column_count"), [(1, 3001, 70), (29, 2500, 41), (900, 300, 50), (3, 0, 5)]
)
def test_matmul_multiple_blocks_and_passes_matches_reference(row_count, depth, column_count):
    case = GraphCase()
    product = case.add_random_input(row_count, depth) @ case.create_weight(depth, column_count)
    case.check_outputs(g.relu(product + case.add_random_input(row_count, column_count)))


@pytest.mark.parametrize(
    ("equation", "left_shape", "right_shape"),
    [
        ("bqhd,bkhd->bhqk", (2, 9, 3, 16), (2, 35, 3, 16)),
        ("bhqk,bkhd->bqhd", (2, 3, 40, 300), (2, 300, 3, 32)),
        ("ki,kj->ij", (700, 33), (700, 48)),
        ("abc,cde->abde", (2, 5, 7), (7, 3, 4)),
        ("ij,bjk->bik", (4, 5), (3, 5, 6)),
        ("bi,bi->b", (7, 19), (7, 19)),
    ],
)
def test_einsum_strided_operands_matches_reference(equation, left_shape, right_shape):
    case = GraphCase()
    y = g.einsum(equation, case.add_random_input(*left_shape), case.add_random_input(*right_shape))
    case.check_outputs(add_random_epilogue(case, y[..., None]))


@pytest.mark.parametrize("seed", range(24))
def test_sparse_gemm_relu_input_is_bit_identical_to_dense(seed):
    case = GraphCase(seed)
    row_count = case.choose_option(1, 2, 7, 300)
    depth = case.choose_option(64, 77, 530)
    column_count = case.choose_option(128, 150, 160, 192, 381)
    x = case.add_random_input(row_count, depth)
    weights = case.create_weight(depth, column_count)
    (sparse_result,) = case.check_outputs(g.relu(x) @ weights)
    np.testing.assert_array_equal(sparse_result, case.check_outputs(g.maximum(x, 0.0) @ weights)[0])
    assert "sparse" in get_kernel_names(case, g.relu(x) @ weights)
    window = g.Window.from_padding((row_count,), (3,), (2,), padding="same")
    y = g.conv(g.relu(x[None]), case.create_weight(3, depth, column_count), window)
    case.check_outputs(add_random_epilogue(case, g.relu(x) @ weights), add_random_epilogue(case, y))


def test_matmul_zero_times_infinite_weight_returns_nan():
    case = GraphCase()
    weights = case.sample_normal(64, 128)
    weights[5, 9] = np.inf
    assert np.isnan(case.check_outputs(g.relu(case.add_random_input(8, 64)) @ g.constant(weights))[0]).any()


@pytest.mark.parametrize("column_count", [1, 2, 3, 4, 5, 7, 10])
@pytest.mark.parametrize(("row_count", "depth"), [(1, 160), (19, 171)])
def test_narrow_gemm_few_columns_matches_reference(row_count, depth, column_count):
    case = GraphCase(column_count)
    window = g.Window.from_padding((row_count,), (3,), padding="same")
    x = case.add_random_input(row_count, depth)
    y = g.conv(x[None], case.create_weight(3, depth, column_count), window)
    case.check_outputs(
        add_random_epilogue(case, x @ case.create_weight(depth, column_count)), add_random_epilogue(case, y)
    )


@pytest.mark.parametrize(("row_count", "depth"), [(1, 1), (7, 33), (300, 32), (3, 5000)])
def test_dot_rows_any_shape_has_the_bits_of_the_dense_kernel(row_count, depth):
    case = GraphCase()
    left = case.add_random_input(row_count, 1, depth)
    right = case.add_random_input(row_count, depth, 2)
    dots, products = case.check_outputs(left @ right[..., :1], left @ right)
    assert "dot_rows" in get_kernel_names(case, left @ right[..., :1])
    np.testing.assert_array_equal(dots, products[..., :1])
