"""The checksum of TensorFlow's checkpoints: CRC-32C, which the standard library lacks.

A CRC is linear, so the 32-bit words of the content can be combined in any grouping: advancing a word over n words of
zeros is a linear map, which four tables of 256 entries apply to a whole array at once.
"""

from functools import cache

import numpy as np

from layerserve.spec import Array

_POLYNOMIAL = 0x82F63B78
_MASK_DELTA = 0xA282EAD8
_ALL_BITS = 0xFFFFFFFF
# A block of 2**14 words and its temporaries fit in the L2 cache.
_BLOCK_LEVEL = 14


def compute_masked_crc32c(content: bytes | memoryview) -> int:
    """Return the checksum of `content` in the masked form that TensorFlow stores."""
    word_count = len(content) // 4
    crc = _combine_words(np.frombuffer(content, "<u4", word_count)) if word_count else _ALL_BITS
    for byte in content[4 * word_count :]:
        crc = _advance_bits(crc ^ byte, 8)
    crc ^= _ALL_BITS
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _ALL_BITS


def _combine_words(words: Array) -> int:
    """Return the CRC register after `words`, starting from all ones."""
    level = min(_BLOCK_LEVEL, (len(words) - 1).bit_length())
    block_size = 1 << level
    # The first block is padded with leading zeros, which leave the register unchanged.
    first_size = (len(words) - 1) % block_size + 1
    state = np.zeros(block_size, "<u4")
    state[-first_size:] = words[:first_size]
    state[-first_size] ^= _ALL_BITS
    for block in words[first_size:].reshape(-1, block_size):
        state = _advance_words(state, level) ^ block
    for half_level in reversed(range(level)):
        state = _advance_words(state[: 1 << half_level], half_level) ^ state[1 << half_level :]
    return int(_advance_words(state, 0)[0])


def _advance_words(registers: Array, level: int) -> Array:
    """Return each of `registers` after 2**level words of zeros."""
    tables = _build_tables(level)
    octets = registers.view(np.uint8)
    result: Array = tables[0].take(octets[::4])
    for index in (1, 2, 3):
        result ^= tables[index].take(octets[index::4])
    return result


@cache
def _build_tables(level: int) -> Array:
    if level:
        return _advance_words(_build_tables(level - 1).ravel(), level - 1).reshape(4, 256)
    return np.array([[_advance_bits(byte << shift, 32) for byte in range(256)] for shift in (0, 8, 16, 24)], "<u4")


def _advance_bits(crc: int, bit_count: int) -> int:
    for _ in range(bit_count):
        crc = crc >> 1 ^ (_POLYNOMIAL if crc & 1 else 0)
    return crc
