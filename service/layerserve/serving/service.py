"""The components of one worker process, and the background tasks that synchronize them with the store."""

import asyncio
import contextlib
import gc
import importlib
import logging
import mmap
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from layerserve.data.images.resizing import warm_image_resizing
from layerserve.data.json_codec import warm_json_parser
from layerserve.data.readers.csv_files import warm_csv_parser
from layerserve.errors import LayerserveError, ModelError
from layerserve.serving.inference.service import InferenceService
from layerserve.serving.jobs.fit import FitJobRunner
from layerserve.serving.jobs.manager import JobManager
from layerserve.serving.log_config import generate_request_ids
from layerserve.serving.metrics import RequestStatsRegistry, format_metrics, index_gauges
from layerserve.serving.processes import executors
from layerserve.serving.processes.ipc import WorkerRpcChannel
from layerserve.serving.processes.kernel_compiler import KernelCompiler
from layerserve.serving.repository.admin import ModelAdmin
from layerserve.serving.repository.preloading import preload_stored_models
from layerserve.serving.repository.publisher import Publisher
from layerserve.serving.repository.registry import ModelRegistry
from layerserve.serving.repository.transactions import TransactionManager
from layerserve.serving.settings import Settings
from layerserve.serving.sources.watcher import PathWatcher
from layerserve.serving.startup import STARTUP_ERROR_FILE
from layerserve.serving.storage.base import ReadOnlyStoreError
from layerserve.serving.storage.store import ModelStore, open_backend
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.system import limit_malloc_arenas, trim_heap

_logger = logging.getLogger(__name__)

_CLEANUP_INTERVAL_SECONDS = 600
_IDLE_CHECK_INTERVAL_SECONDS = 10
_TRIM_INTERVAL_SECONDS = 2
_PEER_TIMEOUT_SECONDS = 5
_READY_MARKER_FILE = "ready"  # in the run directory, once all workers have been ready
# The event loop waits this long for the GIL whenever another thread runs Python. The default is 5 ms.
_GIL_SWITCH_SECONDS = 0.0005

# One thread, so that concurrent scrapes do not multiply the event loop's wait for the GIL.
_run_metrics_task = executors.AsyncExecutor("metrics", 1)


class ModelService:
    def __init__(self, settings: Settings) -> None:
        limit_malloc_arenas()
        self.settings = settings
        self.startup_error: ModelError | None = None  # if set, the service never becomes ready
        self.store = ModelStore(open_backend(settings.store))
        self.registry = ModelRegistry(settings, self.store)
        self._preload_channel = WorkerRpcChannel(settings.run_directory, "preload")
        self._transactions = TransactionManager(self.registry, self._preload_channel)
        self.publisher = Publisher(settings, self.registry, self._transactions)
        self.admin = ModelAdmin(self.registry, self._transactions)
        self.jobs = JobManager(settings, self.store)
        self.fit_runner = FitJobRunner(settings, self.registry.thread_count, self.publisher)
        self._watcher = PathWatcher(settings, self.registry, self._transactions)
        self._kernel_compiler = KernelCompiler()
        self._fork_servers = (
            self.registry.catalog.reader.fork_server,
            self.fit_runner.fork_server,
            self._kernel_compiler.fork_server,
        )
        self.inference = InferenceService(settings, self.registry.thread_count)
        self.request_stats = RequestStatsRegistry(self.inference.counters)
        self.create_request_id = generate_request_ids().__next__
        self._status_channel = WorkerRpcChannel(settings.run_directory, "status")
        self._were_all_workers_ready = False
        self._is_stopping = False

    @contextlib.asynccontextmanager
    async def run_lifespan(self) -> AsyncIterator[None]:
        """Run the background tasks during the context. It is entered before the models are loaded: see `is_ready`."""
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        if self.settings.workers > 1:
            _exit_with_supervisor()
        self.registry.catalog.reader.fork_server.start_zygote()
        for plugin in self.settings.plugins:
            importlib.import_module(plugin)
        gc.freeze()  # or the collection before readiness would scan all that the imports created
        await self._watcher.discover_models()
        async with self._preload_channel.serve_requests(self._transactions.handle_preload_request):
            run_heap_trim = partial(executors.run_io_task, trim_heap)
            tasks = [
                asyncio.create_task(self._load_and_watch_models()),
                asyncio.create_task(_run_periodically(self.settings.poll_interval, self.registry.poll_store)),
                asyncio.create_task(_run_periodically(_IDLE_CHECK_INTERVAL_SECONDS, self._close_idle_fork_servers)),
                asyncio.create_task(_run_periodically(_TRIM_INTERVAL_SECONDS, run_heap_trim)),
                asyncio.create_task(_run_periodically(_CLEANUP_INTERVAL_SECONDS, self._run_cleanup)),
            ]
            try:
                async with self._status_channel.serve_requests(self._handle_status_request):
                    await asyncio.to_thread(warm_json_parser)  # otherwise it would compile on the event loop
                    yield
            finally:
                self._is_stopping = True
                for task in tasks:
                    task.cancel()
                await self.jobs.close()
                self._kernel_compiler.remove_hook()
                for fork_server in self._fork_servers:
                    fork_server.close()
                await executors.run_io_task(self.store.close)

    async def is_ready(self) -> bool:
        """Return whether all workers have been ready once.

        The restart of one worker therefore does not take the server out of service. Meanwhile it loads on demand.
        """
        if not self._were_all_workers_ready:
            self._were_all_workers_ready = await self._check_all_workers_ready()
        return self._were_all_workers_ready and not self._is_stopping

    async def scrape_metrics(self, model: str | None = None) -> bytes:
        """Return the metrics of all workers in Prometheus's text format. `model` selects one model's series."""
        peer_gauges = await self._status_channel.broadcast_request("gauges", _PEER_TIMEOUT_SECONDS)
        worker_gauges = [await self._collect_gauges(), *peer_gauges]
        return await _run_metrics_task(format_metrics, self.inference.counters, worker_gauges, model)

    async def _check_all_workers_ready(self) -> bool:
        if self.settings.run_directory is None:
            return self.registry.is_ready
        marker_path = self.settings.run_directory / _READY_MARKER_FILE
        if marker_path.exists():
            return True
        if not self.registry.is_ready:
            return False
        peer_states = await self._status_channel.broadcast_request("ready", _PEER_TIMEOUT_SECONDS)
        if peer_states.count(True) + 1 < self.settings.workers:
            return False
        with contextlib.suppress(OSError):
            marker_path.touch()
        return True

    async def _handle_status_request(self, request: str) -> Any:
        return self.registry.is_ready if request == "ready" else await self._collect_gauges()

    async def _collect_gauges(self) -> dict[str, float]:
        samples = self.inference.collect_samples(self.registry.list_loaded_versions())
        gauges = await _run_metrics_task(index_gauges, samples)
        return gauges | {
            "workers": 1,
            "resident_memory_bytes": _read_resident_bytes(),
            "memory_budget_bytes": memory_budget.limit_bytes,
            "memory_reserved_bytes": memory_budget.used_bytes,
        }

    async def _load_and_watch_models(self) -> None:
        start_time = time.monotonic()
        await asyncio.gather(_run_background_step(self._load_watched_models), _run_background_step(_warm_body_parsers))
        try:
            await self._watcher.check_load_errors()
        except ModelError as error:
            self._abort_startup(error)
            return
        await _run_background_step(partial(preload_stored_models, self.registry))
        while not await self._watcher.has_all_named_models():
            await asyncio.sleep(self.settings.poll_interval)
            await _run_background_step(self._watcher.poll_paths)
        self._kernel_compiler.install_hook()  # until now, compiling in this process was faster and delayed no caller
        gc.collect()
        gc.freeze()  # a full collection stops every thread, so later ones skip what imports and startup created
        self.registry.is_ready = True
        _logger.info("ready after %.1f s of loading", time.monotonic() - start_time)
        await _run_periodically(self.settings.poll_interval, self._watcher.poll_paths)

    async def _load_watched_models(self) -> None:
        await _run_background_step(self._run_cleanup)
        await self._watcher.load_models()

    def _abort_startup(self, error: ModelError) -> None:
        """Report `error` to `prepare_server`, and terminate the server."""
        self.startup_error = error
        if self.settings.run_directory:
            (self.settings.run_directory / STARTUP_ERROR_FILE).write_text(str(error), errors="backslashreplace")
            os.kill(os.getpid() if self.settings.workers == 1 else os.getppid(), signal.SIGTERM)

    async def _close_idle_fork_servers(self) -> None:
        for fork_server in self._fork_servers:
            await executors.run_io_task(fork_server.close_if_idle)

    async def _run_cleanup(self) -> None:
        with contextlib.suppress(ReadOnlyStoreError):  # the replicas that can write do it
            await executors.run_io_task(self.store.collect_garbage)
            await executors.run_io_task(self.jobs.remove_old_jobs)


async def _warm_body_parsers() -> None:
    for warm_parser in (warm_csv_parser, warm_image_resizing):
        await asyncio.to_thread(warm_parser)


def _read_resident_bytes() -> int:
    """Return this process's resident memory, or 0 on a system without /proc."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


async def _run_periodically(interval_seconds: float, step: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(interval_seconds)
        await _run_background_step(step)


async def _run_background_step(step: Callable[[], Awaitable[None]]) -> None:
    """Run `step` and log any error, so that one failure does not end the background task."""
    try:
        await step()
    except LayerserveError as error:
        _logger.warning("%s", error)
    except Exception:
        _logger.exception("a background task failed unexpectedly")


def _exit_with_supervisor() -> None:
    """Terminate this worker when its supervisor exits. An orphaned worker would keep the port bound."""
    if supervisor := multiprocessing.parent_process():
        loop = asyncio.get_running_loop()

        def terminate_worker() -> None:
            loop.remove_reader(supervisor.sentinel)
            os.kill(os.getpid(), signal.SIGTERM)

        loop.add_reader(supervisor.sentinel, terminate_worker)
