"""API keys, Origin and Host checks, allowed sources, and timeouts. Every host is a local test server on loopback."""

import asyncio
import http.server
import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from layerserve import api
from layerserve.serving.settings import Settings
from layerserve.serving.startup import prepare_server
from tests.fixtures import get_fixture_case
from tests.server import ServerProcess, build_linear_model, wait_until
from tests.serving.calls import (
    assert_error_response,
    list_child_pids,
    parse_response,
    predict_scale,
    wait_for_job,
    write_files,
)

MANAGEMENT_HEADERS = {"authorization": "Bearer manage"}
INFERENCE_HEADERS = {"authorization": "Bearer call"}
# The operations that the inference key authorizes. All others must require the management key.
INFERENCE_OPERATION_PATTERN = re.compile(
    r"GET /v1/models(/m(/versions/1|/labels/l)?(/(metadata|summary|settings|versions|openapi.json))?)?"
    r"|POST /v1/.*:(predict|evaluate)|GET /v2.*|POST /v2/(models/.*/infer|repository/index)|GET /metrics"
)


class StaticFileServer(http.server.ThreadingHTTPServer):
    """Serves `pages`, a dict from path to content (bytes) or to a redirect location (str)."""

    def __init__(self):
        self.pages = {}
        self.requested_paths = []
        file_server = self

        class PageHandler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                file_server.requested_paths.append(self.path)
                page = file_server.pages.get(self.path.partition("?")[0])
                content = page if isinstance(page, bytes) else b""
                if isinstance(page, str):
                    self.send_response(302)
                    self.send_header("location", page)
                else:
                    self.send_response(404 if page is None else 200)
                    self.send_header("content-length", len(content))
                self.end_headers()
                self.wfile.write(content)

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), PageHandler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()


@pytest.fixture(scope="module")
def file_servers():
    with StaticFileServer() as allowed_server, StaticFileServer() as forbidden_server:
        yield allowed_server, forbidden_server
        allowed_server.shutdown()
        forbidden_server.shutdown()


@pytest.fixture(scope="module")
def allowed_root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def secured_server(tmp_path_factory, file_servers, allowed_root):
    options = (
        *("--api-key", "manage", "--inference-key", "call", "--cors-origin", "https://app.example"),
        *("--allowed-root", allowed_root, "--allowed-host", file_servers[0].host),
        *("--body-timeout", 0.5, "--read-timeout", 1),
    )
    with ServerProcess(tmp_path_factory.mktemp("secured"), *options, env={"NO_PROXY": "127.0.0.1"}) as server:
        server.client.headers.update(MANAGEMENT_HEADERS)
        yield server


def test_every_operation_requires_matching_key(secured_server):
    with httpx.Client(base_url=secured_server.url, trust_env=False) as anonymous_client:
        for template, methods in parse_response(anonymous_client.get("/openapi.json"))["paths"].items():
            path = template.format(name="m", version=1, label="l", id="j", shard="s")
            for method in map(str.upper, methods):
                is_public = path.startswith("/v2/health")
                assert (anonymous_client.request(method, path).status_code == 401) != is_public, (method, path)
                needs_management = not INFERENCE_OPERATION_PATTERN.fullmatch(f"{method} {path}")
                response = anonymous_client.request(method, path, headers=INFERENCE_HEADERS)
                assert (response.status_code == 401) == needs_management, path
                assert anonymous_client.request(method, path, headers=MANAGEMENT_HEADERS).status_code != 401
        for invalid_authorization in ("Bearer", "Bearer manag", "Bearer manage2", "Basic manage", "manage"):
            response = anonymous_client.delete("/v1/models/m", headers={"authorization": invalid_authorization})
            assert_error_response(response, 401, "management key")


def test_startup_on_non_loopback_host_generates_and_prints_key(tmp_path, capsys):
    """Runs in this process, so that no socket listens on a non-loopback address."""

    async def get_status_codes(settings):
        transport = httpx.ASGITransport(api.create_app(settings))
        async with httpx.AsyncClient(transport=transport, base_url="http://models.example") as client:
            key_headers = {"authorization": f"Bearer {settings.api_key}"}
            return [(await client.get("/v1/jobs", headers=headers)).status_code for headers in ({}, key_headers)]

    assert Settings().is_loopback
    with prepare_server(Settings(host="0.0.0.0", store=str(tmp_path))) as settings:
        assert len(settings.api_key) > 40
        assert settings.api_key in capsys.readouterr().err
        assert settings.api_key not in repr(settings)
        assert asyncio.run(get_status_codes(settings)) == [401, 200]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "evil.example", "origin": "http://evil.example"},
        {"host": "localhost.evil.example"},
        {"host": "127.0.0.1.evil.example"},
    ],
)
def test_loopback_server_rejects_foreign_origin_or_host(server, headers):
    assert_error_response(server.upload_model("forged", build_linear_model(1), headers=headers), 403, "--cors-origin")
    assert_error_response(server.client.get("/v1/models/digits/model.keras", headers=headers), 403)
    assert predict_scale(server, "forged") == 404


def test_server_accepts_same_origin_and_allowed_origins(server, secured_server):
    parse_response(server.upload_model("own", build_linear_model(1), headers={"origin": server.url}))
    parse_response(server.upload_model("own", build_linear_model(1), headers={"host": f"[::1]:{server.port}"}))
    headers = {"origin": "https://app.example", "host": "app.example"}
    parse_response(secured_server.upload_model("own", build_linear_model(1), headers=headers))


def load_source(server, source, query="", **fields):
    return server.client.post(f"/v1/models/sourced{query}", json={"source": str(source), **fields})


def test_load_from_source_is_disabled_by_default(server, allowed_root, file_servers):
    response = load_source(server, write_files(allowed_root / "off", build_linear_model(1)))
    assert_error_response(response, 403, "--allowed-root")
    assert_error_response(load_source(server, f"{file_servers[1].url}/model.json"), 403, "--allowed-host")
    assert not file_servers[1].requested_paths


def test_load_from_path_reads_only_under_allowed_roots(secured_server, allowed_root, tmp_path):
    outside = write_files(tmp_path / "outside", build_linear_model(9))
    for number, source in enumerate((allowed_root / "m", "m", "m/model.json"), 1):
        write_files(allowed_root / "m", build_linear_model(number))
        parse_response(load_source(secured_server, source))
        assert predict_scale(secured_server, "sourced") == number
    (allowed_root / "link").symlink_to(outside)
    write_files(allowed_root / "half", {"model.json": build_linear_model(9)["model.json"]})
    (allowed_root / "half/weights.bin").symlink_to(outside / "weights.bin")
    for source in (outside, os.path.relpath(outside, allowed_root), "link", "half", tmp_path / "absent"):
        assert_error_response(load_source(secured_server, source), 403, "outside the allowed roots")
    assert str(allowed_root) not in assert_error_response(load_source(secured_server, "absent"), 404)
    assert_error_response(load_source(secured_server, "a\0b"), 400)
    assert predict_scale(secured_server, "sourced") == 3


def test_load_from_url_contacts_only_allowed_hosts(secured_server, file_servers):
    allowed_server, forbidden_server = file_servers
    files = build_linear_model(4)
    allowed_server.pages |= {f"/a/{name}": content for name, content in files.items()}
    allowed_server.pages |= {"/b/model.json": "/a/model.json", "/b/weights.bin": "/a/weights.bin", "/loop": "/loop"}
    allowed_server.pages |= {
        "/shards/weights.bin": build_linear_model(5)["weights.bin"],
        "/k": get_fixture_case("keras3-mlp").path.read_bytes(),
    }
    parse_response(load_source(secured_server, f"{allowed_server.url}/k"))
    parse_response(load_source(secured_server, f"{allowed_server.url}/b/model.json?token=1"))
    assert predict_scale(secured_server, "sourced") == 4
    assert "/b/weights.bin?token=1" in allowed_server.requested_paths
    shard_prefix = f"{allowed_server.url}/shards/"
    response = load_source(secured_server, f"{allowed_server.url}/a/model.json", "?wait=false", pathPrefix=shard_prefix)
    accepted = parse_response(response, 202)
    assert wait_for_job(secured_server, accepted)["progress"]["bytes"] == sum(map(len, files.values()))
    assert predict_scale(secured_server, "sourced") == 5

    foreign_shard_json = files["model.json"].replace(b"weights.bin", f"//{forbidden_server.host}/weights.bin".encode())
    allowed_server.pages |= {"/away": f"{forbidden_server.url}/model.json", "/c/model.json": foreign_shard_json}
    allowed_server.pages |= {
        "/d/model.json": files["model.json"],
        "/d/weights.bin": f"{forbidden_server.url}/weights.bin",
    }
    for source in (
        f"{forbidden_server.url}/model.json",
        f"http://{allowed_server.host}@{forbidden_server.host}/model.json",
        *(allowed_server.url + page for page in ("/away", "/c/model.json", "/d/model.json")),
    ):
        assert_error_response(load_source(secured_server, source), 403, forbidden_server.host)
    response = load_source(secured_server, f"{allowed_server.url}/a/model.json", path_prefix=f"{forbidden_server.url}/")
    assert_error_response(response, 403)
    assert not forbidden_server.requested_paths
    assert_error_response(load_source(secured_server, f"{allowed_server.url}/loop"), 400, "redirects")
    assert_error_response(load_source(secured_server, f"{allowed_server.url}/absent"), 400, "404")
    assert_error_response(load_source(secured_server, "file:///model.json"), 400, "http")
    assert predict_scale(secured_server, "sourced") == 5


@pytest.mark.parametrize("path", ["/v1/models/slow", "/v1/models/digits:predict"])
def test_slow_request_body_times_out(secured_server, path):
    with socket.create_connection(("127.0.0.1", secured_server.port), timeout=0.1) as connection:
        head = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer manage\r\nContent-Length: 9999\r\n\r\n"
        )
        connection.sendall(head.encode())

        def try_receive_response():
            connection.sendall(b" ")
            try:
                return connection.recv(1000)
            except TimeoutError:
                return None

        assert b" 408 " in wait_until(try_receive_response, 20)
    wait_until(lambda: [path.name for path in secured_server.store.glob("work/*/*")] in ([], ["alive"]))


@pytest.mark.parametrize(
    ("signal_number", "cause"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "timed out after 1 s")]
)
def test_reader_crash_or_hang_fails_only_its_upload(secured_server, signal_number, cause):
    parse_response(secured_server.upload_model("steady", build_linear_model(2)))
    [zygote_pid] = list_child_pids(secured_server.process.pid)
    assert "numba" not in Path(f"/proc/{zygote_pid}/maps").read_text()
    slow_model_files = {"model.json": b'{"layers": [' + b"[[]]," * 2_000_000 + b"0]}"}
    with ThreadPoolExecutor(1) as executor:
        wait_until(lambda: not list_child_pids(zygote_pid))
        upload = executor.submit(secured_server.upload_model, "steady", slow_model_files)
        [reader_pid] = wait_until(lambda: list_child_pids(zygote_pid))
        time.sleep(0.05)  # the child sends its pid first
        os.kill(reader_pid, signal_number)
        assert predict_scale(secured_server, "steady") == 2
        assert_error_response(upload.result(), 400, cause)
    wait_until(lambda: not list_child_pids(zygote_pid))
    parse_response(secured_server.upload_model("steady", build_linear_model(3)))
