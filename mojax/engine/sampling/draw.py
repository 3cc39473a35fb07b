"""An exact draw under temperature, top-k, top-p and min-p.

Each filter keeps the logits above some floor. Those of top-k and min-p are found directly. That of
top-p is never found: candidates are drawn, and the first is accepted that has less than `top_p` of
the mass strictly above it. If none is, the floor rises past them all and the row draws again.

Shapes: R rows, V tokens, B blocks, C candidates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mojax.engine.sampling.options import Options
from mojax.engine.sampling.selection import BLOCK, argmax, as_blocks, ordinal, take, top_k_floor

# A round fails with probability at most (1 - top_p) ** _CANDIDATES.
_CANDIDATES = 7


class _Round(NamedTuple):
    number: Array
    floor: Array  # [R] ordinals: lower logits are known to be cut
    token: Array  # [R]
    done: Array  # [R]


@jax.jit
def draw(logits: Array, options: Options, positions: Array) -> Array:
    """A token [R] for each row, or -1 where `argmax` finds no distribution."""
    best = argmax(logits)
    peak = take(logits, best)
    k_floor = top_k_floor(logits, options.top_k)

    def log_weights(values: Array, floor: Array) -> Array:
        """For `values` [R, _, _]: 0 at the peak, -inf below the floor."""
        scaled = (values - peak[:, None, None]) * options.inverse_temperature[:, None, None]
        return jnp.where(ordinal(values) >= floor, scaled, -jnp.inf)

    def attempt(last: _Round) -> _Round:
        stream = _hash(options.seed_low, positions, options.seed_high, last.number)
        stream = _hash(stream[:, None, None], jnp.arange(_CANDIDATES)[:, None])  # [R, C, 1]
        floor = last.floor[:, None, None]

        # Drawing a block and then a token in it takes B + BLOCK random numbers, not V.
        block_mass = jnp.exp(log_weights(as_blocks(logits), floor)).sum(-1)
        starts = BLOCK * _choose(jnp.log(block_mass)[:, None, :], _hash(stream, 0))
        block = take(logits, starts[..., None] + jnp.arange(BLOCK))
        candidates = starts + _choose(log_weights(block, floor), _hash(stream, 1))

        # One pass sums the mass above each candidate and, last, all that top-k kept.
        above = ordinal(take(logits, candidates)) + 1
        floors = jnp.concatenate([above, k_floor[:, None]], axis=1)[..., None]
        mass = jnp.exp(log_weights(logits[:, None, :], floors)).sum(-1)
        top_p = options.top_p[:, None]
        accepted = (mass[:, :-1] < top_p * mass[:, -1:]) | (top_p >= 1)

        first = jnp.arange(_CANDIDATES) == accepted.argmax(1, keepdims=True)
        token = jnp.where(last.done, last.token, jnp.where(first, candidates, 0).max(1))
        return _Round(last.number + 1, above.max(1), token, last.done | accepted.any(1))

    # The loop ends because the floor only rises, and the peak is always accepted.
    floor = jnp.minimum(jnp.maximum(k_floor, ordinal(peak - options.min_p_gap)), ordinal(peak))
    start = _Round(jnp.int32(0), floor, best, (options.inverse_temperature == 0) | (best < 0))
    return lax.while_loop(lambda last: ~last.done.all(), attempt, start).token


def _choose(log_weights: Array, stream: Array) -> Array:
    """Draw an index of the last axis by the Gumbel-max trick.

    Unlike an inverse CDF, its choice almost never changes when the weights are rounded differently,
    as they may be in a batch of another size.
    """
    bits = _hash(stream, jnp.arange(log_weights.shape[-1]))
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners come from the small uniforms, where float32 is finest.
    return lax.argmax(log_weights - jnp.log(-jnp.log1p(-uniform)), 2, jnp.int32)


def _hash(*words: Array | int) -> Array:
    """Random bits from integers, by a round of MurmurHash3's finalizer for each.

    It fuses into the kernel that uses it, and compiles far faster than `jax.random`.
    """
    bits = jnp.uint32(0)
    for word in words:
        bits = _mix(bits, jnp.asarray(word).astype(jnp.uint32))
    return bits


@jax.jit
def _mix(bits: Array, word: Array) -> Array:
    bits = (bits ^ word) + jnp.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
