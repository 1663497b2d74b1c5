"""The server's text and JSON log formats, and the request ids that link log lines to requests."""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from layerserve.serving.settings import Settings
from layerserve.utils.formatting import escape_unprintable

_EXTRA_FIELDS = ("request_id", "method", "path", "status", "duration_ms", "model", "version", "client")

current_request_id: ContextVar[str | None] = ContextVar("current_request_id", default=None)

_match_request_id = re.compile(rb"[\w.:=+/@-]{1,128}").fullmatch


def generate_request_ids() -> Iterator[bytes]:
    """Return an iterator of ids that are unique across workers and restarts. Advancing it runs no Python code."""
    id_format = os.urandom(6).hex().encode() + b"-%x"
    return map(id_format.__mod__, itertools.count(1))


def get_client_request_id(headers: Iterable[tuple[bytes, bytes]]) -> bytes | None:
    """Return the X-Request-Id in `headers`, if it is safe to repeat in a response header and in the log."""
    return next((value for name, value in headers if name == b"x-request-id" and _match_request_id(value)), None)


def _get_extra_fields(record: logging.LogRecord) -> dict[str, Any]:
    attributes = vars(record)
    fields = {"request_id": current_request_id.get()}
    fields |= {key: attributes[key] for key in _EXTRA_FIELDS if key in attributes}
    return {key: value for key, value in fields.items() if value is not None}


class JsonFormatter(logging.Formatter):
    """Formats each record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
            **_get_extra_fields(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={json.dumps(value)}" for key, value in _get_extra_fields(record).items())
        message = escape_unprintable(record.message)  # it can contain untrusted model and layer names
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} {message}{fields}"


def build_logging_config(settings: Settings) -> dict[str, Any]:
    """Return the configuration for `logging.config.dictConfig`, which uvicorn applies in each worker."""
    level = settings.log_level.upper()
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"default": {"()": JsonFormatter if settings.log_format == "json" else TextFormatter}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "default"}},
        "root": {"handlers": ["stderr"], "level": "WARNING"},
        "loggers": {
            "layerserve": {"level": level},
            "layerserve.access": {"level": "INFO"},
            "uvicorn.error": {"level": level if level in ("DEBUG", "ERROR", "CRITICAL") else "WARNING"},
        },
    }
