"""Prometheus metrics and the access log. A request only increments counters; a scrape sums those of all workers.

The text format is written here, because prometheus_client takes ten times as long, and allocates so many objects that a
scrape of many models triggers full garbage collections.
"""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from itertools import accumulate
from typing import Any, Literal, NamedTuple, TypeAlias

from layerserve.serving.processes.counter_table import MAX_ROW_COUNT, TOTAL_CELL, CounterTable
from layerserve.serving.settings import Settings
from layerserve.utils.cache import BoundedDict

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
DURATION_BUCKETS = (*(step * 10.0**power for power in range(-4, 1) for step in (1, 2.5, 5)), 10.0, 30.0, 120.0)
ROW_COUNT_BUCKETS = tuple(2.0**power for power in range(13))

# The cells of a series in the CounterTable: a histogram's sum and bucket counts, then the count of each status code.
_FIRST_BUCKET_CELL = TOTAL_CELL + 1
_FIRST_STATUS_CELL = _FIRST_BUCKET_CELL + len(DURATION_BUCKETS) + 1
_STATUS_CODES = sorted({*map(int, HTTPStatus), 499})
_STATUS_CELLS = {status: cell for cell, status in enumerate(_STATUS_CODES, _FIRST_STATUS_CELL)}

MetricSample: TypeAlias = tuple[str, Sequence[str], Sequence[float]]  # a gauge's name, label values and [value]
_SeriesKey: TypeAlias = tuple[str, str, int | str | None]  # the operation, model name and version


class _MetricFamilySpec(NamedTuple):
    type: Literal["counter", "gauge", "histogram"]
    description: str
    label_names: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


_MODEL_LABELS = ("model", "version")
_METRIC_FAMILIES = {
    "requests_total": _MetricFamilySpec("counter", "Completed requests."),  # the labels of request_seconds, and `code`
    "request_seconds": _MetricFamilySpec(
        "histogram",
        "Time from a request's arrival to its response.",
        ("model", "operation", "version"),
        DURATION_BUCKETS,
    ),
    "batch_rows": _MetricFamilySpec(
        "histogram", "Rows in each run of a model, after merging.", _MODEL_LABELS, ROW_COUNT_BUCKETS
    ),
    "queue_depth": _MetricFamilySpec("gauge", "Queued prediction requests.", _MODEL_LABELS),
    "model_memory_bytes": _MetricFamilySpec(
        "gauge", "Size of a model's weights and workspaces, summed over all workers.", _MODEL_LABELS
    ),
    "request_body_bytes": _MetricFamilySpec("gauge", "Size of the request bodies and unsent responses in memory."),
    "memory_budget_bytes": _MetricFamilySpec("gauge", "The memory budget, summed over all workers."),
    "memory_reserved_bytes": _MetricFamilySpec("gauge", "The reserved part of the budget, summed over all workers."),
    "resident_memory_bytes": _MetricFamilySpec("gauge", "Resident memory, summed over all workers."),
    "workers": _MetricFamilySpec("gauge", "Workers that responded to this scrape."),
}
_BUCKET_BOUNDS = {
    name: [*(str(round(bound, 6)) for bound in spec.buckets), "+Inf"] for name, spec in _METRIC_FAMILIES.items()
}
_LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

_access_logger = logging.getLogger("layerserve.access")


class Histogram:
    """One series of the histogram `name`. Its values are in `table`, so they outlive this object and its process."""

    __slots__ = ("_buckets", "_cells", "_header", "_key", "_key_hash", "_table")

    def __init__(self, table: CounterTable, name: str, label_values: Sequence[str]) -> None:
        self._table = table
        self._key = _format_series(name, label_values)
        self._buckets = _METRIC_FAMILIES[name].buckets
        self._attach_row()

    def _attach_row(self) -> None:
        self._cells, self._header, self._key_hash = self._table.get_row(self._key)

    def record_value(self, value: float) -> None:
        if self._header[0] != self._key_hash:
            self._attach_row()
        cells = self._cells
        cells[TOTAL_CELL] += value
        cells[bisect_left(self._buckets, value) + _FIRST_BUCKET_CELL] += 1.0


class RequestStats(Histogram):
    """The status counts and the duration histogram of one operation on one model version."""

    __slots__ = ("_model", "_version")

    def __init__(self, table: CounterTable, operation: str, model: str, version: str) -> None:
        super().__init__(table, "request_seconds", (model, operation, version))
        self._model = model
        self._version = version

    def record_request(self, status: int, seconds: float) -> None:
        # `record_value` is inlined, because this runs for every request.
        if self._header[0] != self._key_hash:
            self._attach_row()
        cells = self._cells
        cells[TOTAL_CELL] += seconds
        cells[bisect_left(DURATION_BUCKETS, seconds) + _FIRST_BUCKET_CELL] += 1.0
        cells[_STATUS_CELLS[status]] += 1.0

    def log_request(self, status: int, seconds: float, request_id: bytes, method: str, path: str, client: Any) -> None:
        """Write one access log line. `client` is the ASGI (host, port) pair, or None."""
        fields = {
            "request_id": request_id.decode(),
            "method": method,
            "path": path,
            "status": status,
            "duration_ms": round(seconds * 1000, 3),
            "client": client[0] if client else None,
        }
        if self._model:
            fields |= {"model": self._model, "version": int(self._version)}
        _access_logger.info("request", extra=fields)


class RequestStatsRegistry(BoundedDict[_SeriesKey, RequestStats]):
    """RequestStats by operation, model name and version. An unknown model is "", so clients cannot add series."""

    def __init__(self, table: CounterTable) -> None:
        super().__init__(MAX_ROW_COUNT)
        self._table = table

    def __missing__(self, key: _SeriesKey) -> RequestStats:
        operation, model, version = key
        stats = RequestStats(self._table, operation, model, str(version))
        self[key] = stats
        return stats


def open_counter_table(settings: Settings) -> CounterTable:
    return CounterTable(settings.run_directory, settings.workers, _FIRST_STATUS_CELL + len(_STATUS_CODES))


def index_gauges(samples: Iterable[MetricSample]) -> dict[str, float]:
    """Return the values of `samples` by series."""
    return {_format_series(name, label_values): value for name, label_values, (value,) in samples}


def format_metrics(table: CounterTable, worker_gauges: Iterable[dict[str, float]], model: str | None = None) -> bytes:
    """Return the counters and the sums of the workers' `index_gauges` in Prometheus's text format. Blocks."""
    chunks: dict[str, list[str]] = {
        name: [f"# HELP layerserve_{name} {spec.description}\n# TYPE layerserve_{name} {spec.type}\n"]
        for name, spec in _METRIC_FAMILIES.items()
    }
    selector = "" if model is None else f'{{model="{model.translate(_LABEL_ESCAPES)}"'
    for series, cells in table.read_rows():
        if selector not in series:
            continue
        name, _, labels = series.partition("{")  # `labels` includes the closing brace
        bounds = _BUCKET_BOUNDS[name]
        counts = list(accumulate(cells[_FIRST_BUCKET_CELL : _FIRST_BUCKET_CELL + len(bounds)]))
        lines = [
            f'layerserve_{name}_bucket{{le="{bound}",{labels} {count}\n'
            for bound, count in zip(bounds, counts, strict=True)
        ]
        lines.append(f"layerserve_{name}_count{{{labels} {counts[-1]}\n")
        lines.append(f"layerserve_{name}_sum{{{labels} {cells[TOTAL_CELL]}\n")
        chunks[name].append("".join(lines))
        chunks["requests_total"] += [
            f'layerserve_requests_total{{code="{status}",{labels} {cells[cell]}\n'
            for status, cell in _STATUS_CELLS.items()
            if cells[cell]
        ]
    totals: Counter[str] = Counter()
    for gauges in worker_gauges:
        totals.update({series: value for series, value in gauges.items() if selector in series})
    for series, total in totals.items():
        chunks[series.partition("{")[0]].append(f"layerserve_{series} {float(total)}\n")
    return b"".join([chunk.encode() for family_chunks in chunks.values() for chunk in family_chunks])


def _format_series(name: str, label_values: Sequence[str]) -> str:
    labels = zip(_METRIC_FAMILIES[name].label_names, label_values, strict=True)
    text = ",".join(f'{label}="{value.translate(_LABEL_ESCAPES)}"' for label, value in labels)
    return f"{name}{{{text}}}" if text else name
