import tracemalloc

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.errors import InputError, LimitError
from tests import reference_ops
from tests.engine.models import MODEL_NAMES, GraphBuilder, create_builder
from tests.kernels.harness import assert_close

ROW_DEPENDENT_FUNCTIONS = {
    "batch_mean": lambda x: x - g.reduce_mean(x, 0),
    "flip": lambda x: g.flip(x, 0),
    "softmax": lambda x: g.softmax(x, 0),
    "cumulative_sum": lambda x: g.cumulative_reduce(x, "sum", 0),
    "gram_matrix": lambda x: (x @ g.swap_axes(x)) @ x,
    "transposed_reshape": lambda x: g.reshape(g.swap_axes(x), x.shape),
    "row_index": lambda x: x + np.arange(x.shape[0], dtype="f")[:, None],
    "roll": lambda x: g.concatenate([x[1:], x[:1]], 0),
}


@pytest.mark.parametrize("model_name", MODEL_NAMES)
@pytest.mark.parametrize("thread_count", [1, 2, 5])
def test_run_any_batch_size_and_thread_count_gives_bit_identical_rows(model_name, thread_count):
    builder = create_builder(model_name)
    x = builder.generate_input(300)
    single_thread_runner = Engine(1).create_runner(builder)
    expected = np.concatenate([single_thread_runner.run([row[None]])[0] for row in x])
    assert_close(expected[:3], reference_ops.evaluate_graph(builder((x[:3].shape,)), [x[:3]])[0])

    runner = Engine(thread_count).create_runner(builder)
    rng = np.random.default_rng(thread_count)
    for batch_size in (0, 1, 2, 3, 7, *rng.integers(8, 300, 4), 300):
        row_indices = rng.permutation(300)[:batch_size]
        assert runner.run([x[row_indices]])[0].tobytes() == expected[row_indices].tobytes(), batch_size


@pytest.mark.parametrize("model_name", ["tabular", "image"])
def test_run_nan_in_one_row_leaves_other_rows_unchanged(model_name):
    builder = create_builder(model_name)
    x = builder.generate_input(9)
    runner = Engine(2).create_runner(builder)
    (expected,) = runner.run([x])
    x[4].flat[17] = np.nan
    (actual,) = runner.run([x])
    assert np.isnan(actual[4]).all()
    np.testing.assert_array_equal(np.delete(actual, 4, 0), np.delete(expected, 4, 0))


@pytest.mark.parametrize("function", ROW_DEPENDENT_FUNCTIONS.values(), ids=ROW_DEPENDENT_FUNCTIONS)
def test_run_dependent_rows_runs_unchunked(function):
    builder = GraphBuilder(lambda builder, x: function(x), (40,))
    x = builder.generate_input(700)
    runner = Engine(2).create_runner(builder)
    assert not runner.has_independent_rows((x.shape,))
    assert_close(runner.run([x])[0], reference_ops.evaluate_graph(builder((x.shape,)), [x])[0])


def test_run_constant_output_fills_every_row():
    runner = Engine(1).create_runner(GraphBuilder(lambda builder, x: g.full(x.shape, 3), (4,)))
    np.testing.assert_array_equal(runner.run([np.zeros((500, 4), "f")])[0], np.full((500, 4), 3))


def test_run_larger_batch_uses_similar_working_memory():
    builder = create_builder("image")
    peak_bytes = {}
    for row_count in (100, 1000):
        engine = Engine(2)
        x = builder.generate_input(row_count)
        runner = engine.create_runner(builder)
        runner.run([x[:1]])
        tracemalloc.start()
        runner.run([x])
        workspace_bytes = 4 * runner.get_executable((x.shape,)).workspace_size
        peak_bytes[row_count] = tracemalloc.get_traced_memory()[1] + engine.nbytes + workspace_bytes
        tracemalloc.stop()
    assert peak_bytes[1000] < 1.5 * peak_bytes[100]


def test_run_invalid_id_in_late_chunk_raises_and_next_run_succeeds():
    builder = create_builder("text")
    x = builder.generate_input(400)
    runner = Engine(2).create_runner(builder)
    (expected,) = runner.run([x])
    invalid_x = x.copy()
    invalid_x[390, 3] = 50
    with pytest.raises(InputError, match="0 to 49, got 50"):
        runner.run([invalid_x])
    np.testing.assert_array_equal(runner.run([x])[0], expected)


def test_get_executable_memory_limit_exceeded_raises_before_allocation():
    builder = GraphBuilder(lambda builder, x: g.exp(g.broadcast(x[..., None], (*x.shape, 10**5))), (3,))
    runner = Engine(1, max_workspace=2**20).create_runner(builder)
    for row_count in (1, 10**5):
        with pytest.raises(LimitError, match="working memory"):
            runner.get_executable(((row_count, 3),))
