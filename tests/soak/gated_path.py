"""Modify the files of a watched PATH with a quality gate at random, between promotions, label changes and kills.

Files change both while the server runs and while it is stopped. The default version must always respond, and neither
it nor a label may serve files that fail the gate.
"""

import random
import shutil
import time

from tests.server import ServerProcess, build_linear_model
from tests.serving.calls import GATE_DATA, get_model_details, parse_response, predict_scale, write_files
from tests.soak import run_command_line

# The loss of a linear model on GATE_DATA is (scale - 1) ** 2.
GATE_RULE = "loss <= 4"
PASSING_SCALES = (1, 2, 3)
FAILING_SCALES = (4, 5)
MAX_VERSION = 5
MODEL_URL = "/v1/models/m"
POLL_INTERVAL_SECONDS = 0.02


def run_soak_test(directory, kill_count=30, steps_per_kill=25, worker_count=1, seed=0):
    """Run `steps_per_kill` random steps before each of `kill_count` kills, with all files in `directory`."""
    rng = random.Random(seed)
    model_directory = directory / "m"
    server_arguments = (f"m={model_directory}", "--poll-interval", POLL_INTERVAL_SECONDS, "--workers", worker_count)
    observed_scales = set()

    def modify_random_version():
        version_directory = model_directory / str(rng.randint(1, MAX_VERSION))
        match rng.randrange(5):
            case 0:
                shutil.rmtree(version_directory, ignore_errors=True)
            case 1:
                write_files(version_directory, {"weights.bin": b"truncated"})
            case _:
                write_files(version_directory, build_linear_model(rng.choice(PASSING_SCALES + FAILING_SCALES)))

    write_files(model_directory / "1", build_linear_model(3))
    for kill_index in range(kill_count):
        with ServerProcess(directory, *server_arguments) as server:
            if kill_index == 0:
                parse_response(server.client.put(f"{MODEL_URL}/gate", json=GATE_DATA | {"rules": [GATE_RULE]}))
            for _ in range(steps_per_kill):
                version = rng.randint(1, MAX_VERSION)
                match rng.randrange(4):
                    case 0:
                        server.client.post(f"{MODEL_URL}/versions/{version}:promote")
                    case 1:
                        server.client.put(f"{MODEL_URL}/labels/l", json={"version": version})
                    case _:
                        modify_random_version()
                time.sleep(rng.uniform(0, 6 * POLL_INTERVAL_SECONDS))
                default_result = predict_scale(server, "m")
                label_result = predict_scale(server, "m/labels/l")
                # A label returns 400 or 404 until it is set, and while the directory of its version is missing.
                assert default_result in PASSING_SCALES and label_result in (*PASSING_SCALES, 400, 404), (
                    f"the default version returned {default_result} and the label {label_result}: "
                    f"{get_model_details(server, 'm')}\n{server.read_log()[-3000:]}"
                )
                observed_scales.add(default_result)
            server.kill()
        for _ in range(rng.randrange(3)):
            modify_random_version()
    return {
        "kill_count": kill_count,
        "step_count": kill_count * steps_per_kill,
        "observed_scales": sorted(observed_scales),
    }


if __name__ == "__main__":
    run_command_line(run_soak_test)
