"""Install layerserve outside the checkout, from a wheel and from a git URL, and check its size and a prediction.

The git URL installs the last commit, and the wheel installs the working tree.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
MAX_INSTALLED_BYTES = 400e6
STARTUP_TIMEOUT_SECONDS = 180
EXPECTED_DIGIT = 7


def run_pip(venv_directory, *arguments):
    command = [sys.executable, "-m", "pip", "--python", venv_directory / "bin/python", "--quiet", *arguments]
    subprocess.run(command, check=True, cwd=venv_directory)


def predict_example_digit(venv_directory, store_directory):
    """Start the server that is installed in `venv_directory`, and return the digit it predicts for request.json."""
    executable = venv_directory / "bin/layerserve"
    working_directory = venv_directory.parent
    subprocess.run([executable, "example"], check=True, cwd=working_directory, stdout=subprocess.DEVNULL)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [executable, "serve", "--port", str(port), "--store", store_directory, "--log-level", "warning"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, cwd=working_directory) as process:
        try:
            wait_for_server(process, url)
            urllib.request.urlopen(f"{url}/console/main.js").close()
            body = (working_directory / "request.json").read_bytes()
            with urllib.request.urlopen(f"{url}/v1/models/digits:predict", body) as response:
                [scores] = json.load(response)["predictions"]
        finally:
            process.terminate()
    return scores.index(max(scores))


def wait_for_server(process, url):
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while not is_server_ready(url):
        if process.poll() is not None:
            sys.exit(f"the server exited with status {process.returncode} before it was ready")
        if time.monotonic() > deadline:
            sys.exit(f"the server at {url} was not ready after {STARTUP_TIMEOUT_SECONDS} s")
        time.sleep(0.1)


def is_server_ready(url):
    try:
        urllib.request.urlopen(f"{url}/v2/health/ready").close()
    except OSError:
        return False
    return True


def main():
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        venv_directory = directory / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv_directory], check=True)
        run_pip(venv_directory, "wheel", "--no-deps", "--wheel-dir", directory, REPOSITORY_ROOT)
        sources = {"wheel": next(directory.glob("*.whl")), "git": f"git+{REPOSITORY_ROOT.as_uri()}"}
        for source_type, source in sources.items():
            run_pip(venv_directory, "install", "--constraint", REPOSITORY_ROOT / "constraints.txt", source)
            installed_bytes = sum(path.stat().st_size for path in (venv_directory / "lib").rglob("*") if path.is_file())
            digit = predict_example_digit(venv_directory, directory / source_type)
            print(f"from {source_type}: {installed_bytes / 1e6:.0f} MB installed, predicted digit {digit}")
            if digit != EXPECTED_DIGIT:
                sys.exit(f"expected the digit {EXPECTED_DIGIT}, got {digit}")
            if installed_bytes > MAX_INSTALLED_BYTES:
                sys.exit(f"expected at most {MAX_INSTALLED_BYTES:,.0f} installed bytes, got {installed_bytes:,}")
            run_pip(venv_directory, "uninstall", "--yes", "layerserve")


if __name__ == "__main__":
    main()
