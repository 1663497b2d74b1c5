"""Plans for more threads than the test machine may have cores."""

import pytest

from layerserve import graph as g
from layerserve.engine import Engine
from layerserve.engine.emitters import winograd
from layerserve.errors import LimitError
from tests.engine.models import MODEL_NAMES, GraphBuilder, create_builder


def build_expanding_model(builder, x):
    """Each row has 1 MiB of activations."""
    return g.reduce_mean(g.softmax(builder.apply_dense(x, 512)), 1)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_run_16_threads_gives_bits_of_one_thread(model_name):
    builder = create_builder(model_name)
    x = builder.generate_input(70)
    (expected,) = Engine(1).create_runner(builder).run([x])
    runner = Engine(16).create_runner(builder)
    for row_count in (1, 15, 16, 31, 70):
        assert runner.run([x[:row_count]])[0].tobytes() == expected[:row_count].tobytes(), row_count


@pytest.mark.parametrize("row_count", [15, 16, 31])  # no chunks; only chunks; chunks and a remainder
def test_run_workspace_of_all_threads_exceeds_limit_uses_fewer_threads(row_count):
    builder = GraphBuilder(build_expanding_model, (512, 4))
    x = builder.generate_input(row_count)
    single_thread_runner = Engine(1).create_runner(builder)
    single_thread_size = single_thread_runner.get_executable((x.shape,)).workspace_size
    max_size = 6 * single_thread_size
    assert Engine(16).create_runner(builder).get_executable((x.shape,)).workspace_size > max_size

    runner = Engine(16, max_workspace=4 * max_size).create_runner(builder)
    assert 3 * single_thread_size < runner.get_executable((x.shape,)).workspace_size <= max_size
    assert runner.run([x])[0].tobytes() == single_thread_runner.run([x])[0].tobytes()


def test_run_workspace_of_one_thread_exceeds_limit_raises():
    builder = GraphBuilder(build_expanding_model, (512, 4))
    with pytest.raises(LimitError, match=r"shape \[1, 512, 512\].* the limit is 524,288"):
        Engine(16, max_workspace=2**19).create_runner(builder).run([builder.generate_input(15)])


@pytest.mark.parametrize("thread_count", [4, 5, 16])
@pytest.mark.parametrize("image_size", [24, 32, 44])
def test_winograd_split_panels_need_one_task_per_thread_at_most(monkeypatch, thread_count, image_size):
    tasks = []
    partition_work = winograd._partition_work

    def record_tasks(*arguments):
        task_table, block_size = partition_work(*arguments)
        tasks.extend(task_table)
        return task_table, block_size

    monkeypatch.setattr(winograd, "_partition_work", record_tasks)
    builder = GraphBuilder(lambda builder, x: builder.apply_conv(x, 256), (image_size, image_size, 64))
    Engine(thread_count).compile_graph(builder((builder.generate_input(1).shape,)))
    panel_ranges = {task[2:] for task in tasks}
    assert len(tasks) > thread_count / 2
    assert len(panel_ranges) == 1 or len(tasks) <= thread_count
