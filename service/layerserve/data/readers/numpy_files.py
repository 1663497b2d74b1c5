"""Readers and writers for npy and npz files. Nothing is unpickled, and sizes are checked before allocation."""

import io
import math
import tokenize
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from layerserve.data.batches import Batch
from layerserve.data.columns import NameIndex, assign_named_tensors
from layerserve.data.options import BLOCK_BYTES, ModelInfo, ReadOptions
from layerserve.data.readers.archives import open_zip
from layerserve.data.readers.records import build_batch, check_row_counts
from layerserve.data.validation import check_input_row_counts, validate_shape
from layerserve.errors import InputError
from layerserve.spec import Array
from layerserve.utils.formatting import format_repr, quote_value
from layerserve.utils.working_memory import require_working_bytes

MAX_ARRAY_COUNT = 10_000
MAX_NPY_RANK = 32
_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}


class NpyReader:
    """A reader of one array from `stream`. The constructor reads and validates only the header."""

    def __init__(self, stream: IO[bytes], error_context: str = "the npy file") -> None:
        self._stream = stream
        self._error_context = error_context
        try:
            read_header = _HEADER_READERS[np.lib.format.read_magic(stream)]
            self.shape, self._is_fortran_order, self.dtype = read_header(stream)
        except (ValueError, KeyError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
            raise InputError(f"{error_context}: expected an array as numpy.save writes it, got other bytes") from None
        if self.dtype.kind not in "biufUS" or not self.dtype.itemsize:
            raise InputError(
                f"{error_context}: expected numbers or fixed-width text, got {self.dtype}; pickles are never read"
            )
        if len(self.shape) > MAX_NPY_RANK or not all(type(size) is int and 0 <= size < 2**31 for size in self.shape):
            raise InputError(f"{error_context}: invalid shape {format_repr(list(self.shape))}")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    def decode_buffer(self, content: bytes | memoryview, shape: tuple[int, ...]) -> Array:
        """Return `content` as an array of `shape`. It is copied only if its byte order is not native."""
        if len(content) != math.prod(shape) * self.dtype.itemsize:
            raise InputError(
                f"{self._error_context}: its size does not match its shape, {list(self.shape)} of {self.dtype}"
            )
        try:
            array = np.frombuffer(content, self.dtype).reshape(shape, order="F" if self._is_fortran_order else "C")
        except ValueError:
            raise InputError(f"{self._error_context}: invalid shape {list(self.shape)}") from None
        return array.astype(self.dtype.newbyteorder("="), copy=False)

    def read_array(self) -> Array:
        return self.decode_buffer(self._stream.read(self.nbytes), self.shape)

    def read_chunks(self, rows_per_chunk: int, options: ReadOptions) -> Iterator[Array]:
        """Yield the rows in chunks. An array in Fortran order has no contiguous rows, so it is first read in full."""
        if self._is_fortran_order:
            options.check_size(self.nbytes, f"{self._error_context}, which is in Fortran order,")
            array = self.read_array()
            yield from (array[start : start + rows_per_chunk] for start in range(0, len(array), rows_per_chunk))
            return
        for start in range(0, self.shape[0], rows_per_chunk):
            row_count = min(rows_per_chunk, self.shape[0] - start)
            yield self.decode_buffer(self._stream.read(row_count * self.row_bytes), (row_count, *self.shape[1:]))


def read_npy(body: bytes) -> Array:
    """Return the array in an npy file, as a read-only view of `body` where possible."""
    stream = io.BytesIO(body)
    reader = NpyReader(stream)
    return reader.decode_buffer(memoryview(body)[stream.tell() :], reader.shape)


def read_npz(body: bytes, max_bytes: int) -> dict[str, Array]:
    """Return the arrays of an npz file by name. Raises LimitError if their total size exceeds `max_bytes`."""
    with open_zip(io.BytesIO(body), "an npz file") as archive:
        entries = _get_npz_entries(archive)
        readers = {name: NpyReader(archive.open(entry), quote_value(name)) for name, entry in entries.items()}
        ReadOptions(max_bytes=max_bytes).check_size(sum(reader.nbytes for reader in readers.values()), "the npz file")
        return {name: reader.read_array() for name, reader in readers.items()}


def write_npy(array: Array) -> bytes:
    """Return `array` as an npy file. An object array is written as fixed-width text, which needs no pickle."""
    array = np.asarray(array.astype(str) if array.dtype.kind == "O" else array, order="C")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    # np.save would hold the GIL for 16 MiB at a time, whereas `bytes.join` releases it.
    data = array.reshape(-1).view(np.uint8)
    blocks = (data[start : start + BLOCK_BYTES].tobytes() for start in range(0, len(data), BLOCK_BYTES))
    return b"".join([header.getvalue(), *blocks])


def write_npz(arrays: Mapping[str, Array]) -> bytes:
    require_working_bytes(2 * sum(array.nbytes for array in arrays.values()), "the response")
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", write_npy(array))
    return stream.getvalue()


def stream_npy(stream: IO[bytes], model: ModelInfo, options: ReadOptions, labelled: bool) -> Iterator[Batch]:
    """Return the batches of an npy file, which holds the model's only input."""
    if labelled or len(model.inputs) > 1:
        expected = "inputs and targets" if labelled else "an array for each input"
        raise InputError(f"expected {expected}, but an npy file holds one array; use an npz file")
    return _read_batches({"inputs": NpyReader(stream)}, model, ReadOptions(max_bytes=options.max_bytes), labelled)


def stream_npz(stream: IO[bytes], model: ModelInfo, options: ReadOptions, labelled: bool) -> Iterator[Batch]:
    """Yield the batches of an npz file. Arrays that the model does not use are not read."""
    with open_zip(stream, "an npz file") as archive:
        entries = _get_npz_entries(archive)
        names = list(entries)
        assignment = assign_named_tensors(NameIndex(names, "array"), model, options, labelled)
        used_names = [names[index] for index in assignment.used_columns]
        readers = {name: NpyReader(archive.open(entries[name]), quote_value(name)) for name in used_names}
        yield from _read_batches(readers, model, options, labelled)


def _read_batches(
    readers: dict[str, NpyReader], model: ModelInfo, options: ReadOptions, labelled: bool
) -> Iterator[Batch]:
    row_bytes = sum(reader.row_bytes for reader in readers.values())
    options.check_size(row_bytes, "one row")
    _check_shapes({name: reader.shape for name, reader in readers.items()}, model, options, labelled)
    rows_per_chunk = max(1, 4 * BLOCK_BYTES // row_bytes)
    for arrays in zip(*(reader.read_chunks(rows_per_chunk, options) for reader in readers.values()), strict=True):
        yield build_batch(dict(zip(readers, arrays, strict=True)), model, options, labelled)


def _check_shapes(shapes: dict[str, tuple[int, ...]], model: ModelInfo, options: ReadOptions, labelled: bool) -> None:
    """Validate the shapes from the headers, so that an error reports the shape of an array and not of one chunk."""
    names = list(shapes)
    assignment = assign_named_tensors(NameIndex(names, "array"), model, options, labelled)
    if all(len(indices) == 1 for indices in assignment.inputs):
        input_shapes = [
            validate_shape(shapes[names[index]], spec, "input")
            for [index], spec in zip(assignment.inputs, model.inputs, strict=True)
        ]
        check_input_row_counts([shape[0] for shape in input_shapes], model.inputs)
    for name, shape in shapes.items():
        if not shape or 0 in shape:
            raise InputError(f"{quote_value(name)}: expected one or more rows, got an array of shape {list(shape)}")
    check_row_counts([shape[0] for shape in shapes.values()])


def _get_npz_entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    entries = archive.infolist()
    if not 1 <= len(entries) <= MAX_ARRAY_COUNT:
        raise InputError(f"expected 1 to {MAX_ARRAY_COUNT:,} arrays in the npz file, got {len(entries):,}")
    return {entry.filename.removesuffix(".npy"): entry for entry in entries}
