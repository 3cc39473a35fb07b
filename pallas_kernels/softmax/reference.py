"""The meaning of `softmax`; also its XLA path."""

import jax
import jax.numpy as jnp


def softmax(x: jax.Array, axis: int = -1) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    powers = jnp.exp(wide - wide.max(axis, keepdims=True, initial=-jnp.inf))
    return (powers / powers.sum(axis, keepdims=True)).astype(x.dtype)
