"""The S3 backend against MinIO, behind a proxy that injects the faults of other services."""

import contextlib
import http.client
import http.server
import os
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from layerserve.errors import StorageError, UnusableStoreError
from layerserve.serving.storage.store import ModelStore, open_backend
from tests.server import build_linear_model, wait_until
from tests.serving.calls import LONG_FIT_BODY, assert_error_response, get_versions, parse_response, predict_scale

pytestmark = pytest.mark.external

DENIED = 403, "AccessDenied"
SLOW_DOWN = 503, "SlowDown"


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    """Responds with the (status, code) that the server's `inject_fault(request)` returns, or else as MinIO does."""

    protocol_version = "HTTP/1.1"

    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.upstream_response = None
        if fault := self.server.inject_fault(self):
            status, code = fault
            headers = {}
            body = b"" if self.command == "HEAD" or status == 200 else f"<Error><Code>{code}</Code></Error>".encode()
        else:
            status, headers, body = self.forward_request()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def forward_request(self):
        if self.upstream_response is None:
            with contextlib.closing(http.client.HTTPConnection(self.server.upstream_address)) as connection:
                connection.request(self.command, self.path, self.body, dict(self.headers))
                response = connection.getresponse()
                headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
                self.upstream_response = response.status, headers, response.read()
        return self.upstream_response


@pytest.fixture
def proxy(minio, monkeypatch):
    """The proxy, through which this process and its servers reach MinIO."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.upstream_address = urlsplit(minio.options["env"]["AWS_ENDPOINT_URL"]).netloc
        server.inject_fault = lambda request: None
        for name, value in minio.options["env"].items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=lambda seconds: None))  # between retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def store(proxy, minio):
    with contextlib.closing(ModelStore(open_backend(minio.options["store"]))) as model_store:
        yield model_store


def increment_next_version(store):
    return store.commit_change("models/m", lambda record: setattr(record, "next_version", record.next_version + 1))


def test_read_only_credentials_serve_everything_and_reject_changes(start_server, proxy, minio):
    writer = start_server(**minio.options)
    for scale in (2, 3):
        parse_response(writer.upload_model("m", build_linear_model(scale)))

    def deny_writes_and_missing_keys(request):
        if request.command not in ("GET", "HEAD") or request.forward_request()[0] == 404:
            return DENIED

    proxy.inject_fault = deny_writes_and_missing_keys
    reader = start_server("--poll-interval", 0.1, store=minio.options["store"])
    assert get_versions(reader, "m")[2]["in_memory"]
    assert [predict_scale(reader, model) for model in ("m", "m/versions/1", "absent")] == [3, 2, 404]
    assert reader.client.get("/v1/models/m/model.keras").status_code == 200
    for response in (
        reader.upload_model("m", build_linear_model(4)),
        reader.client.post("/v1/models/m/versions/1:promote"),
        reader.client.post("/v1/models/m:fit", json=LONG_FIT_BODY),
        reader.client.delete("/v1/models/m"),
    ):
        assert_error_response(response, 503, "read-only", "s3:PutObject")
    parse_response(writer.upload_model("m", build_linear_model(5)))
    wait_until(lambda: predict_scale(reader, "m") == 5)
    assert reader.stop() == 0
    assert "WARNING" not in reader.read_log().upper()


def test_credentials_without_list_permission_get_hint(store, proxy):
    proxy.inject_fault = lambda request: DENIED
    with pytest.raises(StorageError, match="s3:ListBucket"):
        store.check_format()


def test_unsafe_conditional_writes_are_rejected_and_throttling_is_not(store, proxy):
    for header, fault, message in (
        ("If-Match", (200, ""), "does not enforce"),
        ("If-None-Match", (200, ""), "does not enforce"),
        ("If-Match", (412, "PreconditionFailed"), "rejects a write whose If-Match"),
        ("If-Match", (501, "NotImplemented"), "rejects If-Match"),
        ("If-Match", SLOW_DOWN, "unavailable: SlowDown"),
    ):
        proxy.inject_fault = lambda request, header=header, fault=fault: header in request.headers and fault
        with pytest.raises(StorageError, match=message) as raised:
            increment_next_version(store)
        assert isinstance(raised.value, UnusableStoreError) == (fault != SLOW_DOWN)
    proxy.inject_fault = lambda request: None
    assert increment_next_version(store).next_version == 2


def test_startup_rejects_unsafe_store_and_survives_throttling(start_server, proxy, minio):
    proxy.inject_fault = lambda request: "If-Match" in request.headers and (412, "PreconditionFailed")
    server = start_server(store=minio.options["store"], wait=False)
    assert server.process.wait(60) != 0
    assert "If-Match" in server.read_log()
    faults = [SLOW_DOWN] * 4
    proxy.inject_fault = lambda request: "If-None-Match" in request.headers and faults and faults.pop()
    server = start_server(store=minio.options["store"])
    assert not faults
    parse_response(server.upload_model("m", build_linear_model(2)))


def test_commit_with_failed_response_reports_actual_outcome(store, proxy):
    def is_commit(request):
        return request.command == "PUT" and request.path.endswith("record.json")

    proxy.inject_fault = lambda request: is_commit(request) and request.forward_request() and SLOW_DOWN
    assert increment_next_version(store).next_version == 2
    proxy.inject_fault = lambda request: is_commit(request) and SLOW_DOWN
    with pytest.raises(StorageError, match="may still take effect"):
        increment_next_version(store)
    assert store.read_record("models/m").next_version == 2


def test_multipart_upload_uses_only_md5_and_is_aborted_after_crash(store, proxy, minio):
    content = os.urandom(9 << 20)

    def put_bundle(model_store):
        with model_store.create_staging_directory(len(content)) as staging:
            staging.add_files({"large": content})
            model_store.put_bundle("models/m", staging)
        return staging.id

    def reject_other_checksums(request):
        has_crc = any(name.lower().startswith(("x-amz-checksum", "x-amz-trailer")) for name in request.headers)
        if (request.command != "GET" and has_crc) or (
            request.command == "PUT" and "Content-MD5" not in request.headers
        ):
            return 400, "InvalidRequest"

    proxy.inject_fault = reject_other_checksums
    bundle = put_bundle(store)
    proxy.inject_fault = lambda request: None
    with store.open_bundle("models/m", bundle) as files:
        assert files["large"].read_bytes() == content

    part_paths = []

    def fail_after_first_part(request):
        if part_paths:
            return 400, "Disconnected"
        if "partNumber" in request.path:
            part_paths.append(urlsplit(request.path).path)

    def list_uploads():
        key = part_paths[0].removeprefix("/bucket/")
        return store.backend._client.list_multipart_uploads(Bucket="bucket", Prefix=key).get("Uploads", [])

    crashed_store = ModelStore(open_backend(minio.options["store"]))
    proxy.inject_fault = fail_after_first_part
    with pytest.raises(StorageError):
        put_bundle(crashed_store)
    proxy.inject_fault = lambda request: None
    crashed_store.close()
    assert len(list_uploads()) == 1
    store.collect_garbage()
    assert list_uploads() == []
    assert store.backend.list_children("models/m") == [bundle]


def test_heartbeat_is_frequent_only_during_jobs(store, proxy, monkeypatch):
    monkeypatch.setattr("layerserve.serving.storage.s3._HEARTBEAT_INTERVAL_SECONDS", 0.001)
    paths = []
    proxy.inject_fault = lambda request: paths.append(request.path)
    store.backend.write_object("key", b"")
    for _ in range(10):
        store.backend.read_object("key")
    assert sum(path.endswith("/alive") for path in paths) == 1
    with store.backend.keep_heartbeat():
        wait_until(lambda: sum(path.endswith("/alive") for path in paths) > 3)
