"""InferenceService: the entry point of every transport for predictions, with the limits on concurrent work."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from layerserve.data import Batch
from layerserve.errors import OverloadedError
from layerserve.model.compiled_model import OutputNames
from layerserve.serving.inference.batcher import Batcher
from layerserve.serving.inference.request import PendingRequest, WorkerThreadRequired
from layerserve.serving.inference.worker_budget import configure_memory_budget
from layerserve.serving.metrics import Histogram, MetricSample, open_counter_table
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.settings import Settings
from layerserve.spec import Array
from layerserve.utils.memory_budget import transfer_budget

MAX_INLINE_BODY_BYTES = 64 << 10  # a larger message is decoded on one of the model's threads
MAX_PREDICT_THREADS = 64  # for all models together
# Streaming tasks are evaluations and predictions on data sets. Their duration depends on the data, with no deadline.
MAX_RUNNING_STREAMS = 8
MAX_WAITING_STREAMS = 64
# These read a long body while it arrives, and so wait for a client. No request waits for one of them.
MAX_DEDICATED_THREADS = 4
STREAM_WORKING_BYTES = 16 << 20  # for the text and the arrays of one block of a data set


class InferenceService:
    """Call its methods on the event loop, except `predict_stream`."""

    def __init__(self, settings: Settings, threads_per_model: int) -> None:
        configure_memory_budget(settings)
        self.counters = open_counter_table(settings)
        self._settings = settings
        self._threads_per_model = threads_per_model
        self._predict_pool = ThreadPoolExecutor(MAX_PREDICT_THREADS, "predict")
        self._stream_pool = ThreadPoolExecutor(MAX_RUNNING_STREAMS, "stream")
        self._stream_slots = asyncio.Semaphore(MAX_RUNNING_STREAMS)
        self._waiting_stream_count = 0
        self._dedicated_thread_count = 0

    def submit_request(self, version: LoadedVersion, pending: PendingRequest) -> None:
        """Decode, validate, batch and run `pending` on `version`. It may be completed before this returns."""
        batcher = version.batcher or self.get_batcher(version)
        pending.server_timeout_seconds = self._settings.request_timeout
        if pending.size_bytes <= MAX_INLINE_BODY_BYTES:
            try:
                pending.decode_message(version.model.compiled.validate_input_arrays, is_on_event_loop=True)
            except WorkerThreadRequired:
                pass
            except Exception as error:
                return pending.deliver_result(error)
        batcher.submit_request(pending)

    def predict_stream(
        self,
        version: LoadedVersion,
        batches: Iterable[Batch],
        output_names: OutputNames,
        batch_size: int | None,
        check_cancelled: Callable[[], None],
    ) -> Iterator[list[Array]]:
        """Yield the outputs for a data set of any size. Iterate on a thread from `acquire_stream_slot`."""
        return version.model.compiled.run_stream(
            batches, output_names, batch_size, check_cancelled=check_cancelled, max_bytes=self._settings.max_body_bytes
        )

    def get_batcher(self, version: LoadedVersion) -> Batcher:
        if version.batcher is None:
            batch_rows = Histogram(self.counters, "batch_rows", (version.name, str(version.version)))
            version.batcher = Batcher(
                version.model.compiled,
                self._threads_per_model,
                self._predict_pool,
                self._settings.max_body_bytes,
                batch_rows.record_value,
            )
        return version.batcher

    @contextlib.asynccontextmanager
    async def acquire_stream_slot(self) -> AsyncIterator[ThreadPoolExecutor]:
        """Wait for a free streaming thread, and yield its pool. Raises OverloadedError after `request_timeout`."""
        message = "the server is overloaded: too many evaluations and data sets are in progress; retry the request"
        if self._waiting_stream_count >= MAX_WAITING_STREAMS:
            raise OverloadedError(message)
        self._waiting_stream_count += 1
        try:
            async with asyncio.timeout(self._settings.request_timeout):
                await self._stream_slots.acquire()
        except TimeoutError:
            raise OverloadedError(message) from None
        finally:
            self._waiting_stream_count -= 1
        try:
            yield self._stream_pool
        finally:
            self._stream_slots.release()

    def try_acquire_dedicated_thread(self, stack: contextlib.AsyncExitStack) -> ThreadPoolExecutor | None:
        """Return an executor with one thread for the caller alone, until `stack` exits, or None if none is free."""
        if self._dedicated_thread_count >= MAX_DEDICATED_THREADS:
            return None
        if not transfer_budget.try_reserve_bytes(STREAM_WORKING_BYTES):
            return None
        self._dedicated_thread_count += 1
        executor = ThreadPoolExecutor(1, "dedicated-stream")

        @stack.callback
        def release_thread() -> None:
            executor.shutdown(wait=False)
            self._dedicated_thread_count -= 1
            transfer_budget.release_bytes(STREAM_WORKING_BYTES)

        return executor

    def collect_samples(self, versions: Iterable[LoadedVersion]) -> Iterator[MetricSample]:
        """Yield the gauges. It only reads, so it may run on any thread."""
        yield "request_body_bytes", (), [transfer_budget.used_bytes]
        for version in versions:
            labels = version.name, str(version.version)
            yield "queue_depth", labels, [version.batcher.queue_depth if version.batcher else 0]
            yield "model_memory_bytes", labels, [version.nbytes]
