"""int4: a weight is `(code - zero) * scale`, with a zero point and a scale for each group of a row.

Pair `j` of a word lies in nibble `j` of each half.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from .four_bits import in_groups, to_bytes

GROUPS = 32, 64, 128
SCALE_TYPES = jnp.bfloat16, jnp.float16, jnp.float32
MIDDLE = 8  # the zero point of symmetric weights
# What the scale that just holds a group may be multiplied by.
_STRETCHES = (1 / (1 + 0.03 * np.array([0, *range(-5, 0), *range(1, 7)]))).astype(np.float32)


def place(pair: np.ndarray, j: int) -> np.ndarray:
    return pair << (4 * j)


def to_pairs(words: jax.Array) -> list[jax.Array]:
    """The 4 pairs of each word, with a code at the bottom of each half, under other bits."""
    return [words, *(words >> shift for shift in (4, 8, 12))]


def decode_pairs(pairs: jax.Array) -> jax.Array:
    """From [..., n] pairs to [..., 2n] codes in float32."""
    codes = jnp.stack([pairs & 15, pairs >> 16 & 15], axis=-1).astype(jnp.float32)
    return codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def encode(
    w: jax.Array, group_size: int, symmetric: bool, scale_dtype: DTypeLike
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Round float32 `w` [..., in] to bytes [..., in / 2], scales and zero points.

    Each group takes the one of 12 scales that leaves it the least squared error. A symmetric
    group's scale has the sign that puts its largest entry on the longer side, which reaches -8.
    """
    w = in_groups(w, group_size)
    low, high = w.min(axis=-1, keepdims=True, initial=0), w.max(axis=-1, keepdims=True, initial=0)
    plain = jnp.where(high > -low, high, low) / -MIDDLE if symmetric else (high - low) / 15
    bits = jnp.finfo(scale_dtype).nmant

    def rounded(stretch: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        # Unlike a cast that is undone at once, XLA never drops this.
        scales = lax.reduce_precision(plain * stretch, exponent_bits=8, mantissa_bits=bits)
        inverse = jnp.where(scales == 0, 0, 1 / scales)
        centred = jnp.clip(jnp.round(7.5 - (high + low) / 2 * inverse), 0, 15)
        zeros = jnp.full_like(scales, MIDDLE) if symmetric else centred
        return jnp.clip(jnp.round(w * inverse) + zeros, 0, 15), scales, zeros

    def squared_error(stretch: jax.Array) -> jax.Array:
        codes, scales, zeros = rounded(stretch)
        return jnp.square(((codes - zeros) * scales - w) / plain).sum(axis=-1, keepdims=True)

    stretches = jnp.asarray(_STRETCHES)
    codes, scales, zeros = rounded(stretches[lax.map(squared_error, stretches).argmin(axis=0)])
    points = None if symmetric else zeros[..., 0].astype(jnp.uint8)
    return to_bytes(codes), scales[..., 0].astype(scale_dtype), points
