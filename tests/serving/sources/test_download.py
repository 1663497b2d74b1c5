"""The URLs that a download requests. A mock transport answers them, so no socket is opened."""

import asyncio
import functools

import httpx
import pytest

from layerserve.formats import read_model
from layerserve.serving.settings import Settings
from layerserve.serving.sources.download import ModelDownloader
from layerserve.serving.storage.staging import StagingDirectory
from tests.server import build_linear_model


@pytest.mark.parametrize(("scheme", "expected_query"), [("https", b"token=1"), ("http", b"")])
def test_download_shard_inherits_query_only_with_same_scheme(monkeypatch, tmp_path, scheme, expected_query):
    files = build_linear_model(1)
    queries = {}

    def handle_request(request):
        name = request.url.path.removeprefix("/")
        queries[name] = request.url.query
        return httpx.Response(200, content=files[name])

    transport = httpx.MockTransport(handle_request)
    monkeypatch.setattr(httpx, "AsyncClient", functools.partial(httpx.AsyncClient, transport=transport))
    settings = Settings(allowed_hosts=("models.invalid:8000",))
    source = "https://models.invalid:8000/model.json?token=1"
    downloader = ModelDownloader(source, f"{scheme}://models.invalid:8000/", settings)
    with StagingDirectory(tmp_path, 1 << 20) as staging:
        asyncio.run(downloader.download_files(staging, lambda *_: None, read_model))
    assert queries == {"model.json": b"token=1", "weights.bin": expected_query}
