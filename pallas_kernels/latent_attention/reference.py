"""The meaning of latent attention, with a key and a value for every head.

A token's latent is R entries that all heads share, then one rotary key of p. `kv_up`
[heads, n + v, R] makes each head's n plain entries of the key, then its v of the value.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..attention.reference import paged_attention
from ..kv_cache.reference import for_cache, from_cache
from ..linear.xla import einsum
from ..norm.reference import rms_norm

type Rotation = tuple[jax.Array, jax.Array]  # cos and sin, [T, p / 2]
type Sequences = tuple[jax.Array, jax.Array, jax.Array]  # page table, lengths, query offsets


class NewLatents(NamedTuple):
    """What `write_latents` takes, beside the cache."""

    kv: Any
    slots: Any
    rotation: tuple[Any, Any]
    norm: Any
    kv_scales: Any = None


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Turn the last p entries of `x` [T, ..., D] as adjacent pairs.

    The pairs' first entries come out before all the second ones, in queries and keys alike.
    """
    cos, sin = (jnp.expand_dims(part, range(1, x.ndim - 1)) for part in rotation)
    plain, turned = jnp.split(x, [x.shape[-1] - 2 * cos.shape[-1]], axis=-1)
    a, b = (turned[..., first::2].astype(jnp.float32) for first in range(2))
    halves = a * cos - b * sin, b * cos + a * sin
    return jnp.concatenate([plain, *(half.astype(x.dtype) for half in halves)], axis=-1)


def finish_latents(kv: jax.Array, rotation: Rotation, norm: jax.Array, eps: float) -> jax.Array:
    """Norm the shared entries of `kv` [T, R + p], and turn its rotary key."""
    shared, key = jnp.split(kv, [len(norm)], axis=1)
    return jnp.concatenate([rms_norm(shared, norm, eps), rotate(key, rotation)], axis=1)


def expand(latents: jax.Array, kv_up: jax.Array, key_dim: int) -> tuple[jax.Array, jax.Array]:
    """The keys [S, heads, n + p] and values [S, heads, v] of `latents` [S, R + p]."""
    shared, key = jnp.split(latents, [kv_up.shape[2]], axis=1)
    both = einsum("sr,hdr->shd", shared, kv_up, latents.dtype)
    plain, values = jnp.split(both, [key_dim - key.shape[1]], axis=2)
    key = jnp.broadcast_to(key[:, None], (*plain.shape[:2], key.shape[1]))
    return jnp.concatenate([plain, key], axis=2), values


def expanded_dim(key_dim: int, value_dim: int) -> int:
    """One head size for both, which is a power of two, as the attention kernels want."""
    return 1 << (max(key_dim, value_dim) - 1).bit_length()


def pad_heads(x: jax.Array, dim: int) -> jax.Array:
    """Zeros after each head, which change neither a score nor the other entries of a result."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, dim - x.shape[-1])])


def write_latents(
    cache: jax.Array,
    new: NewLatents,
    query: tuple[jax.Array, jax.Array] | None = None,
    *,
    eps: float,
) -> tuple[jax.Array, jax.Array | None]:
    """The cache, and the norm of the `query`'s latents with their weight, if those are given."""
    scale = None if new.kv_scales is None else new.kv_scales[0]
    rows = for_cache(finish_latents(new.kv, new.rotation, new.norm, eps), cache.dtype, scale)
    page, offset = jnp.divmod(new.slots, max(cache.shape[1], 1))
    if cache.size:
        cache = cache.at[jnp.where(new.slots < 0, len(cache), page), offset].set(rows, mode="drop")
    return cache, None if query is None else rms_norm(*query, eps)


def paged_latent_attention(
    q: jax.Array,
    cache: jax.Array,
    kv_up: jax.Array,
    rotation: Rotation,
    sequences: Sequences,
    kv_scales: jax.Array | None = None,
    *,
    scale: float,
) -> jax.Array:
    latents = from_cache(cache, q.dtype).reshape(-1, cache.shape[2])
    k, v = expand(latents if kv_scales is None else latents * kv_scales[0], kv_up, q.shape[2])
    dim = max(k.shape[2], v.shape[2])
    pages = jnp.stack([pad_heads(k, dim), pad_heads(v, dim)], axis=2)
    pages = jnp.moveaxis(pages.reshape(*cache.shape[:2], *pages.shape[1:]), 1, 3)
    q = pad_heads(rotate(q, rotation), dim)
    out = paged_attention(q, pages, *sequences, scale=scale)
    return out[:, :, : v.shape[2]]
