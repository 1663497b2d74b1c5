"""The memory accounting of a connection's queued input and unsent output."""

from unittest.mock import Mock

import pytest

from layerserve.api.http.transport import QUEUED_CHUNK_BYTES, HttpTransport
from layerserve.utils.memory_budget import memory_budget, transfer_budget

PIPELINE = bytes(range(256)) * (QUEUED_CHUNK_BYTES // 100)


@pytest.fixture
def transport():
    return HttpTransport(Mock(is_closing=lambda: False))


def test_transport_queued_and_unsent_bytes_count_against_budget(transport):
    initial_bytes = transfer_budget.used_bytes
    transport.queue_input(PIPELINE)
    transport.set_reserved_write_bytes(1000)
    assert transfer_budget.used_bytes - initial_bytes == len(PIPELINE) + 1000
    assert b"".join([transport.pop_input() for _ in range(3)]) == PIPELINE
    transport.set_reserved_write_bytes(0)
    assert transfer_budget.used_bytes == initial_bytes


def test_transport_exhausted_memory_drops_long_pipeline(transport, monkeypatch):
    monkeypatch.setattr(transfer_budget, "used_bytes", memory_budget.limit_bytes)
    transport.queue_input(PIPELINE)
    assert list(transport.queued_chunks) == [b""]
    assert transfer_budget.used_bytes == memory_budget.limit_bytes
