"""Holding a step's tokens to masks that the host made while the step ran.

The step has drawn without them. Its token can often stay, which saves reading the output layer:
a greedy one that the mask allows is the best of those allowed. And to keep an allowed draw, or else
to draw afresh among the allowed, is to draw among the allowed. Filters would cut at other floors.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from mojax.engine.sampling.row_options import unpack
from mojax.engine.sampling.sampler import Sampled, pack, pack_tokens, sample, unpack_sampled
from mojax.engine.sampling.state import SamplerState, record
from mojax.params import LogprobsMode, Word

_OTHER_STREAM = 0x5BD1E995


def redraw(
    state: SamplerState,
    logits: Callable[[], Array],
    masks: Array,
    options: Array,
    slots: Array,
    *,
    mode: LogprobsMode,
    may_skip: bool,
) -> tuple[SamplerState, Array, Sampled]:
    """Replace the slots' latest tokens where need be. Returns which rows were, and their scores.

    `masks` is int32 [R, words]. With `may_skip`, `logits` runs only if some row needs them.
    """
    rows, drawn, lengths = unpack(options, slots), state.last_token[slots], state.length[slots]
    word = jnp.take_along_axis(masks, drawn[:, None] // 32, axis=1, mode="clip")[:, 0]
    is_unfiltered = (rows.top_k == 0) & (rows.top_p >= 1) & (rows.min_p_gap == jnp.inf)
    may_stay = (rows.inverse_temperature == 0) | is_unfiltered
    may_stay &= not mode.startswith("processed")  # such log-probs depend on the mask
    is_due = (slots >= 0) & ~(may_stay & ((word >> drawn % 32) & 1 == 1))
    slots = jnp.where(is_due, slots, -1)

    def again() -> Array:
        raw = logits()
        bits = (masks[:, :, None] >> jnp.arange(32)) & 1
        allowed = bits.reshape(len(raw), -1)[:, : raw.shape[1]] == 1
        seeds = options[:, Word.SEED_HIGH] ^ jnp.where(may_stay, _OTHER_STREAM, 0)
        fresh = options.at[:, Word.SEED_HIGH].set(seeds)
        return pack(sample(state, raw, fresh, slots, lengths, allowed, mode=mode)[1])

    words = lax.cond(is_due.any(), again, lambda: pack_tokens(drawn)) if may_skip else again()
    sampled = unpack_sampled(words)
    return record(state, slots, lengths, sampled.token), is_due, sampled
