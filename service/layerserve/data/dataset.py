"""Dataset, which streams a file of any supported format as batches, and format detection."""

import copy
import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath
from typing import IO, Any, Literal, NamedTuple, TypeAlias

from layerserve.data.batches import Batch, concatenate_batches, resize_batches
from layerserve.data.columns import get_feature_names
from layerserve.data.images.image_sets import (
    IMAGE_SUFFIXES,
    infer_class_names,
    read_image,
    read_image_directory,
    read_image_zip,
    record_image_metadata,
)
from layerserve.data.kept_columns import KeptColumnQueue
from layerserve.data.options import BLOCK_BYTES, ModelInfo, ReadOptions
from layerserve.data.readers.csv_files import read_csv, read_csv_feature_names
from layerserve.data.readers.json_files import read_json, read_ndjson
from layerserve.data.readers.numpy_files import stream_npy, stream_npz
from layerserve.data.validation import compute_row_size
from layerserve.defaults import DEFAULT_BATCH_SIZE
from layerserve.errors import InputError
from layerserve.spec import ModelSpec
from layerserve.utils.formatting import quote_value

DataFormat: TypeAlias = Literal["csv", "ndjson", "json", "npy", "npz", "image", "images"]

MAX_OUTPUT_VALUES = 1 << 20  # per batch, if no batch size is set


_Reader: TypeAlias = Callable[[IO[bytes], ModelInfo, ReadOptions, bool], Iterator[Batch]]
_TableReader: TypeAlias = Callable[[IO[bytes], ModelInfo, ReadOptions, bool, KeptColumnQueue], Iterator[Batch]]

_TABLE_READERS: dict[DataFormat, _TableReader] = {"csv": read_csv, "ndjson": read_ndjson, "json": read_json}
_ARRAY_READERS: dict[DataFormat, _Reader] = {
    "npy": stream_npy,
    "npz": stream_npz,
    "image": read_image,
    "images": read_image_zip,
}


class _FormatEntry(NamedTuple):
    suffixes: tuple[str, ...]
    media_types: tuple[str, ...]


_FORMATS: dict[DataFormat, _FormatEntry] = {
    "csv": _FormatEntry((".csv", ".tsv", ".txt"), ("text/csv", "text/tab-separated-values", "application/csv")),
    "ndjson": _FormatEntry(
        (".ndjson", ".jsonl"),
        ("application/x-ndjson", "application/ndjson", "application/jsonl", "application/x-jsonlines"),
    ),
    "json": _FormatEntry((".json",), ("application/json",)),
    "npy": _FormatEntry((".npy",), ("application/x-npy", "application/npy")),
    "npz": _FormatEntry((".npz",), ("application/x-npz", "application/npz")),
    "image": _FormatEntry(IMAGE_SUFFIXES, ("image/png", "image/jpeg", "image/jpg")),
    "images": _FormatEntry((".zip",), ("application/zip",)),
}
_FORMATS_BY_SUFFIX = {suffix: format for format, entry in _FORMATS.items() for suffix in entry.suffixes}
_FORMATS_BY_MEDIA_TYPE = {media_type: format for format, entry in _FORMATS.items() for media_type in entry.media_types}


def get_format_by_filename(filename: str) -> DataFormat:
    """Return the format for the suffix of `filename`. Raises InputError for an unknown suffix."""
    path = PurePath(filename)
    if format := _FORMATS_BY_SUFFIX.get(path.suffix.lower()):
        return format
    raise InputError(
        f"cannot determine the format of {quote_value(path.name)}: "
        f"expected a name ending in {', '.join(_FORMATS_BY_SUFFIX)}"
    )


def get_format_by_media_type(media_type: str) -> DataFormat | None:
    """Return the format for `media_type`, ignoring its parameters and letter case, or None if it is unknown."""
    return _FORMATS_BY_MEDIA_TYPE.get(media_type.partition(";")[0].strip().lower())


class Dataset:
    """An iterable of batches from a file, a directory of images, bytes or a binary stream.

    Each iteration reads `source` from its start, in constant memory for every format except JSON. A stream needs only
    a `read` method, but can be iterated only once if it is not seekable. With `labelled`, batches include targets
    and sample weights. Without `batch_size`, each reader chooses its fastest size. `steps` limits the batch count.
    The cells of the columns `options.keep` are appended to `kept`, in row order.
    """

    def __init__(
        self,
        source: Path | bytes | IO[bytes],
        format: DataFormat,
        model: ModelInfo,
        options: ReadOptions | None = None,
        *,
        labelled: bool = False,
        batch_size: int | None = None,
        steps: int | None = None,
        kept: KeptColumnQueue | None = None,
    ) -> None:
        for name, value in (("batch_size", batch_size), ("steps", steps)):
            if value is not None and value < 1:
                raise InputError(f"{name}: expected at least 1, got {value}")
        self._source = source
        self._format = format
        self._model = model
        self._options = options or ReadOptions()
        if labelled:
            self._options.check_labelled()
        if self._options.keep and format not in _TABLE_READERS:
            raise InputError(f"keep: expected CSV, NDJSON or JSON data, got {format}")
        self._kept = kept
        self._labelled = labelled
        self._batch_size = DEFAULT_BATCH_SIZE if batch_size is None and steps is not None else batch_size
        self._steps = steps
        self._stream: _CountingStream | None = None

    @property
    def options(self) -> ReadOptions:
        return self._options

    @property
    def bytes_read(self) -> int:
        return self._stream.bytes_read if self._stream else 0

    @property
    def total_bytes(self) -> int | None:
        """The size of the source, or None for a directory or a stream."""
        if isinstance(self._source, Path):
            return self._source.stat().st_size if self._source.is_file() else None
        return len(self._source) if isinstance(self._source, bytes) else None

    def __iter__(self) -> Iterator[Batch]:
        with ExitStack() as stack:
            batches = self._read_batches(stack)
            if self._batch_size:
                batches = resize_batches(self._enforce_max_bytes(batches, self._batch_size), self._batch_size)
            else:
                batches = self._limit_output_size(batches)
            is_empty = True
            for batch in islice(batches, self._steps):
                is_empty = False
                yield batch
        if is_empty:
            raise InputError("the file has no rows of data")

    def read_all_rows(self) -> Batch:
        """Return all rows as one batch. Raises LimitError if they exceed `ReadOptions.max_bytes`."""
        return concatenate_batches(list(self._enforce_max_bytes(iter(self), None)))

    def apply_dataset_metadata(self, spec: ModelSpec) -> ModelSpec:
        """Return `spec` with the metadata that predictions need after a fit on this data set.

        That is the labels and the read options of images, or the header of a CSV file if the model has no
        feature_names.
        """
        if self._format == "csv" and self._is_rewindable() and not get_feature_names(self._model):
            with ExitStack() as stack:
                source = self._open_source(stack)
                assert not isinstance(source, Path)
                if feature_names := read_csv_feature_names(source, self._model, self._options):
                    return replace(spec, metadata=spec.metadata | {"feature_names": feature_names})
        if self._format in ("image", "images", "json", "ndjson"):  # JSON records can hold image files
            is_image_format = self._format in ("image", "images")
            spec = record_image_metadata(spec, self._model, self._options, is_image_format=is_image_format)
        if self._format == "images" and self._labelled:
            with ExitStack() as stack:
                labels = self._model.labels or infer_class_names(self._open_source(stack), self._model, self._options)
            spec = replace(spec, labels=list(labels) if labels else None)
        return spec

    def copy_with_model(self, model: ModelInfo) -> "Dataset":
        """Return a copy that reads the same source with the labels and metadata of `model`."""
        clone = copy.copy(self)
        clone._model = model
        return clone

    def _is_rewindable(self) -> bool:
        source = self._source
        if isinstance(source, Path):
            return source.is_file()
        return isinstance(source, bytes) or _CountingStream(source).seekable()

    def _read_batches(self, stack: ExitStack) -> Iterator[Batch]:
        source = self._open_source(stack)
        if isinstance(source, Path):
            return read_image_directory(source, self._model, self._options, self._labelled)
        if self._format in _ARRAY_READERS:
            return _ARRAY_READERS[self._format](source, self._model, self._options, self._labelled)
        kept = self._kept or KeptColumnQueue(discards_rows=True)
        return _TABLE_READERS[self._format](source, self._model, self._options, self._labelled, kept)

    def _open_source(self, stack: ExitStack) -> Path | IO[bytes]:
        """Return the path of a directory, or else a buffered stream at the start of the source."""
        source = self._source
        if isinstance(source, Path) and source.is_dir():
            return source
        if isinstance(source, Path):
            source = stack.enter_context(source.open("rb"))
        self._stream = _CountingStream(io.BytesIO(source) if isinstance(source, bytes) else source)
        if self._stream.seekable():
            self._stream.seek(0)
        return io.BufferedReader(self._stream, BLOCK_BYTES // 16)

    def _limit_output_size(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Split `batches` so that their predictions stay within MAX_OUTPUT_VALUES.

        One block of short rows, such as the seeds of a generative model, could otherwise produce gigabytes.
        """
        output_row_size = sum(compute_row_size(spec) or 1 for spec in self._model.outputs)
        max_rows = max(1, MAX_OUTPUT_VALUES // output_row_size)
        return (
            batch.select_rows(slice(start, start + max_rows))
            for batch in batches
            for start in range(0, batch.row_count, max_rows)
        )

    def _enforce_max_bytes(self, batches: Iterator[Batch], batch_size: int | None) -> Iterator[Batch]:
        """Yield `batches`, and raise LimitError once the rows buffered for concatenation exceed `max_bytes`.

        The consumer concatenates `batch_size` rows at a time, or all rows if that is None.
        """
        description = "the data set" if batch_size is None else f"a batch of {batch_size:,} rows"
        buffered_rows = buffered_bytes = 0
        for batch in batches:
            buffered_rows += batch.row_count
            buffered_bytes += sum(array.nbytes for array in batch.arrays)
            if batch_size is not None and buffered_rows >= batch_size:
                buffered_rows = buffered_bytes = 0
            self._options.check_size(buffered_bytes, description)
            yield batch


class _CountingStream(io.RawIOBase):
    """A wrapper that counts the bytes read from `source`. Closing it leaves `source` open."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return hasattr(self._source, "seekable") and self._source.seekable()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._source.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        content = self._source.read(len(buffer))
        buffer[: len(content)] = content
        self.bytes_read += len(content)
        return len(content)
