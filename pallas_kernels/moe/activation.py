"""What an expert makes of its gate and up projections."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class ClampedSwiglu(NamedTuple):
    """gpt-oss's activation: `g * sigmoid(alpha * g) * (u + 1)`, with g and |u| at most `limit`."""

    limit: float = 7.0
    alpha: float = 1.702

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


def activate(gate: jax.Array, up: jax.Array, activation: ClampedSwiglu | None) -> jax.Array:
    return activation(gate, up) if activation else jax.nn.silu(gate) * up
