"""What the routers did in a pass: their choices, the experts' loads and the auxiliary losses."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels import RoutingRule

from .sharding import Axes, psum


class Routed(NamedTuple):
    """One sparse layer's routing of flat tokens."""

    ids: Array  # [T, k]; -1 for padding
    logits: Array  # [T, E]
    rule: RoutingRule = RoutingRule()  # static: it adds no leaf to the pytree


class Routing(NamedTuple):
    """The routing of a batch, without its padding. L counts the sparse layers.

    `balance_loss` is Mixtral's, over all layers at once: even routing gives k. A sigmoid
    router's probabilities are its scores divided by their sum, as in DeepSeek-V3.
    """

    balance_loss: Array
    z_loss: Array  # the mean square of the routers' log-sum-exp
    tokens_per_expert: Array  # [L, E]
    experts: Array  # [B, T, L, k]; -1 for padding


def without_padding(ids: Array, count: Array | None) -> Array:
    """Choices [T, ...] with -1 from token `count` on."""
    if count is None:
        return ids
    return jnp.where(jnp.arange(len(ids)).reshape(-1, *[1] * (ids.ndim - 1)) < count, ids, -1)


def stack_ids(ids: Sequence[Array], tokens: int) -> Array:
    """Each layer's choices as [T, L, k]. A user's router may choose fewer: -1 fills up."""
    if not ids:
        return jnp.zeros((tokens, 0, 0), jnp.int32)
    k = max(i.shape[1] for i in ids)
    padded = [jnp.pad(i, ((0, 0), (0, k - i.shape[1])), constant_values=-1) for i in ids]
    return jnp.stack(padded, 1, dtype=jnp.int32)


def count_tokens(ids: Array, num_experts: int) -> Array:
    """How many of the choices `ids` [T, L, k] went to each expert: [L, E]."""
    return (ids[..., None] == jnp.arange(num_experts)).sum((0, 2), dtype=jnp.int32)


def summarize(layers: Sequence[Routed], is_live: Array, num_experts: int, data: Axes) -> Routing:
    """The routing of a batch whose rows are split over `data`. `is_live` is [B, T]."""
    ids = stack_ids([layer.ids for layer in layers], is_live.size)
    live = is_live.reshape(-1, 1)
    probability, z = jnp.zeros(num_experts), jnp.zeros(())
    for layer in layers:
        logits = jnp.where(live, layer.logits.astype(jnp.float32), 0)
        shares = jnp.where(live, layer.rule.shares(logits), 0).sum(0)
        probability += jnp.pad(shares, (0, num_experts - len(shares)))
        z += jnp.where(live[:, 0], jax.nn.logsumexp(logits, 1) ** 2, 0).sum()
    counts, probability, z, tokens = psum(
        (count_tokens(ids, num_experts), probability, z, live.sum()), data
    )
    rows = jnp.maximum(tokens * len(layers), 1)
    return Routing(
        balance_loss=num_experts * (counts.sum(0) / rows * probability / rows).sum(),
        z_loss=z / rows,
        tokens_per_expert=counts,
        experts=ids.reshape(*is_live.shape, *ids.shape[1:]),
    )
