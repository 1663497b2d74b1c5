"""The labels and pixel scaling of a served image model, from its settings and from the images that it is fitted on."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.serving.calls import assert_error_response, parse_response, wait_for_job

ZIP_HEADERS = {"content-type": "application/zip"}
PNG_HEADERS = {"content-type": "image/png"}
OBJECTIVE_OPTIONS = {"loss": "sparse_categorical_crossentropy", "metrics": "accuracy"}


def encode_png(gray_level):
    Image.new("L", (6, 4), gray_level).save(file := io.BytesIO(), "png")
    return file.getvalue()


def build_image_archive():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for index in range(8):
            archive.writestr(f"day/{index}.png", encode_png(255 - index))
            archive.writestr(f"night/{index}.png", encode_png(index))
    return file.getvalue()


def build_model_files(dense_config):
    layers = [
        {"class_name": "GlobalAveragePooling2D", "config": {"name": "pool", "batch_input_shape": [None, 2, 2, 1]}},
        {"class_name": "Dense", "config": {"name": "dense", **dense_config}},
    ]
    topology = {"class_name": "Sequential", "config": {"layers": layers}}
    return {"model.json": json.dumps({"modelTopology": topology}).encode()}


def upload_classifier(server, name, kernel):
    """Upload a model that selects one of two classes by mean brightness, and return its URL."""
    dense = {"units": len(kernel), "use_bias": False, "activation": "softmax" if len(kernel) > 1 else "sigmoid"}
    parse_response(server.upload_model(name, build_model_files(dense), initialize=True))
    parse_response(server.client.post(f"/v1/models/{name}:set_weights", json={"weights": [[kernel]], "promote": True}))
    return f"/v1/models/{name}"


def predict_label(server, model_url, gray_level):
    response = parse_response(
        server.client.post(f"{model_url}:predict?top_k=1", content=encode_png(gray_level), headers=PNG_HEADERS)
    )
    return response["predictions"][0][0]["label"]


@pytest.mark.parametrize("kernel", [[0, 0], [0]])
def test_fit_on_images_saves_directory_names_and_read_options(server, kernel):
    model_url = upload_classifier(server, f"fit-images-{len(kernel)}", kernel)
    assert_error_response(
        server.client.post(f"{model_url}:predict", content=encode_png(0), headers=PNG_HEADERS), 400, "scaling"
    )
    loss = OBJECTIVE_OPTIONS["loss"] if len(kernel) > 1 else "binary_crossentropy"
    query = {"loss": loss, "optimizer": "sgd", "scaling": "-1..1", "resize": "crop", "promote": True}
    job = wait_for_job(
        server,
        parse_response(
            server.client.post(f"{model_url}:fit", params=query, content=build_image_archive(), headers=ZIP_HEADERS),
            202,
        ),
    )
    assert job["promoted"], job
    assert (predict_label(server, model_url, 250), predict_label(server, model_url, 5)) == ("day", "night")
    exported = parse_response(server.client.get(f"{model_url}/model.json"))["userDefinedMetadata"]
    assert exported == {
        "pixel_scaling": "-1..1",
        "image_resize": "crop",
        "interpolation": "bilinear",
        "labels": ["day", "night"],
    }


def test_class_labels_setting_maps_directories_to_classes(server):
    model_url = upload_classifier(server, "relabeled", [-5, 5])
    client = server.client
    parse_response(client.get(f"{model_url}/model.json"))
    parse_response(
        client.put(f"{model_url}/settings", json={"class_labels": ["night", "day"], "pixel_scaling": "-1..1"})
    )
    evaluation = parse_response(
        client.post(
            f"{model_url}:evaluate", params=OBJECTIVE_OPTIONS, content=build_image_archive(), headers=ZIP_HEADERS
        )
    )
    assert evaluation["results"]["acc"] == 1
    query = OBJECTIVE_OPTIONS | {"rules": "acc >= 1"}
    assert parse_response(
        client.put(f"{model_url}/gate", params=query, content=build_image_archive(), headers=ZIP_HEADERS)
    )["current"]["passed"]
    for kernel, should_pass in (([5, -5], False), ([-6, 6], True)):
        assert (
            parse_response(client.post(f"{model_url}:set_weights", json={"weights": [[kernel]], "promote": True}))[
                "default"
            ]
            == should_pass
        )

    parse_response(client.post(f"{model_url}:edit", json={"edits": [{"op": "freeze"}], "save_as": "relabeled-copy"}))
    assert predict_label(server, "/v1/models/relabeled-copy", 250) == "day"
    assert parse_response(client.get(f"{model_url}/versions/2/model.json"))["userDefinedMetadata"]["labels"] == [
        "night",
        "day",
    ]
    with zipfile.ZipFile(io.BytesIO(client.get(f"{model_url}/versions/2/model.keras").content)) as archive:
        assert json.loads(archive.read("metadata.json"))["pixel_scaling"] == "-1..1"


def encode_dotted_png():
    """Return a PNG that a 2 x 2 model reads as white with a 2-pixel filter, and as nearly black with antialiasing."""
    is_sampled = np.isin(np.arange(16), [3, 4, 11, 12])
    Image.fromarray(np.outer(is_sampled, is_sampled).astype(np.uint8) * 255).save(file := io.BytesIO(), "png")
    return file.getvalue()


def predict_is_white(server, model_url, **query):
    response = server.client.post(
        f"{model_url}:predict", params=query, content=encode_dotted_png(), headers=PNG_HEADERS
    )
    scores = parse_response(response)["predictions"][0]
    return scores[1] > scores[0]


def run_fit(server, model_url, archive, **query):
    query = OBJECTIVE_OPTIONS | {"optimizer": "sgd", "promote": True} | query
    accepted = server.client.post(f"{model_url}:fit", params=query, content=archive, headers=ZIP_HEADERS)
    job = wait_for_job(server, parse_response(accepted, 202))
    assert job["promoted"], job


def test_interpolation_from_query_or_setting_applies_to_v1_and_v2(server):
    model_url = upload_classifier(server, "filtered", [-5, 5])

    def infer_is_white(**query):
        content = encode_dotted_png()
        body = struct.pack("<I", len(content)) + content
        [name] = [spec["name"] for spec in parse_response(server.client.get("/v2/models/filtered"))["inputs"]]
        tensor = {"name": name, "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": len(body)}}
        header = json.dumps({"inputs": [tensor]}).encode()
        headers = {"inference-header-content-length": str(len(header))}
        response = server.client.post("/v2/models/filtered/infer", params=query, content=header + body, headers=headers)
        scores = parse_response(response)["outputs"][0]["data"]
        return scores[1] > scores[0]

    for setting, query, expected in (
        (None, {}, True),
        (None, {"interpolation": "antialias"}, False),
        ("antialias", {}, False),
        ("antialias", {"interpolation": "nearest"}, True),
    ):
        settings = {"pixel_scaling": "-1..1", "interpolation": setting}
        parse_response(server.client.put(f"{model_url}/settings", json=settings))
        assert predict_is_white(server, model_url, **query) == infer_is_white(**query) == expected


def test_fit_with_interpolation_is_kept_by_version_and_export(server):
    model_url = upload_classifier(server, "fit-filter", [5, -5])
    run_fit(server, model_url, build_image_archive(), scaling="-1..1", interpolation="antialias")
    parse_response(
        server.upload_model("fit-export", {"m.keras": server.client.get(f"{model_url}/model.keras").content})
    )
    for url in (model_url, "/v1/models/fit-export"):
        assert predict_is_white(server, url) != predict_is_white(server, url, interpolation="bilinear")


def test_numbered_directories_require_class_order_until_fitted(server):
    model_url = upload_classifier(server, "numbered", [-5, 5])
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("10/a.png", encode_png(0))
        archive.writestr("9/a.png", encode_png(255))

    def evaluate_archive(**query):
        query |= OBJECTIVE_OPTIONS | {"scaling": "-1..1"}
        return server.client.post(f"{model_url}:evaluate", params=query, content=file.getvalue(), headers=ZIP_HEADERS)

    assert_error_response(evaluate_archive(), 400, "class_order")
    assert parse_response(evaluate_archive(class_order="numeric"))["results"]["acc"] == 0
    assert parse_response(evaluate_archive(class_order="alphabetical"))["results"]["acc"] == 1
    run_fit(server, model_url, file.getvalue(), scaling="-1..1", class_order="alphabetical")
    assert parse_response(evaluate_archive())["results"]["acc"] == 1
    assert predict_label(server, model_url, 255) == "9"
