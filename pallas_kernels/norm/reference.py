"""The meaning of the norms; also their XLA path."""

import jax
import jax.numpy as jnp


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (wide * scale * weight.astype(jnp.float32)).astype(x.dtype)


def add_rms_norm(
    stream: jax.Array, branch: jax.Array, weight: jax.Array, *, eps: float, scale: float
) -> tuple[jax.Array, jax.Array]:
    total = (stream.astype(jnp.float32) + scale * branch.astype(jnp.float32)).astype(stream.dtype)
    return total, rms_norm(total, weight, eps)
