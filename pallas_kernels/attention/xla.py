"""Attention in plain XLA, a block at a time.

Shape letters: b batch or lane, t query, s key, h KV head, g query head within it, d head size.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.linear.xla import einsum

QUERY_TILE = 256
KEY_BLOCK = 256
DECODE_LANES = 16
# Finite, so that a row with no visible key yields no NaN.
MASKED = -1e30


def paged_attention(
    q: jax.Array,
    cache: jax.Array,
    page_table: jax.Array,
    kv_lengths: jax.Array,
    query_offsets: jax.Array,
    *,
    scale: float,
    window: int | None,
) -> jax.Array:
    """Causal attention of each sequence's last positions over its pages."""
    tokens, heads, dim = q.shape
    _, kv_heads, _, page_size, _ = cache.shape
    sequences, max_pages = page_table.shape
    block_pages = min(max(KEY_BLOCK // page_size, 1), max_pages)
    block = block_pages * page_size
    grouped = q.reshape(tokens, kv_heads, heads // kv_heads, dim)
    counts = jnp.where(kv_lengths > 0, jnp.diff(query_offsets), 0)

    def attend(out, tiles, tile, lanes):
        ends = jnp.cumsum(tiles)

        def step(index, out):
            ids = index * lanes + jnp.arange(lanes)
            seq = jnp.minimum(jnp.sum(ends <= ids[:, None], axis=1), sequences - 1)
            within = ((ids - (ends - tiles)[seq]) * tile)[:, None] + jnp.arange(tile)
            owned = (ids < ends[-1])[:, None] & (within < counts[seq, None])
            rows = jnp.where(owned, query_offsets[seq, None] + within, tokens)
            positions = jnp.where(owned, (kv_lengths - counts)[seq, None] + within, -1)
            queries = grouped.at[rows].get(mode="clip")
            stop = positions.max(axis=1) + 1
            start = jnp.maximum(positions[:, 0] - window + 1, 0) if window else jnp.zeros_like(stop)
            first_page = start // page_size

            def add_block(index, state):
                top, total, acc = state
                columns = first_page[:, None] + index * block_pages + jnp.arange(block_pages)
                kv = cache[page_table[seq[:, None], jnp.minimum(columns, max_pages - 1)]]
                k, v = kv.transpose(3, 0, 2, 1, 4, 5).reshape(2, lanes, kv_heads, block, dim)
                keys = columns[:, :1] * page_size + jnp.arange(block)
                live = (keys >= start[:, None]) & (keys < stop[:, None])
                v = jnp.where(live[:, None, :, None], v, 0)
                distance = positions[:, :, None] - keys[:, None]
                visible = (distance >= 0) & (distance < window) if window else distance >= 0
                scores = einsum("bthgd,bhsd->bhgts", queries, k) * scale
                scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
                new_top = jnp.maximum(top, scores.max(axis=-1, keepdims=True))
                p, decay = jnp.exp(scores - new_top), jnp.exp(top - new_top)
                acc = acc * decay + einsum("bhgts,bhsd->bhgtd", p.astype(v.dtype), v)
                return new_top, total * decay + p.sum(axis=-1, keepdims=True), acc

            zeros = jnp.zeros_like(queries.transpose(0, 2, 3, 1, 4), jnp.float32)
            blocks = -(-jnp.max(stop - first_page * page_size) // block)
            state = zeros[..., :1] + MASKED, zeros[..., :1], zeros
            _, total, acc = lax.fori_loop(0, blocks, add_block, state)
            result = (acc / total).transpose(0, 3, 1, 2, 4).astype(out.dtype)
            return out.at[rows].set(result, mode="drop")

        return lax.fori_loop(0, -(-ends[-1] // lanes), step, out)

    out = jnp.zeros_like(grouped)
    out = attend(out, (counts == 1).astype(jnp.int32), 1, min(DECODE_LANES, sequences, tokens))
    if tokens > 1:
        tile = min(QUERY_TILE, tokens)
        out = attend(out, jnp.where(counts > 1, -(-counts // tile), 0), tile, 1)
    return out.reshape(q.shape)


def flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    *,
    causal: bool,
    scale: float,
    window: int | None,
) -> jax.Array:
    """Attention a tile of queries at a time. The backward pass recomputes each tile's scores."""
    batch, length, heads, dim = q.shape
    tile = min(QUERY_TILE, length)
    tiles = -(-length // tile)
    keys = jnp.arange(k.shape[1])

    @jax.checkpoint
    def attend(rows: jax.Array) -> jax.Array:
        queries = q[:, rows].reshape(batch, tile, k.shape[2], -1, dim)
        distance = (rows[:, None] - keys)[None]
        visible = distance >= 0 if causal else jnp.ones_like(distance, bool)
        if window is not None:
            visible &= distance < window
        if segment_ids is not None:
            visible &= segment_ids[:, rows, None] == segment_ids[:, None]
        scores = einsum("bthgd,bshd->bhgts", queries, k) * scale
        p = jax.nn.softmax(jnp.where(visible[:, None, None], scores, MASKED))
        return einsum("bhgts,bshd->bthgd", p.astype(v.dtype), v).astype(q.dtype)

    out = lax.map(attend, jnp.minimum(jnp.arange(tiles * tile), length - 1).reshape(tiles, tile))
    return out.swapaxes(0, 1).reshape(batch, tiles * tile, heads, dim)[:, :length]
