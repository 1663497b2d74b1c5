"""Child processes for tasks that may crash, hang or be killed without affecting the server."""

import contextlib
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from layerserve.errors import LayerserveError
from layerserve.utils.memory_budget import ReclaimPriority, memory_budget

_IDLE_TIMEOUT_SECONDS = 60
_START_TIMEOUT_SECONDS = 120
_MEMORY_POLL_SECONDS = 0.02
_UNCOUNTED_CHILD_BYTES = 16 << 20  # about the pages of the zygote that any task copies


class ChildDiedError(Exception):
    """A child process ended abnormally. The message is a clause that can follow "because"."""


class ChildProcess:
    """A running task. Iteration yields the items that it reports, and raises its LayerserveError or ChildDiedError."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._stream = connection.makefile("rwb")
        self._pid: int | None = None

    def start_task(self, task: Callable[..., None], arguments: Sequence[object], timeout: float | None) -> None:
        self._connection.settimeout(_START_TIMEOUT_SECONDS)
        self._pid = self._receive_message()
        try:
            pickle.dump((task, arguments), self._stream, protocol=5)
            self._stream.flush()
        except OSError as error:
            raise ChildDiedError("the child process was killed") from error
        self._connection.settimeout(timeout)

    def __iter__(self) -> Iterator[Any]:
        message_type, payload = self._receive_message()
        while message_type == "item":
            yield payload
            message_type, payload = self._receive_message()
        self._pid = None
        if message_type == "error":
            raise payload
        if message_type == "died":
            raise ChildDiedError(payload)

    def kill(self) -> None:
        """Send SIGKILL to the process. Thread-safe."""
        self._send_signal(signal.SIGKILL)

    @contextlib.contextmanager
    def count_memory(self, description: str, timeout_seconds: float, prepaid_bytes: int = 0) -> Iterator[None]:
        """Reserve what the process allocates during the context, above `prepaid_bytes`: it shares the container.

        No estimate holds for a compressed file or a training step, so the memory is measured. The process is suspended
        for up to `timeout_seconds` while it does not fit. If the reservation fails, the process is killed, and the
        context raises the LimitError or OverloadedError about `description`.
        """
        stop_event = threading.Event()
        errors: list[Exception] = []
        free_bytes = self._read_anonymous_bytes() + _UNCOUNTED_CHILD_BYTES + prepaid_bytes

        def try_reserve(size_bytes: int, max_priority: ReclaimPriority = ReclaimPriority.PLANS) -> bool:
            if stop_event.is_set():
                raise ChildDiedError("its task has ended")
            return memory_budget.try_reserve_bytes(size_bytes, max_priority, uses_headroom=False)

        def monitor_memory() -> None:
            reserved_bytes = 0
            try:
                while not stop_event.wait(_MEMORY_POLL_SECONDS):
                    memory_budget.thread_state.held_bytes = prepaid_bytes + reserved_bytes
                    added_bytes = max(0, self._read_anonymous_bytes() - free_bytes) - reserved_bytes
                    if added_bytes <= 0:
                        memory_budget.release_bytes(-added_bytes)
                    elif not try_reserve(added_bytes):
                        self._send_signal(signal.SIGSTOP)
                        retry = partial(try_reserve, added_bytes)
                        memory_budget.reserve_bytes(added_bytes, description, timeout_seconds, retry)
                        self._send_signal(signal.SIGCONT)
                    reserved_bytes += added_bytes
            except (LayerserveError, ChildDiedError) as error:
                errors.append(error)
                self.kill()
            finally:
                memory_budget.release_bytes(reserved_bytes)

        threading.Thread(target=monitor_memory, name="child-memory", daemon=True).start()
        try:
            yield
        except ChildDiedError:
            if errors:
                raise errors[0] from None
            raise
        finally:
            stop_event.set()

    def close(self) -> None:
        self.kill()
        self._pid = None
        with contextlib.suppress(OSError):
            self._stream.close()

    def _send_signal(self, signal_number: int) -> None:
        if pid := self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal_number)

    def _read_anonymous_bytes(self) -> int:
        """Return the resident memory that no file backs, or 0 if the process has ended or the system has no /proc."""
        try:
            _, resident_pages, file_pages, *_ = map(int, Path(f"/proc/{self._pid}/statm").read_text().split())
        except (OSError, ValueError):
            return 0
        return (resident_pages - file_pages) * mmap.PAGESIZE

    def _receive_message(self) -> Any:
        try:
            return pickle.load(self._stream)
        except TimeoutError:
            raise ChildDiedError(f"the child process timed out after {self._connection.gettimeout():g} s") from None
        except (EOFError, OSError, pickle.UnpicklingError):
            self._pid = None  # the system may reuse the pid
            raise ChildDiedError("the child process crashed or was killed") from None


class ForkServer:
    """Manages a zygote process that has imported `modules`. It starts on demand. All methods block."""

    def __init__(self, *modules: str) -> None:
        self._modules = modules
        self._zygote: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lock = threading.RLock()
        self._child_count = 0
        self._last_used = 0.0

    def start_zygote(self) -> socket.socket:
        """Start the zygote unless it is running, and return its control socket."""
        with self._lock:
            self._last_used = time.monotonic()
            if self._zygote is not None:
                process, control_socket = self._zygote
                if process.poll() is None:
                    return control_socket
            self.close()
            control_socket, zygote_socket = socket.socketpair()
            with zygote_socket:
                descriptor = zygote_socket.fileno()
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.zygote", str(descriptor), *self._modules],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[descriptor],
                    process_group=0,
                    env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
                )
            self._zygote = process, control_socket
            return control_socket

    @contextlib.contextmanager
    def run_child(
        self, task: Callable[..., None], *arguments: object, timeout: float | None = None
    ) -> Iterator[ChildProcess]:
        """Run `task(report, *arguments)` in a forked child, which is killed when the context exits.

        Iterating over the child raises ChildDiedError if it sends nothing for `timeout` seconds.
        """
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, contextlib.closing(ChildProcess(parent_socket)) as child:
            with child_socket, self._lock:
                socket.send_fds(self.start_zygote(), [b"."], [child_socket.fileno()])
                self._child_count += 1
            try:
                child.start_task(task, arguments, timeout)
                yield child
            finally:
                with self._lock:
                    self._child_count -= 1
                    self._last_used = time.monotonic()

    def close_if_idle(self) -> None:
        with self._lock:
            if self._child_count == 0 and time.monotonic() - self._last_used > _IDLE_TIMEOUT_SECONDS:
                self.close()

    def close(self) -> None:
        with self._lock:
            if self._zygote:
                process, control_socket = self._zygote
                self._zygote = None
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                control_socket.close()
                process.wait()
