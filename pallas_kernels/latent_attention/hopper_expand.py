"""Keys and values for every head, made from the latents of the sequences with many new tokens.

They go to a workspace in the layout of an ordinary cache, which the prefill kernel then reads.
A warpgroup keeps 64 rows of `kv_up` in its registers while the latents pass.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import (
    Ref,
    launch,
    load,
    multiprocessors,
    operand,
    store,
    store_transposed,
    tile_layout,
)
from .hopper_absorbed import deal
from .hopper_feed import KEYS, LatentFeed, as_one_head, sequence_of
from .hopper_heads import ROTARY, product


def expand(
    cache: jax.Array,
    kv_up: jax.Array,
    page_table: jax.Array,
    kv_lengths: jax.Array,
    *,
    plain_dim: int,
    dim: int,
    pages: int,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """A cache [pages, heads, 2, KEYS, dim] of these sequences, which must fit, and its page table.

    An FP8 cache's scale is not applied. The spare entries of a key are finite; those of a value,
    and the spare slots, hold anything.
    """
    heads, both, rank = kv_up.shape
    per_head, key_pieces, blocks = both // 64, plain_dim // 64, multiprocessors(interpret)
    pieces = heads * per_head
    counts = (kv_lengths + KEYS - 1) // KEYS
    within, pick = deal(counts, pages)
    sources = jnp.stack([pick(jnp.arange(len(counts))), pick(kv_lengths), within * KEYS], axis=1)

    def body(cache: Ref, weights: Ref, table: Ref, sources: Ref, used: Ref, *refs: Any) -> None:
        out, feed, all_staged = refs
        warpgroup, count = lax.axis_index("warpgroup"), jnp.maximum(used[0], 1)
        staged = all_staged.at[warpgroup]
        # The blocks share all steps evenly: each pair of pieces of the weights has `count`.
        start, end = (
            lax.div((lax.axis_index("block") + i) * used[0] * -(-pieces // 2), blocks)
            for i in range(2)
        )

        @pl.loop(lax.div(start, count), jnp.where(start < end, lax.div(end - 1, count) + 1, 0))
        def _(pair: jax.Array) -> None:
            first = jnp.maximum(start - pair * count, 0)
            steps = jnp.minimum(end - pair * count, count) - first

            def locate(step: jax.Array) -> Any:
                number, length, first_key = (sources[first + step, i] for i in range(3))
                return sequence_of(cache, table.at[number], length), first_key

            release = feed.start(steps, locate, once=False)
            piece = jnp.minimum(2 * pair + warpgroup, pieces - 1)
            is_own = piece == 2 * pair + warpgroup
            head, inner = lax.div(piece, per_head), lax.rem(piece, per_head)
            part = (inner >= key_pieces).astype(jnp.int32)
            columns = pl.ds((inner - part * key_pieces) * 64, 64)
            rows = load(weights.at[pl.ds(piece * 64, 64)], plgpu.Layout.WGMMA)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                latents, page = feed.acquire(step), out.at[first + step, head]

                @pl.when(is_own & (inner == 0))
                def _() -> None:
                    layout = tile_layout(ROTARY)
                    key = load(latents.at[:, pl.ds(rank, ROTARY)], layout)
                    plgpu.commit_smem()  # orders the load before the stage's refill
                    for column in range(plain_dim, dim, ROTARY):  # past the key, queries have 0
                        store(page.at[0, :, pl.ds(column, ROTARY)], key)

                result = product(rows, latents.at[:, pl.ds(0, rank)].transpose((1, 0)))
                release(step)

                @pl.when(is_own)
                def _() -> None:
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    store_transposed(staged, result.astype(out.dtype), swizzled=True)
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(staged, page.at[part, :, columns])

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    used = counts.sum(keepdims=True)
    workspace = launch(
        body,
        "expand_latents",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct((pages, heads, 2, KEYS, dim), kv_up.dtype),
        scratch_types=[
            LatentFeed.types(cache, kv_up.dtype, 2),
            operand((2, KEYS, 64), kv_up.dtype),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=2,
        thread_name="warpgroup",
    )(as_one_head(cache), kv_up.reshape(-1, rank), page_table, sources, used)
    table = (jnp.cumsum(counts) - counts)[:, None] + jnp.arange(pages, dtype=jnp.int32)
    return workspace, jnp.minimum(table, pages - 1)
