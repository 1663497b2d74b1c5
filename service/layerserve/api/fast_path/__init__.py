"""Serves predictions without ASGI, whose overhead is many times the cost of a small model.

This package calls the same codecs and inference service as the ASGI routes. No module imports it, and `--no-fast-path`
disables it without changing any response.
"""
