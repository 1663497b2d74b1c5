"""The memory budget, and the working memory of concurrent tasks."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerserve.errors import LimitError, OverloadedError
from layerserve.utils import working_memory
from layerserve.utils.memory_budget import MemoryBudget, ReclaimPriority, TransferBudget
from layerserve.utils.working_memory import WorkingMemoryScope, keep_working_bytes, require_working_bytes

MB = 10**6


@pytest.fixture
def budget(monkeypatch):
    budget = MemoryBudget(300 * MB)
    budget.is_enforced = True
    monkeypatch.setattr(working_memory, "memory_budget", budget)
    return budget


def add_caches(budget, size_bytes):
    """Fill `budget` with one cache per priority, and return the list of those that have been freed."""
    freed = []
    for priority in reversed(ReclaimPriority):

        def free_cache(_, priority=priority):
            if priority not in freed:
                freed.append(priority)
                budget.release_bytes(size_bytes)

        budget.force_reserve_bytes(size_bytes)
        budget.add_reclaimer(priority, free_cache)
    return freed


@pytest.mark.parametrize("cache_count", [1, 2, 3])
def test_reserve_bytes_full_budget_reclaims_in_priority_order(budget, cache_count):
    freed = add_caches(budget, 100 * MB)
    budget.reserve_bytes(cache_count * 100 * MB, "the test", timeout_seconds=1)
    assert freed == list(ReclaimPriority)[:cache_count]
    assert budget.used_bytes == budget.limit_bytes


def test_reserve_bytes_full_budget_waits_for_release(budget):
    budget.force_reserve_bytes(300 * MB)
    threading.Timer(0.05, budget.release_bytes, [100 * MB]).start()
    budget.reserve_bytes(100 * MB, "the test", timeout_seconds=60)
    with pytest.raises(OverloadedError, match="the test needs 100,000,000 bytes"):
        budget.reserve_bytes(100 * MB, "the test", timeout_seconds=0.02)
    assert budget.used_bytes == 300 * MB


def test_reserve_bytes_on_event_loop_does_not_wait(budget):
    async def reserve_on_loop():
        budget.reserve_bytes(100 * MB, "the test", timeout_seconds=3600)

    budget.force_reserve_bytes(300 * MB)
    with pytest.raises(OverloadedError):
        asyncio.run(reserve_on_loop())


def test_reserve_bytes_small_workspace_fits_in_full_budget(budget):
    budget.force_reserve_bytes(300 * MB)
    assert not TransferBudget(budget).try_reserve_bytes(MB)
    assert budget.try_reserve_bytes(MB)


def test_reserve_bytes_outside_server_exceeds_limit(budget):
    budget.is_enforced = False
    budget.reserve_bytes(400 * MB, "the test")
    assert budget.used_bytes == 400 * MB


def test_reserve_bytes_with_own_working_memory_above_limit_raises_limit_error(budget):
    with WorkingMemoryScope(model_bytes=50 * MB):
        require_working_bytes(200 * MB, "the inputs")
        with pytest.raises(LimitError, match=r"the workspace .* 400,000,000 bytes"):
            budget.reserve_bytes(150 * MB, "the workspace", timeout_seconds=3600)
    assert budget.used_bytes == 0


def test_working_memory_kept_for_other_requests_causes_retryable_error(budget):
    with WorkingMemoryScope(timeout_seconds=0, request_count=2):
        require_working_bytes(200 * MB, "the outputs")
        keep_working_bytes(200 * MB)
        with pytest.raises(OverloadedError):
            require_working_bytes(200 * MB, "the outputs")


def test_transfer_budget_takes_a_quarter_and_evicts_only_workspaces(budget):
    transfers = TransferBudget(budget)
    freed = add_caches(budget, 20 * MB)
    assert [transfers.try_reserve_bytes(50 * MB) for _ in range(2)] == [True, False]
    transfers.release_bytes(50 * MB)
    budget.force_reserve_bytes(240 * MB)
    assert not transfers.try_reserve_bytes(50 * MB)
    assert (freed, transfers.used_bytes) == ([ReclaimPriority.WORKSPACES], 0)


def test_working_memory_repeated_description_reuses_bytes(budget):
    require_working_bytes(100 * MB, "outside a scope")
    with WorkingMemoryScope():
        for size_bytes in (10 * MB, 30 * MB, 20 * MB):
            require_working_bytes(size_bytes, "a block")
        require_working_bytes(5 * MB, "the outputs")
        assert budget.used_bytes == 35 * MB
        keep_working_bytes(8 * MB)
        require_working_bytes(10 * MB, "a block")
        assert budget.used_bytes == 18 * MB
    assert budget.used_bytes == 0


def test_working_memory_growing_tasks_all_finish_within_limit(budget):
    def run_task(seed):
        rng = random.Random(seed)
        used_sizes = []
        with WorkingMemoryScope(timeout_seconds=60):
            for step in range(4):
                require_working_bytes(rng.randint(5, 50) * MB, f"step {step}")
                used_sizes.append(budget.used_bytes)
                threading.Event().wait(0.001)
        return max(used_sizes)

    with ThreadPoolExecutor(16) as executor:
        assert max(executor.map(run_task, range(64))) <= budget.limit_bytes
    assert budget.used_bytes == 0


def test_create_allocation_error_is_retryable_only_beside_other_work(budget):
    with WorkingMemoryScope(), ThreadPoolExecutor(1) as other_thread:
        require_working_bytes(100 * MB, "the inputs")
        assert isinstance(working_memory.create_allocation_error("it"), LimitError)
        assert isinstance(other_thread.submit(working_memory.create_allocation_error, "it").result(), OverloadedError)
