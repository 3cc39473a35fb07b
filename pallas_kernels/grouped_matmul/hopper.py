"""The grouped matmul on Hopper: one persistent kernel, for few rows and for many.

The weights take the tensor cores' 64-row side, and a group's rows the side that can be any multiple
of 8, so small groups waste little. One warpgroup fetches, and the others multiply.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import (
    WARPGROUP,
    Ref,
    ceil_div,
    launch,
    load,
    multiprocessors,
    operand,
    pad_rows,
    store_transposed,
)
from .hopper_tiles import Tiles, choose_tiles


class Work(NamedTuple):
    """One tile of the output."""

    group: jax.Array
    column_tile: jax.Array
    row: jax.Array  # the first; a multiple of 8, so it may lie before the group
    height: jax.Array  # an index into `Tiles.heights`


class Groups(NamedTuple):
    """Where the groups lie. `read(*refs of arrays)` gives their first rows and their sizes."""

    number: int  # a multiple of 128
    arrays: tuple[jax.Array, ...]
    read: Callable[..., list[jax.Array]]

    @classmethod
    def listed(cls, table: jax.Array) -> "Groups":
        """From `table` [2, number]: first rows, then sizes."""
        count = table.shape[1]
        return cls(
            count, (table,), lambda ref: [load(ref.at[i], _lane_layout(count)) for i in range(2)]
        )


class Epilogue(NamedTuple):
    """Takes the place of storing a tile, and decides what the kernel returns.

    `finish(products, row, columns, staging, *refs of arrays, *refs of outputs)` gets a float32
    [64, height] for each slab, the tile's first row, each slab's first column, and shared memory
    of [height, 64] that an earlier copy may still be reading.
    """

    arrays: tuple[jax.Array, ...]
    out_types: tuple[jax.ShapeDtypeStruct, ...]
    finish: Callable[..., None]


def _lane_layout(groups: int) -> Any:
    return plgpu.Layout.WG_STRIDED((groups,), vec_size=1)


def _plan(starts: jax.Array, sizes: jax.Array, table: Ref, ends: Ref, rows: int) -> None:
    """Fill `table`, and the second half of `ends` with the running total of the row tiles."""
    groups, layout = len(sizes), _lane_layout(len(sizes))
    table[pl.ds(0, groups)], table[pl.ds(groups, groups)] = starts, sizes
    ends[pl.ds(0, groups)] = sizes * 0
    ends[pl.ds(groups, groups)] = jnp.where(sizes > 0, ceil_div(sizes + (starts & 7), rows), 0)
    total = load(ends.at[pl.ds(groups, groups)], layout)
    for shift in (1 << bit for bit in range(0, (groups - 1).bit_length(), 2)):
        for back in range(shift, min(4 * shift, groups), shift):
            total += load(ends.at[pl.ds(groups - back, groups)], layout)
        ends[pl.ds(groups, groups)] = total


def _find_work(item: jax.Array, table: Ref, ends: Ref, column_tiles: int, tiles: Tiles) -> Work:
    """Tiles are numbered by group, then column, then row: neighbours read the same weights."""
    groups = table.shape[0] // 2
    group = jnp.int32(0)
    for bit in reversed(range((groups - 1).bit_length())):
        probe = jnp.minimum(group + (1 << bit), groups)
        group = jnp.where(ends[groups + probe - 1] * column_tiles <= item, probe, group)
    before = ends[groups + group - 1]
    row_tiles, within = ends[groups + group] - before, item - before * column_tiles
    start = table[group]
    span = table[groups + group] + (start & 7)
    index, height = jnp.int32(0), jnp.int32(tiles.heights[0])
    for taller in tiles.heights[1:]:
        short = height * row_tiles < span
        index, height = jnp.where(short, index + 1, index), jnp.where(short, taller, height)
    row = pl.multiple_of((start & -8) + lax.rem(within, row_tiles) * height, 8)
    return Work(group, lax.div(within, row_tiles), row, index)


def _store_rows(staging: Ref, out: Ref, row: jax.Array, first: jax.Array, end: jax.Array) -> None:
    """Copy `staging`, which stands for the rows from `row`, to `out[first:end]` alone.

    A copy's size is static, so the rows go in pieces of powers of two.
    """
    first = jnp.maximum(first, row)
    count = jnp.minimum(end, row + staging.shape[0]) - first

    def copy(size: int) -> None:
        at = first + (count & -(2 * size))
        source = staging.at[pl.ds(at - row, size)]
        plgpu.copy_smem_to_gmem(source, out.at[pl.ds(at, size)])

    for size in (1 << bit for bit in range(staging.shape[0].bit_length())):
        if size <= out.shape[0]:
            pl.when(count & size != 0)(functools.partial(copy, size))


def multiply_groups(
    x: jax.Array,
    w: jax.Array,
    groups: Groups,
    tiles: Tiles,
    *,
    name: str,
    spaced: bool,
    gated: bool = False,
    transposed: bool = True,
    shared_rows: bool = False,
    epilogue: Epilogue | None = None,
    interpret: bool,
) -> Any:
    """Multiply each group of rows of `x` [M, K] by its matrix in `w` [G, N, K] (or [G, K, N]).

    Groups from G on give zeros, and rows in no group are undefined.

    `spaced`: groups start at multiples of 8 and are `tiles.rows` apart, so tiles are stored whole.
    `gated`: the matrices' first half is a gate, and the result is `silu(gate) * up`, [M, N / 2].
    `shared_rows`: every group is all of `x`, and the result is [G * M, N].
    """
    t, steps = tiles, x.shape[1] // tiles.depth
    width = w.shape[1 if transposed else 2] // (2 if gated else 1)
    slab_rows = 64 * t.consumers
    column_tiles = width // (slab_rows * (1 if gated else t.slabs))
    blocks = multiprocessors(interpret)

    def first_column(work: Work, slab: int) -> jax.Array:
        if gated:
            return work.column_tile * slab_rows + slab * width
        return (work.column_tile * t.slabs + slab) * slab_rows

    def steps_of(work: Work) -> Any:
        return steps if spaced else jnp.where(work.group < len(w), steps, 0)

    def body(x: Ref, w: Ref, *refs: Ref) -> None:
        *arrays, x_smem, w_smem, staging, table, ends, planned, ready, free = refs
        group_refs, out = arrays[: len(groups.arrays)], arrays[-1]
        block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")

        def count_items() -> jax.Array:
            return ends[2 * groups.number - 1] * column_tiles

        def find(item: jax.Array) -> Work:
            return _find_work(item, table, ends, column_tiles, t)

        def for_own_work(action: Callable[[Work, jax.Array], None]) -> jax.Array:
            """Call `action(work, stages used so far)` on this block's tiles; return the total."""

            def one(i: jax.Array, used: jax.Array) -> jax.Array:
                work = find(block + i * blocks)
                action(work, used)
                return used + steps_of(work)

            return lax.fori_loop(0, ceil_div(count_items() - block, blocks), one, jnp.int32(0))

        def fetch(work: Work, used: jax.Array) -> None:
            @pl.loop(0, steps_of(work))
            def _(step: jax.Array) -> None:
                stage, depth = lax.rem(used + step, t.stages), pl.ds(step * t.depth, t.depth)
                pl.when(used + step >= t.stages)(lambda: plgpu.barrier_wait(free.at[stage]))
                for slab in range(t.slabs):
                    index = pl.ds(first_column(work, slab), slab_rows), depth
                    source = w.at[work.group, *(index if transposed else index[::-1])]
                    plgpu.copy_gmem_to_smem(source, w_smem.at[stage, slab], ready.at[stage])

                def fetch_rows(height: int) -> None:
                    source = x.at[pl.ds(0 if shared_rows else work.row, height), depth]
                    rows = x_smem.at[stage, pl.ds(0, height)]
                    plgpu.copy_gmem_to_smem(source, rows, ready.at[stage])

                lax.switch(work.height, [functools.partial(fetch_rows, h) for h in t.heights])

        def multiply(height: int, work: Work, used: jax.Array, *accumulators: Ref) -> list[Any]:
            own = pl.ds(warpgroup * 64, 64)

            def release(step: Any) -> None:
                plgpu.barrier_arrive(free.at[lax.rem(used + step, t.stages)])

            @pl.loop(0, steps_of(work))
            def _(step: jax.Array) -> None:
                stage = lax.rem(used + step, t.stages)
                plgpu.barrier_wait(ready.at[stage])
                rows = x_smem.at[stage, pl.ds(0, height)].transpose((1, 0))
                for slab, acc in enumerate(accumulators):
                    weights = w_smem.at[stage, slab]
                    weights = (
                        weights.at[own] if transposed else weights.at[:, own].transpose((1, 0))
                    )
                    plgpu.wgmma(acc, weights, rows)
                if t.consumers == 1:  # memory is the limit: hand the stage back at once
                    plgpu.wgmma_wait(0)
                    release(step)
                else:
                    plgpu.wgmma_wait(t.slabs)
                    pl.when(step > 0)(lambda: release(step - 1))

            results = [acc[...] for acc in accumulators]
            if t.consumers > 1:
                pl.when(steps_of(work) > 0)(lambda: release(steps - 1))
            return results

        def make_tile(height: int, work: Work, used: jax.Array) -> None:
            accumulators = [plgpu.ACC((64, height), jnp.float32)] * t.slabs
            results = pl.run_scoped(functools.partial(multiply, height, work, used), *accumulators)
            own = staging.at[warpgroup, pl.ds(0, height)]
            if epilogue:
                firsts = [first_column(work, slab) + warpgroup * 64 for slab in range(t.slabs)]
                epilogue.finish(results, work.row, firsts, own, *arrays[len(group_refs) :])
                return
            if gated:
                half_gate = 0.5 * results[0]  # silu by tanh: one special-function instruction
                results = [(half_gate * jnp.tanh(half_gate) + half_gate) * results[1]]
            for slab, result in enumerate(results):
                columns = pl.ds(first_column(work, slab) + warpgroup * 64, 64)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                store_transposed(own, result.astype(out.dtype), swizzled=spaced)
                plgpu.commit_smem()
                if spaced:
                    plgpu.copy_smem_to_gmem(own, out.at[pl.ds(work.row, height), columns])
                else:
                    start, size = table[work.group], table[groups.number + work.group]
                    _store_rows(own, out.at[:, columns], work.row, start, start + size)

        @pl.when(warpgroup == t.consumers)
        def _produce() -> None:
            starts, sizes = groups.read(*group_refs)
            _plan(starts, sizes, table, ends, t.rows)
            plgpu.barrier_arrive(planned)
            if t.consumers > 1:
                plgpu.set_max_registers(40, action="decrease")
            used = for_own_work(fetch)

            @pl.loop(jnp.maximum(used - t.stages, 0), used)
            def _(last: jax.Array) -> None:
                plgpu.barrier_wait(free.at[lax.rem(last, t.stages)])

        @pl.when(warpgroup < t.consumers)
        def _consume() -> None:
            if t.consumers > 1:
                plgpu.set_max_registers(232, action="increase")
            plgpu.barrier_wait(planned)
            branches = [functools.partial(make_tile, height) for height in t.heights]
            for_own_work(lambda work, used: lax.switch(work.height, branches, work, used))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    slab_shape = (slab_rows, t.depth) if transposed else (t.depth, slab_rows)
    out = jax.ShapeDtypeStruct((len(x) * (len(w) if shared_rows else 1), width), x.dtype)
    return launch(
        body,
        name,
        interpret=interpret,
        out_type=epilogue.out_types if epilogue else out,
        scratch_types=[
            operand((t.stages, t.rows, t.depth), x.dtype),
            operand((t.stages, t.slabs, *slab_shape), x.dtype),
            (operand if spaced else plgpu.SMEM)((t.consumers, t.rows, 64), x.dtype),
            *[plgpu.SMEM((2 * groups.number,), jnp.int32)] * 2,
            plgpu.Barrier(),
            plgpu.Barrier(num_arrivals=t.slabs + 1, num_barriers=t.stages),
            plgpu.Barrier(num_arrivals=t.consumers, num_barriers=t.stages),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=t.consumers + 1,
        thread_name="warpgroup",
    )(x, w, *groups.arrays, *(epilogue.arrays if epilogue else ()))


@functools.partial(jax.jit, static_argnames=("transpose_rhs", "interpret", "tiles"))
def grouped_matmul(
    x: jax.Array,
    w: jax.Array,
    group_sizes: jax.Array,
    *,
    transpose_rhs: bool,
    interpret: bool,
    tiles: Tiles | None = None,
) -> jax.Array:
    rows, depth = x.shape
    width = w.shape[1 if transpose_rhs else 2]
    tiles = tiles or choose_tiles(rows / len(w) + 3.5, width, depth, gated=False)
    # The rows left over form one more group, which has no matrix.
    sizes = jnp.maximum(group_sizes, 0)
    bounds = jnp.minimum(jnp.cumsum(jnp.pad(sizes, (1, 0))), rows)
    table = [pad_rows(part, WARPGROUP) for part in (bounds, jnp.diff(bounds, append=rows))]
    return multiply_groups(
        pad_rows(x, 8), w, Groups.listed(jnp.stack(table)), tiles,
        name="grouped_matmul", spaced=False, transposed=transpose_rhs, interpret=interpret,
    )[:rows]  # fmt: skip
