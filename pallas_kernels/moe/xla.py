"""The expert layer in plain XLA: sort the choices by expert, then two grouped matmuls."""

import jax
import jax.numpy as jnp

from ..dispatch import is_empty
from ..grouped_matmul.xla import grouped_matmul
from ..quantized import Quantized, Weight
from ..quantized.activations import round_for
from .activation import Activation, activate


def fused_moe(
    x: jax.Array,
    gate_up: Weight,
    down: Weight,
    weights: jax.Array,
    expert_ids: jax.Array,
    biases: tuple[jax.Array | None, jax.Array | None] = (None, None),
    activation: Activation = None,
) -> jax.Array:
    """The weighted sum of each token's chosen experts. An id that names no expert adds 0."""
    experts, _, width, hidden = gate_up.shape
    tokens, k = expert_ids.shape
    if is_empty(x, expert_ids) or not experts:
        return jnp.zeros_like(x)
    chosen = (expert_ids >= 0) & (expert_ids < experts)
    ids = jnp.where(chosen, expert_ids, experts).reshape(-1)
    order = jnp.argsort(ids)
    sizes = jnp.sum(ids[:, None] == jnp.arange(experts), axis=0)

    def project(rows: jax.Array, w: Weight, bias: jax.Array | None, dtype: jnp.dtype) -> jax.Array:
        if bias is None:
            return grouped_matmul(rows, w, sizes, transpose_rhs=True, out_dtype=dtype)
        bias = bias.reshape(experts, -1).astype(jnp.float32)
        own = bias.at[ids[order]].get(mode="fill", fill_value=0)
        return (project(rows, w, None, own.dtype) + own).astype(dtype)

    if not isinstance(gate_up, Quantized):
        gate_up = gate_up.reshape(experts, 2 * width, hidden)
    h = project(round_for(gate_up, x)[order // k], gate_up, biases[0], jnp.dtype("float32"))
    active = activate(h[:, :width], h[:, width:], activation).astype(x.dtype)
    y = project(round_for(down, active), down, biases[1], x.dtype)
    y = y[jnp.argsort(order)].reshape(tokens, k, hidden).astype(jnp.float32)
    return jnp.sum(y * jnp.where(chosen, weights, 0)[..., None], axis=1).astype(x.dtype)
