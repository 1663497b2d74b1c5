"""Write a store with another release's server, and record that release's responses for it.

    python -m tests.serving.storage.write_store PYTHON OUTPUT_DIRECTORY

PYTHON is the interpreter of an environment in which the release is installed. Never regenerate an existing store: add
one beside it.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from tests.fixtures import get_fixture_case
from tests.server import ServerProcess, build_linear_model
from tests.serving.calls import get_model_details, parse_response, wait_for_job, write_files

INSTANCES = [[1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0, 2, 0], [0, 0, 0, 1]]
TRAINING_DATA = {"inputs": INSTANCES, "targets": [0, 1, 1, 0], "epochs": 3, "batch_size": 2, "shuffle": False}
COMPILE_OPTIONS = {"optimizer": "adam", "loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
CLASSIFIER_LAYER = {"class_name": "Dense", "config": {"name": "head", "units": 2, "activation": "softmax"}}

# Each read option and each evaluate option changes the result: `id` is not an input, and `steps` skips the last rows.
GATE_CSV = """\
id;d;c;b;a;class;importance
1;0;0;0;1;left;1
2;0;0;1;0;right;2
3;0;2;0;0,5;right;0,5
4;1;0;0;0;left;1
5;9;9;9;9;left;1
"""
GATE_OPTIONS = {
    "rules": ["loss <= serving", "acc >= 0"],
    "target": ["class"],
    "columns": ["a", "b", "c", "d"],
    "weight": "importance",
    "header": True,
    "decimal": ",",
    "loss": "sparse_categorical_crossentropy",
    "metrics": ["accuracy"],
    "weighted_metrics": ["sparse_categorical_crossentropy"],
    "loss_weights": [2],
    "batch_size": 2,
    "steps": 2,
}
PATH_GATE = {"inputs": [[1] * 4], "targets": [[1] * 4], "loss": "mse", "rules": ["loss <= serving"]}


def populate_store(server):
    """Create `imported` (a .keras upload) and `classifier` (two uploads, an edit, a fit), and gate `watched`."""
    client = server.client
    url = "/v1/models/classifier"
    parse_response(server.upload_model("imported", get_fixture_case("keras3-mlp").path))
    parse_response(server.upload_model("classifier", build_linear_model(2)))
    edits = [{"op": "freeze"}, {"op": "add", "layer": CLASSIFIER_LAYER}]
    parse_response(client.post(f"{url}:edit", json={"edits": edits, "seed": 1, "promote": True}))
    parse_response(client.put(f"{url}/settings", json={"class_labels": ["left", "right"], "pixel_scaling": "0..1"}))
    accepted = parse_response(client.post(f"{url}:fit", json=TRAINING_DATA | COMPILE_OPTIONS), 202)
    assert wait_for_job(server, accepted)["version"] == 3
    parse_response(server.upload_model("classifier", build_linear_model(3), promote=False))
    parse_response(client.delete(f"{url}/versions/4"))
    parse_response(client.put(f"{url}/labels/stable", json={"version": 2}))
    parse_response(client.put(f"{url}/labels/canary", json={"version": 3}))
    files = {"data": ("gate.csv", GATE_CSV)}
    parse_response(client.put(f"{url}/gate", files=files, data={"options": json.dumps(GATE_OPTIONS)}))
    parse_response(client.put("/v1/models/watched/labels/stable", json={"version": 1}))
    parse_response(client.put("/v1/models/watched/gate", json=PATH_GATE))


def query_store(server):
    """Return the responses of a server on the populated store. The last requests add versions to it."""
    client = server.client
    url = "/v1/models/classifier"

    def predict_rows(model, instances=INSTANCES):
        return parse_response(client.post(f"/v1/models/{model}:predict", json={"instances": instances}))["predictions"]

    def get_stored_details(name):
        details = get_model_details(server, name)
        for version in details["versions"]:
            del version["in_memory"], version["state"]
        return details

    def run_fit(**options):
        accepted = parse_response(client.post(f"{url}/versions/3:fit", json=TRAINING_DATA | options), 202)
        job = wait_for_job(server, accepted)
        predictions = predict_rows(f"classifier/versions/{job['version']}")
        return {"version": job["version"], "history": job["history"], "predictions": predictions}

    routes = ("", "/versions/1", "/versions/2", "/versions/3", "/labels/stable", "/labels/canary")
    return {
        "models": parse_response(client.get("/v1/models")),
        "details": {name: get_stored_details(name) for name in ("classifier", "imported")},
        "jobs": parse_response(client.get("/v1/jobs")),
        "predictions": {route: predict_rows(f"classifier{route}") for route in routes},
        "imported_predictions": predict_rows("imported", get_fixture_case("keras3-mlp").inputs[0].tolist()),
        "top_classes": parse_response(client.post(f"{url}:predict?top_k=1", json={"instances": INSTANCES})),
        "parameter_counts": parse_response(client.get(f"{url}/versions/3/summary"))["params"],
        "gate_report": parse_response(client.post(f"{url}/versions/3:promote"))["gate"],
        "resumed_fit": run_fit(),
        "restarted_fit": run_fit(**COMPILE_OPTIONS),
    }


def write_store(python, output_directory):
    output_directory.mkdir()
    with tempfile.TemporaryDirectory() as directory:
        watched_directory = write_files(Path(directory, "watched"), build_linear_model(3))
        with ServerProcess(directory, watched_directory, python=python) as server:
            populate_store(server)
        shutil.copytree(server.store, output_directory / "store", ignore=shutil.ignore_patterns("reserve", "*.lock"))
        with ServerProcess(directory, watched_directory, python=python) as server:
            responses = query_store(server)
    (output_directory / "responses.json").write_text(json.dumps(responses, indent=1) + "\n")


if __name__ == "__main__":
    write_store(sys.argv[1], Path(sys.argv[2]))
