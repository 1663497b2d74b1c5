"""One view of the models from all sources: the watched PATHs, the bundled example and the store."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from layerserve import examples
from layerserve.errors import FilesChangedError
from layerserve.formats import find_model_files
from layerserve.formats.snapshot import is_snapshot, read_snapshot
from layerserve.model import Model
from layerserve.serving.processes.isolated_reader import IsolatedReader
from layerserve.serving.repository.weight_checks import check_finite_weights
from layerserve.serving.settings import Settings
from layerserve.serving.sources.discovery import PathVersion
from layerserve.serving.storage.names import EXAMPLE_MODEL_NAME, is_model_name
from layerserve.serving.storage.records import ModelRecord, VersionRecord
from layerserve.serving.storage.store import ModelStore, build_key_prefix
from layerserve.spec import ModelSpec
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.working_memory import create_allocation_error, keep_working_bytes, require_working_bytes

EXAMPLE_BUNDLE = "example"


class ModelCatalog:
    """Reads records and loads models. All methods block, except `is_read_only` and `get_key_prefix`."""

    def __init__(self, settings: Settings, store: ModelStore, thread_count: int) -> None:
        self.store = store
        self.reader = IsolatedReader(settings)
        # The watcher replaces a model's dict of versions and never modifies it, so other threads can read it.
        self.watched_models: dict[str, dict[int, PathVersion]] = {}
        self.failed_bundles: set[str] = set()  # the bundles of watched versions that failed to load
        # The inherited feature names of watched versions that a read-only store rejected, by model name and version.
        self.unsaved_feature_names: dict[str, dict[int, list[str] | None]] = {}
        self._settings = settings
        self._thread_count = thread_count

    def is_read_only(self, name: str) -> bool:
        return name in self.watched_models

    def get_key_prefix(self, name: str) -> str:
        return build_key_prefix(name, read_only=self.is_read_only(name))

    def list_candidate_names(self) -> list[str]:
        """Return the names of all models, and of some that have no versions."""
        example_names = [] if self._settings.example_version is None else [EXAMPLE_MODEL_NAME]
        return sorted({*self.store.list_model_directories(), *list(self.watched_models), *example_names})

    def read_record(self, name: str) -> ModelRecord:
        """Return the record of model `name` with the versions from all sources. An unknown model has no versions."""
        record = self.store.read_record(self.get_key_prefix(name)) if is_model_name(name) else ModelRecord()
        return self.merge_external_versions(name, record)

    def merge_external_versions(self, name: str, record: ModelRecord) -> ModelRecord:
        """Return the stored `record` with the versions whose files are under a PATH or in the package."""
        if (watched_versions := self.watched_models.get(name)) is not None:
            versions = {
                number: self._resolve_version_record(record, number, version)
                for number, version in watched_versions.items()
            }
            merged_record = record.model_copy(update={"versions": versions})
            if unsaved_names := self.unsaved_feature_names.get(name):
                inherited_names = (record.inherited_feature_names | unsaved_names).items()
                merged_record.inherited_feature_names = {number: names for number, names in inherited_names if names}
            merged_record.set_default_history(_merge_default_history(record, versions))
            return merged_record
        if name == EXAMPLE_MODEL_NAME and not record.versions and record.next_version == self._settings.example_version:
            example = PathVersion.scan_path(examples.DIGITS_MODEL, name, 1).record
            example.bundle = EXAMPLE_BUNDLE
            example.origin = "example"
            return record.model_copy(
                update={"versions": {record.next_version: example}, "default": record.next_version}
            )
        return record

    def load_model(self, name: str, bundle: str) -> Model:
        for number, version in self.watched_models.get(name, {}).items():
            if version.record.bundle == bundle:
                model = self._load_watched_model(name, number, version)
                break
        else:
            model = self._load_stored_model(name, bundle)
        self.failed_bundles.discard(bundle)
        return model

    def load_path_version(self, version: PathVersion) -> Model:
        with version.open_files() as files:
            spec = self.reader.read_model(files)
        model = self.build_model(spec)
        check_finite_weights(model.spec.network)
        return model

    def build_model(self, spec: ModelSpec, *, strict: bool = True, initialize: bool = False, seed: int = 0) -> Model:
        """Return a warmed-up model of `spec` with the server's thread count and limits."""
        try:
            model = Model(
                spec,
                threads=self._thread_count,
                strict=strict,
                initialize=initialize,
                seed=seed,
                max_bytes=self._settings.max_model_bytes,
                max_workspace=self._settings.max_workspace_bytes,
            )
            # The weights replace the load's reservation. The engine counts what it derives from them.
            memory_budget.track_object(model.compiled, model.compiled.weight_bytes)
            keep_working_bytes(0)
            model.warm()
        except MemoryError:
            raise create_allocation_error("this model") from None
        return model

    def _resolve_version_record(self, record: ModelRecord, number: int, version: PathVersion) -> VersionRecord:
        """Return the record of a watched version: staged if it failed to load, or if the gate has not approved it."""
        version_record = version.record
        approval = record.admitted.get(number)
        if approval and version_record.staged:
            if approval.has_bundle(version_record.bundle):  # another worker may have approved it
                version_record = version_record.model_copy(update={"staged": approval.version.staged})
            elif backup_record := approval.get_backup_version():
                version_record = backup_record
        is_staged = (version_record.staged and record.gate is not None) or version_record.bundle in self.failed_bundles
        return version_record.model_copy(update={"staged": is_staged})

    def _load_watched_model(self, name: str, number: int, version: PathVersion) -> Model:
        try:
            return self.load_path_version(version)
        except FilesChangedError:
            approval = self.store.read_record(self.get_key_prefix(name)).admitted.get(number)
            if approval is None or approval.spare is None:
                raise
            return self._load_stored_model(name, approval.spare)

    def _load_stored_model(self, name: str, bundle: str) -> Model:
        with self._open_bundle(name, bundle) as files:
            # A watched model's bundle is a backup of arbitrary files, so it is never trusted as a snapshot.
            is_trusted_snapshot = is_snapshot(files) and not self.is_read_only(name)
            if is_trusted_snapshot:
                require_working_bytes(sum(path.stat().st_size for path in files.values()), "reading the model")
            spec = read_snapshot(files) if is_trusted_snapshot else self.reader.read_model(files, is_stored=True)
        return self.build_model(spec)

    @contextlib.contextmanager
    def _open_bundle(self, name: str, bundle: str) -> Iterator[dict[str, Path]]:
        if bundle == EXAMPLE_BUNDLE:
            yield find_model_files(examples.DIGITS_MODEL)
        else:
            with self.store.open_bundle(self.get_key_prefix(name), bundle) as files:
                yield files


def _merge_default_history(record: ModelRecord, watched_versions: dict[int, VersionRecord]) -> list[int]:
    """Return the default history of a watched model with the stored `record`.

    The stored order applies. Versions that are newer than the record follow it, and other versions precede it.
    """
    stored_ranks = {number: rank for rank, number in enumerate([*(record.previous_defaults or ()), record.default])}

    def get_rank(number: int) -> tuple[int, int]:
        return len(stored_ranks) if number >= record.next_version else stored_ranks.get(number, -1), number

    numbers = [number for number, version in watched_versions.items() if not version.staged]
    return sorted((number for number in numbers if not record.is_excluded(number)), key=get_rank)
