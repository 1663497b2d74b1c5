"""The eviction of plans, and the accounting of the engine's memory against the budget."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from layerserve import graph as g
from layerserve.engine import Engine, plan_cache
from layerserve.engine.workspaces import workspace_pool
from layerserve.utils.memory_budget import memory_budget
from tests.engine.models import GraphBuilder, create_builder, create_sequential_model

SHAPES = [((1, length),) for length in range(2**16, 2**16 + 4)]
CONSTANT_BYTES = 4 * 2**16


def build_graph_with_constant(shapes):
    """Return a graph with a constant of the input's size, and with a workspace."""
    x = g.placeholder(shapes[0])
    return g.Graph([x], [g.softmax(g.softmax(x + np.arange(x.size, dtype=np.float32)))])


def run_shapes(runner, shapes):
    return runner.run([np.zeros(shapes[0], np.float32)])[0]


@pytest.fixture
def empty_caches():
    gc.collect()
    plan_cache.evict_plans(sys.maxsize)
    workspace_pool.free_idle_workspaces(sys.maxsize)


def test_runner_table_limit_exceeded_evicts_only_least_recently_used_plan(monkeypatch):
    monkeypatch.setattr(plan_cache, "_MAX_TABLE_BYTES", 3.5 * CONSTANT_BYTES)
    runner = Engine(1).create_runner(build_graph_with_constant)
    for index in (0, 1, 2, 0, 3):
        run_shapes(runner, SHAPES[index])
    assert list(map(runner.is_planned, SHAPES)) == [True, False, True, True]


def test_runner_evicted_executable_stays_valid():
    runner = Engine(1).create_runner(build_graph_with_constant)
    expected = run_shapes(runner, SHAPES[0])
    executable = runner.get_executable(SHAPES[0])
    plan_cache.evict_plans(sys.maxsize)
    assert not runner.is_planned(SHAPES[0])
    np.testing.assert_array_equal(run_shapes(executable, SHAPES[0]), expected)


def test_runner_thousand_small_shapes_all_stay_planned():
    runner = Engine(1).create_runner(GraphBuilder(lambda builder, x: g.softmax(x), ()))
    all_shapes = [((row_count, length),) for row_count in range(1, 5) for length in range(5, 255)]
    for shapes in all_shapes:
        runner.get_executable(shapes)
    assert all(map(runner.is_planned, all_shapes))


@pytest.mark.usefixtures("empty_caches")
@pytest.mark.parametrize("model_name", ["image", "text_int64"])
def test_memory_budget_deleted_engine_releases_all_that_it_reserved(model_name):
    initial_bytes = memory_budget.used_bytes
    builder = create_builder(model_name)
    engine = Engine(2)
    runner = engine.create_runner(builder)
    for row_count in (1, 7, 300):
        runner.run([builder.generate_input(row_count)])
    workspace_bytes = workspace_pool.free_idle_workspaces(sys.maxsize)
    assert workspace_bytes > 0
    assert memory_budget.used_bytes - initial_bytes == engine.nbytes > 0
    del engine, runner
    assert memory_budget.used_bytes == initial_bytes


@pytest.mark.usefixtures("empty_caches")
def test_memory_budget_exhausted_frees_workspaces_then_oldest_plan_of_any_model(monkeypatch):
    runners = [Engine(1).create_runner(build_graph_with_constant) for _ in range(3)]
    for index in (0, 1, 2, 0):
        run_shapes(runners[index], SHAPES[0])
    monkeypatch.setattr(memory_budget, "limit_bytes", memory_budget.used_bytes)
    memory_budget.reclaim_bytes(CONSTANT_BYTES)
    assert workspace_pool.free_idle_workspaces(sys.maxsize) == 0
    assert all(runner.is_planned(SHAPES[0]) for runner in runners)
    memory_budget.reclaim_bytes(memory_budget.limit_bytes - memory_budget.used_bytes + 1)
    assert [runner.is_planned(SHAPES[0]) for runner in runners] == [True, False, True]


def test_runner_budget_exhausted_during_concurrent_calls_gives_same_outputs(monkeypatch):
    builder = create_builder("image")
    x = builder.generate_input(12)
    runner = Engine(2).create_runner(builder)
    (expected,) = runner.run([x])
    monkeypatch.setattr(memory_budget, "limit_bytes", 1)

    def is_output_correct(row_count):
        return np.array_equal(runner.run([x[:row_count]])[0], expected[:row_count])

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(is_output_correct, np.random.default_rng(0).integers(1, 13, 40)))


def test_expire_plans_idle_large_plan_is_freed_but_not_packed_weights(monkeypatch):
    monkeypatch.setattr(plan_cache, "_RETAINED_TABLE_BYTES", 100_000)
    monkeypatch.setattr(plan_cache, "_LARGE_PLAN_IDLE_SECONDS", -1)
    model = create_sequential_model([None, None, 3], "float32", ("Conv2D", {"filters": 8, "kernel_size": 3}))
    image = np.ones((1, 300, 300, 3), np.float32)
    expected = model.predict(image)
    runner = model.compiled.runner
    executable_reference = weakref.ref(runner.get_executable((image.shape,)))
    plan_cache._expire_plans()
    assert executable_reference() is None
    assert 0 < model.compiled.engine.nbytes < 10_000
    np.testing.assert_array_equal(model.predict(image), expected)


def test_runner_slow_planning_blocks_no_other_shape_and_runs_once():
    has_started = threading.Event()
    may_finish = threading.Event()
    planned_shapes = []

    def build_graph(shapes):
        planned_shapes.append(shapes)
        if shapes == SHAPES[0]:
            has_started.set()
            assert may_finish.wait(60)
        return build_graph_with_constant(shapes)

    runner = Engine(1).create_runner(build_graph)
    with ThreadPoolExecutor(3) as executor:
        futures = [executor.submit(runner.get_executable, SHAPES[0]) for _ in range(3)]
        assert has_started.wait(60)
        run_shapes(runner, SHAPES[1])
        may_finish.set()
        assert len({future.result() for future in futures}) == 1
    assert planned_shapes == SHAPES[:2]
