"""Changes to an existing model: its default version, labels, settings and gate, unloading, and deletion."""

import logging
from typing import NamedTuple

from layerserve.errors import ConflictError, CorruptDataError, DiskFullError, GateError, InputError, NotFoundError
from layerserve.serving.processes import executors
from layerserve.serving.repository import gate_scoring, quality_gate
from layerserve.serving.repository.registry import ModelRegistry
from layerserve.serving.repository.signature_changes import list_signature_changes, log_signature_changes
from layerserve.serving.repository.transactions import TransactionManager, check_gate_unchanged
from layerserve.serving.repository.weight_checks import check_finite_weights
from layerserve.serving.storage.names import check_label
from layerserve.serving.storage.records import GateReport, MetricResults, ModelRecord, ModelSettings, QualityGate
from layerserve.serving.storage.staging import StagingDirectory
from layerserve.serving.storage.store import RecordChange
from layerserve.utils.formatting import format_repr

_logger = logging.getLogger(__name__)


class RoutingResult(NamedTuple):
    gate: GateReport | None  # None if the gate did not run
    signature_changes: list[str]


class DeleteResult(NamedTuple):
    deleted_numbers: list[int]
    previous_default: int | None
    default: int | None


class ModelAdmin:
    def __init__(self, registry: ModelRegistry, transactions: TransactionManager) -> None:
        self._registry = registry
        self._catalog = registry.catalog
        self._transactions = transactions

    async def promote_version(self, name: str, version: int, *, force: bool) -> RoutingResult:
        """Make `version` the default. `force` skips the gate."""
        result = await self._route_traffic(name, version, lambda record: record.set_default(version), force)
        _logger.info("%r version %d is serving", name, version)
        return result

    async def set_label(self, name: str, label: str, version: int, *, force: bool) -> RoutingResult:
        """Point `label` at `version`. `force` skips the gate."""
        check_label(label)
        return await self._route_traffic(name, version, lambda record: record.set_label(name, label, version), force)

    async def remove_label(self, name: str, label: str) -> None:
        def delete_label(record: ModelRecord) -> None:
            if record.labels.pop(label, None) is None:
                raise NotFoundError(f"model {name!r} has no label {format_repr(label)}")

        await self._update_record(name, delete_label)

    async def set_settings(self, name: str, settings: ModelSettings) -> None:
        await self._update_record(name, lambda record: setattr(record, "settings", settings))

    async def set_gate(self, name: str, staging: StagingDirectory, gate: QualityGate) -> GateReport:
        """Store `gate` with the data set in `staging`, and return its report for the default version.

        The evaluation precedes the commit, so an unknown metric or column is rejected immediately.
        """
        rules = [quality_gate.GateRule.parse_text(rule) for rule in gate.rules]
        loaded = await self._registry.resolve_version(name)
        data_path = staging.get_files()[quality_gate.DATA_FILE]
        model = loaded.model_with_settings
        gate.objective = gate_scoring.create_objective(model, gate)
        evaluation = await executors.run_management_task(
            gate_scoring.evaluate_model, model, gate, gate.objective, data_path
        )
        for rule in rules:
            if not isinstance(evaluation.get(rule.metric), float):
                raise InputError(f"rule: expected one of the metrics {list(evaluation)}, got {rule.metric!r}")
        gate.samples = evaluation.samples
        async with self._transactions.get_lock(name), self._transactions.store_bundle(name, staging):
            await self._update_record(name, lambda record: setattr(record, "gate", gate))
        return quality_gate.build_report(gate, MetricResults(version=loaded.version, results=dict(evaluation)), None)

    async def remove_gate(self, name: str) -> None:
        await self._update_record(name, lambda record: setattr(record, "gate", None))

    async def unload_model(self, name: str) -> None:
        await self._update_record(name, lambda record: setattr(record, "unloaded", True))

    async def reload_model(self, name: str) -> None:
        if (await self._registry.get_existing_record(name)).unloaded:
            await self._update_record(name, lambda record: setattr(record, "unloaded", False))
        await self._registry.resolve_version(name)

    async def delete_versions(self, name: str, version: int | None) -> DeleteResult:
        """Delete `version`, or the entire model if it is None. The previous default replaces a deleted default."""
        result = DeleteResult([], None, None)

        def remove_versions(record: ModelRecord) -> None:
            nonlocal result
            previous_default = record.default
            history = record.get_default_history()
            deleted_numbers = sorted(record.versions) if version is None else [record.select_version(name, version)]
            record.versions = {
                number: version_record
                for number, version_record in record.versions.items()
                if number not in deleted_numbers
            }
            record.labels = {label: number for label, number in record.labels.items() if number not in deleted_numbers}
            for number in deleted_numbers:
                record.inherited_feature_names.pop(number, None)
            record.set_default_history([number for number in history if number not in deleted_numbers])
            result = DeleteResult(deleted_numbers, previous_default, record.default)
            if not record.versions:
                record.settings = ModelSettings()
                record.gate = None
                record.unloaded = False

        async def commit_deletion() -> None:
            try:
                if self._catalog.is_read_only(name):
                    await self._registry.refresh_record(name)  # raises for a corrupt record, which can be deleted
                    raise ConflictError(
                        f"model {name!r} is served from a PATH and is read-only; remove its files instead"
                    )
                await self._update_record(name, remove_versions)
            except CorruptDataError:
                if version is not None:
                    raise
                key_prefix = self._catalog.get_key_prefix(name)
                await executors.run_io_task(self._catalog.store.reset_corrupt_record, key_prefix)
                self._registry.change_token.signal_change()

        try:
            await commit_deletion()
        except DiskFullError:
            with self._catalog.store.backend.release_reserved_space():
                await commit_deletion()
        _logger.info("%r: deleted versions %s", name, result.deleted_numbers)
        if version is not None and version == result.previous_default:
            log_default_removal(name, version, result.default)
        return result

    async def _route_traffic(self, name: str, version: int, change: RecordChange, force: bool) -> RoutingResult:
        """Load `version` in all workers, and commit the `change` that routes traffic to it.

        Raises GateError if it fails the gate. Only staged versions are evaluated, so the gate never blocks a rollback.
        """
        async with self._transactions.get_lock(name):
            evaluated_record = await self._registry.get_existing_record(name)
            version_record = evaluated_record.versions[evaluated_record.select_version(name, version)]
            default_model = await self._transactions.load_default_model(name, evaluated_record)
            model = await self._transactions.load_model(name, evaluated_record, version)
            needs_gate = version_record.staged and not force
            report = None
            if needs_gate:
                await executors.run_management_task(check_finite_weights, model.spec.network)
                report = await self._transactions.evaluate_gate(name, evaluated_record, version, model)
            if report and not report.passed:
                raise GateError(report)
            await self._transactions.preload_in_peers(name, version_record.bundle)

            def apply_change(record: ModelRecord) -> None:
                record.select_version(name, version)  # raises if the version was deleted
                if needs_gate:
                    check_gate_unchanged(name, evaluated_record, record)
                change(record)

            await self._transactions.commit_change(name, apply_change)
        signature_changes = list_signature_changes(default_model, model, evaluated_record.settings)
        log_signature_changes(name, version, signature_changes)
        return RoutingResult(report, signature_changes)

    async def _update_record(self, name: str, change: RecordChange) -> None:
        """Commit `change`. Raises NotFoundError if the model has no versions."""

        def apply_change(record: ModelRecord) -> None:
            record.check_exists(name)
            change(record)

        await self._registry.get_existing_record(name)
        await self._transactions.commit_change(name, apply_change)


def log_default_removal(name: str, removed_number: int, default: int | None) -> None:
    """Log that `default` replaces the removed default version of model `name`."""
    if default is None:
        _logger.warning("%r has no default version: version %d was removed", name, removed_number)
    else:
        _logger.warning("%r: traffic moved from the removed version %d to version %d", name, removed_number, default)
