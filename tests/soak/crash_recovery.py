"""Kill the server at random times during uploads. Acknowledged changes must persist, and no version may be partial."""

import http.client
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

from tests.server import ServerProcess, build_linear_model
from tests.soak import KeepAliveConnection, run_command_line

MODEL_WIDTH = 256
MODEL_NAMES = ("first", "second", "third")


def run_soak_test(directory, kill_count=100, seed=0):
    """Kill and restart a server with its store in `directory` `kill_count` times, and return the counts."""
    rng = random.Random(seed)
    scales = itertools.count(1)
    expected_scales = {name: {} for name in MODEL_NAMES}  # By model name, then by version.
    acknowledged_labels = {}  # The version of the label `latest`, by model name.
    verified_versions = set()
    interrupted_write_count = 0
    unacknowledged_version_count = 0

    def upload_versions_until_killed(server, name):
        connection = KeepAliveConnection(server)
        try:
            for scale in scales:
                status, response_body = connection.upload_model(name, build_linear_model(scale, MODEL_WIDTH))
                assert status == 200, response_body
                version = json.loads(response_body)["version"]
                assert version > max(expected_scales[name], default=0)
                expected_scales[name][version] = scale
                label_body = json.dumps({"version": version})
                assert connection.send_request("PUT", f"/v1/models/{name}/labels/latest", label_body)[0] == 200
                acknowledged_labels[name] = version
        except (OSError, http.client.HTTPException):
            connection.close()

    def verify_model(server, name):
        """Verify model `name`, and return the number of its versions that were committed but not acknowledged."""
        details = server.client.get(f"/v1/models/{name}/versions").json()
        listed_versions = {entry["version"] for entry in details.get("versions", [])}
        assert expected_scales[name].keys() <= listed_versions
        assert details.get("labels", {}).get("latest", 0) >= acknowledged_labels.get(name, 0)
        unacknowledged_versions = listed_versions - expected_scales[name].keys()
        for version in listed_versions:
            if (name, version) in verified_versions:
                continue
            url = f"/v1/models/{name}/versions/{version}:predict"
            [scale] = set(server.client.post(url, json={"instances": [[1] * MODEL_WIDTH]}).json()["predictions"][0])
            assert scale == expected_scales[name].setdefault(version, scale)
            verified_versions.add((name, version))
        model_directory = server.store / "models" / name
        assert model_directory.exists() == bool(listed_versions)
        if listed_versions:
            # One directory for each version, and the record.
            assert len(list(model_directory.iterdir())) == len(listed_versions) + 1
        return len(unacknowledged_versions)

    for start_index in range(kill_count + 1):
        with ServerProcess(directory) as server:
            unacknowledged_version_count += sum(verify_model(server, name) for name in MODEL_NAMES)
            assert not list(server.store.glob("work/*/*"))
            if start_index == kill_count:
                break
            with ThreadPoolExecutor(len(MODEL_NAMES)) as executor:
                futures = [executor.submit(upload_versions_until_killed, server, name) for name in MODEL_NAMES]
                time.sleep(rng.uniform(0.02, 0.4))
                server.kill()
            for future in futures:
                future.result()
            if any(path.name != "alive" for path in server.store.glob("work/*/*")):
                interrupted_write_count += 1
    return {
        "kill_count": kill_count,
        "interrupted_write_count": interrupted_write_count,
        "verified_version_count": len(verified_versions),
        "unacknowledged_version_count": unacknowledged_version_count,
    }


if __name__ == "__main__":
    run_command_line(run_soak_test)
