"""The server under a limit on its memory."""

import io
import resource

import pytest
from PIL import Image

from tests.server import build_linear_model, wait_until
from tests.serving.calls import assert_error_response, parse_response, predict_scale
from tests.soak import (
    build_sequential_model,
    fuzzing,
    get_resident_bytes,
    limit_memory,
    memory_growth,
    over_limits,
    within_limits,
)


@pytest.mark.parametrize("resource_id", [resource.RLIMIT_DATA, resource.RLIMIT_AS])
def test_out_of_memory_fails_only_its_request(start_server, resource_id):
    options = ("--max-workspace-bytes", "8GB")  # above the rlimit, so the allocation itself fails
    server = start_server(*options, preexec_fn=lambda: resource.setrlimit(resource_id, (10**9, 10**9)))
    upsampling_layers = ("UpSampling2D", {"size": [100] * 2}), ("Softmax", {"axis": 1}), ("GlobalMaxPooling2D", {})
    parse_response(server.upload_model("m", build_sequential_model([None, None, 1], *upsampling_layers)))
    body = {"instances": [[[[1]] * 200] * 200]}
    assert_error_response(server.client.post("/v1/models/m:predict", json=body), 413, "memory")
    parse_response(server.upload_model("m", build_linear_model(2)))
    assert predict_scale(server, "m") == 2


def test_large_request_memory_is_returned_to_system(start_server):
    server = start_server()
    Image.new("RGB", (7000, 7000)).save(png := io.BytesIO(), "png")  # 196 MB when decoded
    initial_bytes = get_resident_bytes(server.process.pid)
    for _ in range(2):
        parse_response(server.client.post("/v1/models/digits:predict", content=png.getvalue()))
    wait_until(lambda: get_resident_bytes(server.process.pid) < initial_bytes + 80e6, 20)


def test_input_at_limits_is_served_under_memory_cap(start_server):
    results = within_limits.run_soak_test(start_server(preexec_fn=limit_memory))
    assert max(measurements["peak_megabytes"] for measurements in results.values()) < 2000


def test_soak_checks_pass_under_memory_cap(start_server):
    server = start_server(preexec_fn=limit_memory)
    memory_growth.run_soak_test(server, cycle_count=15, request_count=5000)
    assert len(over_limits.run_soak_test(server)) > 10
    response_counts = fuzzing.run_soak_test(server, file_count=50, body_count=500)["response_counts"]
    assert min(response_counts[category] for category in ("file 200", "file 400", "body 200", "body 400")) > 0
