"""The meaning of the cache write and of the rotation before it."""

import jax
import jax.numpy as jnp

from ..norm.reference import rms_norm


def write_kv(cache: jax.Array, k: jax.Array, v: jax.Array, slots: jax.Array) -> jax.Array:
    page, offset = jnp.divmod(slots, cache.shape[3])
    page = jnp.where(slots < 0, len(cache), page)
    return cache.at[page, :, :, offset].set(jnp.stack([k, v], axis=2), mode="drop")


def rotate_qk(
    q: jax.Array,
    k: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
    norms: tuple[jax.Array, jax.Array] | None,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    """Norm each head of `q` and `k` [T, heads, D], then rotate its two halves."""
    cos, sin = (part[:, None] for part in rotation)

    def rotate(x: jax.Array, weight: jax.Array | None) -> jax.Array:
        wide = x.astype(jnp.float32)
        a, b = jnp.split(wide if weight is None else rms_norm(wide, weight, eps), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

    q_norm, k_norm = norms or (None, None)
    return rotate(q, q_norm), rotate(k, k_norm)
