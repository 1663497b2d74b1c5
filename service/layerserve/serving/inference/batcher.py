"""Dynamic batching for one model version, without a batching delay or tuning parameters.

The batcher measures the cost of each type of request, and schedules by that estimate:

- A request that costs less than a thread switch runs on the event loop, merged with those of the same loop iteration.
  If the previous request came from the same client, it runs immediately, because there is nothing to merge it with.
- Any other request waits for one of the model's threads. Those that arrive during a run form the next batch.

Each model has its own threads, and a second queue for bulk requests, so the operating system divides the cores fairly.
A third queue takes the first request of a new shape, whose planning may compile a kernel for seconds.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from layerserve.errors import OverloadedError
from layerserve.model.compiled_model import CompiledModel, OutputNames
from layerserve.serving.inference.executor import BATCH_KEY_CACHE_SIZE, BatchExecutor
from layerserve.serving.inference.request import PendingRequest, build_batch_key
from layerserve.spec import Array
from layerserve.utils.cache import BoundedDict

MAX_INLINE_SECONDS = 2e-3  # for one model in one iteration of the event loop
MAX_BATCH_SECONDS = 0.012  # a longer batch adds latency but no throughput
BULK_SECONDS = 0.25  # a longer request goes to the bulk queue
BULK_ROW_COUNT = 32  # while its cost is unknown, so does a request with more rows, or one that is not decoded
SMALL_BATCH_REQUESTS = 8  # this many may take BULK_SECONDS together: a slow RNN runs several rows in the time of one

# A queue holds MAX_QUEUE_SECONDS of work, but at least enough requests for the typical clients of a slow model.
MAX_QUEUE_SECONDS = 1.0
MIN_QUEUE_CAPACITY = 64
MAX_QUEUE_CAPACITY = 4096
MAX_SKIPPED_REQUESTS = 256  # with other cost keys, while a batch is filled


@dataclass
class _RequestQueue:
    entries: deque[tuple[PendingRequest, float]] = field(default_factory=deque)  # each with its estimated seconds
    total_seconds: float = 0.0
    thread_count: int = 0


class Batcher:
    """Call its methods on the event loop."""

    def __init__(
        self,
        model: CompiledModel,
        max_threads: int,
        thread_pool: Executor,
        max_output_bytes: int,
        record_run: Callable[[int], None],
    ) -> None:
        self.executor = BatchExecutor(model, thread_pool, max_output_bytes, record_run)
        self._max_threads = max_threads
        self._thread_pool = thread_pool
        self._loop = asyncio.get_running_loop()
        self._seconds_per_unit = BoundedDict[Hashable, float](BATCH_KEY_CACHE_SIZE)
        self._last_client: object = None
        self._last_batch_key: Hashable = None  # of a request that a transport could have merged
        self._inline_requests: dict[Hashable, list[PendingRequest]] = {}  # of this loop iteration, by batch key
        self._normal_queue = _RequestQueue()
        self._bulk_queue = _RequestQueue()
        self._planning_queue = _RequestQueue()
        self._queues = self._normal_queue, self._bulk_queue, self._planning_queue
        self._lock = threading.Lock()

    @property
    def queue_depth(self) -> int:
        return sum([len(queue.entries) for queue in self._queues])

    @property
    def is_busy(self) -> bool:
        return any(queue.thread_count for queue in self._queues)

    def submit_request(self, pending: PendingRequest) -> None:
        """Schedule `pending`. It may be completed before this returns."""
        is_repeated_client = pending.client is not None and pending.client is self._last_client
        self._last_client = pending.client
        can_run_inline = pending.is_decoded and pending.is_mergeable
        if can_run_inline and not self.executor.model.signature.fixed_batch_size:
            self._last_batch_key = pending.batch_key
        if not can_run_inline or pending.row_count > self._get_inline_capacity(pending.batch_key):
            return self._enqueue_request(pending)
        if pending.batch_key not in self.executor.independence_by_key:
            self.executor.probe_independence(pending.request.inputs, pending.request.output_names)
        if is_repeated_client and self.executor.is_planned(pending.request.inputs, pending.request.output_names):
            pending.deliver_result(self.executor.run_single(pending, is_cancellable=False))
        else:
            if not self._inline_requests:
                self._loop.call_soon(self._run_inline_requests)
            self._inline_requests.setdefault(pending.batch_key, []).append(pending)

    def get_merge_capacity(self) -> float:
        """Return how many rows like those of the last request a transport may concatenate for `try_run_inline` now."""
        batch_key = self._last_batch_key
        return self._get_inline_capacity(batch_key) if self.executor.independence_by_key.get(batch_key) else 0

    def try_run_inline(self, inputs: list[Array], output_names: OutputNames) -> list[Array] | None:
        """Run the valid rows that a transport concatenated, up to `get_merge_capacity`, and return the outputs.

        Return None if they cannot run on the event loop. Then, or after an exception, submit each request separately.
        """
        executor = self.executor
        model = executor.model
        row_count = len(inputs[0])
        batch_key = build_batch_key(inputs, output_names)
        if not executor.independence_by_key.get(batch_key):
            return None
        if batch_key != self._last_batch_key and row_count > self._get_inline_capacity(batch_key):
            return None
        is_planned = not output_names and model.runner.is_planned((inputs[0].shape,))  # the common case, in one call
        if not is_planned and not executor.is_planned(inputs, output_names, row_count):
            return None
        outputs, _ = model.run_batches(inputs, output_names, max_output_bytes=executor.max_output_bytes)
        executor.record_run(row_count)
        return outputs

    def update_cost_estimate(self, cost_key: Hashable, seconds: float, cost_units: int) -> None:
        """Record a measurement, from any thread. Noise only adds time, so an estimate at most doubles per update."""
        rate = max(seconds, 1e-7) / cost_units
        self._seconds_per_unit[cost_key] = min(rate, 2 * self._seconds_per_unit.get(cost_key, rate))

    def _get_inline_capacity(self, cost_key: Hashable) -> float:
        """Return how many rows may run on the event loop: none while requests are queued, to preserve their order."""
        if self._normal_queue.entries:
            return 0
        return MAX_INLINE_SECONDS / self._seconds_per_unit.get(cost_key, math.inf)

    def _run_inline_requests(self) -> None:
        batches = self._inline_requests
        self._inline_requests = {}
        remaining_fraction = 1.0  # of MAX_INLINE_SECONDS
        for batch_key, batch in batches.items():
            row_count = sum([pending.row_count for pending in batch])
            capacity = self._get_inline_capacity(batch_key)
            remaining_fraction -= row_count / capacity if capacity else math.inf
            if remaining_fraction >= 0 and self._is_batch_planned(batch, row_count):
                start_time = perf_counter()
                results = self.executor.run_merged(batch, is_cancellable=False)
                self._record_cost(batch, results, perf_counter() - start_time)
                _complete_requests(batch, results)
            else:
                for pending in batch:
                    self._enqueue_request(pending)

    def _is_batch_planned(self, batch: Sequence[PendingRequest], row_count: int) -> bool:
        request = batch[0].request
        if len(batch) == 1:
            return self.executor.is_planned(request.inputs, request.output_names)
        if not self.executor.independence_by_key.get(batch[0].batch_key):
            return False
        return self.executor.is_planned(request.inputs, request.output_names, row_count)

    def _record_cost(self, batch: Sequence[PendingRequest], results: Sequence[Any], seconds: float) -> None:
        # The time of a rejected or cancelled run is not representative.
        if not any(isinstance(result, Exception) for result in results):
            self.update_cost_estimate(batch[0].cost_key, seconds, sum([pending.cost_units for pending in batch]))

    def _select_queue(self, pending: PendingRequest) -> tuple[_RequestQueue, float]:
        """Return the queue for `pending`, and its estimated seconds."""
        if (rate := self._seconds_per_unit.get(pending.cost_key)) is not None:
            seconds = rate * pending.cost_units
            return self._bulk_queue if seconds > BULK_SECONDS else self._normal_queue, seconds
        if not pending.is_decoded or pending.row_count > BULK_ROW_COUNT:
            return self._bulk_queue, MAX_BATCH_SECONDS
        request = pending.request
        is_planned = not request.output_names and self.executor.is_planned(request.inputs, None)
        return self._normal_queue if is_planned else self._planning_queue, MAX_BATCH_SECONDS

    def _enqueue_request(self, pending: PendingRequest) -> None:
        queue, seconds = self._select_queue(pending)
        with self._lock:
            rejection_reason = self._get_rejection_reason(queue, pending)
            if not rejection_reason:
                queue.entries.append((pending, seconds))
                queue.total_seconds += seconds
                # With less than one batch of work, another thread would only make the batches smaller.
                has_backlog = queue.total_seconds > MAX_BATCH_SECONDS
                if not queue.thread_count or (has_backlog and queue.thread_count < self._max_threads):
                    queue.thread_count += 1
                    self._thread_pool.submit(self._drain_queue, queue)
        if rejection_reason:
            pending.deliver_result(OverloadedError(f"the model is overloaded: {rejection_reason}; retry the request"))
        else:
            pending.start_timer()

    def _get_rejection_reason(self, queue: _RequestQueue, pending: PendingRequest) -> str | None:
        depth = len(queue.entries)
        if depth >= MAX_QUEUE_CAPACITY or (depth >= MIN_QUEUE_CAPACITY and queue.total_seconds > MAX_QUEUE_SECONDS):
            return f"{depth} requests are queued"
        if depth and perf_counter() + queue.total_seconds / self._max_threads > pending.deadline:
            return "the estimated queue time exceeds the request's deadline"
        return None

    def _dequeue_batch(self, queue: _RequestQueue) -> list[PendingRequest]:
        """Remove the oldest active request, and as many with its cost key as fit in one batch."""
        batch: list[PendingRequest] = []
        skipped: list[tuple[PendingRequest, float]] = []
        batch_seconds = 0.0
        with self._lock:
            while queue.entries and len(skipped) < MAX_SKIPPED_REQUESTS:
                pending, seconds = entry = queue.entries.popleft()
                is_small_batch = pending.is_decoded and len(batch) < SMALL_BATCH_REQUESTS
                exceeds_time = batch_seconds + seconds > (BULK_SECONDS if is_small_batch else MAX_BATCH_SECONDS)
                if pending.is_active and batch and (pending.cost_key != batch[0].cost_key or exceeds_time):
                    skipped.append(entry)
                    continue
                queue.total_seconds -= seconds
                if pending.is_active:
                    batch.append(pending)
                    batch_seconds += seconds
            queue.entries.extendleft(reversed(skipped))
            if not batch:
                queue.thread_count -= 1
                queue.total_seconds = 0.0
        return batch

    def _drain_queue(self, queue: _RequestQueue) -> None:
        """Run batches on a worker thread until `queue` is empty."""
        while batch := self._dequeue_batch(queue):
            start_time = perf_counter()
            results = self.executor.run_grouped(batch)
            self._record_cost(batch, results, perf_counter() - start_time)
            self._loop.call_soon_threadsafe(_complete_requests, batch, results)
            del results  # the responses must not stay in memory during the next batch


def _complete_requests(batch: Sequence[PendingRequest], results: Sequence[Any]) -> None:
    for pending, result in zip(batch, results, strict=True):
        pending.deliver_result(result)
