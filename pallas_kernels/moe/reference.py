"""The meaning of `fused_moe`. T tokens, K choices, E experts, H hidden size, I expert width."""

import jax
import jax.numpy as jnp

from .activation import Activation, activate


def fused_moe(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    weights: jax.Array,
    expert_ids: jax.Array,
    biases: tuple[jax.Array | None, jax.Array | None] = (None, None),
    activation: Activation = None,
) -> jax.Array:
    def add_expert(total: jax.Array, expert: jax.Array) -> tuple[jax.Array, None]:
        first, second = (0 if bias is None else bias[expert][..., None, :] for bias in biases)
        gate, up = jnp.einsum("th,cih->cti", x, gate_up[expert], precision="highest") + first
        active = activate(gate, up, activation)
        out = jnp.einsum("ti,hi->th", active, down[expert], precision="highest") + second
        chosen = expert_ids == expert  # [T, K]
        share = jnp.where(chosen, weights, 0).sum(axis=1, keepdims=True)
        return total + jnp.where(chosen.any(axis=1, keepdims=True), share * out, 0), None

    return jax.lax.scan(add_expert, jnp.zeros(x.shape), jnp.arange(len(down)))[0].astype(x.dtype)
