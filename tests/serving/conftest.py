"""Fixtures for the tests that start external services on loopback."""

import contextlib
import os
import shutil
import socket
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.server import find_free_port, wait_until
from tests.serving.calls import run_process

S3_CLIENT_ENV = {
    "AWS_ACCESS_KEY_ID": "test-user",
    "AWS_SECRET_ACCESS_KEY": "test-password",
    "AWS_DEFAULT_REGION": "us-east-1",
}


@pytest.fixture
def offline_env(tmp_path):
    """Environment variables that restrict boto3, MinIO and Ray to loopback. A local proxy checks that they comply."""
    # Without this file, Ray queries the cloud metadata endpoints, even with usage reporting disabled.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
        yield {
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            "HOME": str(tmp_path),
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),  # the compiled kernels
            "AWS_EC2_METADATA_DISABLED": "true",
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{find_free_port()}",  # Ray reports even the opt-out
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on 127.0.0.1
        }
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            print(proxy.accept()[0].recv(200))


def is_url_healthy(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False).is_success


@pytest.fixture
def minio(tmp_path, offline_env):
    executable = shutil.which("minio")
    assert executable, "these tests need `minio` on PATH: conda-forge's minio-server"
    (tmp_path / "minio/bucket").mkdir(parents=True)
    address = f"127.0.0.1:{find_free_port()}"
    account_env = {"MINIO_ROOT_USER": "test-user", "MINIO_ROOT_PASSWORD": "test-password"}
    client_env = S3_CLIENT_ENV | {"AWS_ENDPOINT_URL": f"http://{address}"}
    command = [executable, "server", tmp_path / "minio", "--address", address, "--quiet"]
    with run_process(command, offline_env | account_env, tmp_path / "minio.log") as process:
        wait_until(lambda: is_url_healthy(f"http://{address}/minio/health/cluster"))
        yield SimpleNamespace(
            options={"store": "s3://bucket/layerserve", "env": offline_env | client_env}, process=process
        )
