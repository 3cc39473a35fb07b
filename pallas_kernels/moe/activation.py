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


class Geglu(NamedTuple):
    """`gelu(g) * u`: transformers' "gelu", or its "gelu_pytorch_tanh" if `approximate`."""

    approximate: bool = False

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return jax.nn.gelu(gate, approximate=self.approximate) * up


type Activation = ClampedSwiglu | Geglu | None  # None is `silu(g) * u`


def check_activation(activation: object) -> None:
    """The kernels have their own code for each, and would ignore what a subclass changes."""
    if activation is not None and type(activation) not in (ClampedSwiglu, Geglu):
        name = getattr(activation, "__name__", None) or repr(activation)
        raise ValueError(
            f"fused_moe: activation must be None, ClampedSwiglu(...) or Geglu(...); got {name}"
        )


def activate(gate: jax.Array, up: jax.Array, activation: Activation) -> jax.Array:
    return activation(gate, up) if activation else jax.nn.silu(gate) * up
