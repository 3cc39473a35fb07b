"""FP8 weights in the dense projections on Hopper: one block's share of the product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import PER_COLUMN, PER_ROW, Ref, full, iota, load, operand, spread
from ..quantized import Weight
from ..quantized.activations import is_widened
from ..quantized.hopper_fp8 import Rounded, left_operand, pieces_of, products, round_tile
from ..quantized.weight import FP8, FP8_BLOCK
from ..streaming import copy_in
from .hopper_tiles import Tiles

# How many entries of `x` a block rounds at once; it holds them in registers.
ROUNDED_AT_ONCE = 128 * 128


def scratch(x: jax.Array | Rounded, w: Weight, t: Tiles) -> list[Any]:
    """Rows that need no rounding pass through the stages. Others are rounded once, and stay."""
    staged = isinstance(x, Rounded) or is_widened(w)
    rows = (
        operand((t.stages, t.tokens, t.depth), jax.tree.leaves(x)[0].dtype)
        if staged
        else Rounded(
            operand((t.tokens, x.shape[1] // t.splits), FP8), plgpu.SMEM((t.tokens,), jnp.float32)
        )
    )
    ready = plgpu.Barrier(num_arrivals=1 + staged, num_barriers=t.stages)
    return [operand((t.stages, t.rows, t.depth), FP8), rows, ready]


def multiply(
    ws: Sequence[Any],
    x: Any,
    tokens: Any,
    matrix: list[jax.Array],
    tile: jax.Array,
    t: Tiles,
    *scratch: Any,
    once: bool,
) -> jax.Array:
    """This block's slice of the product of `x[tokens]` and one tile of weights, [rows, tokens]."""
    w_smem, x_smem, ready = scratch
    widened = is_widened(ws[0])
    staged, steps = widened or isinstance(x, Rounded), x.shape[1] // t.splits // t.depth
    first_step = lax.axis_index("split") * steps

    def fetch(step: jax.Array) -> None:
        stage, columns = lax.rem(step, t.stages), pl.ds((first_step + step) * t.depth, t.depth)

        def fetch_weights(w: Any) -> None:
            source = w.values.at[pl.ds(tile * t.rows, t.rows), columns]
            copy_in(source, w_smem.at[stage], ready.at[stage], once=once)

        for w, own in zip(ws, matrix, strict=True):
            pl.when(own)(functools.partial(fetch_weights, w))
        if staged:
            source = (x if widened else x.values).at[tokens, columns]
            plgpu.copy_gmem_to_smem(source, x_smem.at[stage], ready.at[stage])

    def acquire(step: jax.Array) -> tuple[Ref, Ref]:
        stage = lax.rem(step, t.stages)
        plgpu.barrier_wait(ready.at[stage])
        rows = x_smem.at[stage] if staged else x_smem.values.at[:, pl.ds(step * t.depth, t.depth)]
        return w_smem.at[stage], rows

    def refill(step: jax.Array) -> None:
        if steps > t.stages:
            if widened:
                plgpu.commit_smem()
            pl.when(step + t.stages < steps)(lambda: fetch(step + t.stages))

    def own_scales(read: Callable[[Ref, jax.Array], jax.Array]) -> jax.Array:
        """`read(scales, first row)` of the matrix that the tile lies in."""
        found = [read(w.scales, jnp.where(own, tile * t.rows, 0)) for w, own in zip(ws, matrix)]
        return functools.reduce(lambda a, b: jnp.where(b[1], b[0], a), zip(found, matrix), found[0])

    def accumulate(acc: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            weights, rows = acquire(step)
            if widened:
                for columns in pieces_of(t.depth):
                    piece = left_operand(weights.at[:, columns], rows)
                    plgpu.wgmma(acc, piece, rows.at[:, columns].transpose((1, 0)))
                    plgpu.wgmma_wait(1)  # frees the registers of the piece before
            else:
                plgpu.wgmma(acc, weights, rows.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            refill(step)

        return acc[...]

    def add_blocks(step: jax.Array, total: jax.Array) -> jax.Array:
        count = t.depth // FP8_BLOCK

        def read(i: int, scales: Ref, row: jax.Array) -> jax.Array:
            block, column = lax.div(row, FP8_BLOCK), (first_step + step) * count + i
            if t.rows <= FP8_BLOCK:
                return scales[block, column]
            upper, lower = (full(total.shape, 1) * scales[block + j, column] for j in range(2))
            return jnp.where(iota(total.shape, 0) < FP8_BLOCK, upper, lower)

        scales = [own_scales(functools.partial(read, i)) for i in range(count)]
        weights, rows = acquire(step)
        blocks = [pl.ds(i * FP8_BLOCK, FP8_BLOCK) for i in range(count)]
        sums = products([(weights.at[:, block], rows.at[:, block]) for block in blocks])
        refill(step)
        return sum((part * scale for part, scale in zip(sums, scales)), total)

    pl.loop(0, t.stages)(fetch)
    per_channel = ws[0].format == "fp8"
    if per_channel:
        scale = own_scales(lambda scales, row: load(scales.at[pl.ds(row, t.rows)], PER_ROW))
    if not staged:  # while the weights are on their way
        _round(x.at[tokens, pl.ds(first_step * t.depth, steps * t.depth)], x_smem)
    if not widened:
        of_tokens = load(x.scales.at[tokens] if staged else x_smem.scales, PER_COLUMN)
    if per_channel:
        total = pl.run_scoped(accumulate, plgpu.ACC((t.rows, t.tokens), jnp.float32))
        total *= spread(scale, total, 0)
    else:
        total = lax.fori_loop(0, steps, add_blocks, full((t.rows, t.tokens), 0))
    return total if widened else total * spread(of_tokens, total, 1)


def _round(rows: Ref, out: Rounded) -> None:
    tokens, columns = rows.shape
    count = max(8, ROUNDED_AT_ONCE // columns // 8 * 8)
    for first in range(0, tokens, count):
        some = pl.ds(first, min(count, tokens - first))
        round_tile(rows.at[some], Rounded(out.values.at[some], out.scales.at[some]))
    plgpu.commit_smem()
