"""Decodes, validates, runs and encodes the small requests of one event loop iteration together.

NumPy's cost per call exceeds that of a small model's row, so a request is only split into a layout and a payload, and
all other work is done once per layout. This module reports no errors: any request that it cannot complete goes through
its codec and the inference service.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import Any, Protocol, TypeAlias

from layerserve.api.fast_path.layout import BodyFormat, Layout, Responses, Splitter
from layerserve.api.fast_path.request_head import ParsedRequestHead
from layerserve.api.http.responses import ResponseHeaders
from layerserve.serving.inference.batcher import Batcher
from layerserve.serving.inference.request import build_batch_key
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.utils.cache import BoundedDict

MAX_BATCH_ROWS = 256  # each row count needs a plan of its own
MAX_OUTPUT_ELEMENTS = 64 << 10  # in a batch, because they are serialized on the event loop
SPLITTER_CACHE_SIZE = 16


class Client(Protocol):
    def send_success(self, body: bytes, media_type: str, headers: ResponseHeaders) -> None: ...

    def submit_body(self, body: bytes, /) -> None:
        """Submit the request to the inference service instead."""


_Request: TypeAlias = tuple[Client, bytes, int, Any]  # with its body, row count and payload


class RequestMerger:
    """Collects the requests for one model version on the event loop. It references the version only during a batch."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        outputs = batcher.executor.model.signature.outputs
        output_row_size = sum(math.prod(size or 1 for size in spec.shape[1:]) for spec in outputs)
        self._max_row_count = min(MAX_BATCH_ROWS, MAX_OUTPUT_ELEMENTS // output_row_size)
        self._loop = asyncio.get_running_loop()
        self._splitters = BoundedDict[BodyFormat, Splitter](SPLITTER_CACHE_SIZE)
        self._requests_by_layout = defaultdict[Layout, list[_Request]](list)
        self._free_row_count = 0
        self._last_client_id = 0

    def try_add_request(self, client: Client, version: LoadedVersion, head: ParsedRequestHead, body: bytes) -> bool:
        """Return whether the request joined a batch. If so, `client` is called within this loop iteration."""
        requests_by_layout = self._requests_by_layout
        is_first = not requests_by_layout
        if is_first:
            capacity = self._batcher.get_merge_capacity()
            self._free_row_count = int(capacity) if capacity < self._max_row_count else self._max_row_count
        if self._free_row_count < 1 or (body_format := head.body_format) is None:
            return False
        try:
            if (split_body := self._splitters.get(body_format)) is None:
                split_body = self._splitters[body_format] = body_format.create_splitter(version.model.signature)
            if (parts := split_body(body)) is None:
                return False
            layout, row_count, payload = parts
            if layout.output_names:
                head.endpoint.authorize_outputs(version, layout.output_names)
        except Exception:
            return False
        if not 0 < row_count <= self._free_row_count:
            return False

        client_id = id(client)
        if is_first and client_id == self._last_client_id:  # there is nothing to merge with
            if responses := self._predict_rows(version, layout, (payload,), (row_count,), row_count):
                body, media_type, headers = responses[0]
                client.send_success(body, media_type, headers)
            return responses is not None
        self._last_client_id = client_id
        self._free_row_count -= row_count
        requests_by_layout[layout].append((client, body, row_count, payload))
        if is_first:
            self._loop.call_soon(self._run_collected_requests, version)
        return True

    def _run_collected_requests(self, version: LoadedVersion) -> None:
        requests_by_layout = self._requests_by_layout
        self._requests_by_layout = defaultdict(list)
        for layout, requests in requests_by_layout.items():
            clients, bodies, row_counts, payloads = zip(*requests, strict=True)
            if responses := self._predict_rows(version, layout, payloads, row_counts, sum(row_counts)):
                for client, (body, media_type, headers) in zip(clients, responses, strict=True):
                    client.send_success(body, media_type, headers)
            else:
                for client, body in zip(clients, bodies, strict=True):
                    client.submit_body(body)

    def _predict_rows(
        self, version: LoadedVersion, layout: Layout, payloads: Sequence[Any], row_counts: Sequence[int], row_count: int
    ) -> Responses | None:
        """Return None after any failure: separate requests attribute it to the one that caused it."""
        start_time = perf_counter() if len(payloads) > 1 else None
        try:
            inputs = layout.decode_inputs(version, payloads, row_count)
            if (outputs := self._batcher.try_run_inline(inputs, layout.output_names)) is None:
                return None
            responses = layout.encode_responses(version, payloads, row_counts, outputs)
        except Exception:
            return None
        if start_time is not None:
            batch_key = build_batch_key(inputs, layout.output_names)
            self._batcher.update_cost_estimate(batch_key, perf_counter() - start_time, row_count)
        return responses
