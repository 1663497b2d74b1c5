import threading
import weakref
from functools import partial

import pytest

from layerserve.engine import accounting
from layerserve.engine.workspaces import WorkspacePool
from layerserve.errors import LimitError, OverloadedError
from layerserve.utils.memory_budget import memory_budget

LARGE_SIZE = 2**23


def test_workspace_pool_large_workspace_expires_during_small_runs_and_thread_exits(monkeypatch):
    monkeypatch.setattr(accounting, "EXPIRY_INTERVAL_SECONDS", 0.01)
    pool = WorkspacePool()
    workspace = pool.acquire_workspace(LARGE_SIZE)
    thread = pool._timer._thread
    is_freed = threading.Event()
    weakref.finalize(workspace.array, is_freed.set)
    pool.release_workspace(workspace)
    del workspace
    for _ in range(10_000):
        pool.release_workspace(pool.acquire_workspace(10_000))
        if is_freed.wait(0.002):
            break
    thread.join(20)
    assert not thread.is_alive()
    assert pool.account.nbytes == 40_000


def test_workspace_pool_small_workspaces_are_reused_and_start_no_thread():
    pool = WorkspacePool()
    workspace = pool.acquire_workspace(10_000)
    assert pool.acquire_workspace(10_000) is not workspace
    pool.release_workspace(workspace)
    assert pool.acquire_workspace(9_000) is workspace
    assert pool._timer._thread is None


def test_workspace_pool_enforced_budget_rejects_before_allocating(monkeypatch):
    monkeypatch.setattr(memory_budget, "is_enforced", True)
    monkeypatch.setattr(memory_budget, "limit_bytes", 6 * LARGE_SIZE)
    monkeypatch.setattr(memory_budget, "reserve_bytes", partial(memory_budget.reserve_bytes, timeout_seconds=0))
    pool = WorkspacePool()
    workspace = pool.acquire_workspace(LARGE_SIZE)
    with pytest.raises(OverloadedError, match="the workspace of this call"):
        pool.acquire_workspace(LARGE_SIZE)
    with pytest.raises(LimitError, match="the workspace of this call"):
        pool.acquire_workspace(2 * LARGE_SIZE)
    assert pool.account.nbytes == workspace.array.nbytes
