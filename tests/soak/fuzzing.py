"""Send mutated model files and request bodies, derived from the fixtures, to a server with a 2 GB memory limit.

The server must not crash, hang or return a 5xx status, and no response may contain a traceback or a server path.
"""

import base64
import collections
import io
import json
import random
import sys
import time

import numpy as np

from layerserve import examples
from tests.fixtures import FixtureCase, get_fixture_case
from tests.soak import KeepAliveConnection, limit_memory, run_command_line
from tests.soak.model_fuzzing import SEED_DIRECTORY_NAMES, iter_mutated_models
from tests.soak.mutators import mutate_bytes, mutate_file
from tests.soak.seeds import load_case

TARGET_CASE_NAMES = (
    "tfjs-mlp",
    "keras3-two-inputs",
    "keras2-masked-bilstm",
    "keras3-text-classifier",
    "keras2-stateful",
)
V2_DATATYPES = {"f": "FP32", "i": "INT32"}  # By NumPy dtype kind.
JSON_CONTENT_TYPE = "application/json"
FILE_SUFFIXES = {JSON_CONTENT_TYPE: ".json", "application/x-npz": ".npz"}  # By content type.


def run_soak_test(server, file_count=10_000, body_count=90_000, seed=0, duration_seconds=0):
    """Send `file_count` mutated models and `body_count` mutated bodies. Return the response counts by status.

    With `duration_seconds`, send mutated models for that long instead of `file_count` of them.
    """
    connection = KeepAliveConnection(server)
    response_counts = collections.Counter()
    failures = []
    slowest_request = (0, "")  # (seconds, description)

    def send_and_check_request(category, description, send_function, *arguments):
        nonlocal slowest_request
        description = f"{category} {description}"
        start_time = time.monotonic()
        try:
            status, response_body = send_function(*arguments)
        except OSError as error:
            raise AssertionError(f"{description}: {error!r}\n{server.read_log()[-3000:]}") from None
        slowest_request = max(slowest_request, (round(time.monotonic() - start_time, 2), description))
        response_counts[f"{category} {status}"] += 1
        has_leak = any(text.encode() in response_body for text in ("Traceback", str(server.store), sys.prefix))
        if status >= 500 or has_leak or (status >= 400 and not json.loads(response_body)["error"]):
            failures.append(f"{description}: {status} {response_body[:300]}")
        return status

    directory_names = ("models", *SEED_DIRECTORY_NAMES)
    for description, arrays, files in iter_mutated_models(directory_names, seed, file_count, duration_seconds):
        if send_and_check_request("file", description, connection.upload_model, "mutant", files) == 200:
            arrays_by_name = dict(zip(_get_input_names(connection, "mutant"), arrays, strict=False))
            body = json.dumps(
                {"inputs": {name: array.tolist() for name, array in arrays_by_name.items()}}, default=_encode_bytes
            )
            path = "/v1/models/mutant:predict"
            send_and_check_request(
                "prediction", f"with file {description}", connection.send_request, "POST", path, body
            )
            assert connection.send_request("DELETE", "/v1/models/mutant")[0] == 200

    requests, sampling_weights = _prepare_valid_requests(connection) if body_count else ((), ())
    for index in range(body_count):
        rng = random.Random(f"body {seed} {index}")
        method, path, content_type, body = rng.choices(requests, sampling_weights)[0]
        suffix = FILE_SUFFIXES.get(content_type)
        body = mutate_file(suffix, body, rng) if suffix else mutate_bytes(body, rng)
        description = f"{index} of seed {seed}, to {path}"
        send_and_check_request("body", description, connection.send_request, method, path, body, content_type)

    connection.close()
    assert not failures, "\n".join([f"{len(failures)} failures", *failures[:40], server.read_log()[-6000:]])
    assert server.is_ready()
    return {"response_counts": dict(sorted(response_counts.items())), "slowest_request": slowest_request}


def _prepare_valid_requests(connection):
    """Upload the target models, and return the valid requests to mutate and their sampling weights.

    A request is a tuple (method, path, content type, body). Requests that write to the store are the slowest, so they
    have the lowest weights.
    """
    read_requests = []
    for case_name in TARGET_CASE_NAMES:
        read_requests += _prepare_inference_requests(connection, get_fixture_case(case_name))
    digits_files = {"digits.keras": (examples.DIGITS_MODEL / "digits.keras").read_bytes()}
    assert connection.upload_model("target-image", digits_files)[0] == 200

    case = get_fixture_case(TARGET_CASE_NAMES[0])
    model_url = f"/v1/models/target-{case.name}"
    x = case.inputs[0][:4]
    y = case.targets[0][:4]
    labeled_data = {"inputs": x.tolist(), "targets": y.tolist(), "sample_weight": [1, 2, 1, 1], "loss": "mse"}
    training_body = labeled_data | {"optimizer": {"class_name": "Adam", "config": {"learning_rate": 0.1}}}
    edits = [{"op": "pop"}, {"op": "add", "layer": {"class_name": "Dense", "config": {"units": 2}}}, {"op": "freeze"}]
    csv_text = "a,b,c,d,label\n" + "".join(",".join(map(str, [*row, 1])) + "\n" for row in x.tolist())
    ndjson_text = "".join(json.dumps(row) + "\n" for row in x.tolist())
    png_body = (examples.DIGITS_MODEL.parent / "seven.png").read_bytes()
    read_requests += [
        _build_json_request(f"{model_url}:evaluate", labeled_data | {"batch_size": 2, "metrics": ["accuracy"]}),
        ("POST", f"{model_url}:evaluate?target=label", "text/csv", csv_text.encode()),
        ("POST", f"{model_url}:predict", "application/x-ndjson", ndjson_text.encode()),
        ("POST", f"{model_url}:predict", "application/x-npy", _serialize_arrays(np.save, x)),
        ("POST", f"{model_url}:evaluate", "application/x-npz", _serialize_arrays(np.savez, x=x, y=y)),
        ("POST", "/v1/models/target-image:predict?scaling=0..255", "image/png", png_body),
    ]
    write_requests = [
        _build_json_request(f"{model_url}:train_on_batch", training_body | {"class_weight": {"0": 2}}),
        _build_json_request(f"{model_url}:edit", {"edits": edits}),
        _build_json_request(f"{model_url}:set_weights", {"weights": {"classes/bias": [1, 2, 3]}}),
        _build_json_request(f"{model_url}/gate", labeled_data | {"rules": ["loss <= serving + 1"]}, "PUT"),
        _build_json_request(f"{model_url}/settings", {"class_labels": ["a", "b", "c"], "pixel_scaling": "0..1"}, "PUT"),
        _build_json_request(f"{model_url}/labels/stable", {"version": 1, "force": False}, "PUT"),
        _build_json_request("/v1/models/by-path", {"source": "model", "path_prefix": None}),
    ]
    fit_request = _build_json_request(f"{model_url}:fit", training_body | {"early_stopping": {"monitor": "loss"}})
    return [*read_requests, *write_requests, fit_request], [40] * len(read_requests) + [5] * len(write_requests) + [1]


def _prepare_inference_requests(connection, case: FixtureCase):
    """Upload the model of `case`, and return its v1 columnar, v1 row and v2 requests with three rows."""
    name = f"target-{case.name}"
    assert connection.upload_model(name, load_case(case).files)[0] == 200
    input_names = _get_input_names(connection, name)
    arrays = [array[:3] for array in case.inputs]
    inputs = _build_json_inputs(input_names, arrays)
    if arrays[0].ndim > 1:
        instances = [_build_json_inputs(input_names, [array[index] for array in arrays]) for index in range(3)]
    else:
        instances = inputs
    tensors = [
        {
            "name": input_name,
            "shape": array.shape,
            "datatype": V2_DATATYPES.get(array.dtype.kind, "BYTES"),
            "data": array.tolist(),
        }
        for input_name, array in zip(input_names, arrays, strict=True)
    ]
    return [
        _build_json_request(f"/v1/models/{name}:predict", {"inputs": inputs, "signature_name": ""}),
        _build_json_request(f"/v1/models/{name}:predict", {"instances": instances}),
        _build_json_request(f"/v2/models/{name}/infer", {"id": "1", "inputs": tensors, "parameters": {}}),
    ]


def _get_input_names(connection, model_name):
    status, body = connection.send_request("GET", f"/v1/models/{model_name}/summary")
    assert status == 200, body
    return [input_spec["name"] for input_spec in json.loads(body)["inputs"]]


def _encode_bytes(content):
    return {"b64": base64.b64encode(content).decode()}


def _build_json_inputs(input_names, arrays):
    """Return a single array as a nested list, and several arrays as a dict of nested lists by input name."""
    values = [array.tolist() for array in arrays]
    return dict(zip(input_names, values, strict=True)) if len(values) > 1 else values[0]


def _build_json_request(path, document, method="POST"):
    return method, path, JSON_CONTENT_TYPE, json.dumps(document).encode()


def _serialize_arrays(save_function, *arrays, **named_arrays):
    save_function(buffer := io.BytesIO(), *arrays, **named_arrays)
    return buffer.getvalue()


if __name__ == "__main__":
    run_command_line(run_soak_test, preexec_fn=limit_memory)
