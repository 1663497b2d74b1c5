"""Runs the application under uvicorn. A process that only supervises workers imports neither FastAPI nor numba."""

import logging
import signal
import socket
import sys
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from layerserve.errors import ConflictError, LayerserveError
from layerserve.serving.log_config import build_logging_config
from layerserve.serving.settings import Settings
from layerserve.serving.startup import prepare_server

if TYPE_CHECKING:
    from fastapi import FastAPI

WORKER_HEALTH_CHECK_TIMEOUT_SECONDS = 60  # after which the supervisor replaces an unresponsive worker
# Import paths, so that only the workers import these classes.
FAST_PATH_PROTOCOL = "layerserve.api.fast_path.protocol:FastPathProtocol"
ASGI_ONLY_PROTOCOL = "layerserve.api.http.connection:LimitedHttpProtocol"

logger = logging.getLogger(__name__)


def create_app(settings: Settings) -> "FastAPI":
    """Return the ASGI application. Any ASGI server can run it; `serve` adds connection limits and the fast path."""
    from layerserve.api.app import build_app

    return build_app(settings)


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT, and return when the requests in flight are complete."""
    with (
        _bind_socket(settings) as listener,
        prepare_server(replace(settings, port=listener.getsockname()[1])) as settings,
    ):
        config = uvicorn.Config(
            partial(create_app, settings),
            factory=True,
            workers=settings.workers,
            http=FAST_PATH_PROTOCOL if settings.fast_path else ASGI_ONLY_PROTOCOL,
            ws="none",
            lifespan="on",
            log_config=build_logging_config(settings),
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=settings.drain_timeout,  # type: ignore[arg-type]
            timeout_worker_healthcheck=WORKER_HEALTH_CHECK_TIMEOUT_SECONDS,
        )
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        logger.info("starting on http://%s:%d (console at /, API docs at /docs)", host, settings.port)
        if settings.workers > 1:
            worker_socket: Any = _PerWorkerSocket(settings) if sys.platform == "linux" else listener
            supervisor = _Supervisor(config, [worker_socket])
            supervisor.run()
            if any(process.exitcode == STARTUP_FAILURE for process in supervisor.processes):
                raise LayerserveError("a worker failed to start; see the log above for the cause")
        else:
            server = uvicorn.Server(config)
            # uvicorn raises the signal again after draining, and the default handler would skip our cleanup.
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(signal_number, server.handle_exit)
            server.run([listener])
        logger.info("stopped")


class _Supervisor(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        for process in self.processes:
            process.child_conn.close()  # or a worker that exits during a health check would cost the full timeout
        super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        for listener in self.sockets:
            listener.close()  # or new connections would wait in its backlog while the workers drain
        super().terminate_all()


class _PerWorkerSocket:
    """Unpickles as a new SO_REUSEPORT socket in each worker.

    Linux distributes connections evenly among such sockets. From one shared socket, the worker that wakes first
    accepts a whole burst.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __reduce__(self) -> tuple[Any, ...]:
        return _bind_socket, (self._settings, True)

    def close(self) -> None:
        pass


def _create_socket(host: str) -> tuple[socket.socket, str]:
    """Return a TCP socket and the address to bind it to. "::" means all addresses, even on a system without IPv6."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if host == "::":
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return listener, host


def _bind_socket(settings: Settings, reuse_port: bool = False) -> socket.socket:
    listener, host = _create_socket(settings.host)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if reuse_port:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        listener.bind((host, settings.port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ConflictError(
            f"cannot listen on {settings.host} port {settings.port}: {getattr(error, 'strerror', error)}; "
            "choose another with --host or --port"
        ) from None
    return listener
