"""FarmHash Fingerprint64, SipHash and a hash table, over byte strings. Python calls these functions between plans.

String i is `data[starts[i]:ends[i]]`. Strings are read in words, so `data` must end with 8 unused bytes.
"""

from typing import Any, TypeAlias

import numpy as np

from layerserve.jit.compiler import define_entry_point, jit_force_inline, jit_helper
from layerserve.jit.parsing import get_byte_pointer, load_uint64

STRINGS_SIGNATURE = "uint8[::1], int64[::1], int64[::1]"
_TABLE_SIGNATURE = f"uint64[::1], uint64[::1], {STRINGS_SIGNATURE}"

# Every operand of the hash arithmetic is a uint64: numba converts a mix of signed and unsigned integers.
Word: TypeAlias = Any
_U64: Any = np.uint64
_K0 = _U64(0xC3A5C85C97CB3127)
_K1 = _U64(0xB492B66FBE98F273)
_K2 = _U64(0x9AE16A3B2F90404F)
_SIPHASH_STATE = tuple(map(_U64, (0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573)))
# A slot of the table is 0 if it is empty. Otherwise it has the high half of a key's hash, and the key's index + 1.
_INDEX_MASK = _U64(2**32 - 1)


@jit_force_inline
def _load_bytes(data: Any, offset: int, byte_count: int) -> Word:
    """Return the little-endian value of 0 to 7 bytes."""
    return load_uint64(data, offset) & (_U64(1) << 8 * byte_count) - _U64(1)


@jit_force_inline
def _rotate_right(word: Word, bit_count: int) -> Word:
    return word >> bit_count | word << 64 - bit_count


@jit_force_inline
def _shift_mix(word: Word) -> Word:
    return word ^ word >> 47


@jit_force_inline
def _hash_word_pair(first: Word, second: Word, factor: Word) -> Word:
    return _shift_mix((second ^ _shift_mix((first ^ second) * factor)) * factor) * factor


@jit_force_inline
def _compute_weak_hash(data: Any, start: int, a: Word, b: Word) -> tuple[Word, Word]:
    first = a + load_uint64(data, start)
    total = first + load_uint64(data, start + 8) + load_uint64(data, start + 16)
    last = load_uint64(data, start + 24)
    return total + last, _rotate_right(b + first + last, 21) + _rotate_right(total, 44) + first


@jit_helper
def _compute_long_farmhash(data: Any, start: int, end: int) -> Word:
    y = _U64(81) * _K1 + _U64(113)
    x = _U64(81) * _K2 + load_uint64(data, start)
    z = _shift_mix(y * _K2 + _U64(113)) * _K2
    v0 = v1 = w0 = w1 = _U64(0)
    factor = _K1
    state_multiplier = _U64(1)
    for block_start in range(start, end, 64):
        if block_start + 64 >= end:  # the last block overlaps the previous one
            factor += (z & _U64(0xFF)) << 1
            state_multiplier = _U64(9)
            w0 += _U64(end - 1 - block_start)
            v0 += w0
            w0 += v0
        block = min(block_start, end - 64)
        x = _rotate_right(x + y + v0 + load_uint64(data, block + 8), 37) * factor ^ w1 * state_multiplier
        y = _rotate_right(y + v1 + load_uint64(data, block + 48), 42) * factor
        y += v0 * state_multiplier + load_uint64(data, block + 40)
        z = _rotate_right(z + w0, 33) * factor
        v0, v1 = _compute_weak_hash(data, block, v1 * factor, x + w0)
        w0, w1 = _compute_weak_hash(data, block + 32, z + w1, y + load_uint64(data, block + 16))
        x, z = z, x
    return _hash_word_pair(
        _hash_word_pair(v0, w0, factor) + _shift_mix(y) * _K0 + z, _hash_word_pair(v1, w1, factor) + x, factor
    )


@jit_helper
def _compute_farmhash(data: Any, start: int, end: int) -> Word:
    size = end - start
    factor = _K2 + _U64(2 * size)
    if size > 64:
        return _compute_long_farmhash(data, start, end)
    if size > 16:
        a = load_uint64(data, start) * (_K2 if size > 32 else _K1)
        b = load_uint64(data, start + 8)
        d = load_uint64(data, end - 8) * factor
        y = _rotate_right(a + b, 43) + _rotate_right(d, 30) + load_uint64(data, end - 16) * _K2
        z = _hash_word_pair(y, a + _rotate_right(b + _K2, 18) + d, factor)
        if size <= 32:
            return z
        e = load_uint64(data, start + 16) * factor
        f = load_uint64(data, start + 24)
        u = (y + load_uint64(data, end - 32)) * factor
        v = (z + load_uint64(data, end - 24)) * factor
        return _hash_word_pair(
            _rotate_right(e + f, 43) + _rotate_right(u, 30) + v, e + _rotate_right(f + a, 18) + u, factor
        )
    if size >= 8:
        a = load_uint64(data, start) + _K2
        b = load_uint64(data, end - 8)
        return _hash_word_pair(_rotate_right(b, 37) * factor + a, (_rotate_right(a, 25) + b) * factor, factor)
    if size >= 4:
        return _hash_word_pair(_U64(size) + (_load_bytes(data, start, 4) << 3), _load_bytes(data, end - 4, 4), factor)
    if size:
        y = _U64(data[start]) + (_U64(data[start + size // 2]) << 8)
        return _shift_mix(y * _K2 ^ (_U64(size) + (_U64(data[end - 1]) << 2)) * _K0) * _K2
    return _K2


@jit_force_inline
def _run_siphash_rounds(a: Word, b: Word, c: Word, d: Word, round_count: int) -> tuple[Word, Word, Word, Word]:
    for _ in range(round_count):
        a += b
        c += d
        b = _rotate_right(b, 51) ^ a
        d = _rotate_right(d, 48) ^ c
        a = _rotate_right(a, 32) + d
        c += b
        b = _rotate_right(b, 47) ^ c
        d = _rotate_right(d, 43) ^ a
        c = _rotate_right(c, 32)
    return a, b, c, d


@jit_force_inline
def _compute_siphash(key: Any, data: Any, start: int, end: int, rounds_per_word: int) -> Word:
    """Return SipHash-1-3 or SipHash-2-4, depending on `rounds_per_word`."""
    a = key[0] ^ _SIPHASH_STATE[0]
    b = key[1] ^ _SIPHASH_STATE[1]
    c = key[0] ^ _SIPHASH_STATE[2]
    d = key[1] ^ _SIPHASH_STATE[3]
    offset = start
    while offset <= end:
        if offset + 8 <= end:
            word = load_uint64(data, offset)
        else:
            word = _load_bytes(data, offset, end - offset) | _U64(end - start) << 56
        a, b, c, d = _run_siphash_rounds(a, b, c, d ^ word, rounds_per_word)
        a ^= word
        offset += 8
    a, b, c, d = _run_siphash_rounds(a, b, c ^ _U64(0xFF), d, rounds_per_word + 2)
    return a ^ b ^ c ^ d


def _hash_strings(key: Any, data: Any, starts: Any, ends: Any, out: Any) -> None:
    """Write each string's SipHash-2-4 with the two words of `key` to `out`, or its FarmHash if `key` is empty."""
    pointer = get_byte_pointer(data)
    for index in range(len(out)):
        if len(key):
            out[index] = _compute_siphash(key, pointer, starts[index], ends[index], 2)
        else:
            out[index] = _compute_farmhash(pointer, starts[index], ends[index])


@jit_force_inline
def _has_equal_bytes(first: Any, first_start: int, second: Any, second_start: int, size: int) -> bool:
    offset = 0
    while offset + 8 <= size:
        if load_uint64(first, first_start + offset) != load_uint64(second, second_start + offset):
            return False
        offset += 8
    first_tail = _load_bytes(first, first_start + offset, size - offset)
    return bool(first_tail == _load_bytes(second, second_start + offset, size - offset))


@jit_force_inline
def _find_slot(slots: Any, keys: Any, string_hash: Word, data: Any, start: int, end: int) -> Word:
    """Return the index of the slot that holds the string, or else of the empty slot that ends its probe sequence."""
    key_data, key_starts, key_ends = keys
    mask = _U64(len(slots) - 1)
    slot_index = string_hash & mask
    while slots[slot_index]:
        if slots[slot_index] ^ string_hash <= _INDEX_MASK:
            index = (slots[slot_index] & _INDEX_MASK) - _U64(1)
            has_equal_size = key_ends[index] - key_starts[index] == end - start
            if has_equal_size and _has_equal_bytes(key_data, key_starts[index], data, start, end - start):
                break
        slot_index = slot_index + _U64(1) & mask
    return slot_index


def _insert_keys(slots: Any, seed: Any, key_data: Any, key_starts: Any, key_ends: Any) -> None:
    """Fill the zeroed `slots`, whose count is a power of two above the key count. A repeated key keeps its last index.

    Like CPython's dict, the table hashes with SipHash-1-3 and a secret `seed`, so chosen keys cannot collide.
    """
    pointer = get_byte_pointer(key_data)
    keys = pointer, key_starts, key_ends
    for index in range(len(key_starts)):
        key_hash = _compute_siphash(seed, pointer, key_starts[index], key_ends[index], 1)
        slot_index = _find_slot(slots, keys, key_hash, pointer, key_starts[index], key_ends[index])
        slots[slot_index] = key_hash & ~_INDEX_MASK | _U64(index + 1)


def _find_keys(
    slots: Any, seed: Any, key_data: Any, key_starts: Any, key_ends: Any, data: Any, starts: Any, ends: Any, out: Any
) -> None:
    """Write the index of each string among the table's keys to `out`, or -1 if it is missing."""
    pointer = get_byte_pointer(data)
    keys = get_byte_pointer(key_data), key_starts, key_ends
    # Hashing has its own loop, so that the next one is short enough to overlap the cache misses of several probes.
    for index in range(len(out)):
        out[index] = _compute_siphash(seed, pointer, starts[index], ends[index], 1)
    for index in range(len(out)):
        slot_index = _find_slot(slots, keys, _U64(out[index]), pointer, starts[index], ends[index])
        out[index] = np.int64(slots[slot_index] & _INDEX_MASK) - 1


get_string_hasher = define_entry_point(
    _hash_strings, f"void(uint64[::1], {STRINGS_SIGNATURE}, uint64[::1])", nogil=False
)
get_key_inserter = define_entry_point(_insert_keys, f"void({_TABLE_SIGNATURE})", nogil=True)
get_key_finder = define_entry_point(
    _find_keys, f"void({_TABLE_SIGNATURE}, {STRINGS_SIGNATURE}, int64[::1])", nogil=False
)
