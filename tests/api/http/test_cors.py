"""The fast path's CORS headers are those that Starlette's middleware adds."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from layerserve.api.http.cors import build_cors_headers, create_cors_middleware
from layerserve.serving.settings import Settings


@pytest.mark.parametrize("origin", [None, "null", "https://app.example", "https://app.example/", "https://b.example"])
@pytest.mark.parametrize("cors_origins", [("*",), ("https://App.example/",), ("https://b.example", "*")])
def test_build_cors_headers_any_origin_matches_middleware(origin, cors_origins):
    settings = Settings(cors_origins=cors_origins)
    transport = httpx.ASGITransport(create_cors_middleware(Response(status_code=204), settings))
    request = httpx.Request("POST", "http://localhost", headers={} if origin is None else {"origin": origin})
    response = asyncio.run(transport.handle_async_request(request))
    assert dict(response.headers) == dict(build_cors_headers(origin, settings))
