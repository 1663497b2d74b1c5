"""The interface between RequestMerger and the protocols: a body is split into its rows and everything else."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from layerserve.api.http.responses import EncodedResponse, ResponseHeaders
from layerserve.model.signature import ModelSignature
from layerserve.serving.repository.model_cache import LoadedVersion
from layerserve.spec import Array

LAYOUT_CACHE_SIZE = 1024

Responses: TypeAlias = Sequence[tuple[bytes, str, ResponseHeaders]]  # each body, with its media type and headers


class Layout(Hashable, Protocol):
    """What requests have in common if their rows can be decoded together. Each `payload` holds one request's rows."""

    @property
    def output_names(self) -> tuple[str, ...] | None: ...

    def decode_inputs(self, version: LoadedVersion, payloads: Sequence[Any], row_count: int) -> list[Array]:
        """Return the validated inputs of all `row_count` rows. Raises an exception if any payload is invalid."""

    def encode_responses(
        self, version: LoadedVersion, payloads: Sequence[Any], row_counts: Sequence[int], outputs: list[Array]
    ) -> Responses: ...


# Returns a body's layout, row count and payload. It returns None, or raises, for a body that needs its codec.
Splitter: TypeAlias = Callable[[bytes], tuple[Layout, int, Any] | None]


def convert_responses(responses: Iterable[EncodedResponse]) -> Responses:
    return [(body, media_type, headers) for body, media_type, _, headers in responses]


class BodyFormat(Hashable, Protocol):
    """The part of a request's head that affects a merged request."""

    def create_splitter(self, signature: ModelSignature) -> Splitter: ...
