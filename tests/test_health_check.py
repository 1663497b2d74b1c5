"""The container's health check, which has to find the server without seeing its arguments."""

import os
import subprocess
import sys
import tempfile

import pytest

from tests.server import ServerProcess


def run_health_check(env):
    return subprocess.run(
        [sys.executable, "-m", "layerserve.health_check"], env=os.environ | env, check=False
    ).returncode


@pytest.mark.parametrize("host", ["127.0.0.1", "::"])
def test_health_check_follows_port_option_and_fails_without_server(host, tmp_path):
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for a run directory
        env = {"TMPDIR": directory, "LAYERSERVE_PORT": "1"}
        assert run_health_check(env) == 1
        with ServerProcess(tmp_path, "--host", host, env=env) as server:
            assert run_health_check(env) == 0
            server.kill()  # which leaves the run directory
            assert run_health_check(env) == 1
