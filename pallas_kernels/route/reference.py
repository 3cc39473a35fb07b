"""The meaning of `route`."""

from typing import Any

import jax
import jax.numpy as jnp

from .rule import RoutingRule


def route(
    x: jax.Array, router_weight: jax.Array, k: int, *, bias: jax.Array | None = None, **options: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits = jnp.einsum(
        "th,eh->te", x, router_weight, precision="highest", preferred_element_type=jnp.float32
    )
    return choose(logits if bias is None else logits + bias, k, **options)


def choose(
    logits: jax.Array,
    k: int,
    normalize: bool = True,
    selection_bias: jax.Array | None = None,
    expert_scale: jax.Array | None = None,
    **options: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    rule = RoutingRule(normalize=normalize, **options)
    ids = rule.choose(logits, k, selection_bias)
    return rule.weigh(logits, ids, expert_scale), ids, logits
