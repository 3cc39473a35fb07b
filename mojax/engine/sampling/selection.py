"""The largest logits of each row, exactly, without sorting the vocabulary.

Shapes: R rows, V tokens, B blocks of `BLOCK` consecutive tokens.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

BLOCK = 128
SMALL_K = 64  # up to here, selecting beats searching
_PIVOTS = 15  # thresholds tried in one pass of the search
LOWEST = -(2**31) + 1  # no float's ordinal is lower


def ordinal(x: Array) -> Array:
    """Number the float32 values in order, so that "just above x" is `ordinal(x) + 1`."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def as_blocks(logits: Array) -> Array:
    """[R, V] -> [R, B, BLOCK], padded with -inf."""
    rows, vocab_size = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -vocab_size % BLOCK)), constant_values=-jnp.inf)
    return padded.reshape(rows, -1, BLOCK)


def take(logits: Array, ids: Array) -> Array:
    """Each row's logits at `ids` [R, ...]; -inf past the vocabulary."""
    rows = lax.broadcasted_iota(jnp.int32, ids.shape, 0)
    return logits.at[rows, ids].get(mode="fill", fill_value=-jnp.inf, wrap_negative_indices=False)


def argmax(logits: Array) -> Array:
    """Each row's first largest logit, or -1 if the row has a NaN, a +inf or only -inf."""
    best = lax.argmax(logits, 1, jnp.int32)
    return jnp.where(jnp.isfinite(take(logits, best)), best, -1)


def top_ids(logits: Array, k: int) -> Array:
    """The ids [R, min(k, V)] of the largest logits, largest first, the lower id first in a tie.

    The k largest values lie in the k groups with the largest maxima. So keep k blocks, split them
    and keep k parts, then split those and keep k tokens.
    """
    rows, vocab_size = logits.shape
    maxima = as_blocks(logits).max(-1)
    starts = _best(maxima, BLOCK * lax.broadcasted_iota(jnp.int32, maxima.shape, 1), k)
    for whole, part in ((BLOCK, 8), (8, 1)):
        starts = (starts[..., None] + jnp.arange(0, whole, part)).reshape(rows, -1)
        maxima = take(logits, starts[..., None] + jnp.arange(part)).max(-1)
        starts = _best(maxima, starts, k)
    return starts[:, :vocab_size]


def _best(values: Array, ids: Array, k: int) -> Array:
    """The `ids` of the k largest `values`. Comparing all pairs is one kernel; a sort is many."""
    keys = ordinal(values)
    mine, other = keys[:, :, None], keys[:, None, :]
    beaten = (other > mine) | ((other == mine) & (ids[:, None, :] < ids[:, :, None]))
    ranks = beaten.sum(-1, dtype=jnp.int32)
    places = jnp.arange(min(k, ids.shape[1]))[:, None]
    return jnp.where(ranks[:, None, :] == places, ids[:, None, :], 0).max(-1)


def top_k_floor(logits: Array, k: Array) -> Array:
    """An ordinal [R] that only a row's k largest logits, and their ties, reach. k=0 keeps all.

    The batch's largest k picks the method. Every method keeps the same tokens.
    """
    k = jnp.where(k < logits.shape[1], k, 0)
    method = (k.max() > 0).astype(jnp.int32) + (k.max() > SMALL_K)
    return lax.switch(method, [_keep_all, _select_floor, _search_floor], logits, k)


def _keep_all(logits: Array, k: Array) -> Array:
    return jnp.full_like(k, LOWEST)


def _select_floor(logits: Array, k: Array) -> Array:
    kth = jnp.take_along_axis(top_ids(logits, SMALL_K), k[:, None] - 1, axis=1, mode="clip")
    return jnp.where(k > 0, ordinal(take(logits, kth[:, 0])), LOWEST)


def _search_floor(logits: Array, k: Array) -> Array:
    """Narrow [low, high], where at least k logits reach low and fewer than k exceed high."""

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        # The width may pass 2**31: it is exact as unsigned, and the sums below wrap back.
        width = (high - low).astype(jnp.uint32)[:, None]
        steps = (width // (_PIVOTS + 1) + 1) * jnp.arange(1, _PIVOTS + 1, dtype=jnp.uint32)
        pivots = low[:, None] + jnp.minimum(steps, width).astype(jnp.int32)
        counts = _count_reaching(logits, pivots)
        enough = counts >= k[:, None]
        low = jnp.maximum(low, jnp.where(enough, pivots, LOWEST).max(1))
        high = jnp.where(enough, high[:, None], pivots - 1).min(1)
        return low, jnp.where((counts == k[:, None]).any(1), low, high)

    maxima = ordinal(as_blocks(logits).max(-1))
    # Every block has a logit that reaches the smallest of the maxima.
    low = jnp.where((k > 0) & (k <= maxima.shape[1]), maxima.min(1), LOWEST)
    high = jnp.where(k > 0, maxima.max(1), LOWEST)
    return lax.while_loop(lambda bounds: (bounds[0] < bounds[1]).any(), narrow, (low, high))[0]


def _count_reaching(logits: Array, pivots: Array) -> Array:
    """How many logits reach each of `pivots` [R, N], as one reduction that reads them once."""
    keys = ordinal(logits)
    reached = [(keys >= pivot[:, None]).astype(jnp.int32) for pivot in pivots.T]
    counts = lax.reduce(reached, [jnp.int32(0)] * len(reached), partial(jax.tree.map, lax.add), [1])
    return jnp.stack(counts, axis=1)
