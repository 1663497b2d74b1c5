"""The versions that one worker has in memory."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

from layerserve.errors import LayerserveError, LimitError, OverloadedError, StorageError, VersionLoadError
from layerserve.model import Model
from layerserve.serving.inference.batcher import Batcher
from layerserve.serving.processes import executors
from layerserve.serving.repository.model_settings import apply_inherited_feature_names, apply_settings
from layerserve.serving.storage.records import ModelRecord, ModelSettings
from layerserve.utils.memory_budget import ReclaimPriority, memory_budget
from layerserve.utils.system import trim_heap

_logger = logging.getLogger(__name__)

_RETRY_DELAY_SECONDS = 2
_RELEASE_DELAY_SECONDS = 0.2
_MIN_IDLE_SECONDS = 1  # before a request's need for memory evicts a version


@dataclass(eq=False)
class LoadedVersion:
    """A version in memory. Eviction only drops the cache's reference, so requests in progress finish on it."""

    name: str
    bundle: str
    model: Model
    version: int | None = None  # None until a record references the bundle
    settings: ModelSettings = field(default_factory=ModelSettings)
    inherited_feature_names: list[str] | None = None
    batcher: Batcher | None = None  # created by the inference service for the first request
    last_used: float = field(default_factory=time.monotonic)
    is_requested_by_number: bool = False
    is_pinned: bool = False  # its files were replaced or removed, so a reload could fail
    _applied_settings: tuple[ModelSettings, Model] | None = None

    @property
    def nbytes(self) -> int:
        return self.model.nbytes

    @property
    def is_idle(self) -> bool:
        return time.monotonic() - self.last_used > _MIN_IDLE_SECONDS and not (self.batcher and self.batcher.is_busy)

    @property
    def is_evictable(self) -> bool:
        return self.version is not None and not self.is_pinned

    @property
    def model_with_settings(self) -> Model:
        """The model with `settings` applied. Use it to read data, and to derive or export a model."""
        if self._applied_settings is not None:
            settings, model = self._applied_settings
            if settings is self.settings:
                return model
        settings = self.settings
        model = apply_settings(apply_inherited_feature_names(self.model, self.inherited_feature_names), settings)
        self._applied_settings = settings, model
        return model

    def apply_record(self, record: ModelRecord, number: int | None) -> None:
        """Take the version `number`, and its settings from `record`."""
        self.version = number
        # Set first, because `model_with_settings` runs on other threads and detects only a change of `settings`.
        self.inherited_feature_names = None if number is None else record.inherited_feature_names.get(number)
        self.settings = record.settings


def retrieve_task_exception(task: asyncio.Task[Any]) -> None:
    """Mark the exception of a finished `task` as retrieved, so asyncio does not log it if no waiter remains."""
    if not task.cancelled():
        task.exception()


class _LoadFailure(NamedTuple):
    timestamp: float
    error_class: type[LayerserveError]
    message: str


class ModelCache:
    """Loaded versions by bundle id, within `budget_bytes`. Calls `on_evict` after each eviction.

    Idle versions are also evicted for a reservation that does not fit in the memory budget. Use it on the event loop.
    """

    def __init__(self, budget_bytes: int, on_evict: Callable[[], None]) -> None:
        self._max_bytes = budget_bytes
        self._on_evict = on_evict
        self._versions: dict[str, LoadedVersion] = {}
        self._load_tasks: dict[str, asyncio.Task[LoadedVersion]] = {}
        self._failures: dict[str, _LoadFailure] = {}
        self._release_timer: asyncio.TimerHandle | None = None
        self._evicted_models: WeakSet[object] = WeakSet()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._next_reclaim_time = 0.0

    def __iter__(self) -> Iterator[LoadedVersion]:
        return iter(list(self._versions.values()))

    @property
    def budget_bytes(self) -> int:
        return min(self._max_bytes, memory_budget.limit_bytes)

    @property
    def nbytes(self) -> int:
        return sum(loaded.nbytes for loaded in self._versions.values())

    def get_version(self, bundle: str) -> LoadedVersion | None:
        return self._versions.get(bundle)

    def is_loading(self, bundle: str) -> bool:
        return bundle in self._load_tasks

    def get_load_error(self, bundle: str) -> str:
        """Return the message of the last failed load of `bundle`, or an empty string."""
        return self._failures[bundle].message if bundle in self._failures else ""

    def clear_load_error(self, bundle: str) -> None:
        self._failures.pop(bundle, None)

    async def load_version(self, name: str, bundle: str, load_model: Callable[[], Model]) -> LoadedVersion:
        """Return the cached version of `bundle`, or run `load_model` on a thread and cache the result.

        Concurrent callers share one load, which completes even if they are all cancelled. After a failure, calls raise
        the same error for _RETRY_DELAY_SECONDS.
        """
        if loaded := self._versions.get(bundle):
            return loaded
        failure = self._failures.get(bundle)
        if failure and time.monotonic() - failure.timestamp < _RETRY_DELAY_SECONDS:
            raise failure.error_class(failure.message)
        if bundle not in self._load_tasks:
            task = asyncio.create_task(self._run_load(name, bundle, load_model))
            task.add_done_callback(retrieve_task_exception)
            self._load_tasks[bundle] = task
        return await asyncio.shield(self._load_tasks[bundle])

    def check_model_size(self, model: Model) -> None:
        if model.nbytes > self.budget_bytes:
            raise LimitError(
                f"model size of {model.nbytes:,} bytes exceeds a worker's memory budget of {self.budget_bytes:,}; "
                "increase --memory-budget"
            )

    def add_version(self, loaded: LoadedVersion) -> None:
        if self._loop is None:
            self._loop = asyncio.get_running_loop()
            memory_budget.add_reclaimer(ReclaimPriority.MODELS, self._schedule_reclaim)
        self._versions[loaded.bundle] = loaded
        self.enforce_budget(protected_name=loaded.name)

    def enforce_budget(self, protected_name: str | None = None) -> None:
        """Evict the least recently used versions until the cache is within its budget.

        The two most recent versions of `protected_name` remain, because one may serve while the other replaces it.
        """
        excess_bytes = self.nbytes - self.budget_bytes
        if excess_bytes <= 0:
            return
        oldest_first = sorted(self._versions.values(), key=lambda loaded: loaded.last_used)
        protected = [loaded for loaded in oldest_first if loaded.name == protected_name][-2:]
        self._evict_bytes(excess_bytes, [loaded for loaded in oldest_first[:-1] if loaded not in protected])

    def evict_version(self, bundle: str) -> None:
        if loaded := self._versions.pop(bundle, None):
            self._evicted_models.add(loaded.model.compiled)
            self._on_evict()
            if self._release_timer is None:
                loop = asyncio.get_running_loop()
                self._release_timer = loop.call_later(_RELEASE_DELAY_SECONDS, self._release_memory)

    def _evict_bytes(self, size_bytes: int, candidates: list[LoadedVersion]) -> None:
        for loaded in candidates:
            if size_bytes > 0 and loaded.is_evictable:
                _logger.info("unloading %r version %d: the memory budget is exceeded", loaded.name, loaded.version)
                size_bytes -= loaded.nbytes
                self.evict_version(loaded.bundle)

    def _schedule_reclaim(self, size_bytes: int) -> None:
        """Call `_reclaim_bytes`, from any thread, unless the memory of the previous evictions may not be free yet."""
        now = time.monotonic()
        if now >= self._next_reclaim_time and self._loop and not self._loop.is_closed():
            self._next_reclaim_time = now + 2 * _RELEASE_DELAY_SECONDS
            self._loop.call_soon_threadsafe(self._reclaim_bytes, size_bytes)

    def _reclaim_bytes(self, size_bytes: int) -> None:
        """Evict the least recently used idle versions, if that can free `size_bytes`."""
        idle_versions = [loaded for loaded in self._versions.values() if loaded.is_evictable and loaded.is_idle]
        if sum(loaded.nbytes for loaded in idle_versions) >= size_bytes:
            self._evict_bytes(size_bytes, sorted(idle_versions, key=lambda loaded: loaded.last_used))

    def _release_memory(self) -> None:
        self._release_timer = None
        if self._evicted_models:  # a collection stops every thread, so it runs only if a cycle may hold a model
            self._evicted_models.clear()
            gc.collect()
        asyncio.get_running_loop().run_in_executor(None, trim_heap)

    async def _run_load(self, name: str, bundle: str, load_model: Callable[[], Model]) -> LoadedVersion:
        try:
            model = await executors.run_load_task(load_model)
            self.check_model_size(model)
        except OverloadedError:
            raise
        except Exception as error:
            message = str(error)
            if not isinstance(error, LayerserveError):
                _logger.exception("loading %r failed unexpectedly", name)
                message = f"loading failed with {type(error).__name__}; see the server log"
            # The request did not provide these files, so an error in them is a server error.
            error_class = type(error) if isinstance(error, StorageError) else VersionLoadError
            self._failures[bundle] = _LoadFailure(time.monotonic(), error_class, message)
            raise error_class(message) from None
        finally:
            del self._load_tasks[bundle]
        self.clear_load_error(bundle)
        loaded = LoadedVersion(name, bundle, model)
        self.add_version(loaded)
        return loaded
