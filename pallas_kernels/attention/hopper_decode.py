"""Paged attention for one query token a sequence, on Hopper.

Keys take the tensor cores' 64-row side, and the query heads of one KV head the 8-wide side. A
cluster splits a sequence's keys, and its blocks merge their results through shared memory.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..compat import tiled_layout
from ..kv_cache.reference import FP8_CACHE, from_cache
from ..mosaic import (
    PER_COLUMN,
    Exchange,
    Ref,
    ceil_div,
    full,
    iota,
    launch,
    load,
    operand,
    pad_rows,
    round_up,
    spread,
    store,
    store_transposed,
    warp_layout,
    whole,
)
from .hopper_pages import (
    NO_SCORE,
    Sequence,
    column_parts,
    copies_per_block,
    score_gain,
    sigmoid,
    sink_score,
    widen,
)

# This many clusters of 8, on at least this many keys each, saturate the memory with one stage.
FULL_CLUSTERS, LONG_SEQUENCE = 32, 4096


class Tiles(NamedTuple):
    keys: int  # a step
    stages: int
    splits: int
    apart: bool = False  # keys and values take turns in the stages; not for FP8


def choose_tiles(queries: int, kv_heads: int, head_dim: int, fp8: bool, width: int) -> Tiles:
    """Split until there are about two blocks for each multiprocessor."""
    if head_dim > 128:
        return _wide_tiles(queries, kv_heads, head_dim, fp8, width)
    # Cluster sizes stay powers of two: size 7 gave intermittent CUDA_ERROR_LAUNCH_FAILED.
    splits = next((s for s in (8, 4, 2) if queries * kv_heads * s <= 256), 1)
    # Clusters of 8 all find room at once only if three blocks fit a multiprocessor.
    return Tiles(keys=8192 // head_dim, stages=2 if splits == 8 and not fp8 else 3, splits=splits)


def _wide_tiles(queries: int, kv_heads: int, head_dim: int, fp8: bool, width: int) -> Tiles:
    """The fewest keys that the tensor cores take, with their values, are 64 KiB at head size 256.

    So most blocks have a multiprocessor to themselves, and large clusters leave some unused.
    """
    is_small = head_dim == 256 and width == 8 and not fp8  # two fit a multiprocessor
    # Of up to 8 queries most are often padding, whose blocks leave at once.
    clusters = queries * kv_heads / (2 if is_small or queries <= 8 else 1)
    rooms = {8: 112, 4: 132 if is_small else 120, 2: 132}
    splits = next((s for s, room in rooms.items() if clusters * s <= room), 1)
    if head_dim == 512:
        return Tiles(64, (2 if fp8 else 3) - (width > 8), splits, apart=not fp8)
    return Tiles(64, 2 if width > 16 and not fp8 else 3, splits, apart=is_small)


def _head_layout(dim: int) -> Any:
    """Of a head's result. The warps share out a wide one, to read less across the cluster."""
    if dim <= 128:
        return warp_layout(dim)
    return tiled_layout(((dim,), (dim // 4,), (dim // 128,)), (-3,), (-2,))


def decode(
    q: jax.Array,
    cache: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
    into: tuple[jax.Array, jax.Array] | None = None,
    *,
    sinks: jax.Array | None = None,
    kv_scales: jax.Array | None = None,
    gate: jax.Array | None = None,
    scale: float,
    window: int | None,
    interpret: bool,
    tiles: Tiles | None = None,
) -> jax.Array:
    """Let query `i` attend to the first `lengths[i]` keys in the pages `page_table[i]`.

    Query `i` is `q[i]`. With `into`, which is `(out, tokens)`, it is `q[tokens[i]]`, its result
    replaces that row of `out`, and a length of 0 skips it.
    """
    (_, heads, dim), (_, kv_heads, _, page_size, _) = q.shape, cache.shape
    fp8 = cache.dtype == FP8_CACHE
    group = heads // kv_heads
    # Queries are fetched from a row that is a multiple of 8, along with their neighbours.
    width = 8 if 8 % group == 0 else round_up(group + (7 if group % 8 else 0), 8)
    t = tiles or choose_tiles(len(lengths), kv_heads, dim, fp8, width)
    q_rows, head_layout = pad_rows(q.reshape(-1, dim), width), _head_layout(dim)
    # The row and column where the top scores start in a block's partial results, and the sums.
    # At head size 256, a row more would keep two blocks from sharing a multiprocessor.
    places = (width, 0), (width + 1, 0) if dim <= 128 else (width, 128)

    def steps_ahead(lengths: Ref) -> Any:
        """Clusters of 8 lie unevenly on a full chip. Short queues keep them at one pace."""
        queries = lengths.shape[0]
        if t.splits < 8 or queries * kv_heads < FULL_CLUSTERS or fp8 or window or t.apart:
            return t.stages
        shortest = functools.reduce(jnp.minimum, [lengths[i] for i in range(queries)])
        return jnp.where(shortest >= LONG_SEQUENCE, 1, t.stages)

    def attend(
        sequence: Sequence,
        first_row: jax.Array,
        ahead: Any,
        gain: Any,
        q: Ref,
        mine: Ref,
        *scratch: Ref,
    ) -> None:
        """Write the unnormalized output of this block's keys, then their top score and sum."""
        q_smem, p_smem, stages, has_q, ready, *widened = scratch
        k_smem, v_smem = stages[0], stages[-1]
        length = sequence.length
        first_block = lax.div(sequence.first, t.keys)
        blocks = ceil_div(length, t.keys) - first_block
        share = ceil_div(blocks, t.splits)
        skipped = lax.axis_index("split") * share
        steps = jnp.clip(blocks - skipped, 0, share)

        def first_key(step: Any) -> jax.Array:
            return (first_block + skipped + step) * t.keys

        def fetch(step: jax.Array) -> None:
            stage = lax.rem(step, t.stages)
            parts = {0: k_smem.at[stage], 1: v_smem.at[stage]}
            sequence.fetch(first_key(step), parts, ready.at[stage], once=not interpret)

        def fetch_apart(step: Any, turn: int) -> None:
            """The keys (turn 0) or the values (turn 1) of `step`, or what comes later turns on."""
            step, part = step + turn // 2, turn % 2

            @pl.when(step < steps)
            def _() -> None:
                stage = lax.rem(2 * step + part, t.stages)
                parts = {part: k_smem.at[stage]}
                sequence.fetch(first_key(step), parts, ready.at[stage], once=not interpret)

        plgpu.copy_gmem_to_smem(q.at[pl.ds(first_row, width)], q_smem, has_q)
        if t.apart:
            for turn in range(t.stages):
                fetch_apart(jnp.int32(0), turn)
        else:
            pl.loop(0, jnp.minimum(steps, ahead))(fetch)
        plgpu.barrier_wait(has_q)

        def step(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            result, top, total = carry
            stage, start = lax.rem(2 * i if t.apart else i, t.stages), first_key(i)
            value_stage = lax.rem(stage + 1, t.stages) if t.apart else stage
            values = widened[0] if fp8 else v_smem.at[value_stage]
            plgpu.barrier_wait(ready.at[stage])

            def score(acc: Ref) -> jax.Array:
                if not fp8:
                    plgpu.wgmma(acc, k_smem.at[stage], q_smem.transpose((1, 0)))
                    return acc[...]
                # Keys go through registers; values cannot, as they are needed transposed.
                parts = column_parts(q_smem, k_smem.at[stage], v_smem.at[stage], values)
                for n, (queries, keys, narrow, wide) in enumerate(parts):
                    if n:  # frees the registers of the part before
                        plgpu.wgmma_wait(0)
                    keys = from_cache(load(keys, plgpu.Layout.WGMMA), q.dtype)
                    plgpu.wgmma(acc, keys, queries.transpose((1, 0)))
                    widen(narrow, wide)
                return acc[...]

            def weigh(acc: Ref) -> None:
                plgpu.wgmma(acc, values.transpose((1, 0)), p_smem.transpose((1, 0)))

            scores = pl.run_scoped(score, plgpu.ACC((t.keys, width), jnp.float32))
            if t.apart:
                fetch_apart(i, t.stages)
            key = start + iota(scores.shape, 0)
            seen = (key < length) & (key >= sequence.first)
            scores = jnp.where(seen, scores * gain, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(axis=0))
            fade, p = jnp.exp2(top - new_top), jnp.exp2(scores - spread(new_top, scores, 1))
            store_transposed(p_smem, p.astype(p_smem.dtype), swizzled=True)
            if t.apart:
                plgpu.barrier_wait(ready.at[value_stage])
            pl.when(start + t.keys > length)(lambda: sequence.clear(values, start))
            plgpu.commit_smem()
            result = pl.run_state(weigh)(plgpu.ACC.init(result * spread(fade, result, 1)))
            if t.apart:
                fetch_apart(i, t.stages + 1)
            else:
                pl.when(i + ahead < steps)(lambda: fetch(i + ahead))
            return result, new_top, total * spread(fade, total, 1) + p

        empty = (
            full((dim, width), 0),
            full((width,), NO_SCORE, PER_COLUMN),
            full((t.keys, width), 0),
        )
        result, top, total = lax.fori_loop(0, steps, step, empty)
        store_transposed(mine.at[pl.ds(0, width)], result)
        tops, totals = (mine.at[row, pl.ds(column, width)] for row, column in places)
        store(tops, top)
        store(totals, total.sum(axis=0))

    def merge(partials: Exchange, row: jax.Array, sink: jax.Array | None) -> jax.Array:
        parts = [partials.of(block) for block in range(t.splits)]
        tops, totals = ([part[i, j + row] for part in parts] for i, j in places)
        results = [load(part.at[row], head_layout) for part in parts]
        top = functools.reduce(jnp.maximum, tops if sink is None else [*tops, sink])
        fades = [jnp.exp2(own - top) for own in tops]
        total, result = (
            functools.reduce(jnp.add, map(jnp.multiply, fades, values))
            for values in (totals, results)
        )
        if sink is not None:
            total += jnp.exp2(sink - top)
        return result * jnp.where(total == 0, 0.0, 1 / total)

    def body(q: Ref, cache: Ref, page_table: Ref, lengths: Ref, *refs: Ref) -> None:
        kv_scales, sink_of, gate_of, *others = refs
        token_of, (out, buffer, barrier, *scratch) = (
            (None, others) if into is None else (others[0], others[1:])
        )
        query, kv_head = lax.axis_index("query"), lax.axis_index("kv_head")
        partials = Exchange.open(buffer, barrier, query * kv_heads + kv_head, t.splits, interpret)
        length, token = lengths[query], query if token_of is None else token_of[query]
        own_row, ahead = token * heads + kv_head * group, steps_ahead(lengths)
        first_row = pl.multiple_of(jnp.minimum(own_row & -8, len(q_rows) - width), 8)
        gain, value_scale = (
            score_gain(scale, kv_scales),
            None if kv_scales is None else kv_scales[1],
        )

        def for_own_heads(value: Any) -> None:
            @pl.loop(lax.axis_index("split"), group, step=t.splits)
            def _(head: jax.Array) -> None:
                store(out.at[token, kv_head * group + head], value(head).astype(out.dtype))

        def finish(head: jax.Array) -> jax.Array:
            sink = None if sink_of is None else sink_score(sink_of, kv_head * group + head)
            if gate_of is not None:
                logits = load(gate_of.at[token, kv_head * group + head], head_layout)
            result = merge(partials, own_row - first_row + head, sink)
            if gate_of is not None:
                result *= sigmoid(logits)
            return result if value_scale is None else result * value_scale

        @pl.when(length > 0)
        def _() -> None:
            first = jnp.int32(0) if window is None else jnp.maximum(length - window, 0)
            sequence = Sequence(cache, page_table.at[query], kv_head, first, length)
            attend(sequence, first_row, ahead, gain, q, partials.mine, *scratch)
            partials.sync()
            for_own_heads(finish)
            partials.sync()

        if token_of is None:
            pl.when(length <= 0)(lambda: for_own_heads(lambda _: full((dim,), 0, head_layout)))

    parts = 1 if t.apart else 2  # in a stage
    shape = places[1][0] + 1, dim
    extra, exchange = Exchange.types(shape, len(lengths) * kv_heads, t.splits, interpret)
    kernel = launch(
        body,
        "decode_attention",
        interpret=interpret,
        out_type=[*([jax.ShapeDtypeStruct(q.shape, q.dtype)] if into is None else []), *extra],
        scratch_types=[
            *exchange,
            operand((width, dim), q.dtype),
            operand((width, t.keys), jnp.float16 if fp8 else q.dtype),
            [operand((t.stages, t.keys, dim), cache.dtype)] * parts,
            plgpu.Barrier(),
            plgpu.Barrier(
                num_arrivals=parts * copies_per_block(t.keys, page_size), num_barriers=t.stages
            ),
            *([operand((t.keys, dim), jnp.float16)] if fp8 else []),
        ],
        grid=(len(lengths), kv_heads),
        grid_names=("query", "kv_head"),
        cluster=(t.splits,),
        cluster_names=("split",),
    )
    operands = q_rows, cache, page_table, lengths, kv_scales, sinks, gate
    if into is None:
        return kernel(*operands)[0]
    out_ref = jax.new_ref(whole(into[0]))
    kernel(*operands, into[1], out_ref)
    return jax.freeze(out_ref)
