"""The device's view of the rows that `pack_options` writes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mojax.params import Word


class Options(NamedTuple):
    """One [R] array for each `Word`, in its order."""

    adjust: Array
    logprobs: Array
    seed_low: Array
    seed_high: Array
    prompt_length: Array
    min_tokens: Array
    top_k: Array
    inverse_temperature: Array
    top_p: Array
    min_p_gap: Array
    repetition: Array
    presence: Array
    frequency: Array


def unpack(words: Array, slots: Array) -> Options:
    """Split int32 [R, OPTION_WORDS]. Rows without a slot become plain greedy, the cheapest kind."""
    words = jnp.where(slots[:, None] >= 0, words, 0)
    floats = lax.bitcast_convert_type(words, jnp.float32)
    return Options(
        *((words if word < Word.INVERSE_TEMPERATURE else floats)[:, word.value] for word in Word)
    )
