"""A container's health check: `python -m layerserve.health_check` exits with 0 if the local server is ready.

The check does not see the server's arguments, so the server records its address in its run directory.
"""

import http.client
import sys
from pathlib import Path

from layerserve.utils.system import find_run_files

_ADDRESS_FILE = "address"
_TIMEOUT_SECONDS = 2.5
_LOOPBACK_ADDRESSES = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "localhost"}  # for each wildcard address


def write_address(run_directory: Path, host: str, port: int) -> None:
    (run_directory / _ADDRESS_FILE).write_text(f"{_LOOPBACK_ADDRESSES.get(host, host)} {port}")


def is_server_ready(address_path: Path) -> bool:
    try:
        host, port = address_path.read_text().split()
        connection = http.client.HTTPConnection(host, int(port), _TIMEOUT_SECONDS)
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == http.HTTPStatus.OK
    except (OSError, ValueError, http.client.HTTPException):
        return False


if __name__ == "__main__":
    sys.exit(0 if any(map(is_server_ready, find_run_files(_ADDRESS_FILE))) else 1)
