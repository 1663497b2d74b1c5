"""Loading of the stored models' default versions, before a worker reports that it is ready."""

import asyncio
import contextlib
import logging

from layerserve.errors import LayerserveError, OverloadedError, StorageError
from layerserve.serving.repository.registry import ModelRegistry, run_for_each_model

_logger = logging.getLogger(__name__)

LOAD_RETRY_DELAY_SECONDS = 2
MAX_LOAD_RETRIES = 2
_MEMORY_BYTES_PER_FILE_BYTE = 2  # the weights, and their packed copy
_MAX_CONCURRENT_LOAD_BYTES = 16 << 20  # larger models load one at a time, because a load needs several copies


async def preload_stored_models(registry: ModelRegistry) -> None:
    """Load the default versions that fit in the memory budget together. The others load at their first request.

    A model that cannot be loaded is logged and skipped, because it fails in every replica alike, and only a running
    server can replace it. A failure of the store is retried: without limit while no model at all can serve.
    """
    remaining_retries = MAX_LOAD_RETRIES
    while errors := await _load_default_versions(registry):
        if registry.list_loaded_versions() or not any(isinstance(error, StorageError) for error in errors):
            if not remaining_retries:
                return
            remaining_retries -= 1
        await asyncio.sleep(LOAD_RETRY_DELAY_SECONDS)


async def _load_default_versions(registry: ModelRegistry) -> list[LayerserveError]:
    """Return the errors that a retry may resolve."""
    try:
        await registry.poll_store()
        records = await registry.list_records()
    except StorageError as error:
        _logger.warning("failed to list the stored models: %s", error)
        return [error]
    transient_errors = []
    model_cache = registry.model_cache
    used_bytes = model_cache.nbytes
    large_load_lock = asyncio.Lock()

    async def load_default_version(name: str) -> None:
        nonlocal used_bytes
        record = records[name] or await registry.get_record(name)  # raises the error of an unreadable record
        if record.default is None or record.unloaded or registry.catalog.is_read_only(name):
            return
        version = record.versions[record.default]
        if model_cache.get_version(version.bundle):
            return
        estimated_bytes = _MEMORY_BYTES_PER_FILE_BYTE * version.bytes
        if used_bytes and used_bytes + estimated_bytes > model_cache.budget_bytes:
            _logger.warning("%r loads at its first request: the memory budget is full", name)
            return
        used_bytes += estimated_bytes
        try:
            async with large_load_lock if version.bytes > _MAX_CONCURRENT_LOAD_BYTES else contextlib.nullcontext():
                loaded = await registry.resolve_version(name)
            used_bytes += loaded.nbytes
        finally:
            used_bytes -= estimated_bytes

    async def load_or_log_error(name: str) -> None:
        try:
            await load_default_version(name)
        except LayerserveError as error:
            _logger.error("%s", error)
            if is_transient_error(error):
                transient_errors.append(error)

    await run_for_each_model(load_or_log_error, records)
    return transient_errors


def is_transient_error(error: LayerserveError) -> bool:
    """Return whether the same load may succeed later. The subclasses of StorageError describe permanent states."""
    return isinstance(error, OverloadedError) or type(error) is StorageError
