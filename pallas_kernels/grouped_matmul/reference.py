"""The meaning of `grouped_matmul`."""

import jax
import jax.numpy as jnp


def grouped_matmul(
    x: jax.Array, w: jax.Array, group_sizes: jax.Array, *, transpose_rhs: bool = False
) -> jax.Array:
    w = w.swapaxes(1, 2) if transpose_rhs else w
    group_of_row = jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(len(x)), side="right")

    def fill(out: jax.Array, group: jax.Array) -> tuple[jax.Array, None]:
        product = jnp.dot(x, w[group], precision="highest")
        return jnp.where(group_of_row[:, None] == group, product, out), None

    return jax.lax.scan(fill, jnp.zeros((len(x), w.shape[2]), x.dtype), jnp.arange(len(w)))[0]
