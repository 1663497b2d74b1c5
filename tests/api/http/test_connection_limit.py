"""The choice of connections to close, and the scheduling of pipelined work."""

import asyncio
from dataclasses import dataclass
from functools import partial

from layerserve.api.http import connection_limit
from layerserve.api.http.connection_limit import MAX_TURNS_PER_ITERATION, MIN_RESERVED_FILES, ConnectionLimiter


@dataclass(eq=False)
class FakeConnection:
    stall_start_time: float | None
    is_aborted: bool = False

    def get_stall_start_time(self):
        return self.stall_start_time

    def abort_connection(self):
        self.is_aborted = True


def test_enforce_limit_excess_closes_longest_stalled_connections(monkeypatch):
    monkeypatch.setattr(connection_limit, "raise_open_file_limit", lambda: MIN_RESERVED_FILES + 4)
    limiter = ConnectionLimiter(1)
    connections = [FakeConnection(start_time) for start_time in (0, None, 3, 1, 2)]
    limiter.connections.update(connections)
    limiter.enforce_limit(connections[0], ["task"])
    assert [connection.is_aborted for connection in connections] == [False, False, False, True, True]


def test_schedule_turn_many_callbacks_run_once_in_order_over_several_iterations(monkeypatch):
    monkeypatch.setattr(connection_limit, "raise_open_file_limit", lambda: 1024)
    calls = []

    async def count_calls_per_iteration():
        limiter = ConnectionLimiter(1)
        for callback in [partial(calls.append, index) for index in range(100)] * 2:
            limiter.schedule_turn(callback)
        for _ in range(100):
            initial_count = len(calls)
            await asyncio.sleep(0)
            assert len(calls) - initial_count <= MAX_TURNS_PER_ITERATION

    asyncio.run(count_calls_per_iteration())
    assert calls == list(range(100))
