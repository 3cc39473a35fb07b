"""`linear` for few tokens on Hopper, where the time goes into reading the weights.

The weights take the tensor cores' 64-row side and the tokens their 8-wide side. A cluster makes 64
outputs, each of its blocks from a slice of the input width, so that every multiprocessor reads.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import (
    Exchange,
    Ref,
    await_previous,
    launch,
    load,
    operand,
    pad_rows,
    rows_layout,
    start_next,
    store_transposed,
)

MAX_TOKENS = 32  # beyond this, cuBLAS is as fast


class Tiles(NamedTuple):
    rows: int  # of the weights; a multiple of 64
    tokens: int
    splits: int  # blocks that share the input width
    depth: int  # input columns a stage
    stages: int

    def scratch(self, dtype: Any) -> list[Any]:
        return [
            operand((self.stages, self.rows, self.depth), dtype),
            operand((self.stages, self.tokens, self.depth), dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=self.stages),
        ]


def choose_tiles(tokens: int, depth: int, rows: int = 64, slice_depth: int = 512) -> Tiles:
    """Slices small enough to be in flight whole, where a cluster of at most 8 allows it."""
    splits = math.gcd(depth // 64, 8, 1 << max(0, (depth // slice_depth).bit_length() - 1))
    step = math.gcd(depth // splits, 256 if rows == 64 else 128)
    stages = min(depth // splits // step, max(2, 512 * 64 // (rows * step)))
    return Tiles(rows, math.gcd(tokens, 64), splits, step, stages)


def multiply_slice(
    fetch_weights: Callable[[Any, Ref, Ref], None],
    x: Ref,
    scratch: tuple[Ref, ...],
    out: Ref,
    tiles: Tiles,
    *,
    frozen_weights: bool,
    interpret: bool,
) -> None:
    """Write this block's share of `x @ weights.T` to `out` [tokens, rows]. Awaits earlier kernels.

    `fetch_weights(columns, destination, barrier)` starts one copy.
    """
    w_smem, x_smem, ready = scratch
    steps = x.shape[1] // tiles.splits // tiles.depth
    first_step = lax.axis_index("split") * steps

    def columns(step: Any) -> Any:
        return pl.ds((first_step + step) * tiles.depth, tiles.depth)

    def fetch_w(step: Any, stage: Any) -> None:
        fetch_weights(columns(step), w_smem.at[stage], ready.at[stage])

    def fetch_x(step: Any, stage: Any) -> None:
        plgpu.copy_gmem_to_smem(x.at[:, columns(step)], x_smem.at[stage], ready.at[stage])

    if not frozen_weights:
        await_previous(interpret)
    for stage in range(tiles.stages):
        fetch_w(stage, stage)
    if frozen_weights:
        await_previous(interpret)
    for stage in range(tiles.stages):
        fetch_x(stage, stage)

    def accumulate(acc: Ref) -> jax.Array:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage = lax.rem(step, tiles.stages)
            plgpu.barrier_wait(ready.at[stage])
            plgpu.wgmma(acc, w_smem.at[stage], x_smem.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(0)

            @pl.when(step + tiles.stages < steps)
            def _() -> None:
                fetch_w(step + tiles.stages, stage)
                fetch_x(step + tiles.stages, stage)

        return acc[...]

    accumulator = plgpu.ACC((tiles.rows, tiles.tokens), jnp.float32)
    store_transposed(out, pl.run_scoped(accumulate, accumulator))


@functools.partial(jax.jit, static_argnames=("frozen_weights", "interpret", "tiles"))
def linear(
    x: jax.Array,
    weights: tuple[jax.Array, ...],
    *,
    frozen_weights: bool,
    interpret: bool,
    tiles: Tiles | None = None,
) -> tuple[jax.Array, ...]:
    padded = pad_rows(x, 8)
    t = tiles or choose_tiles(*padded.shape)
    count, token_tiles = len(weights), len(padded) // t.tokens
    bounds = [0, *itertools.accumulate(len(w) // t.rows for w in weights)]
    share = t.tokens // t.splits  # tokens that each block of a cluster finishes

    def body(x: Ref, *refs: Ref) -> None:
        ws, outs, (buffer, barrier, *scratch) = refs[:count], refs[count:][:count], refs[2 * count :]
        tile, token_tile = lax.axis_index("tile"), lax.axis_index("token_tile")
        cluster = tile * token_tiles + token_tile
        partials = Exchange.open(buffer, barrier, cluster, t.splits, interpret)
        start_next(interpret)

        def with_own(arrays: tuple[Ref, ...], action: Callable[[Ref, Any], None]) -> None:
            """Act on the array that this tile belongs to, and the tile's rows in its weights."""
            for array, first, end in zip(arrays, bounds, bounds[1:], strict=False):
                rows = pl.ds((tile - first) * t.rows, t.rows)
                pl.when((first <= tile) & (tile < end))(functools.partial(action, array, rows))

        def fetch_weights(columns: Any, to: Ref, ready: Ref) -> None:
            with_own(ws, lambda w, rows: plgpu.copy_gmem_to_smem(w.at[rows, columns], to, ready))

        multiply_slice(
            fetch_weights, x.at[pl.ds(token_tile * t.tokens, t.tokens)], tuple(scratch),
            partials.mine, t, frozen_weights=frozen_weights, interpret=interpret,
        )  # fmt: skip
        partials.sync()
        first = lax.axis_index("split") * share
        layout = rows_layout(share, t.rows)
        parts = [load(partials.of(i).at[pl.ds(first, share)], layout) for i in range(t.splits)]
        total = functools.reduce(jnp.add, parts).astype(x.dtype)

        def store(out: Ref, rows: Any) -> None:
            out[pl.ds(token_tile * t.tokens + first, share), rows] = total

        with_own(outs, store)
        partials.sync()

    extra, exchange = Exchange.types((t.tokens, t.rows), bounds[-1] * token_tiles, t.splits, interpret)
    outs = launch(
        body,
        "linear",
        interpret=interpret,
        out_type=[*(jax.ShapeDtypeStruct((len(padded), len(w)), x.dtype) for w in weights), *extra],
        scratch_types=[*exchange, *t.scratch(x.dtype)],
        grid=(bounds[-1], token_tiles),
        grid_names=("tile", "token_tile"),
        cluster=(t.splits,),
        cluster_names=("split",),
    )(padded, *weights)
    return tuple(out[: len(x)] for out in outs[:count])
