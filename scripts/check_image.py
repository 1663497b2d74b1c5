"""Run a built image with buildah, as root, and report its size, its startup time and a prediction.

    python scripts/check_image.py IMAGE [NAME=VALUE ...]

Each NAME=VALUE is an environment variable for the server. The check fails unless the server runs as a non-root user,
passes its health check, compiles no kernel and writes only to its volumes.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.server import find_free_port, wait_until

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "service/layerserve/examples"
BUILDAH_COMMAND = ["buildah", "--storage-driver", "vfs"]
# (verb and query, example file, content type)
EXAMPLE_REQUESTS = [("predict?top_k=1", "seven.png", "image/png"), ("evaluate", "samples.csv", "text/csv")]


def run_buildah(*arguments):
    """Run buildah with `arguments`, and return its standard output."""
    return subprocess.run([*BUILDAH_COMMAND, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def is_server_ready(client):
    try:
        return client.get("/v2/health/ready").is_success
    except httpx.TransportError:
        return False


def print_image_size(root_directory):
    paths = [path for path in root_directory.rglob("*") if path.is_file() and not path.is_symlink()]
    total_bytes = sum(path.stat().st_size for path in paths)
    installation_bytes = sum(path.stat().st_size for path in paths if path.is_relative_to(root_directory / "opt"))
    print(
        f"size: {total_bytes / 1e6:.0f} MB unpacked, "
        f"of which {installation_bytes / 1e6:.0f} MB is layerserve with its dependencies and kernels"
    )


def send_example_requests(client):
    """Predict, evaluate and upload a model. Raise httpx.HTTPStatusError if a request fails."""
    for verb, file_name, content_type in EXAMPLE_REQUESTS:
        body = (EXAMPLES_DIRECTORY / file_name).read_bytes()
        response = client.post(f"/v1/models/digits:{verb}", content=body, headers={"Content-Type": content_type})
        print(response.raise_for_status().text)
    model_content = (EXAMPLES_DIRECTORY / "digits/digits.keras").read_bytes()
    client.post("/v1/models/copy", files={"file": model_content}).raise_for_status()


def check_container(container, image_config, variables):
    """Start the server in `container` with the NAME=VALUE strings `variables`, and run the checks."""
    port = find_free_port()
    root_directory = Path(run_buildah("mount", container))
    print_image_size(root_directory)
    assert not [name for name in ("cc", "gcc", "clang") if (root_directory / "usr/bin" / name).exists()]

    variables = ["LAYERSERVE_HOST=127.0.0.1", f"LAYERSERVE_PORT={port}", *variables]
    run_arguments = ["run", "--isolation", "chroot", *(f"--env={variable}" for variable in variables), container, "--"]
    assert run_buildah(*run_arguments, "id", "-u") != "0"
    # The shell prints its pid just before the server starts, so the startup time excludes buildah's volume setup.
    command = [*BUILDAH_COMMAND, *run_arguments, "sh", "-c", 'echo $$; exec "$@" 2>&1', "sh"]
    with (
        subprocess.Popen([*command, *image_config["Entrypoint"]], stdout=subprocess.PIPE, text=True) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        server_pid = int(process.stdout.readline())
        start_time = time.time()
        try:
            wait_until(lambda: process.poll() is not None or is_server_ready(client))
            print(f"ready in {time.time() - start_time:.2f} s")
            send_example_requests(client)
            run_buildah(*run_arguments, *image_config["Healthcheck"]["Test"][1:])
        finally:
            os.kill(server_pid, signal.SIGTERM)
            server_log = process.stdout.read()
            print(server_log)
    assert "compiling kernel" not in server_log
    modified_paths = [
        path.relative_to(root_directory)
        for path in root_directory.rglob("*")
        if path.is_file() and path.lstat().st_mtime > start_time
    ]
    assert all(f"/{path.parts[0]}" in image_config["Volumes"] for path in modified_paths), modified_paths


def main(image, *variables):
    image_config = json.loads(run_buildah("inspect", "--type", "image", image))["Docker"]["config"]
    container = run_buildah("from", "--pull-never", image)
    try:
        check_container(container, image_config, variables)
    finally:
        run_buildah("rm", container)


if __name__ == "__main__":
    main(*sys.argv[1:])
