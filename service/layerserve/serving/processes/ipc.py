"""Communication between the workers of one server, so that they need not wait for their next poll of the store."""

import asyncio
import contextlib
import json
import mmap
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

CHANGE_TOKEN_FILE = "change-token"
CHANGE_TOKEN_BYTES = 8


class SharedChangeToken:
    """One word of shared memory. A worker changes it between a commit and the response, and every request reads it."""

    def __init__(self, run_directory: Path | None) -> None:
        if run_directory is None:
            memory = mmap.mmap(-1, CHANGE_TOKEN_BYTES)
        else:
            with (run_directory / CHANGE_TOKEN_FILE).open("r+b") as file:
                memory = mmap.mmap(file.fileno(), CHANGE_TOKEN_BYTES)
        self.view = memoryview(memory).cast("q")

    def signal_change(self) -> None:
        self.view[0] = secrets.randbits(63)  # a counter would need a lock


class WorkerRpcChannel:
    """Requests on one `topic` from any worker to its peers, as JSON lines over Unix sockets in `run_directory`."""

    def __init__(self, run_directory: Path | None, topic: str) -> None:
        self._run_directory = run_directory
        self._topic = topic
        self._socket_name = f"{os.getpid()}.{topic}"

    async def broadcast_request(self, request: Any, timeout_seconds: float = 120) -> list[Any]:
        """Return the responses of the peers that are running and respond within `timeout_seconds`."""
        paths = self._run_directory.glob(f"*.{self._topic}") if self._run_directory else ()
        responses = await asyncio.gather(
            *(_send_request(path, request, timeout_seconds) for path in paths if path.name != self._socket_name)
        )
        return [json.loads(response) for response in responses if response.endswith(b"\n")]

    @contextlib.asynccontextmanager
    async def serve_requests(self, handle_request: Callable[[Any], Awaitable[Any]]) -> AsyncIterator[None]:
        """Respond to the peers' requests with `handle_request` until the context exits."""

        async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(ConnectionError):
                if request := await reader.readline():
                    writer.write(_encode_line(await handle_request(json.loads(request))))
                    await writer.drain()

        if self._run_directory is None:
            yield
            return
        server = await asyncio.start_unix_server(handle_connection, self._run_directory / self._socket_name)
        with contextlib.closing(server):
            yield


async def _send_request(socket_path: Path, request: Any, timeout_seconds: float) -> bytes:
    """Return the peer's encoded response, or no bytes after a connection error or a timeout."""
    try:
        async with asyncio.timeout(timeout_seconds):
            reader, writer = await asyncio.open_unix_connection(socket_path)
            with contextlib.closing(writer):
                writer.write(_encode_line(request))
                return await reader.read()
    except OSError:
        return b""


def _encode_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
