"""What the sampler keeps on the device for each running request."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Sharding
from numpy.typing import NDArray

from mojax.params import MAX_LOGIT_BIAS, MAX_STOP_TOKEN_IDS, SamplingParams

_STOP_IDS = 2 * MAX_STOP_TOKEN_IDS  # the request's and the model's
_UNUSED = np.iinfo(np.int32).max  # past any vocabulary, so scatters drop it


class SamplerState(NamedTuple):
    """A row for each slot. Only the first two mean anything in a slot that was not installed."""

    last_token: Array  # [slots]
    length: Array  # [slots]: the tokens before that one
    history: Array  # [slots, max_len]: the prompt, then the answer
    bias_ids: Array  # [slots, entries]
    bias_values: Array  # [slots, entries]
    stop_ids: Array  # [slots, entries]


def init_state(
    slots: int, max_len: int, vocab_size: int, sharding: Sharding | None = None
) -> SamplerState:
    """Empty state for `slots` requests of up to `max_len` tokens. A device gets only its shard."""

    def put(x: NDArray[Any]) -> Array:
        if sharding is None:
            return jax.device_put(x)
        # `device_put` would gather every host's whole array, to compare them.
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    biases, stops = min(MAX_LOGIT_BIAS, vocab_size), min(_STOP_IDS, vocab_size)
    # Made on the host, because each `jnp.zeros` would be a compilation.
    return SamplerState(
        last_token=put(np.zeros(slots, np.int32)),
        length=put(np.zeros(slots, np.int32)),
        history=put(np.zeros((slots, max_len), np.int32)),
        bias_ids=put(np.full((slots, biases), _UNUSED, np.int32)),
        bias_values=put(np.zeros((slots, biases), np.float32)),
        stop_ids=put(np.full((slots, stops), _UNUSED, np.int32)),
    )


def install(
    state: SamplerState,
    slot: int,
    token_ids: Sequence[int],
    params: SamplingParams,
    stop_ids: Collection[int],
) -> SamplerState:
    """Give a slot its request's tokens so far, biases and stop ids. Donates `state`."""
    bias = params.logit_bias or {}
    stop_ids = sorted(set(stop_ids)) if params.min_tokens else []
    with np.errstate(over="ignore"):  # `adjust` clips the sum
        bias_values = _padded("logit_bias", bias.values(), state.bias_values, 0)
    rows = {
        "history": _padded("the sequence", token_ids, state.history, 0),
        "bias_ids": _padded("logit_bias", bias, state.bias_ids, _UNUSED),
        "bias_values": bias_values,
        "stop_ids": _padded("stop_token_ids", stop_ids, state.stop_ids, _UNUSED),
    }
    return _write_rows(state, np.int32(slot), rows)


def _padded(name: str, values: Collection[float], table: Array, fill: int) -> NDArray[Any]:
    row = np.full(table.shape[1], fill, table.dtype)
    if len(values) > row.size:
        raise ValueError(f"{name} may have at most {row.size} entries, got {len(values)}")
    row[: len(values)] = list(values)
    return row


@partial(jax.jit, donate_argnums=0)
def _write_rows(state: SamplerState, slot: Array, rows: dict[str, Array]) -> SamplerState:
    written = {name: getattr(state, name).at[slot].set(row) for name, row in rows.items()}
    return state._replace(**written)


def record(state: SamplerState, slots: Array, lengths: Array, tokens: Array) -> SamplerState:
    """Append each row's token to its slot."""
    slots = jnp.where(slots >= 0, slots, state.last_token.size)
    # A failed row's -1 must not reach the embedding in the step that is already queued.
    tokens = jnp.maximum(tokens, 0)
    return state._replace(
        last_token=state.last_token.at[slots].set(tokens, mode="drop"),
        length=state.length.at[slots].set(lengths, mode="drop"),
        history=state.history.at[slots, lengths].set(tokens, mode="drop"),
    )
