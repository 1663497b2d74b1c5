"""Byte strings in one buffer, and the compiled code that hashes them, looks them up and splits them into tokens."""

import os
import string
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np

from layerserve.spec import Array
from layerserve.utils.memory_budget import memory_budget
from layerserve.utils.working_memory import require_working_bytes

_PADDING = b" " * 8  # the kernels read whole words
_TEXT_PADDING = _PADDING.decode()
FARMHASH_KEY = np.empty(0, np.uint64)


@cache
def _import_kernels(module_name: str) -> Any:
    """Import on first use: the processes that only read model files import the layers, and must not import numba."""
    return import_module(f"layerserve.kernels.{module_name}")


class ByteStrings(NamedTuple):
    """String i is `data[starts[i]:ends[i]]`. The arrays are contiguous, and `data` ends with 8 bytes of padding."""

    data: Array
    starts: Array
    ends: Array

    def select_strings(self, indices: Array) -> "ByteStrings":
        return ByteStrings(self.data, self.starts[indices], self.ends[indices])

    def get_bytes(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]].tobytes()


def encode_tokens(items: Iterable[Any]) -> list[bytes]:
    """Return the bytes that TensorFlow hashes and compares: UTF-8 for text, and decimal digits for an integer."""
    texts = list(map(str, items))
    try:
        return list(map(str.encode, texts, repeat("utf-8"), repeat("surrogateescape")))
    except UnicodeEncodeError:  # a Python caller's unpaired surrogate, which is not the escape of a byte
        return list(map(_encode_surrogates, texts))


def _encode_surrogates(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")


def pack_texts(texts: Sequence[str]) -> ByteStrings:
    """Return the bytes of `texts`, as `encode_tokens` defines them."""
    # Finding a NUL on both sides of each text is several times faster than a call of `len` for each.
    joined = "\0".join(["", *texts, _TEXT_PADDING])
    # The text, its bytes, and a mask of them. A character has up to 4 bytes.
    require_working_bytes((3 if joined.isascii() else 12) * len(joined) + 16 * len(texts), "the bytes of the texts")
    try:
        data = np.frombuffer(joined.encode(errors="surrogateescape"), np.uint8)
    except UnicodeEncodeError:
        return _pack_bytes(encode_tokens(texts))
    if len(data) - np.count_nonzero(data) > len(texts) + 1:  # a text contains a NUL
        return _pack_bytes(encode_tokens(texts))
    (separators,) = np.logical_not(data).nonzero()
    return ByteStrings(data, separators[:-1] + 1, separators[1:])


def _pack_bytes(items: list[bytes]) -> ByteStrings:
    offsets = np.fromiter(accumulate(map(len, items), initial=0), np.int64, len(items) + 1)
    return ByteStrings(np.frombuffer(b"".join([*items, _PADDING]), np.uint8), offsets[:-1], offsets[1:])


def pack_integers(integers: Array) -> ByteStrings:
    """Return the 8 bytes of each of `integers` as an int64."""
    words = np.zeros(integers.size + 1, np.int64)
    words[:-1] = integers.ravel()
    offsets = np.arange(0, words.nbytes, words.itemsize, dtype=np.int64)
    return ByteStrings(words.view(np.uint8), offsets[:-1], offsets[1:])


def pack_tokens(tokens: Array) -> ByteStrings:
    """Return the bytes of an array of text, or the decimal digits of an array of numbers, which are truncated."""
    if tokens.dtype.kind in "OU":
        return pack_texts(tokens.ravel().tolist())
    return pack_texts(list(map(str, tokens.astype(np.int64).ravel().tolist())))


def hash_strings(strings: ByteStrings, key: Array = FARMHASH_KEY) -> Array:
    """Return the uint64 hashes of `strings`: SipHash-2-4 for a `key` of two uint64, or else FarmHash Fingerprint64."""
    hashes = np.empty(len(strings.starts), np.uint64)
    _import_kernels("hashing").get_string_hasher()(key, *strings, hashes)
    return hashes


class KeyIndex:
    """An immutable hash table from byte strings to their indices. A repeated key has its last index."""

    def __init__(self, keys: ByteStrings) -> None:
        slots = np.zeros(2 << (3 * len(keys.starts) // 2).bit_length(), np.uint64)  # at most a third are used
        seed = np.frombuffer(os.urandom(16), np.uint64).copy()
        _import_kernels("hashing").get_key_inserter()(slots, seed, *keys)
        self.key_count = int(np.count_nonzero(slots))
        self._arrays = slots, seed, *keys
        memory_budget.track_object(self, slots.nbytes + sum(array.nbytes for array in keys))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the keys, so that the copy is counted against its process's memory budget."""
        return KeyIndex, (ByteStrings(*self._arrays[2:]),)

    def find_indices(self, strings: ByteStrings) -> Array:
        """Return the index of each of `strings`, or -1 for a missing one."""
        indices = np.empty(len(strings.starts), np.int64)
        _import_kernels("hashing").get_key_finder()(*self._arrays, *strings, indices)
        return indices


class Tokenizer:
    """Standardizes texts, splits them at "whitespace", at each "character" or not at all (""), and forms n-grams."""

    def __init__(self, lowers_case: bool, strips_punctuation: bool, split: str, ngram_widths: Sequence[int]) -> None:
        self._split = split
        self._deleted_bytes = string.punctuation.encode() if strips_punctuation else b""
        self._ngram_widths = np.array(ngram_widths, np.int64)
        self._max_ngram_width = max(ngram_widths)
        all_bytes = bytes(range(256))
        table = np.zeros((3, 256), np.uint8)
        replacements, is_kept, ends_token = table
        replacements[:] = np.frombuffer(all_bytes.lower() if lowers_case else all_bytes, np.uint8)
        is_kept[:] = 1
        is_kept[list(self._deleted_bytes)] = 0
        if split == "whitespace":
            is_kept[list(string.whitespace.encode())] = 0
            ends_token[list(string.whitespace.encode())] = 1
        elif split == "character":
            ends_token[:0x80] = ends_token[0xC0:] = 1  # all but UTF-8's continuation bytes
        self._byte_table = table.ravel()

    def tokenize_rows(self, texts: Array, max_count: int = 2**62) -> tuple[Array, ByteStrings]:
        """Return the n-gram count of each row along the last axis of `texts`, up to `max_count`, and the n-grams."""
        kernels = _import_kernels("tokenizing")
        items = texts.ravel().tolist()
        if self._split == "character" and not all(map(str.isascii, items)):
            # Deleting a byte can make the UTF-8 around it valid, so invalid bytes are replaced afterwards.
            items = [
                text.translate(None, self._deleted_bytes).decode(errors="replace") for text in encode_tokens(items)
            ]
        strings = pack_texts(items)
        counts = np.empty(texts.shape[:-1], np.int64).ravel()
        max_row_tokens = max_count + self._max_ngram_width - 1
        max_split_count = {"": 0, "whitespace": len(strings.data) // 2, "character": len(strings.data)}[self._split]
        max_token_count = min(len(items) + max_split_count, len(counts) * max_row_tokens)
        require_working_bytes(len(strings.data) + 9 * max_token_count, "the tokens of the texts")
        data = np.empty(len(strings.data) + max_token_count, np.uint8)
        offsets = np.empty(max_token_count + 1, np.int64)
        token_count = kernels.get_token_splitter()(*strings, self._byte_table, max_row_tokens, data, offsets, counts)

        max_ngram_count = min(token_count * len(self._ngram_widths), len(counts) * max_count)
        require_working_bytes(64 * max_ngram_count, "the n-grams of the texts")  # with their ids, and the counting
        starts = np.empty(max_ngram_count, np.int64)
        ends = np.empty(max_ngram_count, np.int64)
        ngram_count = kernels.get_ngram_lister()(offsets, counts, self._ngram_widths, max_count, starts, ends)
        return counts, ByteStrings(data, starts[:ngram_count], ends[:ngram_count])
