"""The experts of a sparse layer."""

import functools

import jax
import jax.numpy as jnp

from ..dispatch import (
    Implementation,
    check_same_dtype,
    check_shapes,
    needs_half_precision,
    needs_multiple,
    select,
)
from . import hopper, xla


def fused_moe(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    weights: jax.Array,
    expert_ids: jax.Array,
    *,
    num_tokens: jax.Array | int | None = None,
    frozen_weights: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Send each row of `x` through its SwiGLU experts and sum their outputs by `weights`.

    `x` is [T, H], `gate_up` [E, 2, I, H], `down` [E, H, I], `weights` and `expert_ids` [T, k].
    No token is dropped. An id outside [0, E) adds zero and touches no expert, as does every row
    from `num_tokens` on. `frozen_weights` promises that `gate_up` and `down` are inputs of the
    compiled program, so that they can be fetched while earlier kernels still run.
    """
    check_shapes(
        "fused_moe",
        x=(x, "tokens hidden"),
        gate_up=(gate_up, "experts 2 width hidden"),
        down=(down, "experts hidden width"),
        weights=(weights, "tokens k"),
        expert_ids=(expert_ids, "tokens k"),
    )
    check_same_dtype("fused_moe", x=x, gate_up=gate_up, down=down)
    _, hidden, width = down.shape
    count = jnp.asarray(len(x) if num_tokens is None else num_tokens, jnp.int32).reshape(1)
    return select(
        "fused_moe",
        implementation,
        kernel=functools.partial(hopper.fused_moe, frozen_weights=frozen_weights),
        portable=_portable,
        lacks=needs_half_precision(x)
        or needs_multiple(128, hidden=hidden)
        or needs_multiple(64, width=width),
    )(x, gate_up, down, weights.astype(jnp.float32), expert_ids.astype(jnp.int32), count)


@jax.jit
def _portable(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    weights: jax.Array,
    expert_ids: jax.Array,
    count: jax.Array,
) -> jax.Array:
    expert_ids = jnp.where(jnp.arange(len(x))[:, None] < count, expert_ids, -1)
    return xla.fused_moe(x, gate_up, down, weights, expert_ids)
