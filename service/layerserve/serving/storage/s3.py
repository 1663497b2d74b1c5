"""A storage backend for S3-compatible object storage. It requires conditional writes (If-Match and If-None-Match)."""

import base64
import contextlib
import email.utils
import hashlib
import logging
import math
import random
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from layerserve.errors import StorageError, UnusableStoreError
from layerserve.serving.storage.base import ReadOnlyStoreError, translate_os_errors
from layerserve.utils.system import create_temporary_directory

_logger = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 10
_IDLE_HEARTBEAT_INTERVAL_SECONDS = 3600  # every write is billed, and a versioned bucket retains it
_MULTIPART_THRESHOLD_BYTES = 8 << 20
_MAX_UPDATE_ATTEMPTS = 40
_MAX_CONCURRENT_REQUESTS = 8
_NOT_FOUND_CODES = {"NoSuchKey", "404"}
_DENIED_CODES = {"AccessDenied", "403"}
_UNSUPPORTED_CODES = {"NotImplemented", "501", "InvalidArgument", "InvalidRequest"}
_WRITE_CONFLICT_CODES = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}


@contextlib.contextmanager
def _translate_s3_errors() -> Iterator[None]:
    """Convert boto3's errors to StorageError. Their messages contain endpoint addresses, so those are only logged."""
    with translate_os_errors():
        try:
            yield
        except (BotoCoreError, Boto3Error, ClientError) as error:
            cause = _get_error_code(error) if isinstance(error, ClientError) else type(error).__name__
            operation = getattr(error, "operation_name", "")
            if cause in _DENIED_CODES and operation in ("PutObject", "DeleteObject"):
                _logger.debug("object storage: %s", error)
                raise ReadOnlyStoreError(
                    f"the store is read-only: its object storage denies {operation} ({cause}); "
                    "changes require credentials with s3:PutObject and s3:DeleteObject"
                ) from error
            _logger.warning("object storage: %s", error)
            if cause in _DENIED_CODES:
                cause += f" for {operation}; the credentials require s3:GetObject and s3:ListBucket"
            raise StorageError(f"the store's object storage is unavailable: {cause}") from error


def _get_error_code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _add_content_md5(params: dict[str, Any], **_: Any) -> None:
    """Add the one checksum that all services verify. A bucket with Object Lock rejects a write without a checksum."""
    body = params["body"]
    digest = hashlib.md5(usedforsecurity=False)
    position = body.tell()
    while chunk := body.read(1 << 20):
        digest.update(chunk)
    body.seek(position)
    params["headers"]["Content-MD5"] = base64.b64encode(digest.digest()).decode()


class S3Backend:
    """The endpoint, region and credentials come from boto3's standard environment variables and files."""

    @_translate_s3_errors()
    def __init__(self, url: str) -> None:
        self.owner_id = secrets.token_hex(8)
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._heartbeat_key = f"work/{self.owner_id}/alive"
        config = Config(
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "max_attempts": 3},
            max_pool_connections=32,
            request_checksum_calculation="when_required",  # some services reject boto3's trailing CRC
        )
        self._client: Any = boto3.Session().client("s3", config=config)
        for operation in ("PutObject", "UploadPart"):
            self._client.meta.events.register(f"before-call.s3.{operation}", _add_content_md5)
        self._local_directory: Path | None = None
        self._exit_stack = contextlib.ExitStack()
        self._initialization_lock = threading.Lock()
        self._close_event = threading.Event()
        self._heartbeat_thread: threading.Thread | None = None
        self._heartbeat_time = -math.inf
        self._keep_heartbeat_count = 0
        self._are_updates_atomic = False

    @_translate_s3_errors()
    def read_object(self, key: str) -> bytes | None:
        content, _ = self._get_object(key)
        return content

    @_translate_s3_errors()
    def write_object(self, key: str, content: bytes) -> None:
        self._refresh_heartbeat()
        self._put_object(key, content)

    @_translate_s3_errors()
    def update_object(self, key: str, transform: Callable[[bytes | None], bytes]) -> None:
        self.check_atomic_updates()  # the check at startup may have met an outage
        for attempt in range(_MAX_UPDATE_ATTEMPTS):
            content, etag = self._get_object(key)
            new_content = transform(content)
            try:
                with _translate_s3_errors():
                    if self._try_put_object(key, new_content, etag):
                        return
            except ReadOnlyStoreError:
                raise
            except StorageError as error:  # the write may have succeeded, and only its response been lost
                with contextlib.suppress(StorageError):
                    if self.read_object(key) == new_content:
                        return
                raise StorageError(
                    f"{error}; the change may still take effect, so check GET /v1/models/NAME/versions before a retry"
                ) from error
            time.sleep(random.uniform(0, 0.02 * (attempt + 1)))
        raise StorageError(
            f"the update conflicted with other changes to this model {_MAX_UPDATE_ATTEMPTS} times; retry the request"
        )

    @_translate_s3_errors()
    def check_atomic_updates(self) -> None:
        """Check once that true conditions succeed and false ones fail. Some services ignore or reject them."""
        if self._are_updates_atomic:
            return
        self._refresh_heartbeat()
        key = f"work/{self.owner_id}/probe-{secrets.token_hex(4)}"
        try:
            self._try_put_object(key, b"probe", None)
            _, etag = self._get_object(key)
            if (
                not etag
                or self._try_put_object(key, b"probe", None)
                or self._try_put_object(key, b"probe", f'"{0:032}"')
            ):
                raise UnusableStoreError("the object storage does not enforce If-Match and If-None-Match on writes")
            if not self._try_put_object(key, b"probe", etag):
                raise UnusableStoreError("the object storage rejects a write whose If-Match has the object's ETag")
        except ClientError as error:
            if _get_error_code(error) in _UNSUPPORTED_CODES:
                raise UnusableStoreError(
                    f"the object storage rejects If-Match or If-None-Match on writes: {_get_error_code(error)}"
                ) from error
            raise
        self._are_updates_atomic = True  # the probe is removed with the work directory

    @_translate_s3_errors()
    def list_children(self, key: str) -> list[str]:
        prefix = f"{self._prefix}{key}/"
        full_keys = []
        for page in self._list_pages(prefix, Delimiter="/"):
            full_keys += [item["Prefix"] for item in page.get("CommonPrefixes", [])]
            full_keys += [item["Key"] for item in page.get("Contents", [])]
        return [full_key.removeprefix(prefix).rstrip("/") for full_key in full_keys if full_key != prefix]

    @_translate_s3_errors()
    def remove_tree(self, key: str) -> None:
        for page in self._list_pages(f"{self._prefix}{key}/"):
            items = page.get("Contents", [])
            _run_requests(self._abort_multipart_uploads, [item["Key"] for item in items if not item["Size"]])
            _run_requests(self._delete_object, [item["Key"] for item in items])
        self._delete_object(self._prefix + key)

    @_translate_s3_errors()
    def get_scratch_directory(self) -> Path:
        self._refresh_heartbeat()  # so that a read-only store rejects an upload before it is received
        return self._get_local_directory()

    @_translate_s3_errors()
    def put_directory(self, key: str, directory: Path) -> None:
        config = TransferConfig(multipart_threshold=_MULTIPART_THRESHOLD_BYTES)

        def upload_file(name: str) -> None:
            # An empty placeholder leads `remove_tree` to an interrupted upload, which MinIO lists only by its full key.
            if (directory / name).stat().st_size >= _MULTIPART_THRESHOLD_BYTES:
                self._put_object(f"{key}/{name}", b"")
            self._client.upload_file(directory / name, self._bucket, f"{self._prefix}{key}/{name}", Config=config)

        _run_requests(upload_file, [path.name for path in directory.iterdir()])

    @contextlib.contextmanager
    def open_directory(self, key: str) -> Iterator[Path]:
        prefix = f"{self._prefix}{key}/"
        with translate_os_errors():
            temporary_directory = tempfile.TemporaryDirectory(dir=self._get_local_directory())
        with temporary_directory as directory:
            with _translate_s3_errors():
                names = [name for name in self.list_children(key) if name.strip(".") and "/" not in name]
                _run_requests(
                    lambda name: self._client.download_file(self._bucket, prefix + name, Path(directory, name)), names
                )
            yield Path(directory)

    def release_reserved_space(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def keep_heartbeat(self) -> Iterator[None]:
        self._keep_heartbeat_count += 1
        try:
            yield
        finally:
            self._keep_heartbeat_count -= 1

    @_translate_s3_errors()
    def is_owner_alive(self, owner_id: str, heartbeat_timeout_seconds: float) -> bool:
        full_key = f"{self._prefix}work/{owner_id}/alive"
        try:
            response = self._client.head_object(Bucket=self._bucket, Key=full_key)
        except ClientError as error:
            if self._is_missing_object(full_key, error):
                return False
            raise
        # Both times come from the storage service, so clock skew between replicas has no effect.
        current_time = email.utils.parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
        return bool((current_time - response["LastModified"]).total_seconds() < heartbeat_timeout_seconds)

    def close(self) -> None:
        self._close_event.set()
        self._exit_stack.close()
        if self._heartbeat_thread:
            with contextlib.suppress(StorageError), _translate_s3_errors():
                self._delete_object(self._prefix + self._heartbeat_key)

    def _get_object(self, key: str) -> tuple[bytes | None, str | None]:
        """Return the content and the ETag at `key`. Both are None if there is no such object."""
        try:
            response = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
        except ClientError as error:
            if self._is_missing_object(self._prefix + key, error):
                return None, None
            raise
        return response["Body"].read(), response["ETag"]

    def _is_missing_object(self, full_key: str, error: ClientError) -> bool:
        """Return whether `error` means that `full_key` does not exist.

        S3 can report that as AccessDenied, unless the credentials may list the whole bucket.
        """
        if _get_error_code(error) not in _DENIED_CODES:
            return _get_error_code(error) in _NOT_FOUND_CODES
        response = self._client.list_objects_v2(Bucket=self._bucket, Prefix=full_key, MaxKeys=1)
        return all(item["Key"] != full_key for item in response.get("Contents", []))

    def _try_put_object(self, key: str, content: bytes, etag: str | None) -> bool:
        """Write `content` and return True if the object has `etag`. None matches a missing object."""
        try:
            self._put_object(key, content, **({"IfMatch": etag} if etag else {"IfNoneMatch": "*"}))
        except ClientError as error:
            if _get_error_code(error) in _WRITE_CONFLICT_CODES:
                return False
            raise
        return True

    def _put_object(self, key: str, content: bytes, **conditions: str) -> None:
        self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=content, **conditions)

    def _delete_object(self, full_key: str) -> None:
        self._client.delete_object(Bucket=self._bucket, Key=full_key)

    def _list_pages(self, prefix: str, **options: str) -> Any:
        return self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, **options)

    def _abort_multipart_uploads(self, full_key: str) -> None:
        """Remove the parts of the incomplete uploads to `full_key`, which are billed although they are not objects."""
        try:
            for upload in self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=full_key).get("Uploads", []):
                if upload["Key"] == full_key:
                    self._client.abort_multipart_upload(Bucket=self._bucket, Key=full_key, UploadId=upload["UploadId"])
        except ClientError as error:
            if _get_error_code(error) not in {"NoSuchUpload", *_DENIED_CODES, *_UNSUPPORTED_CODES}:
                raise
            _logger.warning("failed to abort the incomplete uploads to %s: %s", full_key, error)

    def _get_local_directory(self) -> Path:
        with self._initialization_lock:
            if self._local_directory is None:
                self._local_directory = self._exit_stack.enter_context(create_temporary_directory())
        return self._local_directory

    def _refresh_heartbeat(self, max_age_seconds: float = _HEARTBEAT_INTERVAL_SECONDS) -> None:
        """Write a heartbeat, unless the last one is within `max_age_seconds`. A process that only reads writes none."""
        if time.monotonic() - self._heartbeat_time < max_age_seconds:
            return
        self._put_object(self._heartbeat_key, self.owner_id.encode())
        self._heartbeat_time = time.monotonic()
        with self._initialization_lock:
            if self._heartbeat_thread is None:
                self._heartbeat_thread = threading.Thread(
                    target=self._run_heartbeat_loop, name="heartbeat", daemon=True
                )
                self._heartbeat_thread.start()

    def _run_heartbeat_loop(self) -> None:
        while not self._close_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with contextlib.suppress(StorageError), _translate_s3_errors():
                self._refresh_heartbeat(0 if self._keep_heartbeat_count else _IDLE_HEARTBEAT_INTERVAL_SECONDS)


def _run_requests(send_request: Callable[[str], object], names: list[str]) -> None:
    """Call `send_request` for all `names` concurrently, and raise the first error."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
        list(executor.map(send_request, names))
