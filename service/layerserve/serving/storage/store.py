"""The durable store: the source of truth for versions, labels and jobs. docs/store.md shows its layout.

One atomic write of a model's record commits a change. Bundles are added before that write and removed after it. In both
cases a pending record lists them first, so garbage collection can identify what a killed process left behind.
"""

import contextlib
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs
from pydantic import ValidationError

from layerserve.errors import CorruptDataError, StorageError, UnusableStoreError
from layerserve.serving.storage.base import StorageBackend, translate_os_errors
from layerserve.serving.storage.filesystem import FilesystemBackend
from layerserve.serving.storage.names import decode_model_name, encode_model_name, is_model_name
from layerserve.serving.storage.records import STORE_FORMAT, BundleManifest, ModelRecord
from layerserve.serving.storage.staging import MANIFEST_FILE, StagingDirectory, is_file_intact

_logger = logging.getLogger(__name__)

FORMAT_FILE = "store.json"
_RECORD_FILE = "record.json"
_CHANGE_TOKEN_FILE = "changed"
_NEXT_VERSION_FILE = "next-version"  # `next_version` at the model's last deletion, to recover from a corrupt record
_EXAMPLE_VERSION_FILE = "example-version"  # exists if the store has served the example model
_PENDING_PREFIX = "pending-"

# A partitioned replica can still commit its upload, so its files are removed only long after its last heartbeat.
_HEARTBEAT_TIMEOUT_SECONDS = 24 * 3600
_MAX_RETAINED_COMMIT_IDS = 32
_MAX_CHANGE_TOKEN_LINES = 64
_OWNER_ID_PATTERN = re.compile(r"[0-9a-f]{16}")

RecordChange = Callable[[ModelRecord], None]  # modifies the record in place


def open_backend(location: str | None) -> StorageBackend:
    """Return the backend for `location`: a directory, an s3:// URL, or None for the user's data directory."""
    if location is None:
        return FilesystemBackend(platformdirs.user_data_path("layerserve") / "store")
    if "://" not in location:
        return FilesystemBackend(Path(location).expanduser().absolute())
    if not location.startswith("s3://"):
        raise StorageError(f"store: expected a directory or s3://bucket/prefix, got {location!r}")
    try:
        from layerserve.serving.storage.s3 import S3Backend
    except ImportError as error:
        raise StorageError("a store in S3 requires the s3 extra, which is boto3: pip install boto3") from error
    return S3Backend(location)


def build_key_prefix(name: str, *, read_only: bool = False) -> str:
    """Return the key prefix of model `name`. A watched model's differs from that of the stored model it shadows."""
    return f"{'paths' if read_only else 'models'}/{encode_model_name(name)}"


def list_changed_models(previous_token: bytes | None, token: bytes | None) -> set[str] | None:
    """Return the names of the models that were committed between two change tokens, or None if any may have been."""
    if token == previous_token:
        return set()
    if not previous_token or not token:
        return None
    _, separator, new_lines = token.partition(previous_token.splitlines()[-1] + b"\n")
    if not separator:  # it is too old, or a release that writes only the commit id replaced the token
        return None
    return {decode_model_name(line.rpartition("/")[2]) for line in new_lines.decode(errors="replace").splitlines()}


class ModelStore:
    """Model records and bundles on a storage backend. All methods block."""

    def __init__(self, backend: StorageBackend) -> None:
        self.backend = backend

    def check_format(self) -> None:
        """Raise UnusableStoreError if the store has another format. Write the format file of a new store."""
        content = self.backend.read_object(FORMAT_FILE)
        if content is None:
            self.backend.write_object(FORMAT_FILE, json.dumps({"format": STORE_FORMAT}).encode())
            return
        try:
            stored_format = json.loads(content)["format"]
        except (ValueError, KeyError, TypeError):
            stored_format = "unreadable"
        if stored_format != STORE_FORMAT:
            raise UnusableStoreError(
                f"{FORMAT_FILE} gives the store's format as {stored_format}; this release reads format {STORE_FORMAT}"
            )

    def list_model_directories(self) -> list[str]:
        """Return the names of the stored models, including deleted ones."""
        return list(filter(is_model_name, map(decode_model_name, self.backend.list_children("models"))))

    def has_models(self) -> bool:
        """Return whether any stored model has versions, or a corrupt record."""
        try:
            return any(self.read_record(build_key_prefix(name)).versions for name in self.list_model_directories())
        except CorruptDataError:
            return True

    def read_record(self, key_prefix: str) -> ModelRecord:
        """Return the record at `key_prefix`, or an empty record if there is none."""
        return _parse_record(key_prefix, self.backend.read_object(f"{key_prefix}/{_RECORD_FILE}"))

    def read_change_token(self) -> bytes | None:
        """Return a value that every commit changes, so that replicas need to poll only one object.

        It has a line with the id and the key prefix of each recent commit: see `list_changed_models`.
        """
        return self.backend.read_object(_CHANGE_TOKEN_FILE)

    def read_example_version(self) -> int | None:
        """Return the version number under which the store has served the example model, or None if it never has."""
        return self._read_number(_EXAMPLE_VERSION_FILE)

    def write_example_version(self, number: int) -> None:
        self.backend.write_object(_EXAMPLE_VERSION_FILE, str(number).encode())

    def commit_change(self, key_prefix: str, change: RecordChange) -> ModelRecord:
        """Apply `change` atomically, remove the bundles that are no longer referenced, and return the new record.

        `change` is called again after a write conflict, and can raise to abort the commit.
        """
        record = ModelRecord()
        commit_id = secrets.token_hex(6)
        pending_key = None

        def apply_change(content: bytes | None) -> bytes:
            nonlocal record, pending_key
            record = _parse_record(key_prefix, content)
            # A successful write whose response was lost is retried like a conflict, and must not be applied twice.
            if commit_id not in record.commits:
                previous_bundles = record.get_bundles()
                previous_numbers = set(record.versions)
                change(record)
                if previous_numbers - record.versions.keys():
                    self._write_next_version(key_prefix, record.next_version)
                record.commits = [*record.commits, commit_id][-_MAX_RETAINED_COMMIT_IDS:]
                if released_bundles := previous_bundles - record.get_bundles():
                    pending_key = self._write_pending_record(key_prefix, released_bundles, commit_id)
            return _serialize_record(record)

        try:
            self.backend.update_object(f"{key_prefix}/{_RECORD_FILE}", apply_change)
            self._update_change_token(key_prefix, commit_id)
        finally:
            if pending_key:
                self.remove_orphan_bundles(pending_key)
        return record

    def reset_corrupt_record(self, key_prefix: str) -> None:
        """Replace a corrupt record with an empty one that reuses no version number, and remove its bundles."""
        pending_key = None

        def build_empty_record(content: bytes | None) -> bytes:
            nonlocal pending_key
            with contextlib.suppress(CorruptDataError):  # a concurrent call may have reset it already
                return _serialize_record(_parse_record(key_prefix, content))
            bundles = set(self.backend.list_children(key_prefix)) - {_RECORD_FILE, _NEXT_VERSION_FILE}
            pending_key = self._write_pending_record(key_prefix, bundles, secrets.token_hex(6))
            # Each version that was created since the last deletion still has its bundle.
            next_version = self._read_next_version(key_prefix) + len(bundles)
            self._write_next_version(key_prefix, next_version)
            return _serialize_record(ModelRecord(next_version=next_version))

        try:
            self.backend.update_object(f"{key_prefix}/{_RECORD_FILE}", build_empty_record)
            self._update_change_token(key_prefix, secrets.token_hex(6))
        finally:
            if pending_key:
                self.remove_orphan_bundles(pending_key)

    def create_staging_directory(self, max_bytes: int) -> StagingDirectory:
        return StagingDirectory(self.backend.get_scratch_directory(), max_bytes)

    def put_bundle(self, key_prefix: str, staging: StagingDirectory) -> str:
        """Store `staging` as a bundle, and return the key of its pending record.

        Pass the key to `remove_orphan_bundles` after the commit, whether or not the commit succeeds.
        """
        staging.write_manifest()
        pending_key = self._write_pending_record(key_prefix, {staging.id}, staging.id)
        try:
            self.backend.put_directory(f"{key_prefix}/{staging.id}", staging.path)
        except StorageError:
            self.remove_orphan_bundles(pending_key)
            raise
        return pending_key

    @contextlib.contextmanager
    def open_bundle(self, key_prefix: str, bundle: str) -> Iterator[dict[str, Path]]:
        """Yield the files of `bundle` by their original names. Raises CorruptDataError if a checksum differs."""
        with self.backend.open_directory(f"{key_prefix}/{bundle}") as directory:
            try:
                manifest = BundleManifest.model_validate_json((directory / MANIFEST_FILE).read_bytes())
            except (FileNotFoundError, ValidationError):
                raise CorruptDataError("the stored files are corrupt: the manifest is missing or invalid") from None
            with translate_os_errors():
                for file in manifest.files:
                    if not is_file_intact(directory / file.stored_as, file):
                        raise CorruptDataError(
                            f"the stored files are corrupt: {file.name!r} is missing or does not match its checksum"
                        )
            yield {file.name: directory / file.stored_as for file in manifest.files}

    def remove_orphan_bundles(self, pending_key: str) -> bool:
        """Remove a pending record, and those of its bundles that the model's record does not reference.

        Returns False on failure, and leaves the pending record for `collect_garbage`.
        """
        try:
            if content := self.backend.read_object(pending_key):
                pending_record = json.loads(content)
                key_prefix = pending_record["place"]
                for bundle in set(pending_record["bundles"]) - self.read_record(key_prefix).get_bundles():
                    self.backend.remove_tree(f"{key_prefix}/{bundle}")
                self.backend.remove_tree(pending_key)
        except (StorageError, ValueError) as error:
            _logger.warning("failed to remove the orphan bundles of %s: %s", pending_key, error)
            return False
        return True

    def collect_garbage(self) -> None:
        """Remove the orphan bundles and the work directories of terminated processes."""
        for owner_id in filter(_OWNER_ID_PATTERN.fullmatch, self.backend.list_children("work")):
            if not self.backend.is_owner_alive(owner_id, _HEARTBEAT_TIMEOUT_SECONDS):
                results = [self.remove_orphan_bundles(key) for key in self._list_pending_keys(owner_id)]
                if all(results):
                    self.backend.remove_tree(f"work/{owner_id}")

    def close(self) -> None:
        self.backend.close()
        with contextlib.suppress(StorageError):
            if not self._list_pending_keys(self.backend.owner_id):
                self.backend.remove_tree(f"work/{self.backend.owner_id}")

    def _update_change_token(self, key_prefix: str, commit_id: str) -> None:
        def append_line(token: bytes | None) -> bytes:
            lines = [*(token or b"").splitlines(), f"{commit_id} {key_prefix}".encode()]
            return b"\n".join(lines[-_MAX_CHANGE_TOKEN_LINES:])

        with contextlib.suppress(StorageError):  # replicas also reread their records periodically
            self.backend.update_object(_CHANGE_TOKEN_FILE, append_line)

    def _write_pending_record(self, key_prefix: str, bundles: set[str], pending_id: str) -> str:
        """Record that `bundles` may become orphans, and return the key of the pending record."""
        key = f"work/{self.backend.owner_id}/{_PENDING_PREFIX}{pending_id}"
        self.backend.write_object(key, json.dumps({"place": key_prefix, "bundles": sorted(bundles)}).encode())
        return key

    def _list_pending_keys(self, owner_id: str) -> list[str]:
        names = self.backend.list_children(f"work/{owner_id}")
        return [f"work/{owner_id}/{name}" for name in names if name.startswith(_PENDING_PREFIX)]

    def _read_next_version(self, key_prefix: str) -> int:
        return self._read_number(f"{key_prefix}/{_NEXT_VERSION_FILE}") or 1

    def _read_number(self, key: str) -> int | None:
        content = self.backend.read_object(key)
        return int(content) if content and re.fullmatch(rb"\d{1,18}", content) else None

    def _write_next_version(self, key_prefix: str, next_version: int) -> None:
        self.backend.write_object(f"{key_prefix}/{_NEXT_VERSION_FILE}", str(next_version).encode())


def _serialize_record(record: ModelRecord) -> bytes:
    return record.model_dump_json(indent=1).encode()


def _parse_record(key_prefix: str, content: bytes | None) -> ModelRecord:
    try:
        return ModelRecord() if content is None else ModelRecord.model_validate_json(content)
    except ValidationError:
        _, _, directory_name = key_prefix.partition("/")
        raise CorruptDataError(
            f"the stored record of model {decode_model_name(directory_name)!r} is corrupt; "
            "restore it from a backup, or delete the model"
        ) from None
