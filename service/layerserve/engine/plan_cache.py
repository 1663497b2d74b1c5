"""The caches of executables. Entries are evicted one at a time, least recently used first, for three reasons:

- A model's plans exceed its limit.
- The memory budget of the process is exhausted.
- They are idle, and their model holds more than a few megabytes of them.
"""

from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from time import monotonic
from weakref import WeakValueDictionary

from layerserve.engine.accounting import ExpiryTimer, MemoryAccount
from layerserve.engine.executable import Executable
from layerserve.engine.memory import Buffer
from layerserve.engine.native_call import NativeCall
from layerserve.utils.locks import lock_key
from layerserve.utils.memory_budget import ReclaimPriority, memory_budget

_MAX_TABLE_BYTES = 128 * 2**20
_MAX_WEIGHT_LAYOUTS = 3  # convolutions pack their weights differently for small and large images
_RETAINED_TABLE_BYTES = 8 * 2**20
_IDLE_SECONDS = 60.0
_LARGE_PLAN_IDLE_SECONDS = 3.0  # for a plan that alone exceeds _RETAINED_TABLE_BYTES


class PlanMemory:
    """The memory of one model's plans, in all of its caches."""

    def __init__(self) -> None:
        self.tables = MemoryAccount()  # steps, offset tables and the constants that depend on input shapes
        self.weights = MemoryAccount()  # folded and packed
        self.max_plan_weight_bytes = 0

    def exceeds_limit(self) -> bool:
        max_weight_bytes = _MAX_TABLE_BYTES + _MAX_WEIGHT_LAYOUTS * self.max_plan_weight_bytes
        return self.tables.nbytes > _MAX_TABLE_BYTES or self.weights.nbytes > max_weight_bytes

    def exceeds_retention(self) -> bool:
        return self.tables.nbytes > _RETAINED_TABLE_BYTES


class CacheEntry:
    __slots__ = ("executable", "last_use_time", "max_idle_seconds", "native_call")

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.native_call: NativeCall | None = None
        self.last_use_time = monotonic()
        table_bytes = sum(plan.table_bytes for plan in executable.plans)
        table_bytes += sum(buffer.nbytes for buffer in _collect_constants(executable, is_weight=False))
        self.max_idle_seconds = _LARGE_PLAN_IDLE_SECONDS if table_bytes > _RETAINED_TABLE_BYTES else _IDLE_SECONDS


class PlanCache:
    """Executables by key. An executable stays valid after its eviction, and is freed with its last reference."""

    def __init__(self, memory: PlanMemory) -> None:
        self.memory = memory
        self.entries: dict[Hashable, CacheEntry] = {}
        # Those of the plan that expired last: packing them again would take much longer than planning.
        self.retained_weights: set[Buffer] = set()
        _caches[id(self)] = self

    def get_entry(self, key: Hashable, compile_executable: Callable[[], Executable]) -> CacheEntry:
        """Return the entry for `key`, compiling it if necessary. Only callers with an equal key wait for each other."""
        entry = self.entries.get(key)
        if entry is None:
            with lock_key(self, key):
                entry = self.entries.get(key) or self._add_entry(key, compile_executable())
        entry.last_use_time = monotonic()
        return entry

    def _add_entry(self, key: Hashable, executable: Executable) -> CacheEntry:
        memory = self.memory
        weight_bytes = sum(buffer.nbytes for buffer in _collect_constants(executable, is_weight=True))
        memory.max_plan_weight_bytes = max(memory.max_plan_weight_bytes, weight_bytes)
        # Evicting before the insertion spares the new entry, which also keeps the shared weights alive.
        if memory.exceeds_limit():
            for cache, old_key in _list_keys_by_age(cache for cache in _list_caches() if cache.memory is memory):
                if not memory.exceeds_limit():
                    break
                cache.entries.pop(old_key, None)
        memory_budget.reclaim_bytes()
        entry = self.entries[key] = CacheEntry(executable)
        if memory.exceeds_retention():
            _timer.start_thread()
        return entry


_caches: WeakValueDictionary[int, PlanCache] = WeakValueDictionary()


def _collect_constants(executable: Executable, *, is_weight: bool) -> set[Buffer]:
    return {buffer for plan in executable.plans for buffer in plan.constants if buffer.is_weight == is_weight}


def _list_caches() -> list[PlanCache]:
    return [cache for reference in _caches.valuerefs() if (cache := reference())]


def _list_keys_by_age(caches: Iterable[PlanCache]) -> list[tuple[PlanCache, Hashable]]:
    """Return the keys of `caches`, least recently used first."""
    uses = [(entry.last_use_time, cache, key) for cache in caches for key, entry in cache.entries.copy().items()]
    return [(cache, key) for _, cache, key in sorted(uses, key=itemgetter(0))]


def evict_plans(size_bytes: int) -> None:
    """Evict the least recently used plans of the process, until `size_bytes` are freed."""
    target_bytes = memory_budget.used_bytes - size_bytes
    caches = _list_caches()
    for cache in caches:
        if memory_budget.used_bytes > target_bytes:
            cache.retained_weights = set()
    for cache, key in _list_keys_by_age(caches):
        if memory_budget.used_bytes <= target_bytes:
            return
        cache.entries.pop(key, None)


def _list_expiring_caches() -> list[PlanCache]:
    return [cache for cache in _list_caches() if cache.entries and cache.memory.exceeds_retention()]


def _expire_plans() -> bool:
    """Evict the idle plans of each model that exceeds the retention, and return whether there were any."""
    has_evicted = False
    for cache in _list_expiring_caches():
        now = monotonic()
        idle_keys = [
            (entry.max_idle_seconds, entry.last_use_time, key)
            for key, entry in cache.entries.copy().items()
            if now - entry.last_use_time > entry.max_idle_seconds
        ]
        for _, _, key in sorted(idle_keys, key=itemgetter(0, 1)):  # large plans first
            if cache.memory.exceeds_retention() and (entry := cache.entries.pop(key, None)):
                cache.retained_weights = _collect_constants(entry.executable, is_weight=True)
                has_evicted = True
                del entry
    return has_evicted


_timer = ExpiryTimer(lambda: bool(_list_expiring_caches()), _expire_plans)
memory_budget.add_reclaimer(ReclaimPriority.PLANS, evict_plans)
