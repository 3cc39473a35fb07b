"""The meaning of `grouped_matmul`."""

import jax
import jax.numpy as jnp


def group_bounds(sizes: jax.Array, rows: int) -> jax.Array:
    """Where groups that follow each other start, and where the last ends; all within `rows`."""
    return jnp.minimum(jnp.cumsum(jnp.pad(jnp.clip(sizes, 0, rows), (1, 0))), rows)


def grouped_matmul(
    x: jax.Array, w: jax.Array, group_sizes: jax.Array, *, transpose_rhs: bool = False
) -> jax.Array:
    w = w.swapaxes(1, 2) if transpose_rhs else w
    ends = group_bounds(group_sizes, len(x))[1:]
    group_of_row = jnp.searchsorted(ends, jnp.arange(len(x)), side="right")

    def fill(out: jax.Array, group: jax.Array) -> tuple[jax.Array, None]:
        product = jnp.dot(x, w[group], precision="highest")
        return jnp.where(group_of_row[:, None] == group, product, out), None

    return jax.lax.scan(fill, jnp.zeros((len(x), w.shape[2]), x.dtype), jnp.arange(len(w)))[0]
