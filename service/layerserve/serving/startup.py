"""The checks and decisions that run once, before a server's workers start."""

import contextlib
import secrets
import sys
from collections.abc import Iterator
from dataclasses import replace

from layerserve.errors import ModelError, StorageError, UnusableStoreError
from layerserve.health_check import write_address
from layerserve.serving.processes.ipc import CHANGE_TOKEN_BYTES, CHANGE_TOKEN_FILE
from layerserve.serving.settings import Settings
from layerserve.serving.sources.discovery import check_paths
from layerserve.serving.storage.names import EXAMPLE_MODEL_NAME
from layerserve.serving.storage.store import FORMAT_FILE, ModelStore, build_key_prefix, open_backend
from layerserve.utils.system import create_temporary_directory

STARTUP_ERROR_FILE = "startup-error"  # in the run directory


@contextlib.contextmanager
def prepare_server(settings: Settings) -> Iterator[Settings]:
    """Check the PATHs and the store, create the run directory, and yield the settings for the workers.

    On exit, raises ModelError if a worker reported a startup error.
    """
    check_paths(settings.paths)
    with contextlib.closing(ModelStore(open_backend(settings.store))) as store:
        _check_store(store)
        settings = replace(settings, example_version=_choose_example_version(settings, store))
    if settings.api_key is None and not settings.is_loopback:
        settings = replace(settings, api_key=secrets.token_urlsafe(32))
        print(
            f"Management key: {settings.api_key}\n"
            "Send it as 'Authorization: Bearer KEY' to load, delete or fit. Set LAYERSERVE_API_KEY to choose your own.",
            file=sys.stderr,
            flush=True,
        )
    with create_temporary_directory(for_sockets=True) as run_directory:
        (run_directory / CHANGE_TOKEN_FILE).write_bytes(bytes(CHANGE_TOKEN_BYTES))
        write_address(run_directory, settings.host, settings.port)
        yield replace(settings, run_directory=run_directory)
        error_path = run_directory / STARTUP_ERROR_FILE
        if error_path.exists():
            raise ModelError(error_path.read_text())


def _check_store(store: ModelStore) -> None:
    """Raise StorageError if `store` is unreadable or unsafe to use, and print a warning if it is read-only."""
    try:
        store.check_format()
        store.backend.check_atomic_updates()
    except UnusableStoreError:
        raise
    except StorageError as error:
        store.backend.read_object(FORMAT_FILE)  # raises if reads fail too, in which case nothing can be served safely
        print(f"Uploads and other changes will fail while {error}", file=sys.stderr)


def _choose_example_version(settings: Settings, store: ModelStore) -> int | None:
    """Return the version number for the example model, or None if it is not served.

    A server with no PATH adds the example to an empty store, once. Deleting it uses up its version number.
    """
    if settings.paths:
        return None
    number = store.read_example_version()
    if number is None and not store.has_models():
        number = store.read_record(build_key_prefix(EXAMPLE_MODEL_NAME)).next_version
        with contextlib.suppress(StorageError):  # a read-only store remains empty
            store.write_example_version(number)
    return number
