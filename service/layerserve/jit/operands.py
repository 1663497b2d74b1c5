"""The encoding of kernel arguments in a command buffer.

An argument is a 64-bit word. Its low `REGISTER_BITS` bits select a base register, and its other bits are a signed
offset from that register's value.
"""

from typing import Any

from layerserve.jit.simd import Int64Pointer, jit_intrinsic

REGISTER_BITS = 14


@jit_intrinsic
def resolve_argument(word: Any, base_table: Int64Pointer) -> Any:
    """Return the value of the encoded argument `word`. `base_table` holds the values of the base registers."""
    return base_table[word & (1 << REGISTER_BITS) - 1] + (word >> REGISTER_BITS)
