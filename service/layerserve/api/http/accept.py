"""Content negotiation: selects a response's media type from a request's Accept header."""

import difflib
import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from starlette.requests import Request

from layerserve.api.http.responses import JSON_MEDIA_TYPE
from layerserve.data import get_format_by_media_type
from layerserve.errors import NotAcceptableError
from layerserve.utils.formatting import MAX_QUOTED_LENGTH, quote_value

ACCEPT_CACHE_SIZE = 256

_LIST_HEADERS = {b"accept", b"accept-encoding", b"content-encoding", b"x-forwarded-for"}
_QUALITY_PATTERN = re.compile(r";\s*q\s*=\s*(\d*\.?\d+)")  # Java's default header has "q=.2"
_TSV_MEDIA_TYPE = "text/tab-separated-values"  # the CSV reader accepts it, but a CSV response does not satisfy it


class _RangeMatch(NamedTuple):
    specificity: int  # 0 for */*, 1 for type/*, 2 for a media type
    quality: float
    negated_index: int  # in the header


def combine_headers(raw_headers: Iterable[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Return the headers by name. Repeated list headers are joined (RFC 9110 5.3); of any other, the last is kept."""
    headers: dict[bytes, bytes] = {}
    for name, value in raw_headers:
        headers[name] = b"%b,%b" % (headers[name], value) if name in headers and name in _LIST_HEADERS else value
    return headers


def read_accept_header(request: Request) -> bytes:
    return combine_headers(request.scope["headers"]).get(b"accept", b"")


def accepts_json(request: Request) -> bool:
    try:
        select_media_type(read_accept_header(request), (JSON_MEDIA_TYPE,))
    except NotAcceptableError:
        return False
    return True


@functools.lru_cache(ACCEPT_CACHE_SIZE)
def select_media_type(accept: bytes, media_types: tuple[str, ...], condition: str = "") -> str:
    """Return the item of `media_types` that `accept` prefers, or the first one if it has no preference.

    Raises NotAcceptableError if it allows none. `condition` describes what restricts `media_types`, for that error.
    """
    text = accept.decode("latin1")
    media_ranges = [media_range for media_range in text.lower().split(",") if media_range.strip()] or ["*/*"]
    preferences = {}
    for media_type in media_types:
        # The most specific range sets the quality, so that "text/csv;q=0, */*" excludes CSV.
        matches = [_match_range(media_range, index, media_type) for index, media_range in enumerate(media_ranges)]
        if (match := max(filter(None, matches), default=None)) and match.quality > 0:
            preferences[media_type] = match.quality, match.specificity, match.negated_index
    if preferences:
        return max(preferences, key=preferences.__getitem__)
    nearest = _find_nearest_media_type(media_ranges[0], media_types)
    raise NotAcceptableError(
        f'Accept: expected {" or ".join(media_types)}{condition}, got {quote_value(text)}; did you mean "{nearest}"?'
    )


def _match_range(media_range: str, index: int, media_type: str) -> _RangeMatch | None:
    name = media_range.partition(";")[0].strip()
    data_format = None if name == _TSV_MEDIA_TYPE else get_format_by_media_type(name)
    if name == media_type or (data_format and data_format == get_format_by_media_type(media_type)):
        specificity = 2
    elif name == f"{media_type.partition('/')[0]}/*":
        specificity = 1
    elif name in ("*/*", "*"):
        specificity = 0
    else:
        return None
    return _RangeMatch(specificity, parse_quality(media_range), -index)


def parse_quality(item: str) -> float:
    """Return the `q` parameter of one lower-case item of Accept or Accept-Encoding."""
    quality = _QUALITY_PATTERN.search(item)
    return float(quality[1]) if quality else 1.0


def _find_nearest_media_type(media_range: str, media_types: tuple[str, ...]) -> str:
    """Compare the subtypes only, because most media types share "application/". The first one is the fallback."""
    by_subtype = {_get_subtype(media_type): media_type for media_type in media_types}
    subtype = "csv" if media_range.startswith(_TSV_MEDIA_TYPE) else _get_subtype(media_range)[:MAX_QUOTED_LENGTH]
    matches = difflib.get_close_matches(subtype, by_subtype, n=1)
    return by_subtype[matches[0]] if matches else media_types[0]


def _get_subtype(media_range: str) -> str:
    return media_range.partition(";")[0].rpartition("/")[2].strip().removeprefix("x-")
