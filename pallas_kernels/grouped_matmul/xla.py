"""Grouped matmul as a loop over tiles of rows, each inside one group, or a gather for a few rows.

The trip count follows the group sizes, so an empty group's weights are never read. Such a loop
has no automatic reverse derivative, hence the custom one.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from ..dispatch import is_empty, vary, varying_axes
from ..linear.xla import einsum, factors, times_vector
from ..quantized import Quantized, Weight, dequantize

MAX_TILE = 512
# A gather also computes the rows past the groups, which a CPU can afford only for a few.
CPU_GATHER_ROWS = 8


def grouped_matmul(
    x: Array,
    w: Weight,
    group_sizes: Array,
    *,
    transpose_rhs: bool,
    out_dtype: DTypeLike | None = None,
) -> Array:
    """Multiply each group of rows by its own matrix. Rows past the last group give 0.

    The sizes must be at least 0, and sum to at most the rows of `x`.
    Quantized weights are [G, ..., K], and are decoded one group at a time.
    """
    dtype = x.dtype if out_dtype is None else out_dtype
    # Inside a checked `shard_map`, loops and custom derivatives need equal varying axes.
    arrays = x, w, group_sizes.astype(jnp.int32)
    x, w, sizes = vary(arrays, varying_axes(arrays))
    if is_empty(x, w):
        return jnp.zeros_like(x, dtype, (len(x), _width(w, transpose_rhs)))
    return _product(x, w, sizes, transpose_rhs, dtype)


def _width(w: Weight, transpose: bool) -> int:
    return math.prod(w.shape[1:-1]) if transpose else w.shape[-1]


@partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _product(x: Array, w: Weight, sizes: Array, transpose: bool, dtype: DTypeLike) -> Array:
    tiled = partial(_by_tiles, transpose=transpose, dtype=dtype)
    if len(x) > len(w):
        return tiled(x, w, sizes)
    gathered = partial(_by_gather, transpose=transpose, dtype=dtype)
    if transpose and len(x) <= CPU_GATHER_ROWS:
        return gathered(x, w, sizes)
    return lax.platform_dependent(x, w, sizes, cpu=tiled, default=gathered)


def _by_gather(x: Array, w: Weight, sizes: Array, transpose: bool, dtype: DTypeLike) -> Array:
    """For a few rows: one fused reduction, with no loop whose turns wait on the host."""
    ends, rows = jnp.cumsum(sizes), jnp.arange(len(x))
    groups = jnp.sum(ends <= jnp.minimum(rows, ends[-1] - 1)[:, None], axis=1)
    chosen = jax.tree.map(lambda leaf: leaf.at[groups].get(mode="clip"), w)
    y = jax.vmap(partial(_one_row, transpose=transpose))(x, chosen)
    return jnp.where(rows[:, None] < ends[-1], y, 0).astype(dtype)


def _pick(w: Weight, group: Array) -> Weight:
    if isinstance(w, Quantized):
        # XLA's CPU backend widens FP8 to slice it, and would widen all groups before the loop.
        w, group = lax.optimization_barrier((w, group))
    return w[group]


def _one_row(row: Array, w: Weight, transpose: bool) -> Array:
    matrix = dequantize(w).reshape(-1, w.shape[-1])
    if transpose:
        return times_vector(matrix, row)
    return jnp.sum(matrix * row[:, None].astype(jnp.float32), axis=0)


def _many_rows(rows: Array, w: Weight, transpose: bool) -> Array:
    matrix, scale = factors(w, rows.dtype)
    if transpose:
        y = einsum("mk,nk->mn", rows, matrix)
        return y if scale is None else y * scale
    return einsum("mk,kn->mn", rows if scale is None else rows * scale, matrix)


def _by_tiles(x: Array, w: Weight, sizes: Array, transpose: bool, dtype: DTypeLike) -> Array:
    tile = _tile_rows(len(x), len(w))
    padded = _pad(x, tile)
    width = _width(w, transpose)

    def one_row(rows: Array, group: Array) -> Array:
        return jnp.broadcast_to(_one_row(rows[0], _pick(w, group), transpose), (tile, width))

    def all_rows(rows: Array, group: Array) -> Array:
        return _many_rows(rows, _pick(w, group), transpose)

    def visit(out: Array, group: Array, start: Array, owned: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(padded, start, tile)
        if tile == 1:
            y = one_row(rows, group)
        else:
            y = lax.cond(owned[1, 0], all_rows, one_row, rows, group)
        # The zeros that spill past this group are overwritten by the next tile.
        return lax.dynamic_update_slice_in_dim(out, jnp.where(owned, y, 0).astype(dtype), start, 0)

    out = jnp.zeros_like(x, dtype, (len(padded), width))
    return _for_each_tile(visit, out, sizes, tile)[: len(x)]


def _outer_products(a: Array, b: Array, sizes: Array) -> Array:
    """`a[rows].T @ b[rows]` for the rows of each group, in float32."""
    tile = _tile_rows(len(a), len(sizes))
    padded = _pad(a, tile), _pad(b, tile)

    def visit(out: Array, group: Array, start: Array, owned: Array) -> Array:
        rows = (jnp.where(owned, lax.dynamic_slice_in_dim(x, start, tile), 0) for x in padded)
        total = out[group] + einsum("ma,mb->ab", *rows)
        return lax.dynamic_update_index_in_dim(out, total, group, 0)

    out = jnp.zeros_like(a, jnp.float32, (len(sizes), a.shape[1], b.shape[1]))
    return _for_each_tile(visit, out, sizes, tile)


def _tile_rows(rows: int, groups: int) -> int:
    """The power of two that holds a group of average size."""
    return min(1 << (max(rows // groups, 1) - 1).bit_length(), MAX_TILE)


def _pad(x: Array, tile: int) -> Array:
    return jnp.pad(x, ((0, tile - 1), (0, 0)))


def _for_each_tile(
    visit: Callable[[Array, Array, Array, Array], Array], state: Array, sizes: Array, tile: int
) -> Array:
    """Fold `visit(state, group, first row, which rows are the group's)` over the tiles in order."""
    tiles = (sizes + tile - 1) // tile
    tile_ends, row_ends = jnp.cumsum(tiles), jnp.cumsum(sizes)
    shifts = (row_ends - sizes) - (tile_ends - tiles) * tile

    def step(index: Array, state: Array) -> Array:
        group = jnp.sum(tile_ends <= index)
        start = index * tile + shifts[group]
        return visit(state, group, start, (start + jnp.arange(tile) < row_ends[group])[:, None])

    return lax.fori_loop(0, tile_ends[-1], step, state)


def _forward(
    x: Array, w: Weight, sizes: Array, transpose: bool, dtype: DTypeLike
) -> tuple[Array, tuple[Array, Weight, Array]]:
    return _product(x, w, sizes, transpose, dtype), (x, w, sizes)


def _backward(
    transpose: bool, dtype: DTypeLike, saved: tuple[Array, Weight, Array], dy: Array
) -> tuple[Array, Array | None, None]:
    x, w, sizes = saved
    dy = dy.astype(x.dtype)
    dx = _product(dy, w, sizes, not transpose, x.dtype)
    if isinstance(w, Quantized):
        return dx, None, None
    dw = _outer_products(dy, x, sizes) if transpose else _outer_products(x, dy, sizes)
    return dx, dw.astype(w.dtype), None


_product.defvjp(_forward, _backward)
