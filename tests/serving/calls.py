"""Request bodies, HTTP calls and process queries that the server tests share."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from tests.server import wait_until

PREDICT_BODY = {"instances": [[1, 1, 1, 1]]}
# The data set is y = x, so a linear model's mean squared error is (scale - 1) ** 2.
GATE_DATA = {"inputs": [[1, 1, 1, 1]] * 2, "targets": [[1, 1, 1, 1]] * 2, "loss": "mse"}
SGD_OPTIMIZER = {"class_name": "SGD", "config": {"learning_rate": 0.25}}
# A fit that does not finish within a test.
LONG_FIT_BODY = {
    "inputs": [[1, 1, 1, 1]] * 200,
    "targets": [[1, 1, 1, 1]] * 200,
    "loss": "mse",
    "optimizer": "sgd",
    "epochs": 100_000,
    "batch_size": 1,
}


def parse_response(response, status=200):
    """Assert that `response` has the status code `status`, and return its JSON body."""
    assert response.status_code == status, response.text
    return response.json()


def assert_error_response(response, status, *fragments):
    """Assert that `response` has the status code `status` and an error with all `fragments`. Return the error."""
    error = parse_response(response, status)["error"]
    assert all(fragment in error for fragment in fragments), error
    return error


def predict_scale(server, model, **options):
    """Return the scale of the linear model at /v1/models/`model`, or the status code if the request fails."""
    response = server.client.post(f"/v1/models/{model}:predict", json=PREDICT_BODY, **options)
    return response.json()["predictions"][0][0] if response.is_success else response.status_code


def get_model_details(server, name):
    return parse_response(server.client.get(f"/v1/models/{name}/versions"))


def get_versions(server, name):
    """Return the details of each version of model `name`, by version number."""
    return {version["version"]: version for version in get_model_details(server, name)["versions"]}


def get_job(server, accepted):
    """Return the current state of a job, given the body `accepted` of the 202 response that started it."""
    return parse_response(server.client.get(f"/v1/jobs/{accepted['job']}"))


def wait_for_job(server, accepted):
    """Return the final state of a job, given the body `accepted` of the 202 response that started it."""

    def get_finished_job():
        job = get_job(server, accepted)
        return None if job["state"] == "running" else job

    return wait_until(get_finished_job, 120, "the end of the job")


def write_files(directory, files):
    """Write `files`, a dict from name to bytes, into `directory`, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return directory


def list_child_pids(pid):
    paths = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child_pid) for path in paths for child_pid in path.read_text().split()]


def list_forked_pids(server, module):
    """Return the pids of the children of the fork server that has `module` in its command line."""
    zygote_pids = [
        pid
        for pid in list_child_pids(server.process.pid)
        if module.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]
    return [pid for zygote_pid in zygote_pids for pid in list_child_pids(zygote_pid)]


def get_niceness(pid):
    return os.getpriority(os.PRIO_PROCESS, pid)


@contextlib.contextmanager
def run_process(command, env, log_path):
    with log_path.open("wb") as output:
        arguments = [str(argument) for argument in command]
        process = subprocess.Popen(arguments, env=os.environ | env, stdout=output, stderr=output, process_group=0)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log_path.read_text()[-3000:])
