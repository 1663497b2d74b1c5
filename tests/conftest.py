"""Server process fixtures. Startup takes seconds, so most tests share `server` and use distinct model names."""

import contextlib

import pytest

from tests.server import ServerProcess


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server with default settings and an empty store, so it serves the example model `digits`."""
    with ServerProcess(tmp_path_factory.mktemp("server")) as server_process:
        yield server_process


@pytest.fixture
def start_server(tmp_path):
    """A factory for servers with custom options. The servers of one test share a store unless `store` is passed."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(ServerProcess(tmp_path, *args, **options))
