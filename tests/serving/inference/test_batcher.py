"""The batcher and the real CompiledModel.run_batches, over a runner that the tests can observe and block."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from layerserve.errors import DeadlineError, InputError, LimitError, OverloadedError
from layerserve.model.compiled_model import CompiledModel
from layerserve.model.signature import ModelSignature
from layerserve.serving.inference.batcher import MAX_INLINE_SECONDS, Batcher
from layerserve.serving.inference.request import InferenceRequest, PendingRequest, WorkerThreadRequired, build_batch_key
from layerserve.spec import TensorSpec

THREAD_ROW_SECONDS = 2 * MAX_INLINE_SECONDS
INLINE_ROW_SECONDS = MAX_INLINE_SECONDS / 100


class DoublingRunner:
    """Doubles its input, and rejects negative values. A run blocks until `unblocked` is set."""

    def __init__(self, independent_rows=True, blocked=True):
        self.independent_rows = independent_rows
        self.batch_sizes = []
        self.threads = []
        self.after_run = lambda: None
        self.unblocked = threading.Event()
        if not blocked:
            self.unblocked.set()

    def run(self, arrays):
        self.batch_sizes.append(len(arrays[0]))
        self.threads.append(threading.current_thread())
        self.unblocked.wait(10)
        if (arrays[0] < 0).any():
            raise InputError("negative")
        self.after_run()
        return [arrays[0] * 2]

    def is_planned(self, shapes):
        return True

    def has_independent_rows(self, shapes):
        return self.independent_rows


def create_request(rows, timeout_seconds=60, client=None):
    """Return a decoded request whose `result` is a future."""
    result = asyncio.get_running_loop().create_future()
    pending = PendingRequest(
        lambda _: (InferenceRequest([np.array(rows)]), lambda response: response.outputs[0].tolist()),
        result.set_result,
        size_bytes=0,
        format_key=None,
        client=client,
        timeout_seconds=timeout_seconds,
    )
    pending.decode_message(lambda inputs: inputs, is_on_event_loop=True)
    pending.result = result
    return pending


def create_batcher(runner, row_seconds, max_output_bytes=1 << 20):
    specs = [TensorSpec("x", (None, None), "int64")]
    model = CompiledModel(SimpleNamespace(signature=ModelSignature(specs, specs), weights=()), thread_count=1)
    model.runner = runner
    batcher = Batcher(model, 1, ThreadPoolExecutor(2), max_output_bytes, lambda row_count: None)
    for width in (1, 2):
        batcher.update_cost_estimate(build_batch_key([np.zeros((1, width))]), row_seconds, 1)
    return batcher


async def submit_while_runner_blocked(runner, requests, row_seconds=THREAD_ROW_SECONDS, **options):
    """Submit `requests` during another run, and return the results of those that were active."""
    batcher = create_batcher(runner, row_seconds, **options)
    batcher.submit_request(create_request([[0]]))
    while not runner.batch_sizes:
        await asyncio.sleep(0.001)
    results = [pending.result for pending in requests if pending.is_active]
    for pending in requests:
        batcher.submit_request(pending)
    runner.unblocked.set()
    return await asyncio.gather(*results)


def run_async(test):
    @functools.wraps(test)
    def run_test(**kwargs):
        asyncio.run(test(**kwargs))

    return run_test


@run_async
async def test_batcher_requests_during_run_form_next_batches():
    runner = DoublingRunner()
    requests = [create_request([[1]]), create_request([[5, 6]]), create_request([[2], [3]])]
    assert await submit_while_runner_blocked(runner, requests) == [[[2]], [[10, 12]], [[4], [6]]]
    assert runner.batch_sizes == [1, 3, 1]


@run_async
async def test_batcher_unplanned_shape_does_not_block_planned_requests():
    runner = DoublingRunner(blocked=False)
    runner.is_planned = lambda shapes: shapes[0][1] < 3
    is_compiled = threading.Event()
    runner.after_run = lambda: len(runner.batch_sizes) == 1 and is_compiled.wait(60)
    batcher = create_batcher(runner, THREAD_ROW_SECONDS)
    batcher.submit_request(unplanned := create_request([[1, 2, 3]]))
    while not runner.batch_sizes:
        await asyncio.sleep(0.001)
    batcher.submit_request(planned := create_request([[4]]))
    assert (await planned.result, unplanned.result.done()) == ([[8]], False)
    is_compiled.set()
    assert await unplanned.result == [[2, 4, 6]]


@run_async
async def test_batcher_invalid_input_fails_only_its_request():
    requests = [create_request([[1]]), create_request([[-1]]), create_request([[2]])]
    first, invalid, last = await submit_while_runner_blocked(DoublingRunner(), requests)
    assert (first, type(invalid), last) == ([[2]], InputError, [[4]])


@run_async
async def test_batcher_dependent_rows_run_unmerged_in_batches_of_32():
    runner = DoublingRunner(independent_rows=False)
    requests = [create_request([[1]]), create_request([[2]]), create_request([[3]] * 100)]
    await submit_while_runner_blocked(runner, requests)
    assert sorted(runner.batch_sizes) == [1, 1, 1, 4, 32, 32, 32]


@run_async
async def test_batcher_cancelled_request_does_not_run():
    runner = DoublingRunner()
    cancelled = create_request([[1]] * 5)
    cancelled.cancel_request()
    await submit_while_runner_blocked(runner, [cancelled, create_request([[2]])])
    assert runner.batch_sizes == [1, 1]


@run_async
async def test_batcher_full_queue_rejects_requests():
    requests = [create_request([[1]]) for _ in range(100)]
    results = await submit_while_runner_blocked(DoublingRunner(), requests, row_seconds=0.02)
    assert [isinstance(result, OverloadedError) for result in results] == [False] * 64 + [True] * 36


@run_async
async def test_batcher_unreachable_deadline_is_rejected_immediately():
    requests = [create_request([[1]]), create_request([[1]], timeout_seconds=0.05)]
    _, result = await submit_while_runner_blocked(DoublingRunner(), requests, row_seconds=0.2)
    assert isinstance(result, OverloadedError)


@run_async
async def test_batcher_timeout_of_partly_decoded_request_applies_in_queue():
    def decode_until_slow_work(is_on_event_loop):
        raise WorkerThreadRequired(timeout_seconds=0.2)

    result = asyncio.get_running_loop().create_future()
    runner = DoublingRunner()
    batcher = create_batcher(runner, THREAD_ROW_SECONDS)
    batcher.update_cost_estimate("image", THREAD_ROW_SECONDS, 1)
    first = create_request([[0]])
    batcher.submit_request(first)
    while not runner.batch_sizes:
        await asyncio.sleep(0.001)
    pending = PendingRequest(decode_until_slow_work, result.set_result, size_bytes=1, format_key="image")
    with pytest.raises(WorkerThreadRequired):
        pending.decode_message(lambda inputs: inputs, is_on_event_loop=True)
    batcher.submit_request(pending)
    assert isinstance(await asyncio.wait_for(result, 5), DeadlineError)
    runner.unblocked.set()
    await first.result


@run_async
async def test_batcher_output_over_limit_is_rejected_after_first_chunk():
    runner = DoublingRunner()
    (result,) = await submit_while_runner_blocked(runner, [create_request([[1]] * 200_000)])
    assert isinstance(result, LimitError)
    assert sum(runner.batch_sizes) < 100


@run_async
async def test_batcher_output_limit_applies_to_each_merged_request():
    requests = [create_request([[1]] * row_count) for row_count in (3, 3, 5, 1)]
    results = await submit_while_runner_blocked(DoublingRunner(), requests, max_output_bytes=3 * 8)
    assert [isinstance(result, LimitError) for result in results] == [False, False, True, False]


@pytest.mark.parametrize("request_count", [1, 2])
@run_async
async def test_batcher_output_limit_applies_on_event_loop(request_count):
    runner = DoublingRunner(blocked=False)
    batcher = create_batcher(runner, INLINE_ROW_SECONDS, max_output_bytes=3 * 8)
    requests = [create_request([[1]] * 4, client="client") for _ in range(request_count)]
    batcher.executor.check_independence(requests[0].request.inputs, None)
    for pending in requests:
        batcher.submit_request(pending)
    results = await asyncio.gather(*(pending.result for pending in requests))
    assert [type(result) for result in results] == [LimitError] * request_count
    with pytest.raises(LimitError):
        batcher.try_run_inline(requests[0].request.inputs, None)
    assert set(runner.threads) == {threading.current_thread()}


@run_async
async def test_executor_cancelled_merged_run_stops_after_first_chunk():
    runner = DoublingRunner(blocked=False)
    requests = [create_request([[1]] * 1000) for _ in range(2)]
    runner.after_run = lambda: [pending.cancel_request() for pending in requests]
    results = create_batcher(runner, THREAD_ROW_SECONDS).executor.run_grouped(requests)
    assert all(isinstance(result, Exception) for result in results)
    assert runner.batch_sizes == [32]


@run_async
async def test_batcher_cheap_requests_are_merged_on_event_loop():
    runner = DoublingRunner(blocked=False)
    batcher = create_batcher(runner, INLINE_ROW_SECONDS)
    requests = [create_request([[1]]) for _ in range(3)]
    batcher.executor.check_independence(requests[0].request.inputs, None)
    for pending in requests:
        batcher.submit_request(pending)
    assert await asyncio.gather(*(pending.result for pending in requests)) == [[[2]]] * 3
    assert runner.batch_sizes == [3]
    assert set(runner.threads) == {threading.current_thread()}


@run_async
async def test_batcher_repeated_client_runs_without_batching_delay():
    batcher = create_batcher(DoublingRunner(blocked=False), INLINE_ROW_SECONDS)
    completed_immediately = []
    for client in "aab":
        pending = create_request([[1]], client=client)
        batcher.submit_request(pending)
        completed_immediately.append(pending.result.done())
        assert await pending.result == [[2]]
    assert completed_immediately == [False, True, False]
