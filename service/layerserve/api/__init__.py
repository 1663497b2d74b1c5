"""The HTTP server: the v1, v2 and management routes, the fast path, the OpenAPI documents and the console."""

from layerserve.api.server import create_app, serve

__all__ = ["create_app", "serve"]
