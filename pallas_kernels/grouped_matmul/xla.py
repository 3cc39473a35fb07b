"""Grouped matmul as a loop over tiles of rows, each inside one group.

The trip count follows the group sizes, so an empty group's weights are never read. Such a loop
has no automatic reverse derivative, hence the custom one.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.linear.xla import einsum, linear

MAX_TILE = 512


def grouped_matmul(
    x: jax.Array, w: jax.Array, group_sizes: jax.Array, *, transpose_rhs: bool
) -> jax.Array:
    """Multiply each group of rows by its own matrix. Rows past the last group give 0."""
    return _product(x, w, group_sizes.astype(jnp.int32), transpose_rhs)


def _tile_rows(rows: int, groups: int) -> int:
    return min(1 << (max(rows // groups, 1) - 1).bit_length(), MAX_TILE)


def _pad(x: jax.Array, tile: int) -> jax.Array:
    return jnp.pad(x, ((0, tile - 1), (0, 0)))


def _for_each_tile(
    visit: Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array],
    state: jax.Array,
    group_sizes: jax.Array,
    tile: int,
) -> jax.Array:
    """Fold `visit(state, group, first row, which rows are the group's)` over the tiles in order."""
    tiles = -(-group_sizes // tile)
    tile_ends, row_ends = jnp.cumsum(tiles), jnp.cumsum(group_sizes)
    first_rows = row_ends - group_sizes - (tile_ends - tiles) * tile

    def step(index: jax.Array, state: jax.Array) -> jax.Array:
        group = jnp.sum(tile_ends <= index)
        start = first_rows[group] + index * tile
        return visit(state, group, start, (start + jnp.arange(tile) < row_ends[group])[:, None])

    return lax.fori_loop(0, tile_ends[-1], step, state)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _product(x: jax.Array, w: jax.Array, group_sizes: jax.Array, transpose: bool) -> jax.Array:
    tile = _tile_rows(len(x), len(w))
    padded = _pad(x, tile)

    def visit(out: jax.Array, group: jax.Array, start: jax.Array, owned: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(padded, start, tile)
        y = linear(rows, w[group] if transpose else w[group].T, x.dtype)
        # Zeros that spill past the group are overwritten by the next tile.
        return lax.dynamic_update_slice_in_dim(out, jnp.where(owned, y, 0), start, 0)

    out = jnp.zeros_like(x, shape=(len(padded), w.shape[1 if transpose else 2]))
    return _for_each_tile(visit, out, group_sizes, tile)[: len(x)]


def _outer_products(a: jax.Array, b: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """`a[rows].T @ b[rows]` for the rows of each group, in float32."""
    tile = _tile_rows(len(a), len(group_sizes))
    padded = _pad(a, tile), _pad(b, tile)

    def visit(out: jax.Array, group: jax.Array, start: jax.Array, owned: jax.Array) -> jax.Array:
        rows = (jnp.where(owned, lax.dynamic_slice_in_dim(x, start, tile), 0) for x in padded)
        return lax.dynamic_update_index_in_dim(out, out[group] + einsum("ma,mb->ab", *rows), group, 0)

    out = jnp.zeros_like(a, jnp.float32, (len(group_sizes), a.shape[1], b.shape[1]))
    return _for_each_tile(visit, out, group_sizes, tile)


def _forward(
    x: jax.Array, w: jax.Array, group_sizes: jax.Array, transpose: bool
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return _product(x, w, group_sizes, transpose), (x, w, group_sizes)


def _backward(
    transpose: bool, saved: tuple[jax.Array, ...], dy: jax.Array
) -> tuple[jax.Array, jax.Array, None]:
    x, w, group_sizes = saved
    dw = _outer_products(dy, x, group_sizes) if transpose else _outer_products(x, dy, group_sizes)
    return _product(dy, w, group_sizes, not transpose), dw.astype(w.dtype), None


_product.defvjp(_forward, _backward)
