"""The workspaces of the process. All models share them, so their number depends only on the concurrent runs."""

from contextlib import suppress

from layerserve.engine.accounting import ExpiryTimer, MemoryAccount, reserve_temporarily
from layerserve.engine.memory import ITEM_BYTES, allocate_aligned
from layerserve.spec import Array
from layerserve.utils.memory_budget import ReclaimPriority, memory_budget

_RETAINED_BYTES = 8 * 2**20  # these never expire, so that occasional calls of small models cause no page faults


class Workspace:
    """The memory of one run: the arena, followed by each thread's scratch."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.size = array.size
        self.size_class = array.size.bit_length()
        self.address = array.ctypes.data
        self.is_recently_used = True


class WorkspacePool:
    """Provides a separate workspace to each concurrent run, so that any number of threads may run one plan.

    A run reuses only a workspace of less than twice its size, so small runs do not keep a large one from expiring.
    The list operations are atomic, so it needs no lock.
    """

    def __init__(self) -> None:
        self.account = MemoryAccount()
        self._idle_workspaces: list[list[Workspace]] = [[] for _ in range(64)]  # by size class
        self._shared_workspace: Workspace | None = None
        self._timer = ExpiryTimer(self._has_excess, self._expire_workspaces)

    def acquire_workspace(self, size: int) -> Workspace:
        """Return a workspace of at least `size` items. Pass it to `release_workspace` after the run.

        Raises MemoryError if the allocation fails, and in a server the errors of `MemoryBudget.reserve_bytes`.
        """
        try:
            workspace = self._idle_workspaces[size.bit_length()].pop()
            if workspace.size >= size:
                workspace.is_recently_used = True
                return workspace
            del workspace  # freed before its replacement is reserved
        except IndexError:
            pass
        with reserve_temporarily(ITEM_BYTES * size, "the workspace of this call"):
            return self._allocate_workspace(size)

    def release_workspace(self, workspace: Workspace) -> None:
        self._idle_workspaces[workspace.size_class].append(workspace)

    def get_shared_workspace(self, size: int) -> Workspace:
        """Return a workspace of at least `size` items that is shared by all runs that hold the GIL throughout."""
        workspace = self._shared_workspace
        if workspace is None or workspace.size < size:
            workspace = self._shared_workspace = self._allocate_workspace(2 * size)
        return workspace

    def free_idle_workspaces(self, size_bytes: int, *, skips_recent: bool = False) -> int:
        """Free idle workspaces, largest first, until `size_bytes` are freed. Return the freed bytes."""
        freed_bytes = 0
        for workspaces in reversed(self._idle_workspaces):
            for workspace in workspaces.copy():
                if skips_recent and workspace.is_recently_used:
                    workspace.is_recently_used = False
                elif freed_bytes < size_bytes:
                    with suppress(ValueError):  # another thread acquired it
                        workspaces.remove(workspace)
                        freed_bytes += workspace.array.nbytes
        return freed_bytes

    def _allocate_workspace(self, size: int) -> Workspace:
        try:
            workspace = Workspace(allocate_aligned((size,)))
        except MemoryError:
            self.free_idle_workspaces(self.account.nbytes)
            workspace = Workspace(allocate_aligned((size,)))
        self.account.charge_object(workspace, workspace.array.nbytes)
        if self._has_excess():
            self._timer.start_thread()
        return workspace

    def _has_excess(self) -> bool:
        return self.account.nbytes > _RETAINED_BYTES

    def _expire_workspaces(self) -> int:
        return self.free_idle_workspaces(self.account.nbytes - _RETAINED_BYTES, skips_recent=True)


workspace_pool = WorkspacePool()
memory_budget.add_reclaimer(ReclaimPriority.WORKSPACES, workspace_pool.free_idle_workspaces)
