"""RequestMerger gives each request the response that its codec gives it alone, or leaves the request to the codec."""

import asyncio
import json
import math
import random
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import layerserve
from layerserve.api.fast_path.merger import RequestMerger
from layerserve.api.fast_path.request_head import RequestHeadCache
from layerserve.api.http.auth import Authenticator
from layerserve.api.http.responses import EncodedResponse
from layerserve.api.v2.tensors import DTYPES_BY_DATATYPE, get_datatype
from layerserve.serving.inference import batcher
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.settings import Settings
from tests.api.wire import build_raw_request
from tests.topologies import build_functional_topology, build_layer_entry

# Each model returns its inputs. The values are the dtype and the row shape of each input.
MODEL_INPUTS = {
    "floats": {"x": ("float32", [3])},
    "wide": {"x": ("float32", [2, 20])},
    "variable": {"x": ("float32", [None, 2])},
    "text": {"text": ("string", [1])},
    "narrow": {"x": ("uint8", [2])},
    "mixed": {
        "x": ("float32", [2]),
        "id": ("int64", [1]),
        "100%_bytes": ("string", []),
        "flag": ("bool", [1]),
        "tokens": ("int32", [None]),
    },
}
VALID_ELEMENTS = {
    "float32": [0.1, -0.0, 7, 1e-30, 3.4e38, -2.5, 0.5, 16777217, math.nan, -math.inf],
    "int32": [0, -1, 2**31 - 1, 5],
    "int64": [0, 2**63 - 1, 2**53 + 1, -7, 3.0],
    "uint8": [0, 255, 9],
    "bool": [True, False, 1],
    "string": ["", "a],[b", 'null "%b" \\\n', "é\U0001f600", "long " * 250],
}
MUTATIONS = [None, "x", "\ud800", 0, 1, 2, 0.5, 256, 2**64, True, math.nan, [], [1], [[1]], {}, {"b64": "YQ=="}, "FP64"]


class RecordingClient:
    response = None
    is_submitted = False

    def send_success(self, body, media_type, headers):
        self.response = EncodedResponse(body, media_type, 200, headers)

    def submit_body(self, body):
        self.is_submitted = True


class MergerHarness:
    """A model version with its batcher and merger. Create it on an event loop."""

    def __init__(self, model, **settings):
        self.version = LoadedVersion("m", "bundle", model, 1)
        self.batch_sizes = []
        self._batcher = batcher.Batcher(model.compiled, 1, ThreadPoolExecutor(1), 1 << 20, self.batch_sizes.append)
        # The real estimates depend on the machine's load, and planning happens in the background.
        self._batcher._get_inline_capacity = lambda _: 1000
        self._batcher.executor.is_planned = lambda *_: True
        self._merger = RequestMerger(self._batcher)
        settings = Settings(**settings)
        self._head_cache = RequestHeadCache(settings, Authenticator(settings))

    async def predict_separately(self, raw_request):
        head, body = self._split_request(raw_request)
        result = asyncio.get_running_loop().create_future()
        pending = head.endpoint.create_pending_request(self.version, [body], None, result.set_result)
        try:
            pending.decode_message(self.version.model.compiled.validate_input_arrays, is_on_event_loop=True)
        except Exception as error:
            return error
        self._batcher.executor.check_independence(pending.request.inputs, pending.request.output_names)
        self._batcher.submit_request(pending)
        return await result

    async def predict_merged(self, raw_requests):
        """Return each response, or None for a request that was left to its codec."""
        self.batch_sizes.clear()
        clients = [RecordingClient() for _ in raw_requests]
        self._merger._last_client_id = 0  # a new client can have the address of a deleted one
        for client, raw_request in zip(clients, raw_requests, strict=True):
            if not self._merger.try_add_request(client, self.version, *self._split_request(raw_request)):
                client.is_submitted = True
        await asyncio.sleep(0)
        assert all(client.is_submitted == (client.response is None) for client in clients)
        return [client.response for client in clients]

    def _split_request(self, raw_request):
        body_offset = raw_request.index(b"\r\n\r\n") + 4
        return self._head_cache[raw_request[:body_offset]], raw_request[body_offset:]


def build_model(inputs, layer=None):
    """Return a model whose outputs are its inputs, or else the result of `layer` for the first input."""
    shapes = {name: shape for name, (_, shape) in inputs.items()}
    calls = [(layer, list(inputs)[:1])] if layer else []
    topology = build_functional_topology(shapes, calls, [layer["config"]["name"]] if layer else list(inputs))
    for entry, (dtype, _) in zip(topology["config"]["layers"], inputs.values(), strict=False):
        entry["config"]["dtype"] = dtype
    return layerserve.Model.from_config(topology)


def generate_tensors(generator, specs, variable_size):
    row_count = generator.choice([1, 1, 2, 3, 17])
    tensors = {}
    for spec in specs:
        shape = [row_count, *(size or variable_size for size in spec.shape[1:])]
        elements = generator.choices(VALID_ELEMENTS[spec.declared_dtype], k=math.prod(shape))
        tensors[spec.name] = np.array(elements, object).reshape(shape)
    return tensors


def mutate_document(generator, document):
    """Replace, delete or repeat one value at a random depth of `document`."""
    parent = document
    while True:
        key = generator.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not isinstance(parent[key], dict | list) or not parent[key] or generator.random() < 0.2:
            break
        parent = parent[key]
    action = generator.random()
    if action < 0.2:
        del parent[key]
    elif action < 0.4 and isinstance(parent, list):
        parent.append(parent[key])
    else:
        parent[key] = generator.choice(MUTATIONS)


def build_v1_request(style, generator, specs, tensors, mutate):
    lists = {name: array.tolist() for name, array in tensors.items()}
    is_named = len(specs) > 1 or style.random() < 0.5
    if style.random() < 0.5:
        document = {"inputs": lists if is_named else lists[specs[0].name]}
    else:
        records = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        document = {"instances": records if is_named else lists[specs[0].name]}
    query_options = [f"outputs={specs[0].name}", "timeout=5"]
    body_options = [{"signature_name": "serving_default"}, {"id": generator.random()}, {"outputs": [specs[0].name]}]
    if specs[0].dtype == "float32" and len(specs[0].shape) == 2:
        query_options += ["top_k=1"] * 2
        body_options += [{"top_k": 2}] * 2
    document |= style.choice([{}, {}, *body_options])
    mutate(document)
    accept = style.choice(["*/*", "*/*", "application/json", "application/x-ndjson", "text/csv"])
    query = style.choice(["", "", *query_options])
    return build_raw_request(f"/v1/models/m:predict?{query}", document, f"Accept: {accept}")


def build_v2_request(style, generator, specs, tensors, mutate):
    inputs = []
    binary_data = b""
    binary_probability = style.choice([0, 0.5, 1])
    for spec in style.sample(specs, len(specs)):
        array = tensors[spec.name]
        fields = {"name": spec.name, "datatype": get_datatype(spec), "shape": list(array.shape)}
        if style.random() >= binary_probability:
            inputs.append(fields | {"data": (array if style.random() < 0.5 else array.ravel()).tolist()})
            continue
        if spec.dtype == "string":
            content = b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, array.flat))
        else:
            content = array.astype(DTYPES_BY_DATATYPE[fields["datatype"]]).tobytes()
        inputs.append(fields | {"parameters": {"binary_data_size": len(content)}})
        binary_data += content
    document = {"inputs": inputs, "parameters": {"binary_data_output": style.random() < 0.5, "timeout": 10**7}}
    if style.random() < 0.3:
        class_count = 2 * (specs[0].dtype == "float32")
        document["outputs"] = [{"name": specs[0].name, "parameters": {"classification": class_count}}]
    if generator.random() < 0.5:
        document["id"] = f'%b "{generator.random()}'
    mutate(document)
    json_part = json.dumps(document).encode()
    headers = [f"Inference-Header-Content-Length: {len(json_part)}"] if binary_data else []
    return build_raw_request("/v2/models/m/infer", json_part + binary_data, *headers)


def generate_requests(seed, build_request, specs, mutation_probability):
    """Return requests with the same style and row shapes, and different values and row counts."""
    generator = random.Random(seed)
    variable_size = generator.choice([1, 2, 20])

    def mutate(document):
        if generator.random() < mutation_probability:
            mutate_document(generator, document)

    return [
        build_request(random.Random(seed), generator, specs, generate_tensors(generator, specs, variable_size), mutate)
        for _ in range(generator.choice([1, 2, 5]))
    ]


@pytest.fixture(scope="module", params=MODEL_INPUTS)
def model(request):
    return build_model(MODEL_INPUTS[request.param])


@pytest.mark.parametrize("build_request", [build_v1_request, build_v2_request])
def test_merger_valid_requests_run_as_one_batch_with_same_responses(model, build_request):
    async def check_seeds():
        harness = MergerHarness(model)
        for seed in range(40):
            requests = generate_requests(seed, build_request, model.inputs, 0)
            expected = [await harness.predict_separately(request) for request in requests]
            assert await harness.predict_merged(requests) == expected, seed
            assert len(harness.batch_sizes) <= 2  # the compiled parser has a layout of its own

    asyncio.run(check_seeds())


@pytest.mark.parametrize("build_request", [build_v1_request, build_v2_request])
def test_merger_mutated_requests_get_same_responses_or_none(model, build_request):
    async def check_seeds():
        harness = MergerHarness(model)
        merged_count = rejected_count = 0
        for seed in range(150):
            requests = generate_requests(seed, build_request, model.inputs, 0.5)
            expected = [await harness.predict_separately(request) for request in requests]
            for actual, result in zip(await harness.predict_merged(requests), expected, strict=True):
                assert actual is None or actual == result, seed
                merged_count += actual is not None
                rejected_count += isinstance(result, Exception)
        assert min(merged_count, rejected_count) > 30

    asyncio.run(check_seeds())


def build_v2_tensor_request(name, datatype, shape, data):
    tensor = {"name": name, "datatype": datatype, "shape": shape}
    if isinstance(data, list):
        return build_raw_request("/v2/models/m/infer", {"inputs": [tensor | {"data": data}]})
    json_part = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]}).encode()
    header = f"Inference-Header-Content-Length: {len(json_part)}"
    return build_raw_request("/v2/models/m/infer", json_part + data, header)


@pytest.mark.parametrize(
    ("model_name", "tensor_fields", "valid_data", "invalid_data"),
    [
        ("floats", ("x", "FP32", [1, 3]), [1, 2, 3], [[1, 2], [3, 4, 5, 6]]),
        ("floats", ("x", "FP32", [2, 3]), [[1, 2, 3]] * 2, [[[1, 2, 3]], [[1, 2, 3]] * 3]),
        ("floats", ("x", "FP32", [1, 3]), bytes(12), [bytes(8), bytes(16)]),
        ("text", ("text", "BYTES", [1, 1]), b"\1\0\0\0a", [b"\2\0\0\0a", b"b\1\0\0\0c"]),
    ],
)
def test_merger_invalid_tensors_with_valid_concatenation_are_not_merged(
    model_name, tensor_fields, valid_data, invalid_data
):
    async def check_requests():
        harness = MergerHarness(build_model(MODEL_INPUTS[model_name]))
        valid_request = build_v2_tensor_request(*tensor_fields, valid_data)
        expected = await harness.predict_separately(valid_request)
        requests = [valid_request, *(build_v2_tensor_request(*tensor_fields, data) for data in invalid_data)]
        assert await harness.predict_merged(requests) == [expected, None, None]

    asyncio.run(check_requests())


def test_merger_different_row_shapes_run_as_one_batch_each():
    async def check_requests():
        harness = MergerHarness(build_model(MODEL_INPUTS["variable"]))
        documents = [{"instances": [[[value, 0]] * length]} for value, length in enumerate([1, 3, 3, 1, 3])]
        requests = [build_raw_request("/v1/models/m:predict", document) for document in documents]
        expected = [await harness.predict_separately(request) for request in requests]
        assert await harness.predict_merged(requests) == expected
        assert harness.batch_sizes == [2, 3]

    asyncio.run(check_requests())


def test_merger_completed_batch_releases_version():
    async def check_requests():
        harness = MergerHarness(build_model(MODEL_INPUTS["floats"]))
        requests = [build_v2_tensor_request("x", "FP32", [1, 3], bytes(12))] * 2
        expected = await harness.predict_separately(requests[0])
        assert await harness.predict_merged(requests) == [expected] * 2
        get_version = weakref.ref(harness.version)
        del harness.version
        await asyncio.sleep(0)
        assert get_version() is None

    asyncio.run(check_requests())


def test_merger_dependent_rows_are_not_merged():
    async def check_requests():
        harness = MergerHarness(build_model(MODEL_INPUTS["floats"], build_layer_entry("Softmax", name="y", axis=0)))
        request = build_raw_request("/v1/models/m:predict", {"instances": [[1, 2, 3]]})
        assert (await harness.predict_separately(request)).body == b'{"predictions":[[1.0,1.0,1.0]]}'
        assert await harness.predict_merged([request] * 2) == [None, None]

    asyncio.run(check_requests())


def test_merger_unexposed_layer_is_merged_only_with_management_key():
    async def check_requests():
        model = build_model(MODEL_INPUTS["floats"], build_layer_entry("Softmax", name="y"))
        harness = MergerHarness(model, api_key="secret")
        arguments = "/v1/models/m:predict", {"instances": [[1, 2, 3]], "outputs": ["x"]}
        authorized = build_raw_request(*arguments, "Authorization: Bearer secret")
        expected = await harness.predict_separately(authorized)
        assert await harness.predict_merged([authorized, build_raw_request(*arguments)]) == [expected, None]

    asyncio.run(check_requests())
