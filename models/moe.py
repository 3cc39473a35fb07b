"""A sparse layer: a router and its experts."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Implementation, fused_moe, route
from pallas_kernels.moe import moe_add_rms_norm

from .layers import AddNorm, normal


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
        arrays = self._route(x.reshape(-1, x.shape[-1]).astype(self.down.dtype))
        return fused_moe(*arrays, implementation=self.implementation).reshape(x.shape)

    def forward(
        self, x: jax.Array, stream: jax.Array, norm: AddNorm, num_tokens: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return `norm(stream, self(x))` for flat tokens `x`, and the chosen experts [T, k].

        Rows from `num_tokens` on are padding: they touch no expert, and their ids are -1.
        """
        arrays = self._route(x)
        options: dict[str, Any] = {"num_tokens": num_tokens, "implementation": self.implementation}
        if type(norm) is AddNorm:
            stream, x = moe_add_rms_norm(
                *arrays, stream, norm.weight[...], eps=norm.eps, scale=norm.scale, **options
            )
        else:
            stream, x = norm(stream, fused_moe(*arrays, **options))
        expert_ids = arrays[-1]
        if num_tokens is not None:
            expert_ids = jnp.where(jnp.arange(len(x))[:, None] < num_tokens, expert_ids, -1)
        return stream, x, expert_ids

    def _route(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
        weights, expert_ids, _ = self.router(x)
        return x, self.gate_up[...], self.down[...], weights, expert_ids
