"""MXFP4 in the order that the kernel unpacks.

A block is 32 weights of a row, each a sign and a 3-bit magnitude, with one power-of-two scale. It
is stored as 4 words, one for each of the threads that share a row of the tensor cores' operand.
Word `q` holds 4 pairs: pair `j` is columns `8j + 2q` (in the low half) and `8j + 2q + 1`. The bits
lie so that a shift and a mask put a pair where two bfloat16 have their signs and their bits 8 to 6.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BLOCK = 32
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
# The kernel multiplies by scale * 2**94 in bfloat16, which must be finite.
MAX_EXPONENT = 160

# For each pair, how far its signs and its magnitudes lie below their places in a bfloat16.
_SHIFTS = (0, 0), (3, 3), (2, 6), (1, -3)


def to_words(blocks: Any) -> Any:
    """From a checkpoint's 16 bytes a block, low nibble first, to 4 words. NumPy or JAX."""
    xp, byte = blocks.__array_namespace__(), np.arange(256, dtype=np.uint32)
    codes = (byte & 15) | (byte >> 4 << 16)
    words = 0
    for pair, (sign, magnitude) in enumerate(_SHIFTS):
        table = ((codes & 0x80008) << (12 - sign)) | ((codes & 0x70007) << (6 - magnitude))
        words |= xp.asarray(table)[blocks[..., 4 * pair : 4 * pair + 4]]
    return words


def to_pairs(words: jax.Array) -> list[jax.Array]:
    """The 4 pairs of each word, as the bits of two bfloat16 that are 2**126 times too small."""

    def take(shift: int, mask: int) -> jax.Array:
        moved = words << shift if shift > 0 else words >> -shift if shift else words
        return moved & np.uint32(mask * 0x10001)

    return [
        take(sign, 0x81C0) if sign == magnitude else take(sign, 0x8000) | take(magnitude, 0x01C0)
        for sign, magnitude in _SHIFTS
    ]


def decode_pairs(pairs: jax.Array) -> jax.Array:
    """From [..., n] pairs to [..., 2n] numbers. The bits of 0.5 are subnormal, and XLA flushes."""
    bits = jnp.stack([pairs & 0xFFFF, pairs >> 16], axis=-1)
    bits = bits.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])
    code = bits & 0x01C0
    size = jnp.where(code > 0x40, code + (126 << 7), code * 0xFC)
    return lax.bitcast_convert_type((size | (bits & 0x8000)) << 16, jnp.float32)


def decode(words: jax.Array, exponents: jax.Array) -> jax.Array:
    """From `words` [..., 4] and their blocks' biased `exponents` [...] to float32 [..., 32]."""
    scales = lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)
    return decode_pairs(jnp.concatenate(to_pairs(words), axis=-1)) * scales[..., None]


def encode(w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Round float32 `w` [..., in] to a checkpoint's blocks [..., in / 32, 16] and exponents."""
    w = w.reshape(*w.shape[:-1], w.shape[-1] // BLOCK, BLOCK)
    largest = lax.bitcast_convert_type(jnp.abs(w).max(axis=-1), jnp.int32)
    exponents = jnp.clip((largest >> 23) - 2, 1, MAX_EXPONENT)
    size = jnp.abs(w) / lax.bitcast_convert_type(exponents << 23, jnp.float32)[..., None]
    codes = sum(size > middle for middle in (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2) + 8 * (w < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).astype(jnp.uint8), exponents.astype(jnp.uint8)
