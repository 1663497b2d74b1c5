"""Reading of a TensorFlow checkpoint: an index in LevelDB's table format, which locates tensors in data shards."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import groupby
from typing import IO

import numpy as np

from layerserve.errors import ModelError, UnsupportedError
from layerserve.formats.containers.files import ModelFile, convert_read_errors
from layerserve.formats.tensorflow.crc32c import compute_masked_crc32c
from layerserve.formats.tensorflow.schemas import Message, parse_message
from layerserve.formats.tensorflow.tensors import (
    decode_buffer,
    decode_dtype,
    read_varints,
    reserve_array,
    split_strings,
)
from layerserve.spec import Array
from layerserve.utils.formatting import quote_value

_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_MAX_KEY_BYTES = 4096


def read_checkpoint(find_files: Callable[[list[str]], list[ModelFile]], keys: set[str]) -> dict[str, Array]:
    """Return the tensors `keys`, and read no others. `find_files` returns the checkpoint's files by name suffix."""
    [index_file] = find_files([".index"])
    table = read_index_table(index_file)

    def parse_entry(message_name: str, key: bytes) -> Message:
        if key not in table:
            raise ModelError(
                f'"{index_file.name}" has no tensor {quote_value(_describe_key(key))}. '
                "The checkpoint belongs to another model"
            )
        return parse_message(message_name, table[key], f'"{index_file.name}"')

    header = parse_entry("BundleHeader", b"")
    if header.endianness:
        raise UnsupportedError(f'"{index_file.name}" was written on a big-endian machine')
    # By the key of a whole tensor or of a slice.
    entries: dict[bytes, Message] = {}
    slice_regions: dict[str, dict[bytes, tuple[slice, ...]]] = {}
    for key in sorted(keys):
        entry = parse_entry("BundleEntry", encoded_key := _encode_key(key))
        regions = {_encode_slice_key(encoded_key, region): region for region in map(_decode_region, entry.slices)}
        entries |= {slice_key: parse_entry("BundleEntry", slice_key) for slice_key in regions} or {encoded_key: entry}
        if regions:
            slice_regions[key] = regions

    # In file order, because a backward seek in an archive member decompresses it again from its start.
    items = sorted(entries.items(), key=lambda item: (item[1].shard_id, item[1].offset, item[1].size))
    items_by_shard = {shard_id: list(group) for shard_id, group in groupby(items, lambda item: item[1].shard_id)}
    shard_files = find_files([f".data-{shard_id:05}-of-{header.num_shards:05}" for shard_id in items_by_shard])
    arrays: dict[bytes, Array] = {}
    for shard_file, shard_items in zip(shard_files, items_by_shard.values(), strict=True):
        with ExitStack() as exit_stack:
            shard = _ShardReader(shard_file, exit_stack)
            arrays |= {key: shard.read_tensor(_describe_key(key), entry) for key, entry in shard_items}
    for key, regions in slice_regions.items():
        shape = tuple(dim.size for dim in parse_entry("BundleEntry", _encode_key(key)).shape.dim)
        slices = [(region, arrays.pop(slice_key)) for slice_key, region in regions.items()]
        arrays[_encode_key(key)] = _join_slices(key, shape, slices)
    return {key: arrays[_encode_key(key)] for key in keys}


def _join_slices(key: str, shape: tuple[int, ...], slices: list[tuple[tuple[slice, ...], Array]]) -> Array:
    error = ModelError(f"the checkpoint's index is corrupt: the slices of {quote_value(key)} do not match its shape")
    if sum(array.size for _, array in slices) != math.prod(shape):
        raise error
    joined = np.zeros(shape, slices[0][1].dtype)
    for region, array in slices:
        if (joined[region].shape, joined.dtype) != (array.shape, array.dtype):
            raise error
        joined[region] = array
    return joined


class _ShardReader:
    def __init__(self, file: ModelFile, exit_stack: ExitStack) -> None:
        file.reject_lfs_pointer()
        file.tracker.add_file(file.name, file.size_bytes)
        self._file = file
        self._end_offset = 0
        with convert_read_errors(file.name):
            self._stream: IO[bytes] = exit_stack.enter_context(file.open_stream())

    def read_tensor(self, key: str, entry: Message) -> Array:
        """Return the tensor of `entry`, which must be stored after the previous one."""
        dtype = decode_dtype(entry.dtype)
        shape = reserve_array(key, dtype, entry.shape, self._file.tracker)
        if entry.size < 0 or entry.offset < self._end_offset:
            raise ModelError(f"the checkpoint's index is corrupt: tensor {quote_value(key)} overlaps another one")
        self._end_offset = entry.offset + entry.size
        if self._end_offset > self._file.size_bytes:
            raise ModelError(
                f'"{self._file.name}" is truncated: expected at least {self._end_offset:,} bytes for tensor '
                f"{quote_value(key)}, got {self._file.size_bytes:,}"
            )
        with convert_read_errors(self._file.name):
            self._stream.seek(entry.offset)
            content = self._stream.read(entry.size)
        if dtype != "string":
            self._verify_checksum(key, entry, content)
            return decode_buffer(key, dtype, shape, content)
        # The lengths are varints, followed by a checksum of their own. The entry's checksum covers them as uint32.
        lengths, offset = read_varints(content, 0, math.prod(shape))
        self._verify_checksum(key, entry, np.array(lengths, "<u4").tobytes() + content[offset:])
        return split_strings(key, content[offset + 4 :], lengths).reshape(shape)

    def _verify_checksum(self, key: str, entry: Message, content: bytes) -> None:
        if compute_masked_crc32c(content) != entry.crc32c:
            raise ModelError(
                f'tensor {quote_value(key)} in "{self._file.name}" does not match its checksum. '
                "The file is corrupt, or belongs to another checkpoint"
            )


def read_index_table(file: ModelFile) -> dict[bytes, bytes]:
    content = file.read_bytes()
    if len(content) < _FOOTER_BYTES or not content.endswith(_TABLE_MAGIC):
        raise ModelError(f'"{file.name}" is truncated, or is not the index of a TensorFlow checkpoint')
    (_, _, index_offset, index_size), _ = read_varints(content, len(content) - _FOOTER_BYTES, 4)
    table: dict[bytes, bytes] = {}
    end_offset = 0
    for _, handle in _iter_block(file, content, index_offset, index_size):
        (offset, size), _ = read_varints(handle, 0, 2)
        if offset < end_offset:
            raise ModelError(f'"{file.name}" is corrupt: its blocks overlap')
        end_offset = offset + size
        table.update(_iter_block(file, content, offset, size))
    return table


def _iter_block(file: ModelFile, content: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys and values of a block. A byte for the compression type and a checksum follow its `size` bytes."""
    end = start + size
    if compute_masked_crc32c(content[start : end + 1]).to_bytes(4, "little") != content[end + 1 : end + 5]:
        raise ModelError(f'"{file.name}" is corrupt: the block at byte {start:,} does not match its checksum')
    if content[end]:
        raise UnsupportedError(f'"{file.name}" has compressed blocks, which TensorFlow does not write')
    restart_count = int.from_bytes(content[end - 4 : end], "little")
    block = content[start : max(start, end - 4 * (restart_count + 1))]
    key = b""
    offset = 0
    while offset < len(block):
        file.tracker.add_entries(1)
        (shared_size, key_size, value_size), offset = read_varints(block, offset, 3)
        if shared_size + key_size > _MAX_KEY_BYTES:
            raise ModelError(f'"{file.name}" is corrupt: a key has more than {_MAX_KEY_BYTES:,} bytes')
        key = key[:shared_size] + block[offset : offset + key_size]
        offset += key_size + value_size
        yield key, block[offset - value_size : offset]


def _decode_region(tensor_slice: Message) -> tuple[slice, ...]:
    """Return the index of a slice. An extent without a length covers its axis."""
    return tuple(slice(axis.start, axis.start + axis.length if axis.length else None) for axis in tensor_slice.extent)


def _encode_key(key: str) -> bytes:
    return key.encode(errors="surrogateescape")


def _describe_key(encoded_key: bytes) -> str:
    """Return the name of a tensor from its key, or from that of one of its slices."""
    return encoded_key.lstrip(b"\0").partition(b"\0")[0].decode(errors="replace")


def _encode_slice_key(key: bytes, region: tuple[slice, ...]) -> bytes:
    """Return the table key of one slice, in TensorFlow's OrderedCode: 0, the name, the rank, and each extent."""
    encoded = b"\0" + key + b"\0\1\1" + bytes([len(region)])
    for axis in region:
        for number in (axis.start, -1 if axis.stop is None else axis.stop - axis.start):
            size = max(number, ~number).bit_length() // 7 + 1
            encoded += (number % 256**size ^ (2**size - 1) << 7 * size).to_bytes(size, "big")
    return encoded
