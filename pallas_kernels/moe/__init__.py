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
from ..norm.reference import add_rms_norm
from . import hopper, xla


def fused_moe(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    weights: jax.Array,
    expert_ids: jax.Array,
    *,
    num_tokens: jax.Array | int | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Send each row of `x` through its SwiGLU experts and sum their outputs by `weights`.

    `x` is [T, H], `gate_up` [E, 2, I, H], `down` [E, H, I], `weights` and `expert_ids` [T, k].
    No token is dropped. An id outside [0, E) adds zero and touches no expert, as does every row
    from `num_tokens` on.
    """
    arrays = _checked(x, gate_up, down, weights, expert_ids, num_tokens)
    return select(
        "fused_moe", implementation, kernel=hopper.fused_moe, portable=_portable, lacks=_lacks(down)
    )(*arrays)


def moe_add_rms_norm(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    weights: jax.Array,
    expert_ids: jax.Array,
    stream: jax.Array,
    norm_weight: jax.Array,
    *,
    num_tokens: jax.Array | int | None = None,
    eps: float,
    scale: float,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """`fused_moe`, then `add_rms_norm` of its result to `stream`, with one launch fewer."""

    def portable(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        *moe_arrays, stream, norm_weight = arrays
        return add_rms_norm(stream, _portable(*moe_arrays), norm_weight, eps=eps, scale=scale)

    return select(
        "fused_moe",
        implementation,
        kernel=functools.partial(hopper.fused_moe, eps=eps, scale=scale),
        portable=portable,
        lacks=_lacks(down),
    )(*_checked(x, gate_up, down, weights, expert_ids, num_tokens), stream, norm_weight)


def _lacks(down: jax.Array) -> str | None:
    _, hidden, width = down.shape
    return (
        needs_half_precision(down)
        or needs_multiple(128, hidden=hidden)
        or needs_multiple(64, width=width)
    )


def _checked(
    x: jax.Array,
    gate_up: jax.Array,
    down: jax.Array,
    weights: jax.Array,
    expert_ids: jax.Array,
    num_tokens: jax.Array | int | None,
) -> tuple[jax.Array, ...]:
    check_shapes(
        "fused_moe",
        x=(x, "tokens hidden"),
        gate_up=(gate_up, "experts 2 width hidden"),
        down=(down, "experts hidden width"),
        weights=(weights, "tokens k"),
        expert_ids=(expert_ids, "tokens k"),
    )
    check_same_dtype("fused_moe", x=x, gate_up=gate_up, down=down)
    count = jnp.asarray(len(x) if num_tokens is None else num_tokens, jnp.int32).reshape(1)
    return x, gate_up, down, weights.astype(jnp.float32), expert_ids.astype(jnp.int32), count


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
