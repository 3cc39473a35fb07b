"""Matmuls for few tokens on Hopper, where the time goes into reading the weights.

The weights take the tensor cores' 64-row side and the tokens their 8-wide side. A cluster makes one
tile of outputs, each of its blocks from a slice of the input width, so that every multiprocessor
reads. The blocks then share out the tokens, and each finishes its own.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import (
    Exchange,
    Ref,
    launch,
    load,
    operand,
    pad_rows,
    rows_layout,
    store,
    store_transposed,
)

MAX_TOKENS = 32  # beyond this, cuBLAS is as fast


class Tiles(NamedTuple):
    rows: int  # of the weights; a multiple of 64
    tokens: int
    splits: int  # blocks that share the input width
    depth: int  # input columns a stage
    stages: int


def choose_tiles(tokens: int, depth: int, rows: int = 64, slice_size: int = 64 * 512) -> Tiles:
    """Slices of about `slice_size` weights, in flight whole where a cluster of 8 allows it."""
    wanted = 1 << max(0, (rows * depth // slice_size).bit_length() - 1)
    splits = math.gcd(depth // 64, 8, wanted)
    step = math.gcd(depth // splits, 256 if rows == 64 else 128)
    stages = min(depth // splits // step, 3)
    return Tiles(rows, math.gcd(tokens, 64), splits, step, stages)


class Share(NamedTuple):
    """The outputs that one block finishes."""

    matrix: list[jax.Array]  # for each weight matrix, whether the tile lies in it
    tile: jax.Array  # within that matrix
    first_token: jax.Array
    tokens: int


# total(index, layout) loads a part of the block's finished products, which are [tokens, rows].
type Total = Callable[[Any, Any], jax.Array]


def _multiply(ws: Sequence[Ref], x: Ref, share: Share, t: Tiles, *scratch: Ref) -> jax.Array:
    """This block's slice of the product, [rows, tokens]."""
    w_smem, x_smem, ready = scratch
    steps = x.shape[1] // t.splits // t.depth
    first_step = lax.axis_index("split") * steps

    def fetch(step: jax.Array) -> None:
        stage, columns = lax.rem(step, t.stages), pl.ds((first_step + step) * t.depth, t.depth)

        def fetch_weights(w: Ref) -> None:
            rows = min(t.rows, w.shape[0])
            source = w.at[pl.ds(share.tile * rows, rows), columns]
            plgpu.copy_gmem_to_smem(source, w_smem.at[stage, pl.ds(0, rows)], ready.at[stage])

        for w, own in zip(ws, share.matrix, strict=True):
            pl.when(own)(functools.partial(fetch_weights, w))
        plgpu.copy_gmem_to_smem(x.at[:, columns], x_smem.at[stage], ready.at[stage])

    def accumulate(acc: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage = lax.rem(step, t.stages)
            plgpu.barrier_wait(ready.at[stage])
            plgpu.wgmma(acc, w_smem.at[stage], x_smem.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(0)
            if steps > t.stages:
                pl.when(step + t.stages < steps)(lambda: fetch(step + t.stages))

        return acc[...]

    pl.loop(0, t.stages)(fetch)
    return pl.run_scoped(accumulate, plgpu.ACC((t.rows, t.tokens), jnp.float32))


def project(
    name: str,
    x: jax.Array,
    weights: Sequence[jax.Array],
    t: Tiles,
    epilogue: Callable[..., Callable[[Total], None]],
    operands: Sequence[Any],
    out_type: Sequence[jax.ShapeDtypeStruct],
    interpret: bool,
) -> list[jax.Array]:
    """Multiply `x` by each of `weights` [out, in], and hand the products to an epilogue.

    `epilogue(share, *operands, *outputs)` runs first, so that what it loads arrives while the
    weights do. The function that it returns is called with the products.
    """
    bounds = [0, *itertools.accumulate(-(-len(w) // t.rows) for w in weights)]
    token_tiles, own_tokens = len(x) // t.tokens, t.tokens // t.splits

    def body(x: Ref, *refs: Ref) -> None:
        ws, (*others, buffer, barrier, w_smem, x_smem, ready) = (
            refs[: len(weights)],
            refs[len(weights) :],
        )
        tile, token_tile = lax.axis_index("tile"), lax.axis_index("token_tile")
        cluster = tile * token_tiles + token_tile
        partials = Exchange.open(buffer, barrier, cluster, t.splits, interpret)
        matrix = [(first <= tile) & (tile < end) for first, end in itertools.pairwise(bounds)]
        within = tile - sum(jnp.where(own, first, 0) for own, first in zip(matrix, bounds))
        first = lax.axis_index("split") * own_tokens
        share = Share(matrix, within, token_tile * t.tokens + first, own_tokens)

        def total(index: Any, layout: Any) -> jax.Array:
            parts = [partials.of(i).at[pl.ds(first, own_tokens)].at[index] for i in range(t.splits)]
            return functools.reduce(jnp.add, [load(part, layout) for part in parts])

        finish = epilogue(share, *others)
        rows = x.at[pl.ds(token_tile * t.tokens, t.tokens)]
        store_transposed(partials.mine, _multiply(ws, rows, share, t, w_smem, x_smem, ready))
        partials.sync()
        finish(total)
        partials.sync()

    clusters = bounds[-1] * token_tiles
    extra, exchange = Exchange.types((t.tokens, t.rows), clusters, t.splits, interpret)
    return launch(
        body,
        name,
        interpret=interpret,
        out_type=[*out_type, *extra],
        scratch_types=[
            *exchange,
            operand((t.stages, t.rows, t.depth), x.dtype),
            operand((t.stages, t.tokens, t.depth), x.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=t.stages),
        ],
        grid=(bounds[-1], token_tiles),
        grid_names=("tile", "token_tile"),
        cluster=(t.splits,),
        cluster_names=("split",),
    )(x, *weights, *operands)[: len(out_type)]


@functools.partial(jax.jit, static_argnames=("interpret", "tiles"))
def linear(
    x: jax.Array, weights: tuple[jax.Array, ...], *, interpret: bool, tiles: Tiles | None = None
) -> tuple[jax.Array, ...]:
    padded = pad_rows(x, 8)
    t = tiles or choose_tiles(*padded.shape)

    def epilogue(share: Share, *outs: Ref) -> Callable[[Total], None]:
        def finish(total: Total) -> None:
            result = total(..., rows_layout(share.tokens, t.rows)).astype(x.dtype)

            index = pl.ds(share.first_token, share.tokens), pl.ds(share.tile * t.rows, t.rows)
            for out, own in zip(outs, share.matrix, strict=True):
                pl.when(own)(functools.partial(store, out.at[index], result))

        return finish

    out_type = [jax.ShapeDtypeStruct((len(padded), len(w)), x.dtype) for w in weights]
    outs = project("linear", padded, weights, t, epilogue, (), out_type, interpret)
    return tuple(out[: len(x)] for out in outs)
