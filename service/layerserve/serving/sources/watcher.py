"""Polling of the watched PATHs. A version is added once its files are unchanged for two scans and it loads."""

import asyncio
import contextlib
import logging
from dataclasses import replace

from layerserve.errors import CorruptDataError, GateError, LayerserveError, ModelError, StorageError
from layerserve.model import Model
from layerserve.serving.processes import executors
from layerserve.serving.repository.admin import log_default_removal
from layerserve.serving.repository.model_settings import apply_inherited_feature_names, select_inherited_feature_names
from layerserve.serving.repository.preloading import LOAD_RETRY_DELAY_SECONDS, MAX_LOAD_RETRIES, is_transient_error
from layerserve.serving.repository.registry import ModelRegistry
from layerserve.serving.repository.signature_changes import list_signature_changes, log_signature_changes
from layerserve.serving.repository.transactions import TransactionManager
from layerserve.serving.settings import Settings
from layerserve.serving.sources import approvals
from layerserve.serving.sources.discovery import PathVersion, WatchedPath, has_recent_sparse_file
from layerserve.serving.sources.scanner import PathScanner, ScanResult
from layerserve.serving.storage.records import ModelRecord

_logger = logging.getLogger(__name__)


class PathWatcher:
    """Maintains `catalog.watched_models`. Use it on the event loop."""

    def __init__(self, settings: Settings, registry: ModelRegistry, transactions: TransactionManager) -> None:
        self._paths = [WatchedPath.parse_argument(argument) for argument in settings.paths]
        self._registry = registry
        self._catalog = registry.catalog
        self._watched_models = registry.catalog.watched_models
        self._transactions = transactions
        self._scanner = PathScanner(self._paths)
        self._latest_scan: ScanResult = {}
        self._pending_names: set[str] = set()  # the models whose latest scan has not been applied in full
        # The bundle ids of rewritten files that did not replace the serving version, by model name and version number.
        self._rejected_bundles: dict[tuple[str, int], str] = {}

    async def discover_models(self) -> None:
        """Register the models that exist at startup, before a stored model of the same name can serve a request."""
        self._latest_scan = await executors.run_io_task(self._scanner.scan_paths)
        self._pending_names.update(self._latest_scan)
        for watched_path in self._paths:
            for config_path in await executors.run_io_task(watched_path.find_model_configs):
                _logger.warning(
                    "%s is ignored, including its model names, version policies and labels: the highest version of "
                    "each model serves. Select another with POST /v1/models/NAME/versions/N:promote",
                    config_path,
                )
        for name, versions in self._latest_scan.items():
            try:
                has_gate = await self._restore_approved_versions(name, versions)
                if not has_gate:
                    self._set_versions(name, dict(versions))
                if (await self._registry.refresh_record(name)).unloaded:  # passing its PATH reverts an unload
                    await self._revert_unload(name)
            except CorruptDataError as error:
                _logger.error("%s", error)

    async def load_models(self) -> None:
        """Load each model's default version or, if that fails, the latest previous default that loads."""
        for name, versions in self._latest_scan.items():
            with contextlib.suppress(CorruptDataError):
                await self._load_default_version(name)
                for number, version in sorted(versions.items()):
                    # The files of a gated model changed while no server was running.
                    if self._is_new_version(name, number, version):
                        await self._add_version(name, number, version)

    async def check_load_errors(self) -> None:
        """Raise ModelError if a PATH names a single model and none of its versions loads."""
        for watched_path, scan in self._scanner.scans_by_path.items():
            if not watched_path.is_single_model():
                continue
            for name in scan:
                versions = self._watched_models[name]
                has_only_errors = bool(versions) and all(version.error for version in versions.values())
                if has_only_errors and not await self._has_default_version(name):
                    raise ModelError(f"{watched_path.path}: {versions[max(versions)].error}")

    async def has_all_named_models(self) -> bool:
        """Return whether each NAME=PATH argument has a version to serve."""
        return all([await self._has_default_version(path.name) for path in self._scanner.scans_by_path if path.name])

    async def poll_paths(self) -> None:
        """Scan the PATHs. Add the versions that match the previous scan, and remove those that both scans lack."""
        if not self._paths:
            return
        scan = await executors.run_io_task(self._scanner.scan_paths)
        previous_scan = self._latest_scan
        self._latest_scan = scan
        if scan is not previous_scan:
            self._pending_names.update(name for name in scan if scan[name] is not previous_scan.get(name))
            self._pending_names.update(previous_scan.keys() - scan.keys())
        for name in sorted(self._pending_names):
            with contextlib.suppress(CorruptDataError):  # requests report the error, and other models are unaffected
                if await self._apply_scan(name, scan.get(name, {}), previous_scan.get(name, {})):
                    self._pending_names.remove(name)
            await asyncio.sleep(0)

    async def _apply_scan(
        self, name: str, versions: dict[int, PathVersion], previous_versions: dict[int, PathVersion]
    ) -> bool:
        """Apply the changes on which two scans of a model agree. Return whether nothing is left for the next poll."""
        for number, version in sorted(versions.items()):
            if previous_versions.get(number) != version:
                continue
            if not self._watched_models.get(name):
                await self._restore_approved_versions(name, versions)
            is_new = self._is_new_version(name, number, version)
            if is_new and not await executors.run_io_task(has_recent_sparse_file, version):
                await self._add_version(name, number, version)
        if removed_numbers := self._watched_models.get(name, {}).keys() - versions.keys() - previous_versions.keys():
            await self._remove_versions(name, removed_numbers)
        return (
            versions == previous_versions
            and versions.keys() == self._watched_models.get(name, {}).keys()
            and not any(self._is_new_version(name, number, version) for number, version in versions.items())
        )

    async def _revert_unload(self, name: str) -> None:
        try:
            await self._transactions.commit_change(name, lambda record: setattr(record, "unloaded", False))
        except StorageError as error:
            _logger.error("%r remains unloaded: %s", name, error)

    async def _restore_approved_versions(self, name: str, scanned_versions: dict[int, PathVersion]) -> bool:
        """Register the versions that the model's gate has approved, and return whether the model has a gate."""
        self._set_versions(name, {})
        record = await executors.run_io_task(self._catalog.store.read_record, self._catalog.get_key_prefix(name))
        if record.gate is None:
            return False
        versions = await executors.run_management_task(approvals.restore_versions, record, scanned_versions)
        self._set_versions(name, versions)
        return True

    async def _load_default_version(self, name: str) -> None:
        """Load the default version. A version that fails is staged, which makes another version the default."""
        remaining_retries = MAX_LOAD_RETRIES
        while (record := await self._registry.refresh_record(name)).default is not None:
            bundle = record.versions[record.default].bundle
            try:
                loaded = await self._registry.load_bundle(name, bundle)
            except LayerserveError as error:
                if is_transient_error(error):
                    if not remaining_retries:
                        _logger.warning("%r loads at its first request: %s", name, error)
                        return
                    remaining_retries -= 1
                    await asyncio.sleep(LOAD_RETRY_DELAY_SECONDS)
                    continue
                self._catalog.failed_bundles.add(bundle)  # it may be a backup, not the watched version's bundle
                self._mark_staged(name, record.default, self._watched_models[name][record.default], error)
                continue
            if record.default not in record.inherited_feature_names:
                await self._inherit_from_older_version(name, record, record.default, loaded.model)
            _logger.info("%r version %d is serving", name, record.default)
            if approvals.list_candidates(record, self._watched_models[name]):
                await self._commit_approvals(name)
            return

    async def _inherit_from_older_version(self, name: str, record: ModelRecord, number: int, model: Model) -> None:
        """Inherit feature names for a version that was added without metadata.json while no server was running."""
        versions = self._watched_models[name]
        for source_number in sorted((other for other in versions if other <= number), reverse=True):
            is_source = source_number in record.inherited_feature_names or await executors.run_io_task(
                versions[source_number].has_metadata_file
            )
            if not is_source:
                continue
            with contextlib.suppress(LayerserveError):  # the status of that version reports the error
                source_model = await self._transactions.load_model(name, record, source_number)
                await self._store_feature_names(
                    name, record, number, select_inherited_feature_names(model, source_model)
                )
            return

    async def _store_feature_names(
        self, name: str, record: ModelRecord, number: int, feature_names: list[str] | None
    ) -> None:
        """Store the `feature_names` that version `number` inherits, if `record` has other names for it."""

        def set_feature_names(record: ModelRecord) -> None:
            record.inherited_feature_names.pop(number, None)
            if feature_names:
                record.inherited_feature_names[number] = feature_names

        if record.inherited_feature_names.get(number) == feature_names:
            return
        unsaved_names = dict(self._catalog.unsaved_feature_names.get(name, {}))
        try:
            await self._transactions.commit_change(name, set_feature_names)
            unsaved_names.pop(number, None)
        except LayerserveError as error:
            _logger.warning("%r version %d inherits feature_names only until a restart: %s", name, number, error)
            unsaved_names[number] = feature_names
        self._catalog.unsaved_feature_names[name] = unsaved_names
        await self._registry.refresh_record(name)

    async def _has_default_version(self, name: str) -> bool:
        with contextlib.suppress(CorruptDataError):
            return name in self._watched_models and (await self._registry.get_record(name)).default is not None
        return False

    def _is_new_version(self, name: str, number: int, version: PathVersion) -> bool:
        """Return whether `version` differs from both the registered files and the last rejected files."""
        existing = self._watched_models[name].get(number)
        if existing is not None and existing.record.bundle == version.record.bundle:
            return False
        return self._rejected_bundles.get((name, number)) != version.record.bundle

    async def _add_version(self, name: str, number: int, version: PathVersion) -> None:
        async with self._transactions.get_lock(name):
            await self._registry.refresh_record(name)  # outside the `try`: a corrupt record must not reject the version
            try:
                version = await self._validate_version(name, number, version)
            except LayerserveError as error:
                if not is_transient_error(error):  # otherwise the next poll retries
                    await self._reject_version(name, number, version, error)
                return
            self._rejected_bundles.pop((name, number), None)
            self._set_versions(name, self._watched_models[name] | {number: version})
            _logger.info("%r version %d was loaded from its PATH", name, number)
            await self._commit_approvals(name)

    async def _validate_version(self, name: str, number: int, version: PathVersion) -> PathVersion:
        """Return the version to register. Raises unless it loads, and is approved or passes the gate."""
        loaded = await self._registry.model_cache.load_version(
            name, version.record.bundle, lambda: self._catalog.load_path_version(version)
        )
        record = await self._registry.refresh_record(name)
        if approved_version := await executors.run_management_task(approvals.match_approval, record, number, version):
            return approved_version
        default_model = await self._transactions.load_default_model(name, record)
        feature_names = select_inherited_feature_names(loaded.model, default_model)
        candidate = apply_inherited_feature_names(loaded.model, feature_names)
        log_signature_changes(name, number, list_signature_changes(default_model, candidate, record.settings))
        report = await self._transactions.evaluate_gate(name, record, number, candidate)
        is_rejected = report is not None and not report.passed
        # The names of a serving version must remain if its rewritten files are rejected.
        if default_model is not None and (not is_rejected or number not in record.versions):
            await self._store_feature_names(name, record, number, feature_names)
        if report and is_rejected:
            raise GateError(report)
        return version

    async def _reject_version(self, name: str, number: int, version: PathVersion, error: LayerserveError) -> None:
        """Stage `version`, unless it would replace files that are serving under the same number."""
        record = await self._registry.refresh_record(name)
        existing = self._watched_models[name].get(number)
        is_loaded = existing is not None and self._registry.model_cache.get_version(existing.record.bundle) is not None
        is_serving = number in record.get_routed_versions() or (is_loaded and not record.versions[number].staged)
        if existing is None or not is_serving:
            self._mark_staged(name, number, version, error)
            return
        _logger.error("%r version %d continues to serve its previous files: %s", name, number, error)
        self._rejected_bundles[name, number] = version.record.bundle
        self._pin_version(name, number, f"the new files were rejected, and the previous files still serve: {error}")

    def _mark_staged(self, name: str, number: int, version: PathVersion, error: LayerserveError) -> None:
        _logger.error("%r version %d receives no traffic: %s", name, number, error)
        if not isinstance(error, GateError):
            self._catalog.failed_bundles.add(version.record.bundle)
        staged_version = replace(version.replace_staged(True), error=str(error))
        self._set_versions(name, self._watched_models[name] | {number: staged_version})

    async def _remove_versions(self, name: str, removed_numbers: set[int]) -> None:
        """Unregister the versions whose files were removed, except a default that has no successor."""
        record = await self._registry.get_record(name)
        has_successor = not removed_numbers.issuperset(record.get_default_history())
        if record.default in removed_numbers and name in self._latest_scan and not has_successor:
            removed_numbers.remove(record.default)
            self._pin_version(name, record.default, "the files were removed; it serves until another version loads")
        if removed_numbers:
            versions = self._watched_models[name]
            self._set_versions(name, {number: versions[number] for number in versions if number not in removed_numbers})
            if record.default in removed_numbers:
                log_default_removal(name, record.default, (await self._registry.refresh_record(name)).default)
            await self._commit_approvals(name)

    def _pin_version(self, name: str, number: int, message: str) -> None:
        """Prevent the eviction of a version whose files no longer exist, and report `message` as its error."""
        version = self._watched_models[name][number]
        if loaded := self._registry.model_cache.get_version(version.record.bundle):
            loaded.is_pinned = True
        if version.error != message:
            self._set_versions(name, self._watched_models[name] | {number: replace(version, error=message)})

    async def _commit_approvals(self, name: str) -> None:
        """Store the approvals of a gated model. If that fails, the gate evaluates the files again at the next start."""
        record = await self._registry.refresh_record(name)
        try:
            if record.gate and record.default is not None:
                await self._transactions.commit_change(name, lambda record: None)  # any commit updates the approvals
        except LayerserveError as error:
            _logger.warning("failed to store the gate approvals of %r: %s", name, error)

    def _set_versions(self, name: str, versions: dict[int, PathVersion]) -> None:
        previous_bundles = {version.record.bundle for version in self._watched_models.get(name, {}).values()}
        self._watched_models[name] = versions
        self._catalog.failed_bundles -= previous_bundles - {version.record.bundle for version in versions.values()}
        self._registry.invalidate_records()
