"""Request bodies that are files: NumPy arrays, images, and streamed datasets."""

import base64
import gzip
import io
import json

import numpy as np
import pytest
from PIL import Image

from tests.api.wire import assert_close, assert_error_response

CSV_HEADERS = {"content-type": "text/csv"}
NDJSON_HEADERS = {"content-type": "application/x-ndjson"}


def save_to_bytes(save_to_file, *args, **kwargs):
    buffer = io.BytesIO()
    save_to_file(buffer, *args, **kwargs)
    return buffer.getvalue()


def format_csv(*columns):
    return "".join(",".join(map(str, row)) + "\n" for row in np.column_stack(columns).tolist())


def test_predict_npy_body_returns_npy_or_accepted_format(server, served_case):
    name, case = served_case("keras3-mlp")
    url = f"/v1/models/{name}:predict"
    body = save_to_bytes(np.save, case.inputs[0].astype(">f8"))
    response = server.client.post(url, content=body)
    assert response.headers["content-type"] == "application/x-npy"
    assert_close(np.load(io.BytesIO(response.content)), case.outputs[0])
    response = server.client.post(url, content=body, headers={"accept": "text/csv;q=0.5, application/json"})
    assert_close(response.json()["predictions"], case.outputs[0])
    assert "size" in assert_error_response(server.client.post(url, content=body[:-1]))


def test_predict_npz_body_returns_npz(server, served_case):
    name, case = served_case("keras3-two-inputs")
    body = save_to_bytes(np.savez_compressed, right=case.inputs[1], left=case.inputs[0])
    outputs = np.load(io.BytesIO(server.client.post(f"/v1/models/{name}:predict", content=body).content))
    assert_close(outputs["kind"], case.outputs[0])
    assert_close(outputs["similarity"], case.outputs[1])


def test_predict_raw_multipart_or_base64_images_match_pixel_input(server, served_case):
    name, _ = served_case("tfjs-cnn")
    url = f"/v1/models/{name}:predict"
    pixels = np.random.default_rng(0).integers(0, 256, (2, 12, 10, 3), np.uint8)
    png_files = [save_to_bytes(Image.fromarray(image).save, "PNG") for image in pixels]
    expected = server.client.post(url, json={"instances": (pixels / 255).tolist()}).json()["predictions"]
    # The server never infers the pixel scaling.
    assert "0..1" in assert_error_response(server.client.post(url, content=png_files[0]))

    def fetch_predictions(**body):
        return server.client.post(url, params={"scaling": "0..1"}, **body).json()["predictions"]

    instances = [{"b64": base64.b64encode(content).decode()} for content in png_files]
    assert_close(fetch_predictions(content=png_files[0]), expected[:1])
    assert_close(fetch_predictions(files=[("file", ("a.png", content)) for content in png_files]), expected)
    assert_close(fetch_predictions(json={"instances": instances}), expected)
    assert "query" in assert_error_response(server.client.post(url, files={"file": png_files[0]}, data={"top_k": "1"}))

    server.client.put(f"/v1/models/{name}/settings", json={"pixel_scaling": "0..1"}).raise_for_status()
    assert_close(server.client.post(url, content=png_files[1]).json()["predictions"], expected[1:])


def test_predict_csv_or_ndjson_body_returns_same_format(server, served_case):
    name, case = served_case("keras3-mlp")
    url = f"/v1/models/{name}:predict"
    inputs = np.tile(case.inputs[0], (500, 1))
    expected = np.tile(case.outputs[0], (500, 1))
    csv_body = format_csv(inputs).encode()
    chunks = (csv_body[start : start + 70_001] for start in range(0, len(csv_body), 70_001))
    response = server.client.post(url, content=chunks, headers=CSV_HEADERS)
    assert response.text.startswith("classes_0,classes_1,classes_2\n")
    assert_close(np.loadtxt(io.StringIO(response.text), delimiter=",", skiprows=1), expected)

    ndjson_body = gzip.compress("\n".join(map(json.dumps, inputs.tolist())).encode(), 1)
    headers = NDJSON_HEADERS | {"content-encoding": "gzip"}
    response = server.client.post(url, content=ndjson_body, headers=headers, params={"batch_size": 10, "steps": 3})
    assert_close([json.loads(line) for line in response.text.splitlines()], expected[:30])

    response = server.client.post(url, content=csv_body + b"1,2,x,4\n", headers=CSV_HEADERS)
    assert "18501" in assert_error_response(response).replace(",", "")  # the number of the invalid line


def test_predict_row_dependent_model_uses_batch_size(server, served_case):
    name, case = served_case("keras3-op-across-rows")
    body = format_csv(np.tile(case.inputs[0], (2, 1)))
    headers = CSV_HEADERS | {"accept": "application/json"}
    response = server.client.post(f"/v1/models/{name}:predict?batch_size=3", content=body, headers=headers)
    assert_close([row["flip"] for row in response.json()["predictions"]], np.tile(case.outputs[3], (2, 1)))


def test_evaluate_csv_ndjson_or_npz_body_matches_keras(server, served_case):
    name, case = served_case("keras3-mlp")
    url = f"/v1/models/{name}:evaluate"
    [inputs] = case.inputs
    [targets] = case.targets
    expected = {"results": pytest.approx(case.metadata["evaluate"]["expected"], rel=1e-4), "samples": 37}
    csv_body = "class_id,a,b,c,d\n" + format_csv(targets.argmax(1), inputs)
    ndjson_body = "\n".join(
        json.dumps({"inputs": input_row, "targets": target_row})
        for input_row, target_row in zip(inputs.tolist(), targets.tolist(), strict=True)
    )
    npz_body = save_to_bytes(np.savez, x=inputs, y=targets)
    assert server.client.post(f"{url}?target=class_id", content=csv_body, headers=CSV_HEADERS).json() == expected
    assert server.client.post(url, content=ndjson_body, headers=NDJSON_HEADERS).json() == expected
    assert server.client.post(url, content=npz_body, headers={"content-type": "application/x-npz"}).json() == expected
    response = server.client.post(f"{url}?batch_size=5&steps=2", content=ndjson_body, headers=NDJSON_HEADERS)
    assert response.json()["samples"] == 10
