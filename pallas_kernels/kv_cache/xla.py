"""Writing keys and values to their pages in plain XLA."""

import jax
import jax.numpy as jnp

from ..dispatch import is_empty
from .reference import cache_rows


def write_kv(
    cache: jax.Array,
    k: jax.Array,
    v: jax.Array,
    slots: jax.Array,
    kv_scales: jax.Array | None = None,
) -> jax.Array:
    """Store each token's key and value in its slot. A negative slot stores nothing."""
    if is_empty(cache, k):
        return cache
    pages, _, _, page_size, _ = cache.shape
    page = jnp.where(slots < 0, pages, slots // page_size)
    rows = cache_rows(k, v, cache.dtype, kv_scales)
    return cache.at[page, :, :, slots % page_size].set(rows, mode="drop")
