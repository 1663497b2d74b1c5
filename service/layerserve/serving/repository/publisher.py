"""Publishing of new versions. One receives traffic only after it passes the gate, is loaded in all workers and is
durable."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from layerserve.errors import ConcurrentModificationError, ConflictError, GateError, ModelError
from layerserve.formats.snapshot import is_snapshot, read_snapshot, write_snapshot
from layerserve.model import Model
from layerserve.serving.processes import executors
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.repository.model_settings import apply_inherited_feature_names, select_inherited_feature_names
from layerserve.serving.repository.registry import ModelRegistry
from layerserve.serving.repository.signature_changes import list_signature_changes, log_signature_changes
from layerserve.serving.repository.transactions import TransactionManager, check_gate_unchanged
from layerserve.serving.repository.weight_checks import check_finite_weights
from layerserve.serving.settings import Settings
from layerserve.serving.storage.names import check_label, check_model_name
from layerserve.serving.storage.records import GateReport, ModelRecord, VersionOrigin, VersionRecord
from layerserve.serving.storage.staging import StagingDirectory
from layerserve.spec import ModelSpec
from layerserve.utils.working_memory import require_working_bytes

_logger = logging.getLogger(__name__)

_MAX_COMMIT_ATTEMPTS = 5


@dataclass(frozen=True)
class LoadOptions:
    strict: bool = True
    initialize: bool = False
    seed: int = 0
    promote: bool | None = None  # None: promote unless `initialize` or `labels` is set
    labels: tuple[str, ...] = ()  # to point at the new version

    def __post_init__(self) -> None:
        for label in self.labels:
            check_label(label)


@dataclass(frozen=True)
class PublishResult:
    name: str
    version: int
    is_default: bool
    gate: GateReport | None
    signature_changes: list[str] = field(default_factory=list)
    inherited_feature_names: list[str] | None = None
    missing_weights: list[str] = field(default_factory=list)
    unused_weights: list[str] = field(default_factory=list)


class Publisher:
    def __init__(self, settings: Settings, registry: ModelRegistry, transactions: TransactionManager) -> None:
        self._settings = settings
        self._registry = registry
        self._catalog = registry.catalog
        self._transactions = transactions

    def check_writable(self, name: str, hint: str = "upload under another name") -> None:
        """Raise unless `name` is valid and not that of a watched model. `hint` ends the ConflictError's message."""
        check_model_name(name)
        if self._catalog.is_read_only(name):
            raise ConflictError(f"model {name!r} is served from a PATH and is read-only; {hint}")

    async def check_not_deleted(self, name: str) -> None:
        if not (await self._registry.refresh_record(name)).versions:
            raise ConflictError(f"model {name!r} was deleted during the operation, so no version was created")

    async def create_staging_directory(self, max_bytes: int | None = None) -> StagingDirectory:
        """Return a staging directory for at most `max_bytes`, which defaults to `max_model_bytes`."""
        return await executors.run_io_task(
            self._catalog.store.create_staging_directory, max_bytes or self._settings.max_model_bytes
        )

    async def publish_files(self, name: str, files: Mapping[str, bytes | Path]) -> PublishResult:
        with await self.create_staging_directory() as staging:
            await executors.run_management_task(staging.add_files, files)
            return await self.publish_upload(name, staging, "upload", LoadOptions())

    async def publish_upload(
        self, name: str, staging: StagingDirectory, origin: VersionOrigin, options: LoadOptions
    ) -> PublishResult:
        """Publish the user-provided files in `staging`. Raises GateError if they fail the model's gate."""
        self.check_writable(name)
        model = await executors.run_management_task(self._load_upload, staging, options)
        promote = not (options.initialize or options.labels) if options.promote is None else options.promote
        return await self._publish_model(name, staging, origin, model, promote, options.labels)

    async def publish_spec(self, name: str, spec: ModelSpec, origin: VersionOrigin, *, promote: bool) -> PublishResult:
        """Publish a model that the server created. It is staged if it fails the model's gate."""

        def write_and_reload_snapshot() -> Model:
            # The model is read back from its snapshot, so that it is the same before and after a restart.
            snapshot = write_snapshot(spec)
            require_working_bytes(2 * sum(map(len, snapshot.values())), "the new version")  # with the weights of `spec`
            staging.add_files(snapshot)
            del snapshot
            return self._catalog.build_model(read_snapshot(staging.get_files()))

        self.check_writable(name)
        with await self.create_staging_directory() as staging:
            model = await executors.run_management_task(write_and_reload_snapshot)
            return await self._publish_model(name, staging, origin, model, promote)

    def _load_upload(self, staging: StagingDirectory, options: LoadOptions) -> Model:
        if is_snapshot(staging.get_files()):  # at the next start, it would bypass the readers' validation
            raise ModelError(
                "the files are a snapshot from a store, which cannot be uploaded; "
                "export the model with GET /v1/models/NAME/model.keras and upload that file"
            )
        spec = self._catalog.reader.read_model(staging.get_files())
        model = self._catalog.build_model(spec, strict=options.strict, initialize=options.initialize, seed=options.seed)
        if model.missing_weights or model.extra_weights:
            # The files do not determine these weights, and a later release could initialize them differently.
            snapshot = write_snapshot(model.spec)
            staging.remove_files()
            staging.add_files(snapshot)
        return model

    async def _publish_model(
        self,
        name: str,
        staging: StagingDirectory,
        origin: VersionOrigin,
        model: Model,
        promote: bool,
        labels: tuple[str, ...] = (),
    ) -> PublishResult:
        model_cache = self._registry.model_cache
        model_cache.check_model_size(model)
        await executors.run_management_task(check_finite_weights, model.spec.network)
        # Raises for a corrupt record. No bundle may be added beside one, because deleting it removes all bundles.
        await self._registry.refresh_record(name)
        async with self._transactions.get_lock(name), self._transactions.store_bundle(name, staging):
            model_cache.add_version(LoadedVersion(name, staging.id, model))
            try:
                return await self._commit_version(name, staging, origin, model, promote, labels)
            except BaseException:
                model_cache.evict_version(staging.id)
                raise

    async def _commit_version(
        self,
        name: str,
        staging: StagingDirectory,
        origin: VersionOrigin,
        model: Model,
        promote: bool,
        labels: tuple[str, ...],
        remaining_attempts: int = _MAX_COMMIT_ATTEMPTS,
    ) -> PublishResult:
        """Evaluate the gate and commit the version. Retries if the default version or the gate changes in between."""
        evaluated_record = await self._registry.refresh_record(name)
        is_user_provided = origin in ("upload", "path", "url")
        default_model = await self._transactions.load_default_model(name, evaluated_record)
        feature_names = select_inherited_feature_names(model, default_model) if is_user_provided else None
        candidate = apply_inherited_feature_names(model, feature_names)
        signature_changes = list_signature_changes(default_model, candidate, evaluated_record.settings)
        receives_traffic = promote or bool(labels) or not evaluated_record.versions
        report = None
        if receives_traffic:
            report = await self._transactions.evaluate_gate(name, evaluated_record, None, candidate)
        if report and not report.passed:
            # A client still has the files that it provided. A model that the server created would be lost.
            if is_user_provided:
                raise GateError(report)
            promote = False
        elif receives_traffic:
            await self._transactions.preload_in_peers(name, staging.id)
        version = VersionRecord(bundle=staging.id, origin=origin, bytes=staging.size_bytes)

        def add_version(record: ModelRecord) -> None:
            version.staged = bool(record.versions) and not promote
            if labels or not version.staged:
                check_gate_unchanged(name, evaluated_record, record)
            record.versions[record.next_version] = version
            if not version.staged:
                record.set_default(record.next_version)
                record.unloaded = False
            if feature_names:
                record.inherited_feature_names[record.next_version] = feature_names
            for label in labels:
                record.set_label(name, label, record.next_version)
            record.next_version += 1

        try:
            record = await self._transactions.commit_change(name, add_version)
        except ConcurrentModificationError:
            if remaining_attempts == 1:
                raise
            return await self._commit_version(name, staging, origin, model, promote, labels, remaining_attempts - 1)
        number = record.get_numbers_by_bundle()[staging.id]
        if report:
            report.candidate.version = number
        is_default = record.default == number
        _logger.info("%r version %d is %s", name, number, "serving" if is_default else "staged")
        log_signature_changes(name, number, signature_changes)
        return PublishResult(
            name,
            number,
            is_default,
            report,
            signature_changes,
            feature_names,
            model.missing_weights,
            model.extra_weights,
        )
