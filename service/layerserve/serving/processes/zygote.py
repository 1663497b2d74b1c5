"""The fork server's process: `python -m layerserve.serving.processes.zygote FD MODULE...`.

It imports the modules once, and forks a child for each task. Forking the server would copy its memory and its threads'
locks, and starting a new interpreter for each task is too slow.
"""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from layerserve.errors import LayerserveError


def _serve_fork_requests(control_socket: socket.socket) -> None:
    """Fork a child for each socket descriptor that arrives on `control_socket`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    gc.freeze()
    while True:
        _, descriptors, _, _ = socket.recv_fds(control_socket, 1, 1)
        if not descriptors:
            break
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control_socket.close()
                _run_task(connection)
    # The server has exited or closed the socket. The process group contains only the zygote and its children.
    os.killpg(0, signal.SIGKILL)


def _run_task(connection: socket.socket) -> NoReturn:
    """Send the pid, receive a task, and run it.

    Sends ("item", value) for each reported value, then ("done", None), ("error", exception) or ("died", reason).
    """
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer selects this process first
        stream = connection.makefile("rwb")

        def send_message(message: object) -> None:
            pickle.dump(message, stream, protocol=5)
            stream.flush()

        send_message(os.getpid())
        try:
            task, arguments = pickle.load(stream)
            task(lambda item: send_message(("item", item)), *arguments)
            send_message(("done", None))
        except LayerserveError as error:
            send_message(("error", error))
        except MemoryError:
            send_message(("died", "the child process ran out of memory"))
        except Exception as error:
            traceback.print_exc()
            send_message(("died", f"the child process raised {type(error).__name__}"))
    finally:
        os._exit(0)


if __name__ == "__main__":
    for module in sys.argv[2:]:
        importlib.import_module(module)
    _serve_fork_requests(socket.socket(fileno=int(sys.argv[1])))
