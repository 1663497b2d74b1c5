"""Image versions and gates in a store that commit 297f35a wrote. Never regenerate it.

It was written by `python -m tests.data.images.test_released_store PYTHON`, with that release's interpreter as PYTHON.
"""

import io
import json
import shutil
import sys
import tempfile
import zipfile

import numpy as np

from tests.api.management.test_image_classes import (
    OBJECTIVE_OPTIONS,
    PNG_HEADERS,
    ZIP_HEADERS,
    encode_dotted_png,
    run_fit,
    upload_classifier,
)
from tests.data.images.samples import encode_image
from tests.server import ServerProcess
from tests.serving.calls import parse_response
from tests.serving.storage.test_compatibility import STORES_DIRECTORY, convert_floats_to_approx

DIRECTORY = STORES_DIRECTORY / "297f35a-images"


def populate_store(server):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in ("2", "11"):
            archive.writestr(f"{name}/a.png", encode_dotted_png())
    model_url = upload_classifier(server, "fitted", [index / 1000 for index in range(12)])
    run_fit(server, model_url, file.getvalue(), scaling="0..255", epochs=1)
    layers = [
        {"class_name": "GlobalAveragePooling2D", "config": {"name": "pool", "batch_input_shape": [None, 2, 2, 1]}},
        {"class_name": "RepeatVector", "config": {"name": "repeat", "n": 1}},
        {"class_name": "ZeroPadding1D", "config": {"name": "pad", "padding": [2, 9]}},
        {"class_name": "Flatten", "config": {"name": "flatten"}},
        {"class_name": "Softmax", "config": {"name": "softmax"}},
    ]
    topology = {"modelTopology": {"class_name": "Sequential", "config": {"layers": layers}}}
    for promote in (True, False):
        parse_response(server.upload_model("uploaded", {"model.json": json.dumps(topology).encode()}, promote=promote))
    query = OBJECTIVE_OPTIONS | {"scaling": "0..1", "rules": "acc >= 0"}
    parse_response(
        server.client.put("/v1/models/uploaded/gate", params=query, content=file.getvalue(), headers=ZIP_HEADERS)
    )


def query_store(server):
    def predict_image(content):
        return parse_response(server.client.post("/v1/models/fitted:predict", content=content, headers=PNG_HEADERS))

    def get_gate_results(version_path):
        return parse_response(server.client.post(f"/v1/models/{version_path}:promote"))["gate"]["candidate"]["results"]

    return {
        "resized": predict_image(encode_dotted_png()),
        "16_bit": predict_image(encode_image(np.full((2, 2), 1000, np.uint16))),
        "gate": get_gate_results("uploaded/versions/2"),
    }


def test_released_store_fitted_version_and_gate_keep_image_options(start_server, tmp_path):
    server = start_server(store=shutil.copytree(DIRECTORY / "store", tmp_path / "store"))
    expected = json.loads((DIRECTORY / "responses.json").read_text())
    assert query_store(server) == convert_floats_to_approx(expected)
    exported = parse_response(server.client.get("/v1/models/fitted/versions/3/model.json"))
    assert exported["userDefinedMetadata"]["interpolation"] == "antialias"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ServerProcess(directory, python=sys.argv[1]) as server:
        populate_store(server)
        shutil.copytree(server.store, DIRECTORY / "store", ignore=shutil.ignore_patterns("reserve", "*.lock", "work"))
        (DIRECTORY / "responses.json").write_text(json.dumps(query_store(server), indent=1) + "\n")
