"""Runs the requests of one batch on a model, merged where the model allows it."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

import numpy as np

from layerserve.errors import DeadlineError, OverloadedError
from layerserve.model.compiled_model import CompiledModel, OutputNames, check_output_size, count_bytes
from layerserve.serving.inference.request import InferenceResponse, PendingRequest, build_batch_key
from layerserve.spec import Array
from layerserve.utils.cache import BoundedDict
from layerserve.utils.working_memory import WorkingMemoryScope, keep_working_bytes, require_working_bytes

BATCH_KEY_CACHE_SIZE = 1024
_OUTPUT_COPIES = 3  # the arrays, and two copies in a binary encoding. A text encoder reserves more
_MAX_ENCODED_BYTES_PER_BYTE = 4


class BatchExecutor:
    """Each result is an encoded response or an exception: a failure affects only the request that caused it."""

    def __init__(
        self, model: CompiledModel, thread_pool: Executor, max_output_bytes: int, record_run: Callable[[int], None]
    ) -> None:
        self.model = model
        self.max_output_bytes = max_output_bytes
        self.record_run = record_run  # takes the row count of each run
        # Whether rows are independent, by batch key.
        self.independence_by_key = BoundedDict[Hashable, bool](BATCH_KEY_CACHE_SIZE)
        self._thread_pool = thread_pool
        self._loop = asyncio.get_running_loop()
        self._background_task: Future[Any] | None = None

    def is_planned(self, inputs: list[Array], output_names: OutputNames, merged_row_count: int | None = None) -> bool:
        """Return whether `inputs`, or `merged_row_count` rows like them, can run without planning.

        Planning is too slow for the event loop. A merged shape that has no plan is planned in the background.
        """
        runner = self.model.get_runner(output_names)
        if merged_row_count is None:
            return runner.is_planned(tuple([array.shape for array in inputs]))
        shapes = tuple([(merged_row_count, *array.shape[1:]) for array in inputs])
        if runner.is_planned(shapes):
            return True
        self._start_background_task(runner.get_executable, shapes)
        return False

    def probe_independence(self, inputs: list[Array], output_names: OutputNames) -> None:
        """Call `check_independence` in the background, unless another such task is running."""
        self._start_background_task(self.check_independence, inputs, output_names)

    def check_independence(self, inputs: list[Array], output_names: OutputNames) -> bool:
        """Return whether requests like this one can be merged. The first call for a batch key lowers the model."""
        batch_key = build_batch_key(inputs, output_names)
        is_independent = self.independence_by_key.get(batch_key)
        if is_independent is None:
            is_independent = self.model.has_independent_rows(inputs, output_names)
            self.independence_by_key[batch_key] = is_independent
        return is_independent

    def run_single(self, pending: PendingRequest, *, is_cancellable: bool) -> Any:
        """Run one decoded request in a batch of its own."""
        request = pending.request
        try:
            outputs, state = (request.model or self.model).run_batches(
                request.inputs,
                request.output_names,
                request.batch_size,
                request.state,
                return_state=request.return_state,
                check_cancelled=partial(self._check_cancelled, [pending]) if is_cancellable else None,
                max_output_bytes=self.max_output_bytes,
                reserve_output_bytes=_require_output_bytes if is_cancellable else None,
            )
            self.record_run(pending.row_count)
            result = pending.encode(InferenceResponse(outputs, state))
            if is_cancellable:  # the event loop has no working memory
                keep_working_bytes(_MAX_ENCODED_BYTES_PER_BYTE * count_bytes(outputs))
            return result
        except Exception as error:
            keep_working_bytes(0)
            return error

    def run_merged(self, batch: Sequence[PendingRequest], *, is_cancellable: bool) -> list[Any]:
        """Run decoded requests with equal batch keys as one batch if possible, and otherwise one at a time."""
        first = batch[0].request
        try:
            if len(batch) > 1 and batch[0].is_mergeable and self.check_independence(first.inputs, first.output_names):
                return self._run_concatenated(batch, is_cancellable)
        except OverloadedError as error:
            return [error] * len(batch)
        except Exception:  # separate runs attribute the failure to the request that caused it
            keep_working_bytes(0)
        return [self.run_single(pending, is_cancellable=is_cancellable) for pending in batch]

    def run_grouped(self, batch: Sequence[PendingRequest]) -> list[Any]:
        """Decode any requests that are not decoded yet, and run each group of equal batch keys. It may block."""
        results: dict[PendingRequest, Any] = {}
        groups: dict[Hashable, list[PendingRequest]] = {}
        with WorkingMemoryScope(model_bytes=self.model.weight_bytes, request_count=len(batch)):
            for pending in batch:
                try:
                    if not pending.is_decoded:
                        self._decode_request(pending)
                    groups.setdefault(pending.batch_key, []).append(pending)
                except Exception as error:
                    keep_working_bytes(0)
                    results[pending] = error
            for group in groups.values():
                results.update(zip(group, self.run_merged(group, is_cancellable=True), strict=True))
        return [results[pending] for pending in batch]

    def _start_background_task(self, function: Callable[..., Any], *arguments: Any) -> None:
        # One at a time, because each planning thread competes with the event loop for the GIL.
        if self._background_task is None or self._background_task.done():
            self._background_task = self._thread_pool.submit(function, *arguments)

    def _decode_request(self, pending: PendingRequest) -> None:
        pending.decode_message(self.model.validate_input_arrays, is_on_event_loop=False)
        keep_working_bytes(max(pending.size_bytes, count_bytes(pending.request.inputs)))  # an input may be a view
        if pending.request.timeout_seconds:
            self._loop.call_soon_threadsafe(pending.start_timer)

    def _run_concatenated(self, batch: Sequence[PendingRequest], is_cancellable: bool) -> list[Any]:
        inputs = [np.concatenate(parts) for parts in zip(*[pending.request.inputs for pending in batch], strict=True)]
        row_count = len(inputs[0])
        outputs, _ = self.model.run_batches(
            inputs,
            batch[0].request.output_names,
            check_cancelled=partial(self._check_cancelled, batch) if is_cancellable else None,
            max_output_bytes=self.max_output_bytes * len(batch),
            reserve_output_bytes=_require_output_bytes if is_cancellable else None,
        )
        output_bytes = count_bytes(outputs)
        largest_row_count = max([pending.row_count for pending in batch])
        check_output_size(output_bytes * largest_row_count // row_count, self.max_output_bytes)
        results = []
        start = 0
        for pending in batch:
            end = start + pending.row_count
            results.append(pending.encode(InferenceResponse([output[start:end] for output in outputs], {})))
            start = end
        self.record_run(row_count)
        keep_working_bytes(_MAX_ENCODED_BYTES_PER_BYTE * output_bytes)
        return results

    def _check_cancelled(self, batch: Sequence[PendingRequest]) -> None:
        if self._loop.is_closed() or not any(pending.is_active for pending in batch):
            raise DeadlineError("the request was cancelled")


def _require_output_bytes(size_bytes: int) -> None:
    require_working_bytes(_OUTPUT_COPIES * size_bytes, "the outputs")
