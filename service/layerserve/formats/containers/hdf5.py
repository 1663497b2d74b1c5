"""Reading of HDF5 arrays and attributes. Every feature that could refer to data outside the file is rejected."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import h5py
import numpy as np

from layerserve.errors import LayerserveError, ModelError
from layerserve.formats.containers.files import READ_ERRORS, ModelFile
from layerserve.spec import Array

# For any other filter, HDF5 would search this machine's shared libraries for a plugin.
BUILTIN_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF)
_READ_ERRORS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)


class Hdf5Reader:
    """An open HDF5 file. `paths` is the ordered set of the paths of all its objects."""

    def __init__(self, file: ModelFile, content: bytes, handle: h5py.File) -> None:
        self._file = file
        self._content = content
        self._handle = handle
        self.paths = self._list_paths()

    def _list_paths(self) -> dict[str, None]:
        """Return the path of every object. No link is followed until all are known to be hard links."""
        links: list[tuple[bytes, int]] = []
        max_entries = self._file.tracker.limits.max_entries

        def record_link(name: bytes, link: Any) -> bool | None:
            links.append((name, link.type))
            return True if len(links) > max_entries else None  # any result but None stops the traversal

        self._handle.id.links.visit(record_link, info=True)
        self._file.tracker.add_entries(len(links))
        for name, link_type in links:
            if link_type != h5py.h5l.TYPE_HARD:
                raise self._build_rejection_error(name.decode(errors="replace"), "is a soft or external link")
        return dict.fromkeys(name.decode() for name, _ in links)

    def _build_rejection_error(self, path: str, reason: str) -> ModelError:
        return ModelError(
            f'"{path}" in "{self._file.name}" {reason}, which is not allowed. Keras does not write such files'
        )

    def read_string_attribute(self, path: str, name: str) -> str | None:
        """Return attribute `name` of the object at `path` ("" is the root), or None if it is absent."""
        value = self._handle[path or "/"].attrs.get(name)
        return None if value is None else _decode_string(value)

    def read_string_list_attribute(self, path: str, name: str) -> list[str] | None:
        """Return list attribute `name`, or None if it is absent. Keras splits a long list into name0, name1, ..."""
        attributes = self._handle[path or "/"].attrs
        if name in attributes:
            return [_decode_string(item) for item in attributes[name]]
        chunks: list[Any] = []
        while f"{name}{len(chunks)}" in attributes:
            chunks.append(attributes[f"{name}{len(chunks)}"])
        return [_decode_string(item) for chunk in chunks for item in chunk] if chunks else None

    def read_array(self, path: str) -> Array:
        """Return the dataset at `path`, and count its size against the limit on weights."""
        dataset = h5py.h5o.open(self._handle.id, path.encode())
        if not isinstance(dataset, h5py.h5d.DatasetID) or dataset.shape is None:
            raise ModelError(f'expected "{path}" in "{self._file.name}" to be an array')
        shape = dataset.shape
        dtype = dataset.dtype
        element_count = math.prod(shape)
        self._check_storage(path, dataset, element_count)
        self._file.tracker.add_weight(path, element_count * max(dtype.itemsize, 4))
        if dtype.kind == "V" and dtype.itemsize == 2 and dtype.names is None:  # bfloat16, which HDF5 has no type for
            upper_bits = h5py.Dataset(dataset)[...].view("<u2")
            return np.asarray(upper_bits.astype(np.uint32) << 16).view(np.float32)
        if dtype.kind not in "fiub" and not h5py.check_string_dtype(dtype):
            raise self._build_rejection_error(path, f"has dtype {dtype}")
        offset = dataset.get_offset()
        if offset is not None and offset % 4 == 0 and dataset.get_type() == h5py.h5t.IEEE_F32LE:
            # Nearly every weight is contiguous float32. A view of the file content avoids a second copy in memory.
            return np.frombuffer(self._content, "<f4", element_count, offset).reshape(shape)
        return np.asarray(h5py.Dataset(dataset)[...])

    def _check_storage(self, path: str, dataset: Any, element_count: int) -> None:
        properties = dataset.get_create_plist()
        if properties.get_external_count() or properties.get_layout() == h5py.h5d.VIRTUAL:
            raise self._build_rejection_error(path, "has external storage")
        if any(properties.get_filter(index)[0] not in BUILTIN_FILTERS for index in range(properties.get_nfilters())):
            raise self._build_rejection_error(path, "requires a compression plugin")
        if properties.get_layout() == h5py.h5d.CHUNKED:
            # A chunk is decompressed in full, even if it is larger than the dataset.
            excess_count = math.prod(properties.get_chunk()) - element_count
            if excess_count > 0:
                self._file.tracker.add_weight(path, excess_count * dataset.dtype.itemsize)
        if element_count and not dataset.get_storage_size():
            raise self._build_rejection_error(path, f"declares {element_count:,} values and stores none")


def _decode_string(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def list_root_names(file: ModelFile) -> set[str]:
    """Return the names of the attributes and members of the root group, or none if `file` is corrupt."""
    try:
        with file.open_stream() as stream, h5py.File(stream, "r") as handle:
            return {*handle.attrs, *islice(handle, file.tracker.limits.max_entries)}
    except (*_READ_ERRORS, *READ_ERRORS):
        return set()


@contextmanager
def open_hdf5(file: ModelFile) -> Iterator[Hdf5Reader]:
    """Yield a reader of `file`. The errors that h5py raises for corrupt content in the block become ModelError."""
    content = file.read_bytes()
    try:
        with h5py.File(io.BytesIO(content), "r") as handle:
            yield Hdf5Reader(file, content, handle)
    except LayerserveError:
        raise
    except _READ_ERRORS as error:
        raise ModelError(f'"{file.name}" is a corrupt or incomplete HDF5 file: {error}') from error
