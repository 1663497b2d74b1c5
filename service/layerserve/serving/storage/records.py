"""The JSON documents in the store. Later releases must read them: add fields with defaults, and never rename one."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from layerserve.errors import ConflictError, InputError, NotFoundError
from layerserve.spec import Dialect
from layerserve.utils.formatting import format_repr

STORE_FORMAT = 1
_MAX_LABEL_COUNT = 100

VersionOrigin = Literal["upload", "path", "url", "example", "fit", "train_on_batch", "edit"]
BundleId = Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,64}$")]


def _get_current_time() -> datetime:
    return datetime.now(UTC)


class StoredDocument(BaseModel):
    # During a rolling upgrade, an older replica must preserve the fields that a newer one wrote.
    model_config = ConfigDict(extra="allow", ser_json_inf_nan="constants")


class StoredFile(StoredDocument):
    name: str  # the original name
    stored_as: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    bytes: int
    crc32: int


class BundleManifest(StoredDocument):
    """The contents of a bundle: an immutable directory with a version's files or a gate's data set."""

    files: list[StoredFile]


class VersionRecord(StoredDocument):
    bundle: BundleId
    origin: VersionOrigin
    created: datetime = Field(default_factory=_get_current_time)
    bytes: int = 0
    staged: bool = False  # true until the version first becomes the default


class ModelSettings(StoredDocument):
    pixel_scaling: str | None = None
    class_labels: list[str] | None = None
    feature_names: list[str] | None = None
    interpolation: str | None = None
    exposed_outputs: list[str] | None = None


class GateObjective(StoredDocument):
    """The loss and metrics with which a gate scores every version, in the terms of one version and its framework."""

    settings: dict[str, Any]  # by the argument names of `compile`
    output_names: list[str]
    dialect: Dialect
    keras_version: str
    batch_size: int


class QualityGate(StoredDocument):
    bundle: BundleId
    rules: list[str]
    samples: int = 0
    data_format: Literal["csv", "ndjson", "json", "npy", "npz", "image", "images"]
    read_options: dict[str, Any] = {}
    evaluate_options: dict[str, Any] = {}
    objective: GateObjective | None = None  # None: the gate predates the field, and uses the default version's


class GateApproval(StoredDocument):
    """Files under a PATH that the model's quality gate has approved."""

    version: VersionRecord
    sha256: str
    spare: BundleId | None = None  # a backup of the files in the store, while they receive traffic

    def has_bundle(self, bundle: str) -> bool:
        return bundle in (self.version.bundle, self.spare)

    def get_backup_version(self) -> VersionRecord | None:
        return self.version.model_copy(update={"bundle": self.spare}) if self.spare else None


class ModelRecord(StoredDocument):
    """All mutable state of a model, so that one atomic write commits any change. Deleting the model retains it."""

    next_version: int = 1
    versions: dict[int, VersionRecord] = {}
    default: int | None = None
    # The earlier defaults that were not rolled back, oldest first. None: the record predates the field.
    previous_defaults: list[int] | None = None
    excluded_versions: list[int] = []  # of a watched model: rolled back, or rejected by a gate that was then removed
    labels: dict[str, int] = {}
    settings: ModelSettings = ModelSettings()
    inherited_feature_names: dict[int, list[str]] = {}  # by version number, for a version whose files have none
    gate: QualityGate | None = None
    admitted: dict[int, GateApproval] = {}  # by version number, for a watched model that has a gate
    unloaded: bool = False
    commits: list[str] = []  # the ids of the latest commits

    def check_exists(self, name: str) -> None:
        if not self.versions:
            raise NotFoundError(f"no model is named {format_repr(name)}; GET /v1/models lists the models")

    def select_version(self, name: str, version: int | None = None, label: str | None = None) -> int:
        """Return the version number that `label` or `version` selects, or the default if both are None.

        Raises InputError for an unknown label, and NotFoundError for an unknown model or version.
        """
        self.check_exists(name)
        if label is not None:
            if label not in self.labels:
                raise InputError(
                    f"model {name!r} has no label {format_repr(label)}; its labels are {sorted(self.labels)}"
                )
            version = self.labels[label]
        elif version is None:
            if self.default is None:
                raise NotFoundError(
                    f"model {name!r} has no default version; promote one of {self._list_newest_versions()}"
                )
            version = self.default
        if version not in self.versions:
            raise NotFoundError(
                f"model {name!r} has no version {version}; its newest are {self._list_newest_versions()}"
            )
        return version

    def select_bundle(self, name: str, label: str | None = None) -> str:
        """Return the bundle of the version with `label`, or of the default. Raises as `select_version` does."""
        return self.versions[self.select_version(name, label=label)].bundle

    def get_default_history(self) -> list[int]:
        """Return the previous defaults that were not rolled back, oldest first, and then the default."""
        if self.default is None:
            return []
        previous_defaults = self.previous_defaults
        if previous_defaults is None:
            previous_defaults = sorted(number for number in self.versions if number < self.default)
        served_numbers = {number for number, version in self.versions.items() if not version.staged} - {self.default}
        return [*(number for number in previous_defaults if number in served_numbers), self.default]

    def set_default_history(self, history: list[int]) -> None:
        """Make the last version of `history` the default. If it is empty, the model has no default."""
        self.default = history[-1] if history else None
        self.previous_defaults = history[:-1]

    def set_default(self, number: int) -> None:
        """Make version `number` the default. If it has served before, the versions that replaced it are rolled back."""
        history = self.get_default_history()
        version = self.versions[number]
        if number in history:
            history = history[: history.index(number)]
        elif version.staged:
            self.versions[number] = version.model_copy(update={"staged": False})
        elif history and number < history[-1]:
            history = [previous for previous in history if previous < number]
        self.set_default_history([*history, number])

    def set_label(self, name: str, label: str, number: int) -> None:
        """Point `label` at version `number`. Raises ConflictError if model `name` then has too many labels."""
        self.labels[label] = number
        if len(self.labels) > _MAX_LABEL_COUNT:
            raise ConflictError(f"model {name!r} has the maximum of {_MAX_LABEL_COUNT} labels; remove one first")

    def is_excluded(self, number: int) -> bool:
        """Return whether watched version `number` can become the default only by a promotion."""
        if number >= self.next_version:
            return False
        if self.previous_defaults is None and self.default is not None:
            return number > self.default
        return number in self.excluded_versions

    def get_numbers_by_bundle(self) -> dict[str, int]:
        return {version.bundle: number for number, version in self.versions.items()}

    def get_bundles(self) -> set[str]:
        """Return all bundles that the record references: versions, backups and the gate's data set."""
        bundles = {version.bundle for version in self.versions.values()}
        bundles.update(approval.spare for approval in self.admitted.values() if approval.spare)
        if self.gate:
            bundles.add(self.gate.bundle)
        return bundles

    def get_routed_versions(self) -> set[int]:
        """Return the numbers of the default version and the labeled versions."""
        return {number for number in (self.default, *self.labels.values()) if number is not None}

    def _list_newest_versions(self) -> list[int]:
        return sorted(self.versions)[-10:]


class MetricResults(StoredDocument):
    version: int | None = Field(description="Null for an upload that has not been stored")
    results: dict[str, float | list[float]]
    error: str | None = Field(default=None, description="The reason that evaluation failed")


class GateReport(StoredDocument):
    """The quality gate's results for a candidate version and for the version that was serving."""

    passed: bool
    failures: list[str]
    candidate: MetricResults
    serving: MetricResults | None


class JobProgress(StoredDocument):
    epoch: int | None = Field(default=None, description="The current epoch, from 1")
    epochs: int | None = None
    batch: int | None = Field(default=None, description="Batches completed in the current epoch")
    batches: int | None = None
    bytes: int | None = Field(default=None, description="Bytes downloaded")
    total_bytes: int | None = None


class Job(StoredDocument):
    """A fit or a load that runs in the background."""

    id: str
    kind: Literal["fit", "load"]
    model: str
    state: Literal["running", "succeeded", "failed", "stopped"] = "running"
    created: datetime = Field(default_factory=_get_current_time)
    progress: JobProgress = JobProgress()
    history: dict[str, list[float | list[float]]] = Field(default={}, description="Each metric's value per epoch")
    version: int | None = Field(default=None, description="The version that the job created")
    promoted: bool = False
    signature_changes: list[str] = Field(default=[], description="How the version differs from the previous default")
    gate: GateReport | None = None
    error: str | None = Field(default=None, description="The reason that the job failed or stopped")
