"""The web console: static files that use only the public HTTP API.

These routes ignore query parameters, because browsers and proxies add their own to the URL of a page.
"""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from layerserve.errors import NotFoundError
from layerserve.utils.formatting import quote_value

_STATIC_DIRECTORY = Path(__file__).parent / "static"
# The system's MIME table has the wrong type for .js on some machines, and browsers then reject the modules.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC_FILES = {path.name: path for path in _STATIC_DIRECTORY.iterdir() if path.suffix in _MEDIA_TYPES}
_RESPONSE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}

router = APIRouter(include_in_schema=False)


# A route's `name` is its `operation` label in the metrics.
@router.get("/", name="console")
async def get_root_page(request: Request) -> Response:
    if "text/html" in request.headers.get("accept", ""):
        return await get_static_file("index.html")
    return JSONResponse({"status": "alive"}, headers={"Vary": "Accept"})  # the liveness check of KServe's v1 client


@router.get("/console/{name}", name="console_file")
async def get_static_file(name: str) -> Response:
    if (path := _STATIC_FILES.get(name)) is None:
        raise NotFoundError(f"the console has no file {quote_value(name)}")
    return FileResponse(path, media_type=_MEDIA_TYPES[path.suffix], headers=_RESPONSE_HEADERS)
