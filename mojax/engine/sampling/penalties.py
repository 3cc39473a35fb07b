"""Changes to the logits that depend on a request's own tokens."""

import jax
import jax.numpy as jnp
from jax import Array

from mojax.engine.sampling.row_options import Options
from mojax.engine.sampling.state import SamplerState


def adjust(
    logits: Array, state: SamplerState, options: Options, slots: Array, lengths: Array
) -> Array:
    """Apply `logit_bias`, `min_tokens` and the penalties to the rows that have any."""
    rows = jax.tree.map(lambda table: table[slots], state)
    return jax.vmap(_adjust_row)(logits, rows, options, lengths)


def _adjust_row(raw: Array, state: SamplerState, options: Options, length: Array) -> Array:
    nowhere = raw.size  # scatters drop this index
    too_short = length - options.prompt_length < options.min_tokens
    logits = raw.at[state.bias_ids].add(state.bias_values, mode="drop")
    logits = logits.at[jnp.where(too_short, state.stop_ids, nowhere)].set(-jnp.inf, mode="drop")

    positions = jnp.arange(state.history.size)
    tokens = jnp.where((positions < length) & (options.adjust > 0), state.history, nowhere)
    answer = jnp.where(positions >= options.prompt_length, tokens, nowhere)
    seen = jnp.zeros(raw.size, bool).at[tokens].set(True, mode="drop")
    counts = jnp.zeros(raw.size, jnp.int32).at[answer].add(1, mode="drop")

    repeated = jnp.where(logits > 0, logits / options.repetition, logits * options.repetition)
    logits = jnp.where(seen, repeated, logits)
    logits -= options.frequency * counts + options.presence * (counts > 0)
    # An extreme option must not overflow to +inf, which marks a broken model.
    logits = jnp.minimum(logits, jnp.finfo(logits.dtype).max)
    return jnp.where((options.adjust > 0) & jnp.isfinite(raw), logits, raw)
