"""The parameters of every reader: the model's description and the caller's options."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Protocol

from layerserve.errors import InputError, LimitError
from layerserve.spec import Config, ModelSpec, TensorSpec
from layerserve.utils.formatting import format_list, quote_value
from layerserve.utils.working_memory import require_working_bytes

SCALING_MODES = ("0..255", "0..1", "-1..1", "torch", "caffe")
RESIZE_MODES = ("stretch", "crop", "pad")
INTERPOLATION_MODES = ("bilinear", "nearest", "bicubic", "antialias")
CLASS_ORDERS = ("alphabetical", "numeric")
BLOCK_BYTES = 1 << 20  # read per batch: large enough to amortize per-batch costs, small enough to stay in cache

_OPTION_CHOICES = {
    "decimal": (".", ","),
    "scaling": SCALING_MODES,
    "resize": RESIZE_MODES,
    "interpolation": INTERPOLATION_MODES,
    "class_order": CLASS_ORDERS,
}


class ModelInfo(Protocol):
    """The attributes of a model that readers use."""

    @property
    def inputs(self) -> Sequence[TensorSpec]: ...
    @property
    def outputs(self) -> Sequence[TensorSpec]: ...
    @property
    def labels(self) -> Sequence[str] | None: ...
    @property
    def metadata(self) -> Config: ...
    @property
    def spec(self) -> ModelSpec: ...


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a data file. An option that is None or empty is inferred from the file or the model.

    A column is identified by its name or, in a CSV file, by its 1-based position. Quality gates store the field names.
    """

    target: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()  # the input columns, in order
    weight: str | None = None
    header: bool | None = None
    decimal: str | None = None
    scaling: str | None = None
    resize: str | None = None
    max_pixels: int = 64_000_000  # per image
    max_bytes: int = 1 << 30  # of data that must be in memory at once
    keep: tuple[str, ...] = ()  # the columns to copy to the predictions
    interpolation: str | None = None
    class_order: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _OPTION_CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise InputError(f"{name}: expected one of {format_list(choices)}, got {quote_value(str(value))}")

    def check_labelled(self) -> None:
        """Raise InputError for an option that has no meaning for labeled data."""
        if self.keep:
            raise InputError("keep applies only to predictions; list the input columns in the columns option")

    def read_stream(self, stream: IO[bytes], description: str) -> bytes:
        """Read `stream` to its end, within `max_bytes`. It reads in chunks, since `read(n)` allocates all n bytes."""
        chunks: list[bytes] = []
        total_bytes = 0
        while chunk := stream.read(BLOCK_BYTES):
            chunks.append(chunk)
            total_bytes += len(chunk)
            self.check_size(total_bytes, description)
        return b"".join(chunks)

    def check_size(self, size_bytes: int, description: str) -> None:
        """Raise LimitError if `size_bytes` exceeds `max_bytes`, and otherwise reserve working memory for them.

        `description` is the subject of the message.
        """
        if size_bytes > self.max_bytes:
            raise LimitError(
                f"{description} needs at least {size_bytes:,} bytes in memory, "
                f"which exceeds the limit of {self.max_bytes:,}"
            )
        require_working_bytes(2 * size_bytes, description)  # the parts, and their concatenation or conversion


def normalize_name(name: str) -> str:
    """Return `name` for comparisons that ignore letter case, surrounding whitespace and Unicode normalization form."""
    return unicodedata.normalize("NFKC", name).strip().casefold()
