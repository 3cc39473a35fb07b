"""The module that chooses each token's experts."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Implementation, route

from .layers import normal, zeros
from .routing import Routed


class Router(nnx.Module):
    """Maps `x` [T, hidden_size] to weights [T, k], expert ids [T, k] and logits [T, experts].

    Any module with that call can take its place. To replay `routed_experts`, it needs `weigh` too.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        experts_per_token: int,
        *,
        normalize: bool = True,
        bias: bool = False,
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
        # In bfloat16, biases that are close would merge, and tokens would go to other experts.
        self.bias = zeros((num_experts,), jnp.float32) if bias else None

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return route(x, self.weight[...], **self.options())

    def options(self) -> dict[str, Any]:
        """The arguments of `route`, and of the kernel that fuses it with a norm."""
        return {
            "k": self.experts_per_token,
            "normalize": self.normalize,
            "bias": None if self.bias is None else self.bias[...],
            "implementation": self.implementation,
        }

    def weigh(self, logits: jax.Array, expert_ids: jax.Array) -> jax.Array:
        """The weights [T, k] that these experts would have got, had they been chosen."""
        if self.normalize:
            return jax.nn.softmax(jnp.take_along_axis(logits, expert_ids, axis=1))
        return jnp.take_along_axis(jax.nn.softmax(logits), expert_ids, axis=1)


def settle(
    router: Any, chosen: Sequence[jax.Array], is_live: jax.Array | None, replay: jax.Array | None
) -> tuple[jax.Array, Routed]:
    """Overrule the router where tokens are padding or replayed."""
    weights, ids, logits = chosen
    if replay is not None:
        if not hasattr(router, "weigh"):
            raise ValueError(
                f"to replay routed_experts, {type(router).__name__} needs a method "
                "weigh(logits, expert_ids) that returns their weights"
            )
        if replay.shape[1] < ids.shape[1]:
            raise ValueError(
                f"routed_experts has {replay.shape[1]} experts a token, "
                f"but the router chooses {ids.shape[1]}"
            )
        ids = jnp.where(replay[:, :1] >= 0, replay[:, : ids.shape[1]], ids)
        weights = router.weigh(logits, ids)
    if is_live is not None:
        ids = jnp.where(is_live[:, None], ids, -1)
    return weights, Routed(ids, logits)
