"""Resolution of a model name, with an optional version or label, to a loaded version."""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from time import monotonic, thread_time
from typing import Literal, NamedTuple

from layerserve.errors import CorruptDataError, InputError, LayerserveError, NotFoundError, StorageError
from layerserve.serving.processes import executors
from layerserve.serving.processes.ipc import SharedChangeToken
from layerserve.serving.repository.catalog import ModelCatalog
from layerserve.serving.repository.model_cache import LoadedVersion, ModelCache, retrieve_task_exception
from layerserve.serving.settings import Settings
from layerserve.serving.storage.records import ModelRecord
from layerserve.serving.storage.store import ModelStore, list_changed_models
from layerserve.utils.system import get_available_core_count, get_memory_limit

_logger = logging.getLogger(__name__)

_IDLE_TIMEOUT_SECONDS = 60  # for a version that is neither the default nor labeled
_POLLS_PER_EVICTION_CHECK = 10
# Records are reread in turn, in case a replica failed to write the store's change token.
_POLLS_PER_FULL_REFRESH = 30
_MAX_REFRESH_CPU_SECONDS = 0.001  # per poll
_MAX_CONCURRENT_READS = 4  # half of the I/O threads, so that requests do not queue behind them
_MODELS_PER_ITERATION = 50  # of the event loop, in a loop over all models


@dataclass(frozen=True)
class VersionStatus:
    version: int
    state: Literal["AVAILABLE", "LOADING", "END"]
    error: str
    in_memory: bool


class _CachedRecord(NamedTuple):
    read_id: int
    record: ModelRecord


class ModelRegistry:
    """Caches model records and the versions that requests resolve to. Use it on the event loop."""

    def __init__(self, settings: Settings, store: ModelStore) -> None:
        self.is_ready = False
        self.thread_count = max(1, (settings.threads or get_available_core_count()) // settings.workers)
        self.catalog = ModelCatalog(settings, store, self.thread_count)
        self.change_token = SharedChangeToken(settings.run_directory)
        self._resolved_versions: dict[tuple[str, int | None, str | None], LoadedVersion] = {}
        total_budget_bytes = settings.memory_budget or get_memory_limit() // 2
        self.model_cache = ModelCache(total_budget_bytes // settings.workers, on_evict=self._resolved_versions.clear)
        self._token_view = self.change_token.view
        self._last_token = self._token_view[0]
        # Each read of a record gets an id when it starts. Reads up to `_stale_read_id` precede the latest change.
        self._read_ids = itertools.count(1)
        self._stale_read_id = 0
        self._records: dict[str, _CachedRecord] = {}
        self._refresh_tasks: dict[str, asyncio.Task[ModelRecord]] = {}
        self._last_store_token: bytes | None = None
        self._poll_count = 0
        self._refresh_queue: deque[str] = deque()

    def find_version(self, name: str, version: int | None = None, label: str | None = None) -> LoadedVersion | None:
        """Return the cached result of `resolve_version`, or None if the caller must await it. This is the hot path."""
        if self._token_view[0] != self._last_token:
            return None
        loaded = self._resolved_versions.get((name, version, label))
        if loaded is not None:
            loaded.last_used = monotonic()
        return loaded

    async def resolve_version(self, name: str, version: int | None = None, label: str | None = None) -> LoadedVersion:
        """Return the version that `version` or `label` selects, or the default version. Loads it if necessary."""
        record, number = await self.select_version(name, version, label)
        if record.unloaded:
            raise NotFoundError(f"model {name!r} is unloaded; load it with POST /v2/repository/models/NAME/load")
        try:
            loaded = await self.load_bundle(name, record.versions[number].bundle)
        except StorageError as error:
            if (await self.refresh_record(name)).versions.get(number) != record.versions[number]:
                return await self.resolve_version(name, version, label)  # it was deleted or replaced during the load
            raise type(error)(f"model {name!r} version {number} cannot be loaded: {error}") from None
        loaded.last_used = monotonic()
        if version is not None:
            loaded.is_requested_by_number = True
        if self._get_current_record(name) is record and self.model_cache.get_version(loaded.bundle):
            self._resolved_versions[name, version, label] = loaded
        loaded.version = number  # `load_bundle` leaves it None if the version was deleted during the load
        return loaded

    async def load_bundle(self, name: str, bundle: str) -> LoadedVersion:
        """Return the loaded version of `bundle`, which need not be committed yet."""
        load_model = functools.partial(self.catalog.load_model, name, bundle)
        loaded = await self.model_cache.load_version(name, bundle, load_model)
        if loaded.version is None and name in self._records:
            record = self._records[name].record
            loaded.apply_record(record, record.get_numbers_by_bundle().get(bundle))
        return loaded

    async def select_version(
        self, name: str, version: int | None = None, label: str | None = None
    ) -> tuple[ModelRecord, int]:
        """Return the model's record and the selected version number, without loading the version."""
        if record := self._get_current_record(name):
            with contextlib.suppress(NotFoundError, InputError):  # another replica may have added it since the poll
                return record, record.select_version(name, version, label)
            record = await self.refresh_record(name)
        else:
            if name not in self._refresh_tasks:
                task = asyncio.create_task(self._refresh_with_fallback(name))
                task.add_done_callback(functools.partial(self._remove_refresh_task, name))
                self._refresh_tasks[name] = task
            record = await asyncio.shield(self._refresh_tasks[name])
        return record, record.select_version(name, version, label)

    async def refresh_record(self, name: str) -> ModelRecord:
        """Read the model's record from the store, cache it and return it."""
        self._check_change_token()
        read_id = next(self._read_ids)
        return self._cache_record(name, read_id, await executors.run_io_task(self.catalog.read_record, name))

    async def get_record(self, name: str) -> ModelRecord:
        """Return the cached record if it is current, and otherwise refresh it."""
        if record := self._get_current_record(name):
            return record
        return await self._refresh_with_fallback(name)

    async def get_existing_record(self, name: str) -> ModelRecord:
        """Return the refreshed record. Raises NotFoundError if the model has no versions."""
        record = await self._refresh_with_fallback(name)
        record.check_exists(name)
        return record

    def invalidate_records(self) -> None:
        self._stale_read_id = next(self._read_ids)
        self._resolved_versions.clear()
        self._refresh_tasks.clear()

    def list_loaded_versions(self) -> list[LoadedVersion]:
        """Return the committed versions that are in memory."""
        return [loaded for loaded in self.model_cache if loaded.version is not None]

    async def list_model_names(self) -> list[str]:
        return list(await self.list_records())

    async def list_records(self) -> dict[str, ModelRecord | None]:
        """Return the record of each model that has versions, sorted by name. An unreadable record is None.

        Only the records that have changed since they were cached are read from the store.
        """
        previous_token = self._last_store_token
        token = await executors.run_io_task(self.catalog.store.read_change_token)
        changed_names = list_changed_models(previous_token, token)
        names = await executors.run_io_task(self.catalog.list_candidate_names)
        records: dict[str, ModelRecord | None] = {}

        async def add_record(name: str) -> None:
            if changed_names is not None and name not in changed_names and name in self._records:
                is_stored = not self.catalog.is_read_only(name)
                if is_stored or self._get_current_record(name):
                    records[name] = self._records[name].record
                    return
            read_id = next(self._read_ids)
            try:
                record = await executors.run_io_task(self.catalog.read_record, name)
            except StorageError:
                records[name] = None
                return
            if record.versions:
                records[name] = record
                # A changed record is left to `poll_store`, which loads its versions before it routes requests to them.
                if name not in self._records or self._records[name].record == record:
                    self._cache_record(name, read_id, record)

        await run_for_each_model(add_record, names)
        return {name: records[name] for name in names if name in records}

    async def list_statuses(self) -> AsyncIterator[tuple[str, VersionStatus]]:
        """Yield the model name and the status of every version, without blocking the event loop."""
        records = await self.list_records()
        versions = (
            (name, record, number) for name, record in records.items() if record for number in sorted(record.versions)
        )
        for index, (name, record, number) in enumerate(versions):
            yield name, self.get_version_status(name, record, number)
            if index % _MODELS_PER_ITERATION == 0:
                await asyncio.sleep(0)

    async def get_statuses(
        self, name: str, version: int | None = None, label: str | None = None
    ) -> list[VersionStatus]:
        """Return the status of the version that `version` or `label` selects, or of all versions, newest first.

        A selected version is loaded first, so that AVAILABLE means that it can predict.
        """
        if version is not None or label is not None:
            record, number = await self.select_version(name, version, label)
            if not record.unloaded:
                with contextlib.suppress(StorageError):  # the status has the error
                    await self.load_bundle(name, record.versions[number].bundle)
            return [self.get_version_status(name, record, number)]
        record = await self.get_existing_record(name)
        return [self.get_version_status(name, record, number) for number in sorted(record.versions, reverse=True)]

    def get_version_status(self, name: str, record: ModelRecord, number: int) -> VersionStatus:
        bundle = record.versions[number].bundle
        in_memory = self.model_cache.get_version(bundle) is not None
        load_error = self.model_cache.get_load_error(bundle)
        if record.unloaded or load_error:
            return VersionStatus(number, "END", load_error, in_memory)
        error = ""
        if watched := self.catalog.watched_models.get(name, {}).get(number):
            # The watcher's error is obsolete if the version that it staged has since been promoted.
            is_promoted = watched.record.staged and watched.replace_staged(False).record == record.versions[number]
            if not is_promoted:
                error = watched.error
        is_loading = self.model_cache.is_loading(bundle)
        return VersionStatus(number, "LOADING" if is_loading else "AVAILABLE", error, in_memory)

    async def poll_store(self) -> None:
        """Evict idle versions, enforce the memory budget, and apply the changes of other replicas."""
        self._poll_count += 1
        if self._poll_count % _POLLS_PER_EVICTION_CHECK == 0:
            self._evict_idle_versions()
        token = await executors.run_io_task(self.catalog.store.read_change_token)
        changed_names = list_changed_models(self._last_store_token, token)
        names = set(self._records) if changed_names is None else changed_names
        if self._poll_count % _POLLS_PER_FULL_REFRESH == 0 and not self._refresh_queue:
            self._refresh_queue.extend(self._records)
        if self._refresh_queue:
            names.update(await executors.run_io_task(self._find_outdated_records))
        if names:
            await run_for_each_model(self._synchronize_model, names)
        self._last_store_token = token

    def _evict_idle_versions(self) -> None:
        for loaded in self.model_cache:
            cached = self._records.get(loaded.name)
            is_routed = cached is not None and loaded.version in cached.record.get_routed_versions()
            if not is_routed and not loaded.is_pinned and monotonic() - loaded.last_used > _IDLE_TIMEOUT_SECONDS:
                self.model_cache.evict_version(loaded.bundle)
        self.model_cache.enforce_budget()

    def _find_outdated_records(self) -> list[str]:
        """Read the next records of the refresh queue, and return the names of those that have changed. Blocks."""
        names = []
        deadline = thread_time() + _MAX_REFRESH_CPU_SECONDS
        while self._refresh_queue and thread_time() < deadline:
            name = self._refresh_queue.popleft()
            with contextlib.suppress(CorruptDataError):
                if (cached := self._records.get(name)) and cached.record != self.catalog.read_record(name):
                    names.append(name)
        return names

    async def _synchronize_model(self, name: str) -> None:
        """Read the record, load the successors of the routed versions in memory, and only then cache the record."""
        read_id = next(self._read_ids)
        try:
            record = await executors.run_io_task(self.catalog.read_record, name)
        except CorruptDataError:
            return
        if (cached := self._records.get(name)) and not record.unloaded:
            for label in (None, *record.labels):
                with contextlib.suppress(LayerserveError):  # requests report the error
                    if self.model_cache.get_version(cached.record.select_bundle(name, label)):
                        await self.load_bundle(name, record.select_bundle(name, label))
        self._cache_record(name, read_id, record)

    def _check_change_token(self) -> None:
        """Invalidate the cached records if a worker of this server has committed a change."""
        token = self._token_view[0]
        if token != self._last_token:
            self._last_token = token
            self.invalidate_records()

    def _get_current_record(self, name: str) -> ModelRecord | None:
        self._check_change_token()
        cached = self._records.get(name)
        return cached.record if cached is not None and cached.read_id > self._stale_read_id else None

    async def _refresh_with_fallback(self, name: str) -> ModelRecord:
        """Refresh the record. If the store is unavailable, return the cached one, so loaded models still serve."""
        try:
            return await self.refresh_record(name)
        except StorageError as error:
            if name not in self._records:
                raise
            _logger.warning("serving %r from its cached record: %s", name, error)
            return self._cache_record(name, next(self._read_ids), self._records[name].record)

    def _remove_refresh_task(self, name: str, task: asyncio.Task[ModelRecord]) -> None:
        if self._refresh_tasks.get(name) is task:
            del self._refresh_tasks[name]
        retrieve_task_exception(task)

    def _cache_record(self, name: str, read_id: int, record: ModelRecord) -> ModelRecord:
        """Cache `record` unless the cached one is equal or from a later read, and return the one in effect."""
        cached = self._records.get(name)
        if cached is not None and (cached.read_id > read_id or cached.record == record):
            self._records[name] = _CachedRecord(max(read_id, cached.read_id), cached.record)
            return cached.record
        self._resolved_versions.clear()
        if record.versions:
            self._records[name] = _CachedRecord(read_id, record)
        elif cached is not None:
            del self._records[name]
            self.invalidate_records()  # otherwise an earlier read that finishes later would restore the deleted model
        self._update_loaded_versions(name, cached.record if cached else None, record)
        return record

    def _update_loaded_versions(self, name: str, previous_record: ModelRecord | None, record: ModelRecord) -> None:
        """Set the numbers and settings of the model's loaded versions, and evict those that `record` does not use."""
        numbers_by_bundle = record.get_numbers_by_bundle()
        if previous_record is not None:
            for bundle in previous_record.get_bundles() - numbers_by_bundle.keys():
                self.model_cache.clear_load_error(bundle)
                self.model_cache.evict_version(bundle)
        for loaded in self.model_cache:
            if loaded.name != name or loaded.bundle not in numbers_by_bundle:
                continue
            number = numbers_by_bundle[loaded.bundle]
            loaded.apply_record(record, number)
            is_replaced = previous_record is not None and number == previous_record.default and number != record.default
            is_in_use = loaded.is_requested_by_number or number in record.labels.values()
            if record.unloaded or (is_replaced and not is_in_use):
                self.model_cache.evict_version(loaded.bundle)


async def run_for_each_model(process_model: Callable[[str], Awaitable[None]], names: Iterable[str]) -> None:
    """Await `process_model` for all `names`, a few at a time, without blocking the event loop."""
    remaining_names = enumerate(names)

    async def process_models() -> None:
        for index, name in remaining_names:
            await process_model(name)
            if index % _MODELS_PER_ITERATION == 0:
                await asyncio.sleep(0)

    await asyncio.gather(*(process_models() for _ in range(_MAX_CONCURRENT_READS)))
