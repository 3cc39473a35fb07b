"""Attention on Hopper: which kernel takes which tokens."""

import functools

import jax
import jax.numpy as jnp

from ..mosaic import round_up
from .hopper_decode import decode
from .hopper_prefill import KEYS, TOKENS, prefill

# Up to this many tokens, each reads its keys for itself, and the second launch is saved.
MAX_SEPARATE_TOKENS = 32
MAX_GROUP = 56  # with their neighbours, they fill a row of the decode kernel's partial results


def lacks(head_dim: int, scale: float, page_size: int = KEYS, group: int = 1) -> str | None:
    if head_dim not in (64, 128):
        return f"head_dim is {head_dim}, not 64 or 128"
    if page_size < 8 or page_size & (page_size - 1):
        return f"page_size is {page_size}, not a power of two from 8 up"
    if group > MAX_GROUP:
        return f"{group} query heads share a KV head, more than {MAX_GROUP}"
    return None if scale > 0 else f"scale is {scale}, not positive"


@functools.partial(jax.jit, static_argnames=("scale", "window", "interpret"))
def paged_attention(
    q: jax.Array,
    cache: jax.Array,
    page_table: jax.Array,
    kv_lengths: jax.Array,
    offsets: jax.Array | None,
    sinks: jax.Array | None,
    *,
    scale: float,
    window: int | None,
    interpret: bool,
) -> jax.Array:
    # The index arithmetic here is the same in every layer of a model, so XLA does it once.
    attend_singly = functools.partial(
        decode, sinks=sinks, scale=scale, window=window, interpret=interpret
    )
    kv_lengths = jnp.minimum(kv_lengths, page_table.shape[1] * cache.shape[3])
    if offsets is None:
        return attend_singly(q, cache, page_table, kv_lengths)
    if len(q) <= MAX_SEPARATE_TOKENS:
        token = jnp.arange(len(q), dtype=jnp.int32)[:, None]
        owns = (offsets[:-1] <= token) & (token < offsets[1:])
        lengths = jnp.where(owns, kv_lengths - offsets[1:] + token + 1, 0).sum(1, dtype=jnp.int32)
        return attend_singly(q, cache, page_table[owns.argmax(axis=1)], lengths)

    single = jnp.diff(offsets) == 1
    out = prefill(
        q, cache, page_table, jnp.where(single, 0, kv_lengths), offsets,
        sinks=sinks, scale=scale, window=window, interpret=interpret,
    )  # fmt: skip
    tokens = jnp.minimum(offsets[:-1], len(q) - 1)
    return attend_singly(q, cache, page_table, jnp.where(single, kv_lengths, 0), (out, tokens))


@functools.partial(jax.jit, static_argnames=("causal", "scale", "window", "interpret"))
def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    sinks: jax.Array | None,
    *,
    causal: bool,
    scale: float,
    window: int | None,
    interpret: bool,
) -> jax.Array:
    """Lay the keys and values out as pages, which costs one pass over them."""
    (batch, tokens, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    spare = round_up(keys, KEYS) - keys
    pages = jnp.pad(jnp.stack([k, v], axis=3), [(0, 0), (0, spare), (0, 0), (0, 0), (0, 0)])
    pages = pages.reshape(-1, KEYS, kv_heads, 2, dim).transpose(0, 2, 3, 1, 4)
    segments = None
    if segment_ids is not None:
        ids = segment_ids.astype(jnp.int32)
        segments = jnp.pad(ids.ravel(), (0, -ids.size % TOKENS)), jnp.pad(ids, [(0, 0), (0, spare)])
    return prefill(
        q.reshape(-1, heads, dim),
        pages,
        jnp.arange(len(pages), dtype=jnp.int32).reshape(batch, -1),
        jnp.full(batch, keys, jnp.int32),
        jnp.arange(batch + 1, dtype=jnp.int32) * tokens,
        segments,
        sinks=sinks, causal=causal, scale=scale, window=window, interpret=interpret,
    ).reshape(q.shape)  # fmt: skip
