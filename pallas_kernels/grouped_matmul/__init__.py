"""A matmul whose rows come in groups, each with its own matrix."""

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
from . import hopper, hopper_backward, xla
from .reference import group_bounds


def grouped_matmul(
    x: jax.Array,
    w: jax.Array,
    group_sizes: jax.Array,
    *,
    transpose_rhs: bool = False,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Multiply each run of `group_sizes[g]` rows of `x` [M, K] by `w[g]`, as `lax.ragged_dot` does.

    `w` is [G, K, N], or [G, N, K] with `transpose_rhs`. Rows past the last group give zeros.
    A negative size counts as 0, and groups end at row M whatever their sizes.
    """
    check_shapes(
        "grouped_matmul",
        x=(x, "rows in"),
        w=(w, "groups out in" if transpose_rhs else "groups in out"),
        group_sizes=(group_sizes, "groups"),
    )
    check_same_dtype("grouped_matmul", x=x, w=w)
    width = w.shape[1 if transpose_rhs else 2]
    return select(
        "grouped_matmul",
        implementation,
        kernel=functools.partial(hopper.grouped_matmul, transpose_rhs=transpose_rhs),
        portable=functools.partial(_portable, transpose_rhs=transpose_rhs),
        lacks=needs_half_precision(x) or needs_multiple(64, depth=x.shape[1], width=width),
        gradient=hopper_backward.gradient(transpose_rhs=transpose_rhs),
    )(x, w, group_sizes.astype(jnp.int32))


@functools.partial(jax.jit, static_argnames="transpose_rhs")
def _portable(x: jax.Array, w: jax.Array, sizes: jax.Array, *, transpose_rhs: bool) -> jax.Array:
    sizes = jnp.diff(group_bounds(sizes, len(x)))
    return xla.grouped_matmul(x, w, sizes, transpose_rhs=transpose_rhs)
