"""Send input that exceeds each limit to a server with a 2 GB memory limit, and time each rejection."""

import contextlib
import gzip
import io
import json
import struct
import time
import zipfile
import zlib

import h5py

from tests.fixtures import get_fixture_case
from tests.server import build_linear_model
from tests.soak import KeepAliveConnection, build_sequential_model, limit_memory, run_command_line

INT32_MAX = 2**31 - 1
PREDICT_PATH = "/v1/models/digits:predict"


def run_soak_test(server):
    """Return the duration of each rejection in seconds, by case name."""
    seconds_by_case = {}

    def verify_rejection(case_name, expected_status, expected_fragment, send_function, *arguments, **options):
        with contextlib.closing(KeepAliveConnection(server)) as connection:
            start_time = time.monotonic()
            status, response_body = send_function(connection, *arguments, **options)
            seconds_by_case[case_name] = round(time.monotonic() - start_time, 3)
        assert status == expected_status, (case_name, status, response_body[:300])
        assert expected_fragment in json.loads(response_body)["error"], (case_name, response_body)

    for case_name, status, fragment, path, body, headers in _generate_request_cases():
        verify_rejection(case_name, status, fragment, KeepAliveConnection.send_request, "POST", path, body, **headers)
    for case_name, status, fragment, files, query in _generate_upload_cases():
        verify_rejection(case_name, status, fragment, KeepAliveConnection.upload_model, "over-limit", files, query)
    assert server.is_ready()
    return seconds_by_case


def _generate_request_cases():
    """Yield (case name, expected status, expected error fragment, path, body, header arguments)."""
    for body_type, path in (("body", PREDICT_PATH), ("model", "/v1/models/m"), ("options", "/v1/models/digits:edit")):
        yield f"declared {body_type} size", 413, "limit", path, b"", {"content_length": 10**12}
    yield "request JSON depth", 400, "100", PREDICT_PATH, b"[" * 10**6, {}
    gzip_body = gzip.compress(bytes(1 << 24)) * 64  # 1 GiB when decompressed.
    yield "decompressed request size", 413, "bytes", PREDICT_PATH, gzip_body, {"content_encoding": "gzip"}
    png_body = _build_truncated_png(12_000)
    yield "pixel count", 413, "pixels", f"{PREDICT_PATH}?scaling=0..255", png_body, {"content_type": "image/png"}


def _generate_upload_cases():
    """Yield (case name, expected status, expected error fragment, files, query string)."""
    model_json = json.loads(build_linear_model(1)["model.json"])
    model_json["weightsManifest"][0]["weights"][0]["shape"] = [INT32_MAX, 1000]
    files = {"model.json": json.dumps(model_json).encode(), "weights.bin": b""}
    yield "declared weight size", 413, "weights", files, ""
    yield "model JSON depth", 413, "100", {"model.json": b'{"layers":' + b"[" * 10**6}, ""
    yield "layer count", 413, "layers", build_sequential_model([4], *[("Flatten", {})] * 10_001), ""
    files = build_sequential_model([100_000], ("Dense", {"units": 100_000}))
    yield "initialized weight size", 413, "bytes", files, "?initialize=true"
    files = build_sequential_model([8, 8, 1], ("UpSampling2D", {"size": [2000, 2000]}))
    yield "activation size", 413, "bytes", files, ""
    yield "declared archive size", 413, "limit", {"m.zip": _build_zip_with_false_size()}, ""
    yield "file count", 413, "files", {str(index): b"" for index in range(4001)}, ""

    files = _build_h5_model(lambda group, name: group.create_dataset(name, (INT32_MAX, 8), "f4"))
    yield "HDF5 dataset size", 400, "declares", files, ""
    files = _build_h5_model(lambda group, name: group.update({name: h5py.ExternalLink("other.h5", "/")}))
    yield "HDF5 external link", 400, "link", files, ""
    external_storage = [("other.bin", 0, 128)]
    files = _build_h5_model(lambda group, name: group.create_dataset(name, (4, 8), "f4", external=external_storage))
    yield "HDF5 external storage", 400, "external", files, ""


def _build_truncated_png(image_size):
    """Return a PNG that declares `image_size` x `image_size` RGB pixels and contains 1,000 bytes of pixel data."""

    def encode_chunk(chunk_type, content):
        checksum = zlib.crc32(chunk_type + content)
        return struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", checksum)

    header_chunk = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", image_size, image_size, 8, 2, 0, 0, 0))
    data_chunk = encode_chunk(b"IDAT", zlib.compress(bytes(1000)))
    return b"\x89PNG\r\n\x1a\n" + header_chunk + data_chunk + encode_chunk(b"IEND", b"")


def _build_zip_with_false_size():
    """Return a zip archive of a small model whose central directory declares 2 GiB for weights.bin."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in build_linear_model(1).items():
            archive.writestr(name, content)
        archive.getinfo("weights.bin").file_size = INT32_MAX
    return buffer.getvalue()


def _build_h5_model(create_kernel):
    """Return the files of an HDF5 model in which `create_kernel(group, name)` has replaced one kernel."""
    buffer = io.BytesIO(get_fixture_case("keras2-mlp").path.read_bytes())
    with h5py.File(buffer, "r+") as file:
        group = file["model_weights/hidden/hidden"]
        del group["kernel:0"]
        create_kernel(group, "kernel:0")
    return {"model.h5": buffer.getvalue()}


if __name__ == "__main__":
    run_command_line(run_soak_test, preexec_fn=limit_memory)
