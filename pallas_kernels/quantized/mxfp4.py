"""MXFP4: each weight is a sign and a 3-bit magnitude, and a block has one power-of-two scale.

The bits of a word lie so that a shift and a mask put a pair where two bfloat16 have their signs and
their bits 8 to 6.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .four_bits import BLOCK, in_groups, to_bytes

MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
# The kernel multiplies by scale * 2**94 in bfloat16, which must be finite.
MAX_EXPONENT = 160

# For each pair, how far its signs and its magnitudes lie below their places in a bfloat16.
_SHIFTS = (0, 0), (3, 3), (2, 6), (1, -3)


def place(pair: np.ndarray, j: int) -> np.ndarray:
    sign, magnitude = _SHIFTS[j]
    return ((pair & 0x80008) << (12 - sign)) | ((pair & 0x70007) << (6 - magnitude))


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


def decode_scales(exponents: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)


def nearest(x: jax.Array) -> jax.Array:
    """The code of the number that is nearest to each of `x`."""
    middles = (MAGNITUDES[1:] + MAGNITUDES[:-1]) / 2
    return sum(jnp.abs(x) > middle for middle in middles) + 8 * (x < 0)


def encode(w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Round float32 `w` [..., in] to a checkpoint's blocks [..., in / 32, 16] and exponents."""
    w = in_groups(w, BLOCK)
    largest = lax.bitcast_convert_type(jnp.abs(w).max(axis=-1), jnp.int32)
    exponents = jnp.clip((largest >> 23) - 2, 1, MAX_EXPONENT).astype(jnp.uint8)
    codes = nearest(w / decode_scales(exponents)[..., None])
    return in_groups(to_bytes(codes), BLOCK // 2), exponents
