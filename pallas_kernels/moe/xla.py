"""The expert layer in plain XLA: sort the choices by expert, then two grouped matmuls."""

import jax
import jax.numpy as jnp

from ..grouped_matmul.xla import grouped_matmul


def fused_moe(
    x: jax.Array, gate_up: jax.Array, down: jax.Array, weights: jax.Array, expert_ids: jax.Array
) -> jax.Array:
    """The weighted sum of each token's chosen experts. An id that names no expert adds 0."""
    experts, _, width, hidden = gate_up.shape
    tokens, k = expert_ids.shape
    chosen = (expert_ids >= 0) & (expert_ids < experts)
    ids = jnp.where(chosen, expert_ids, experts).reshape(-1)
    order = jnp.argsort(ids)
    sizes = jnp.sum(ids[:, None] == jnp.arange(experts), axis=0)

    both = gate_up.reshape(experts, 2 * width, hidden)
    h = grouped_matmul(x[order // k], both, sizes, transpose_rhs=True, out_dtype=jnp.float32)
    active = (jax.nn.silu(h[:, :width]) * h[:, width:]).astype(x.dtype)
    y = grouped_matmul(active, down, sizes, transpose_rhs=True)
    y = y[jnp.argsort(order)].reshape(tokens, k, hidden).astype(jnp.float32)
    return jnp.sum(y * jnp.where(chosen, weights, 0)[..., None], axis=1).astype(x.dtype)
