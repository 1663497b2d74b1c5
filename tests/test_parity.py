"""The same inputs give bit-identical outputs, or the same error, through every interface and in every body format.

The interfaces are Python, the command line, and HTTP with and without the fast path.
"""

import contextlib
import csv
import gzip
import io
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import numpy as np
import pytest

import layerserve
from layerserve.cli import main
from tests.fixtures import get_fixture_case
from tests.server import ServerProcess

V2_DATATYPES = {"float32": "FP32", "float64": "FP64", "int32": "INT32", "int64": "INT64", "object": "BYTES"}
MEDIA_TYPES = {
    "json": "application/json",
    "ndjson": "application/x-ndjson",
    "csv": "text/csv",
    "npy": "application/x-npy",
    "npz": "application/x-npz",
}
FILE_FORMATS = ["json rows", "json columns", "ndjson", "csv", "npy", "npz"]
HTTP_FORMATS = [*FILE_FORMATS, "gzip", "multipart", "v2 json", "v2 binary"]
FIXTURES = {
    "independent": "keras3-mlp",
    "stateful": "keras3-stateful",
    "multi_input": "keras3-two-inputs",
    "token_ids": "keras3-masked-bilstm",
    "text": "keras3-text-classifier",
}


@dataclass(frozen=True)
class PredictCall:
    """A model, its inputs by name, and the options of `predict`."""

    name: str
    path: Path
    model: layerserve.Model
    inputs: dict
    expected: list  # the framework's outputs
    batch_size: int | None = None
    layer: str | None = None

    @property
    def output_names(self):
        return [self.layer] if self.layer else [spec.name for spec in self.model.outputs]

    def can_use_format(self, body_format):
        arrays = list(self.inputs.values())
        if body_format == "npy":
            return len(arrays) == 1
        if body_format == "csv":  # a row is flat, so only a known shape can be restored
            return all(array.ndim == 2 for array in arrays)
        return not (body_format.startswith("v2") and self.batch_size)  # v2 has no batch_size


class RejectedError(Exception):
    """The error message of any interface."""


def compute_batch_softmax(x, batch_size=32):
    """Return what Keras's `predict` returns for a softmax over the batch axis."""
    batches = np.split(np.exp(x.astype("f8")), range(batch_size, len(x), batch_size))
    return np.concatenate([batch / batch.sum(0) for batch in batches])


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    calls = {}
    for name, fixture_name in FIXTURES.items():
        case = get_fixture_case(fixture_name)
        model = layerserve.load(case.path)
        inputs = {spec.name: array for spec, array in zip(model.inputs, case.inputs, strict=True)}
        calls[name] = PredictCall(name, case.path, model, inputs, case.outputs)

    path = tmp_path_factory.mktemp("models") / "dependent.keras"
    layers = [
        {"class_name": "InputLayer", "config": {"name": "x", "batch_shape": [None, 3]}},
        {"class_name": "Softmax", "config": {"name": "y", "axis": 0}},
    ]
    layerserve.Model.from_config({"class_name": "Sequential", "config": {"layers": layers}}).save(path)
    model = layerserve.load(path)
    x = np.random.default_rng(0).normal(size=(100, 3)).astype("f")
    calls["dependent"] = PredictCall("dependent", path, model, {"x": x}, [compute_batch_softmax(x)])
    for name, batch_size in (("dependent_small_batches", 7), ("dependent_one_batch", 100)):
        calls[name] = replace(
            calls["dependent"], expected=[compute_batch_softmax(x, batch_size)], batch_size=batch_size
        )
    large = np.random.default_rng(1).normal(size=(40_000, 3)).astype("f")  # more than one block of a reader
    calls["dependent_large"] = replace(calls["dependent"], inputs={"x": large}, expected=[compute_batch_softmax(large)])

    # As in Keras, the second batch of a stateful model continues the sequences of the first.
    stateful = calls["stateful"]
    ((input_name, x),) = stateful.inputs.items()
    (y,) = stateful.expected
    two_batches = {input_name: np.concatenate([x[:, :2], x[:, 2:4]])}
    assert y.ndim == 3
    calls["stateful_two_batches"] = replace(
        stateful, inputs=two_batches, expected=[np.concatenate([y[:, :2], y[:, 2:4]])]
    )
    # Each batch is padded to its own longest text. The fixture has the framework's outputs for one full batch.
    text = calls["text"]
    repeated = {name: np.tile(array, (5, 1)) for name, array in text.inputs.items()}
    calls["text_in_batches"] = replace(
        text, inputs=repeated, expected=[np.tile(text.expected[0], (5, 1))], batch_size=len(text.expected[0])
    )
    calls["independent_in_batches"] = replace(calls["independent"], batch_size=2)
    calls["layer_output"] = replace(calls["independent"], layer=calls["independent"].model.outputs[0].name)
    return calls


@pytest.fixture(scope="module")
def servers(tmp_path_factory, calls):
    paths = {f"{call.name}={call.path}" for call in calls.values()}
    with contextlib.ExitStack() as stack:
        yield {
            flag: stack.enter_context(ServerProcess(tmp_path_factory.mktemp("parity"), *paths, flag))
            for flag in ("--fast-path", "--no-fast-path")
        }


def encode_npy(array):
    np.save(buffer := io.BytesIO(), array.astype(str) if array.dtype == object else array)
    return buffer.getvalue()


def encode_file(call, body_format):
    lists = {name: array.tolist() for name, array in call.inputs.items()}
    is_single = len(lists) == 1
    rows = [row[0] if is_single else dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if body_format == "json rows":
        return json.dumps({"instances": rows}).encode()
    if body_format == "json columns":
        return json.dumps({"inputs": next(iter(lists.values())) if is_single else lists}).encode()
    if body_format == "ndjson":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    if body_format == "csv":
        table = [[value for part in row for value in part] for row in zip(*lists.values(), strict=True)]
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(table)
        return text.getvalue().encode()
    if body_format == "npy":
        return encode_npy(*call.inputs.values())
    np.savez(buffer := io.BytesIO(), **call.inputs)
    return buffer.getvalue()


def decode_json_outputs(document, call):
    """Return the outputs of a v1 JSON document in either form, as float32 arrays."""
    names = call.output_names
    outputs = document.get("outputs", document.get("predictions"))
    if len(names) == 1:
        return [np.array(outputs, "f")]
    if "outputs" in document:
        return [np.array(outputs[name], "f") for name in names]
    return [np.array([row[name] for row in outputs], "f") for name in names]


def predict_in_python(call, **options):
    try:
        result = call.model.predict(call.inputs, call.batch_size, outputs=call.layer, **options)
    except layerserve.InputError as error:
        raise RejectedError(str(error)) from None
    return result if isinstance(result, list) else [result]


def predict_with_cli(call, body_format, directory, capfd):
    data_path = directory / f"data.{body_format.split()[0]}"
    data_path.write_bytes(encode_file(call, body_format))
    arguments = ["predict", call.path, data_path, "--output", directory / "outputs.npz"]
    arguments += ["--no-header"] if body_format == "csv" else []
    arguments += ["--batch-size", call.batch_size] if call.batch_size else []
    arguments += ["--layer", call.layer] if call.layer else []
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as exit:
        if exit.code:
            raise RejectedError(capfd.readouterr().err.strip().removeprefix(f"error: {data_path}: ")) from None
    with np.load(directory / "outputs.npz") as outputs:
        return [outputs[name] for name in call.output_names]


def check_response(response):
    if response.status_code == 400:
        raise RejectedError(response.json()["error"])
    return response.raise_for_status()


def predict_over_v2(client, call, is_binary):
    tensors = []
    binary_data = b""
    for name, array in call.inputs.items():
        array = array.astype(object) if array.dtype.kind == "U" else array
        tensor = {"name": name, "datatype": V2_DATATYPES[array.dtype.name], "shape": array.shape}
        if is_binary:
            content = array.tobytes()
            if array.dtype == object:
                content = b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, array.flat))
            tensor["parameters"] = {"binary_data_size": len(content)}
            binary_data += content
        else:
            tensor["data"] = array.ravel().tolist()
        tensors.append(tensor)
    document = {"inputs": tensors, "parameters": {"binary_data_output": is_binary}}
    if call.layer:
        document["outputs"] = [{"name": call.layer}]
    json_part = json.dumps(document).encode()
    headers = {"inference-header-content-length": str(len(json_part))} if is_binary else {}
    response = client.post(f"/v2/models/{call.name}/infer", content=json_part + binary_data, headers=headers)
    check_response(response)
    if not is_binary:
        return [np.array(output["data"], "f").reshape(output["shape"]) for output in response.json()["outputs"]]
    stream = io.BytesIO(response.content)
    outputs = json.loads(stream.read(int(response.headers["inference-header-content-length"])))["outputs"]
    return [
        np.frombuffer(stream.read(output["parameters"]["binary_data_size"]), "<f4").reshape(output["shape"])
        for output in outputs
    ]


def predict_over_http(client, call, body_format):
    if body_format.startswith("v2"):
        return predict_over_v2(client, call, is_binary=body_format == "v2 binary")
    query = {"batch_size": call.batch_size, "outputs": call.layer, "header": "false" if body_format == "csv" else None}
    request = {
        "params": {name: value for name, value in query.items() if value},
        "headers": {"accept": MEDIA_TYPES["json"]},
    }
    if body_format == "multipart":
        request["files"] = {name: encode_npy(array) for name, array in call.inputs.items()}
    elif body_format == "gzip":
        request["content"] = gzip.compress(encode_file(call, "json rows"))
        request["headers"]["content-encoding"] = "gzip"
    else:
        request["content"] = encode_file(call, body_format)
        request["headers"]["content-type"] = MEDIA_TYPES[body_format.split()[0]]
    response = client.post(f"/v1/models/{call.name}:predict", **request)
    return decode_json_outputs(check_response(response).json(), call)


def predict_everywhere(call, servers, directory, capfd):
    """Return the outputs, or the error message, by interface and body format."""
    functions = {
        ("python", "arrays"): lambda: predict_in_python(call),
        ("python", "with callbacks"): lambda: predict_in_python(call, callbacks=[layerserve.Callback()]),
    }
    for name in filter(call.can_use_format, FILE_FORMATS):
        functions["cli", name] = lambda name=name: predict_with_cli(call, name, directory, capfd)
    # The server runs a request on the event loop only after earlier ones have measured its cost.
    repetition_count = 1 if len(next(iter(call.inputs.values()))) > 1000 else 4
    for flag, server in servers.items():
        for name in filter(call.can_use_format, HTTP_FORMATS):
            for index in range(repetition_count):
                functions[flag, name, index] = lambda client=server.client, name=name: predict_over_http(
                    client, call, name
                )
    results = {}
    for key, predict in functions.items():
        try:
            results[key] = predict()
        except RejectedError as error:
            results[key] = str(error)
    return results


@pytest.mark.parametrize(
    "name",
    [
        *FIXTURES,
        "dependent",
        "dependent_small_batches",
        "dependent_one_batch",
        "dependent_large",
        "stateful_two_batches",
        "text_in_batches",
        "independent_in_batches",
        "layer_output",
    ],
)
def test_predict_valid_input_gives_identical_outputs_everywhere(name, calls, servers, tmp_path, capfd):
    results = predict_everywhere(calls[name], servers, tmp_path, capfd)
    assert {key: result for key, result in results.items() if isinstance(result, str)} == {}
    reference = results["python", "arrays"]
    for actual, expected in zip(reference, calls[name].expected, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())
    for key, outputs in results.items():
        for actual, expected in zip(outputs, reference, strict=True):
            np.testing.assert_array_equal(actual, expected, err_msg=str(key), strict=True)


def change_inputs(call, transform):
    return replace(call, inputs={name: transform(array) for name, array in call.inputs.items()})


@pytest.mark.parametrize(
    ("name", "make_invalid", "message", "reader_formats"),
    [
        ("independent", lambda call: replace(call, layer="absent"), 'unknown output "absent"', ()),
        ("dependent", lambda call: replace(call, layer="absent"), 'unknown output "absent"', ()),
        ("text", lambda call: replace(call, layer="absent"), 'unknown output "absent"', ()),
        ("token_ids", lambda call: change_inputs(call, lambda x: np.full_like(x, 30)), "30", ()),
        (
            "stateful",
            lambda call: change_inputs(call, lambda x: x[[0, 1, 2, 0, 1]]),
            "fixed batch size of 3, got 2",
            (),
        ),
        ("independent", lambda call: change_inputs(call, lambda x: x[:, :3]), "expected [batch, 4]", ("csv", "ndjson")),
        ("multi_input", lambda call: change_inputs(call, lambda x: x[:, :2]), "expected [batch, 3]", ("csv", "ndjson")),
    ],
    ids=[
        "unknown output",
        "unknown output, dependent",
        "unknown output, text",
        "id",
        "partial batch",
        "shape",
        "shapes",
    ],
)
def test_predict_invalid_input_gives_same_error_everywhere(
    name, make_invalid, message, reader_formats, calls, servers, tmp_path, capfd
):
    """The readers of `reader_formats` detect the error first, and report it by line or column."""
    results = predict_everywhere(make_invalid(calls[name]), servers, tmp_path, capfd)
    assert [key for key, result in results.items() if not isinstance(result, str)] == []
    reference = results["python", "arrays"]
    assert message in reference
    assert {
        key: result for key, result in results.items() if result != reference and key[1] not in reader_formats
    } == {}
    for body_format in reader_formats:
        assert len({result for key, result in results.items() if key[1] == body_format}) == 1


def test_predict_text_model_uses_batches_of_32_everywhere(calls, servers, tmp_path, capfd):
    text = calls["text"]
    call = change_inputs(text, lambda x: np.array(sorted(np.tile(x, (5, 1)).tolist(), key=lambda row: len(row[0]))))
    (x,) = call.inputs.values()
    expected = np.concatenate([text.model.predict(x[start : start + 32]) for start in range(0, len(x), 32)])
    assert not np.allclose(expected, text.model.predict(x, batch_size=len(x)))
    for key, outputs in predict_everywhere(call, servers, tmp_path, capfd).items():
        np.testing.assert_array_equal(outputs, [expected], err_msg=str(key))


def test_predict_omitted_last_axis_is_accepted_everywhere(calls, servers, tmp_path, capfd):
    call = change_inputs(calls["text"], lambda x: x[:, 0])
    for key, outputs in predict_everywhere(call, servers, tmp_path, capfd).items():
        np.testing.assert_array_equal(outputs, predict_in_python(calls["text"]), err_msg=str(key))


@pytest.mark.parametrize("name", ["independent", "dependent", "stateful", "text"])
def test_predict_concurrent_requests_do_not_affect_each_other(name, calls, servers):
    def send_requests(seed):
        rng = np.random.default_rng(seed)
        with httpx.Client(base_url=servers["--fast-path"].url, trust_env=False, verify=False, timeout=60) as client:
            for _ in range(25):
                row_count = 3 if name == "stateful" else rng.integers(1, 4)
                call = change_inputs(calls[name], lambda x, count=row_count: rng.choice(x, count))
                outputs = predict_over_http(client, call, rng.choice(["json rows", "json columns", "v2 binary"]))
                np.testing.assert_array_equal(outputs, predict_in_python(call))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send_requests, range(8)))


@pytest.mark.parametrize("flag", ["--fast-path", "--no-fast-path"])
@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/v1/models/independent:predict?topk=1", 'unknown query parameter "topk"; did you mean "top_k"?'),
        ("/v2/models/independent/infer?top_k=1", 'unknown query parameter "top_k"'),
    ],
)
def test_predict_unknown_query_parameter_returns_400(flag, path, message, servers):
    response = servers[flag].client.post(path, json={"instances": [[0, 0, 0, 0]]})
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_predict_top_k_of_named_output_has_labels_everywhere(calls, start_server, tmp_path, capfd):
    call = calls["layer_output"]
    model = call.model.copy()
    model.set_labels(["a", "b", "c"])
    model.save(tmp_path / "labeled")
    (data_path := tmp_path / "data.json").write_bytes(encode_file(call, "json rows"))
    main(["predict", str(tmp_path / "labeled"), str(data_path), "--layer", call.layer, "--top-k", "1", "--json"])
    printed = json.loads(capfd.readouterr().out)
    assert [row[0]["label"] for row in printed["predictions"]] == ["abc"[index] for index in call.expected[0].argmax(1)]
    server = start_server(tmp_path / "labeled")
    path = f"/v1/models/labeled:predict?outputs={call.layer}&top_k=1"
    assert server.client.post(path, content=data_path.read_bytes()).json() == printed


def test_server_output_limit_applies_to_every_body_format(tmp_path, start_server):
    layers = [
        {"class_name": "InputLayer", "config": {"name": "x", "batch_shape": [None, 1]}},
        {"class_name": "Dense", "config": {"name": "y", "units": 200}},
    ]
    model = layerserve.Model.from_config({"class_name": "Sequential", "config": {"layers": layers}})
    model.save(tmp_path / "wide.keras")
    server = start_server(f"wide={tmp_path / 'wide.keras'}", "--max-body-bytes", 1000)
    for body_format in HTTP_FORMATS:
        for _ in range(4):
            call = PredictCall("wide", tmp_path, model, {"x": np.ones((1, 1), "f")}, [])
            assert predict_over_http(server.client, call, body_format)[0].nbytes == 800
        with pytest.raises(httpx.HTTPStatusError) as error:
            predict_over_http(server.client, replace(call, inputs={"x": np.ones((2, 1), "f")}), body_format)
        assert error.value.response.status_code == 413
        assert "output size of 1,600 bytes exceeds max_body_bytes=1,000" in error.value.response.text
