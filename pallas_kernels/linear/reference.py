"""The meaning of `linear`."""

import jax
import jax.numpy as jnp


def linear(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.einsum("ti,oi->to", x, w, precision="highest")
