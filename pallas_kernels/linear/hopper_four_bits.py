"""4-bit weights in the dense projections on Hopper: one block's share of the product."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import Ref, full, iota, operand
from ..quantized.four_bits import TILE
from ..quantized.hopper_four_bits import PIECE, Unpacker
from .hopper_tiles import Tiles, own_steps


def scratch(unpacker: Unpacker, t: Tiles) -> list[Any]:
    return [
        unpacker.scratch(t.stages, t.rows // TILE),
        operand((t.stages, t.tokens, t.depth), unpacker.dtype),
        plgpu.Barrier(num_arrivals=unpacker.copies + 1, num_barriers=t.stages),
    ]


def multiply(
    unpacker: Unpacker,
    ws: Sequence[Any],
    x: Ref,
    matrix: list[jax.Array],
    tile: jax.Array,
    t: Tiles,
    *scratch: Any,
    once: bool,
) -> jax.Array:
    """This block's slice of the product of `x` and one tile of weights, [rows, tokens]."""
    w_smem, x_smem, ready = scratch
    first_step, steps, refills = own_steps(x.shape[1], t)
    count = t.rows // TILE

    def fetch(step: jax.Array) -> None:
        stage, column = lax.rem(step, t.stages), (first_step + step) * t.depth
        tiles, targets = [pl.ds(tile * count, count)], [ref.at[stage] for ref in w_smem]
        for w, own in zip(ws, matrix, strict=True):
            copy = functools.partial(unpacker.fetch, w, tiles, column, targets)
            pl.when(own)(functools.partial(copy, ready.at[stage], once))
        plgpu.copy_gmem_to_smem(x.at[:, pl.ds(column, t.depth)], x_smem.at[stage], ready.at[stage])

    def accumulate(acc: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage = lax.rem(step, t.stages)
            plgpu.barrier_wait(ready.at[stage])
            tiles = [[ref.at[stage, i] for ref in w_smem] for i in range(count)]
            firsts = range(0, t.depth, PIECE)
            pieces = unpacker.unpack([(tiles, first) for first in firsts], ahead=count == 1)
            for first, weights in zip(firsts, pieces):
                plgpu.wgmma(
                    acc, weights, x_smem.at[stage, :, pl.ds(first, PIECE)].transpose((1, 0))
                )
                plgpu.wgmma_wait(1)  # frees the registers of the piece before
            if refills:
                plgpu.commit_smem()  # orders the loads before the next copy
            plgpu.wgmma_wait(0)
            if refills:
                pl.when(step + t.stages < steps)(lambda: fetch(step + t.stages))

        return acc[...]

    def remainder(i: int) -> Any:
        if ws[0].global_scales is None:
            return unpacker.remainder()
        found = jnp.float32(0)
        for w, own in zip(ws, matrix, strict=True):
            found = jnp.where(own, w.global_scales[jnp.where(own, tile * count + i, 0), 0], found)
        return unpacker.remainder(found)

    pl.loop(0, t.stages)(fetch)
    shape = t.rows, t.tokens
    remainders = [remainder(i) for i in range(count)]  # while the weights are on their way
    total = pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))
    scale = full(shape, 1) * remainders[0]
    for i in range(1, count):
        scale = jnp.where(iota(shape, 0) < i * TILE, scale, full(shape, 1) * remainders[i])
    return total * scale
