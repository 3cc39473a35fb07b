"""The meaning of `route`."""

import jax
import jax.numpy as jnp


def route(
    x: jax.Array,
    router_weight: jax.Array,
    k: int,
    *,
    normalize: bool,
    bias: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits = jnp.einsum(
        "th,eh->te", x, router_weight, precision="highest", preferred_element_type=jnp.float32
    )
    return choose(logits if bias is None else logits + bias, k, normalize)


def choose(logits: jax.Array, k: int, normalize: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    _, ids = jax.lax.top_k(jnp.where(jnp.isnan(logits), -jnp.inf, logits), k)
    if normalize:
        return jax.nn.softmax(jnp.take_along_axis(logits, ids, axis=1)), ids, logits
    return jnp.take_along_axis(jax.nn.softmax(logits), ids, axis=1), ids, logits
