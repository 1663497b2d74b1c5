"""The transport-independent form of a prediction: every transport decodes to an InferenceRequest."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from layerserve.errors import DeadlineError, LayerserveError
from layerserve.model.compiled_model import CompiledModel
from layerserve.spec import Array

Rows = TypeVar("Rows", Array, list[bytes])


@dataclass(slots=True)
class InferenceRequest:
    """The arguments of `CompiledModel.run_batches`. `inputs` has one array per model input, not yet validated."""

    inputs: list[Array]
    output_names: tuple[str, ...] | None = None
    state: Mapping[str, Array] | None = None
    return_state: bool = False
    batch_size: int | None = None
    timeout_seconds: float | None = None  # from the request's arrival; it can only shorten the server's timeout
    model: CompiledModel | None = None  # for a signature other than the default one; such a request is never merged


class InferenceResponse(NamedTuple):
    outputs: list[Array]
    state: dict[str, Array]  # empty unless the request set `return_state`


class WorkerThreadRequired(Exception):
    """A Decoder that was called on the event loop reached slow work, such as decoding an image.

    `timeout_seconds` is the timeout that the message specified before that point. It applies while the request waits.
    """

    def __init__(self, timeout_seconds: float | None = None) -> None:
        self.timeout_seconds = timeout_seconds


# Converts a response to the transport's form. It runs on the thread that ran the model.
Encoder: TypeAlias = Callable[[InferenceResponse], Any]
# Decodes a received message. The argument is whether the call is on the event loop.
Decoder: TypeAlias = Callable[[bool], tuple[InferenceRequest, Encoder]]


class PendingRequest:
    """One prediction, from its received message to its result.

    `on_result` is called once on the event loop, with the encoded response or an exception, unless the request is
    cancelled first.
    """

    is_active = True  # until it is completed or cancelled
    is_decoded = False
    # Set by `decode_message`.
    request: InferenceRequest
    encode: Encoder
    row_count: int
    batch_key: Hashable  # equal for requests that differ only in their rows
    is_mergeable: bool  # whether its options allow running it in one batch with other requests
    _timer: asyncio.TimerHandle | None = None

    def __init__(
        self,
        decoder: Decoder,
        on_result: Callable[[Any], None],
        *,
        size_bytes: int,
        format_key: Hashable,
        client: object = None,
        timeout_seconds: float | None = None,
    ) -> None:
        """`format_key` is equal for messages that cost the same per byte. `client` identifies the connection."""
        self.client = client
        self.size_bytes = size_bytes
        # The estimated time of a request is `cost_units` times a rate that is measured per `cost_key`.
        self.cost_key = format_key
        self.cost_units = size_bytes or 1
        self._decoder: Decoder | None = decoder
        self._on_result = on_result
        self._arrival_time = perf_counter()
        self._client_timeout_seconds = timeout_seconds
        self.server_timeout_seconds = float("inf")

    @property
    def deadline(self) -> float:
        """The `perf_counter` time at which the request expires."""
        return self._arrival_time + min(self._client_timeout_seconds or float("inf"), self.server_timeout_seconds)

    def decode_message(self, validate_inputs: Callable[[list[Array]], list[Array]], *, is_on_event_loop: bool) -> None:
        """Decode and validate the request. On the event loop, its cost is from then on estimated by rows."""
        if (decoder := self._decoder) is None:
            raise DeadlineError("the request was cancelled")
        try:
            request, self.encode = decoder(is_on_event_loop)
        except WorkerThreadRequired as error:
            if error.timeout_seconds:
                self._shorten_deadline(error.timeout_seconds)
            raise
        if request.model is not None:
            validate_inputs = request.model.validate_input_arrays
        inputs = request.inputs = validate_inputs(request.inputs)
        self.request = request
        self.row_count = len(inputs[0])
        self.is_mergeable = (
            request.state is None and not request.return_state and request.batch_size is None and request.model is None
        )
        if self.is_mergeable:
            self.batch_key = build_batch_key(inputs, request.output_names)
        else:
            self.batch_key = request.output_names, request.batch_size, *[array.shape for array in inputs]
        if is_on_event_loop:
            self.is_decoded = True
            self.cost_key = self.batch_key
            self.cost_units = self.row_count
        if request.timeout_seconds:
            self._shorten_deadline(request.timeout_seconds)

    def start_timer(self) -> None:
        """Start or restart the timer that completes the request at its deadline. Call it on the event loop."""
        if self._timer:
            self._timer.cancel()
        if self.is_active:
            self._timer = asyncio.get_running_loop().call_later(self.deadline - perf_counter(), self._expire_request)

    def deliver_result(self, result: Any) -> None:
        """Pass `result` to `on_result`, unless the request is no longer active. Call it on the event loop."""
        if isinstance(result, LayerserveError):
            result.__traceback__ = result.__context__ = None  # their frames would retain the body until a collection
        if self.is_active:
            self.cancel_request()
            self._on_result(result)

    def cancel_request(self) -> None:
        """Release the message, and stop a run in progress after its current chunk. Call it on the event loop."""
        self.is_active = False
        self._decoder = None
        if self._timer:
            self._timer.cancel()

    def _shorten_deadline(self, timeout_seconds: float) -> None:
        """Apply a timeout from the message. Raises DeadlineError if it has already expired."""
        self._client_timeout_seconds = min(timeout_seconds, self._client_timeout_seconds or float("inf"))
        if perf_counter() > self.deadline:
            raise self._create_deadline_error()

    def _expire_request(self) -> None:
        self.deliver_result(self._create_deadline_error())

    def _create_deadline_error(self) -> DeadlineError:
        if self._client_timeout_seconds and self._client_timeout_seconds < self.server_timeout_seconds:
            return DeadlineError(
                f"the prediction missed the deadline that the request set (timeout={self._client_timeout_seconds:g} s)"
            )
        return DeadlineError(
            f"the prediction missed its deadline (request_timeout={self.server_timeout_seconds:g} s); "
            "reduce the row count, or stream the rows as NDJSON or CSV"
        )


def split_rows(rows: Rows, row_counts: Sequence[int]) -> list[Rows]:
    """Return each request's part of the `rows` of a merged batch."""
    return [rows[start:end] for start, end in pairwise(accumulate(row_counts, initial=0))]


def build_batch_key(inputs: list[Array], output_names: tuple[str, ...] | None = None) -> Hashable:
    """Return a key that is equal for requests with the same row shapes and outputs."""
    if len(inputs) == 1:
        return output_names, inputs[0].shape[1:]
    return output_names, *[array.shape[1:] for array in inputs]
