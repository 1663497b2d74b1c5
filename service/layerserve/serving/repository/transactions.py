"""The steps of a change to a model: storing a bundle, evaluating the gate, preloading in peer workers, committing."""

import asyncio
import contextlib
import copy
import sys
import weakref
from collections.abc import AsyncIterator
from typing import Any

from layerserve import examples
from layerserve.errors import (
    ConcurrentModificationError,
    CorruptDataError,
    FilesChangedError,
    LayerserveError,
    StorageError,
    VersionLoadError,
)
from layerserve.formats import find_model_files
from layerserve.model import Model
from layerserve.serving.processes import executors
from layerserve.serving.processes.ipc import WorkerRpcChannel
from layerserve.serving.repository import quality_gate
from layerserve.serving.repository.catalog import EXAMPLE_BUNDLE
from layerserve.serving.repository.model_settings import apply_inherited_feature_names, apply_settings
from layerserve.serving.repository.registry import ModelRegistry
from layerserve.serving.settings import GIB
from layerserve.serving.sources import approvals
from layerserve.serving.storage.names import EXAMPLE_MODEL_NAME
from layerserve.serving.storage.records import GateApproval, GateReport, ModelRecord, VersionRecord
from layerserve.serving.storage.staging import StagingDirectory
from layerserve.serving.storage.store import RecordChange


class TransactionManager:
    def __init__(self, registry: ModelRegistry, preload_channel: WorkerRpcChannel) -> None:
        self._preload_channel = preload_channel
        self._registry = registry
        self._catalog = registry.catalog
        self._store = registry.catalog.store
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def get_lock(self, name: str) -> asyncio.Lock:
        """Return this worker's lock for model `name`. It avoids conflicts; the store's atomic write ensures safety."""
        return self._locks.setdefault(name, asyncio.Lock())

    async def commit_change(self, name: str, change: RecordChange) -> ModelRecord:
        """Apply `change`, and return the new record once it is durable and visible to all workers of this server."""
        return await executors.run_shielded(self._commit_and_notify_workers(name, change))

    @contextlib.asynccontextmanager
    async def store_bundle(self, name: str, staging: StagingDirectory) -> AsyncIterator[None]:
        """Store `staging` as a bundle, and remove it on exit unless a commit inside the block references it."""
        pending_key = await executors.run_shielded(
            executors.run_management_task(self._store.put_bundle, self._catalog.get_key_prefix(name), staging)
        )
        is_outcome_unknown = False
        try:
            yield
        except StorageError as error:
            # A write that timed out can still succeed, so the bundle is left to garbage collection.
            is_outcome_unknown = type(error) is StorageError
            raise
        finally:
            if not is_outcome_unknown:
                await executors.run_shielded(executors.run_io_task(self._store.remove_orphan_bundles, pending_key))

    async def load_model(self, name: str, record: ModelRecord, number: int) -> Model:
        """Return the model of version `number`, with the feature names that it inherited."""
        loaded = await self._registry.load_bundle(name, record.versions[number].bundle)
        return apply_inherited_feature_names(loaded.model, record.inherited_feature_names.get(number))

    async def load_default_model(self, name: str, record: ModelRecord) -> Model | None:
        """Return the default version's model, or None if there is none or its files are corrupt or were replaced."""
        if record.default is not None:
            with contextlib.suppress(CorruptDataError, FilesChangedError, VersionLoadError):
                return await self.load_model(name, record, record.default)
        return None

    async def evaluate_gate(
        self, name: str, record: ModelRecord, version: int | None, model: Model
    ) -> GateReport | None:
        """Return the gate's report for the candidate `model`, or None if `record` has no gate."""
        gate = record.gate
        if gate is None:
            return None
        serving = None
        if record.default is not None:
            default_model = await self.load_model(name, record, record.default)
            serving = record.default, apply_settings(default_model, record.settings)

        def run_evaluation() -> GateReport:
            with self._store.open_bundle(self._catalog.get_key_prefix(name), gate.bundle) as files:
                candidate = version, apply_settings(model, record.settings)
                return quality_gate.evaluate_gate(gate, files[quality_gate.DATA_FILE], candidate, serving)

        return await executors.run_management_task(run_evaluation)

    async def preload_in_peers(self, name: str, bundle: str) -> None:
        """Wait until the other workers of this server have loaded `bundle`, or have failed to."""
        await self._preload_channel.broadcast_request({"name": name, "bundle": bundle})

    async def handle_preload_request(self, request: dict[str, Any]) -> None:
        with contextlib.suppress(LayerserveError):  # the first request for the version reports the error
            await self._registry.load_bundle(request["name"], request["bundle"])

    async def _commit_and_notify_workers(self, name: str, change: RecordChange) -> ModelRecord:
        try:
            if self._catalog.is_read_only(name):
                record = await self._commit_watched_model(name, change)
            else:
                record = await executors.run_io_task(self._commit_stored_model, name, change)
        finally:
            self._registry.change_token.signal_change()
        with contextlib.suppress(StorageError):
            await self._registry.refresh_record(name)
        return record

    async def _commit_watched_model(self, name: str, change: RecordChange) -> ModelRecord:
        """Commit a change to a watched model.

        The files determine which versions exist, so the stored record lists none. It has the gate approvals, the
        default history, and a `next_version` that is one above the newest unstaged version.
        """
        key_prefix = self._catalog.get_key_prefix(name)
        new_approvals: dict[int, GateApproval] = {}

        def apply_change(record: ModelRecord) -> None:
            merged_record = self._catalog.merge_external_versions(name, record)
            record.versions = merged_record.versions
            record.set_default_history(merged_record.get_default_history())
            change(record)

        def apply_change_and_approvals(record: ModelRecord) -> None:
            apply_change(record)
            approvals.update_approvals(record, copy.deepcopy(new_approvals), self._catalog.watched_models[name])
            # Merged again, so that versions that a gate rejected do not become the default when the gate is removed.
            merged_record = self._catalog.merge_external_versions(name, record)
            versions = (*record.versions.items(), *merged_record.versions.items())
            numbers = [number for number, version in versions if not version.staged]
            record.excluded_versions = sorted(set(numbers) - set(record.get_default_history()))
            if record.default is not None:
                numbers.append(record.default)
            record.next_version = max(numbers, default=-1) + 1
            record.versions = {}

        # A dry run finds the files to hash and copy, which is too slow to do while the store is locked.
        dry_run_record = await executors.run_io_task(self._store.read_record, key_prefix)
        apply_change(dry_run_record)
        async with contextlib.AsyncExitStack() as exit_stack:
            for candidate in approvals.list_candidates(dry_run_record, self._catalog.watched_models[name]):
                staging = await executors.run_io_task(self._store.create_staging_directory, sys.maxsize)
                exit_stack.enter_context(staging)
                with contextlib.suppress(FilesChangedError):  # the version's existing approval remains in effect
                    approval = await executors.run_management_task(candidate.create_approval, dry_run_record, staging)
                    new_approvals[candidate.number] = approval
                    if approval.spare == staging.id:
                        await exit_stack.enter_async_context(self.store_bundle(name, staging))
            return await executors.run_io_task(self._store.commit_change, key_prefix, apply_change_and_approvals)

    def _commit_stored_model(self, name: str, change: RecordChange) -> ModelRecord:
        if name == EXAMPLE_MODEL_NAME:
            self._store_example()
        return self._store.commit_change(self._catalog.get_key_prefix(name), change)

    def _store_example(self) -> None:
        """Copy the example model into the store, if it is still served from the package."""
        example_record = self._catalog.read_record(EXAMPLE_MODEL_NAME)
        if EXAMPLE_BUNDLE not in example_record.get_bundles():
            return

        def add_example_version(record: ModelRecord) -> None:
            if not record.versions and record.next_version == example_record.next_version:
                version = VersionRecord(bundle=staging.id, origin="example", bytes=staging.size_bytes)
                record.versions = {record.next_version: version}
                record.default = record.next_version
                record.next_version += 1

        key_prefix = self._catalog.get_key_prefix(EXAMPLE_MODEL_NAME)
        with self._store.create_staging_directory(GIB) as staging:
            staging.add_files(find_model_files(examples.DIGITS_MODEL))
            pending_key = self._store.put_bundle(key_prefix, staging)
            try:
                self._store.commit_change(key_prefix, add_example_version)
            finally:
                self._store.remove_orphan_bundles(pending_key)


def check_gate_unchanged(name: str, evaluated_record: ModelRecord, current_record: ModelRecord) -> None:
    """Raise ConcurrentModificationError if a gate evaluation on `evaluated_record` is invalid for `current_record`."""
    if current_record.gate is None:
        return
    if current_record.gate != evaluated_record.gate or current_record.default != evaluated_record.default:
        raise ConcurrentModificationError(
            f"model {name!r}: the default version or the quality gate was modified during gate evaluation; "
            "retry the request"
        )
