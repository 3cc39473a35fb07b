"""A sparse layer: a router and its experts."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Implementation, fused_moe, route

from .layers import normal


class Router(nnx.Module):
    """Maps `x` [T, hidden_size] to weights [T, k], expert ids [T, k] and logits [T, experts].

    Any module with that call can take its place.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        experts_per_token: int,
        *,
        normalize: bool = True,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        if not 1 <= experts_per_token <= num_experts:
            raise ValueError(
                f"experts_per_token must be between 1 and num_experts={num_experts}; "
                f"got {experts_per_token}"
            )
        self.experts_per_token = experts_per_token
        self.normalize = normalize
        self.implementation = implementation
        self.weight = normal((num_experts, hidden_size), dtype, rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return route(
            x,
            self.weight[...],
            self.experts_per_token,
            normalize=self.normalize,
            implementation=self.implementation,
        )


class MoE(nnx.Module):
    """Top-k SwiGLU experts. No token is dropped."""

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        experts_per_token: int,
        *,
        normalize: bool = True,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self.implementation = implementation
        self.router = Router(
            hidden_size, num_experts, experts_per_token,
            normalize=normalize, dtype=dtype, implementation=implementation, rngs=rngs,
        )  # fmt: skip
        self.gate_up = normal((num_experts, 2, expert_size, hidden_size), dtype, rngs)
        self.down = normal((num_experts, hidden_size, expert_size), dtype, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Map `x` [..., hidden_size] to the same shape, in the experts' dtype."""
        y, _ = self.forward(x.reshape(-1, x.shape[-1]).astype(self.down.dtype))
        return y.reshape(x.shape)

    def forward(
        self, x: jax.Array, *, num_tokens: jax.Array | None = None, frozen_weights: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """Return the output for `x` [T, hidden_size] and the chosen experts [T, k].

        Rows from `num_tokens` on are padding: they touch no expert, and their ids are -1.
        """
        weights, expert_ids, _ = self.router(x)
        y = fused_moe(
            x, self.gate_up[...], self.down[...], weights, expert_ids,
            num_tokens=num_tokens, frozen_weights=frozen_weights,
            implementation=self.implementation,
        )  # fmt: skip
        if num_tokens is not None:
            expert_ids = jnp.where(jnp.arange(len(x))[:, None] < num_tokens, expert_ids, -1)
        return y, expert_ids
