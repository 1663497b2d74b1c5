"""The interface that each HTTP prediction protocol implements."""

from dataclasses import dataclass
from typing import Protocol

from pydantic import Field

from layerserve.api.http.datasets import CommaSeparatedNames, PositiveInt32, ReadQuery
from layerserve.data import ReadOptions
from layerserve.serving.inference.request import Encoder, InferenceRequest, WorkerThreadRequired
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.serving.settings import Settings


class PredictQuery(ReadQuery):
    outputs: CommaSeparatedNames = Field((), description="Layers to return instead of the model's outputs")
    top_k: PositiveInt32 | None = Field(None, description="Return each example's best classes, with their labels")
    batch_size: PositiveInt32 | None = Field(
        None, description="Rows per batch, for a model whose rows interact. 32 by default"
    )
    steps: PositiveInt32 | None = Field(None, description="For CSV, NDJSON and zip: stop after this many batches")
    timeout: float | None = Field(None, gt=0, description="A deadline in seconds, if shorter than the server's")


@dataclass(slots=True)
class DecodeContext:
    """What a codec needs besides the body."""

    version: LoadedVersion
    query: PredictQuery
    settings: Settings
    is_on_event_loop: bool

    def require_worker_thread(self, timeout_seconds: float | None = None) -> None:
        """Call this before slow work. On the event loop it aborts the decoding, which then restarts on a thread."""
        if self.is_on_event_loop:
            raise WorkerThreadRequired(timeout_seconds)

    def build_read_options(self) -> ReadOptions:
        return self.query.build_read_options(self.version, self.settings)


class Codec(Protocol):
    """Converts between a protocol's bodies and the inference service's types. Equal codecs cost the same per byte."""

    def __hash__(self) -> int: ...

    def decode_request(self, body: bytes, context: DecodeContext) -> tuple[InferenceRequest, Encoder]:
        """Return the request, and the function that converts its response to an EncodedResponse."""
