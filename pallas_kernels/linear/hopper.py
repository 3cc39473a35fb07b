"""Matmuls for few tokens on Hopper, where the time goes into reading the weights.

The weights take the tensor cores' 64-row side and the tokens their 8-wide side. A cluster makes one
tile of outputs, each of its blocks from a slice of the input width, so that every multiprocessor
reads. The blocks then share out the tokens, and each finishes its own.

Quantized weights have kernels for many tokens too: cuBLAS would need another pass for the scales.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..grouped_matmul.hopper import Groups, multiply_groups
from ..grouped_matmul.hopper_tiles import dense_tiles
from ..mosaic import (
    WARPGROUP,
    Exchange,
    Ref,
    block_layout,
    iota,
    launch,
    multiprocessors,
    operand,
    pad_rows,
    rows_layout,
    store,
    store_transposed,
)
from ..prefetch import BY_ROUTER, prefetch
from ..quantized import Weight
from ..quantized.activations import is_fp8, is_widened, takes_fp8
from ..quantized.hopper_four_bits import Unpacker
from ..quantized.hopper_fp8 import Rounded, flat_scales, round_rows
from ..quantized.weight import is_four_bits
from ..streaming import copy_in
from . import hopper_four_bits, hopper_fp8
from .hopper_tiles import (
    FEW_TOKENS,
    MAX_ROUNDED_COLUMNS,
    MAX_ROUNDED_TOKENS,
    MAX_SPLIT_FP8_TOKENS,
    MAX_SPLIT_UNPACKED_TOKENS,
    Tiles,
    even_tiles,
    few_token_tiles,
    own_steps,
    unpacked_tiles,
    widened_tiles,
)


class Share(NamedTuple):
    """The outputs that one block finishes."""

    matrix: list[jax.Array]  # for each weight matrix, whether the tile lies in it
    tile: jax.Array  # within that matrix
    first_token: jax.Array
    tokens: int


# total(index, layout) loads a part of the block's finished products, which are [tokens, rows].
type Total = Callable[[Any, Any], jax.Array]


def _scratch(x: Any, t: Tiles) -> list[Any]:
    return [
        operand((t.stages, t.rows, t.depth), x.dtype),
        operand((t.stages, t.tokens, t.depth), x.dtype),
        plgpu.Barrier(num_arrivals=2, num_barriers=t.stages),
    ]


def _multiply(
    ws: Sequence[Ref], x: Ref, share: Share, t: Tiles, *scratch: Ref, once: bool
) -> jax.Array:
    """This block's slice of the product, [rows, tokens]."""
    w_smem, x_smem, ready = scratch
    first_step, steps, refills = own_steps(x.shape[1], t)

    def fetch(step: jax.Array) -> None:
        stage, columns = lax.rem(step, t.stages), pl.ds((first_step + step) * t.depth, t.depth)

        def fetch_weights(w: Ref) -> None:
            rows = min(t.rows, w.shape[0])
            source = w.at[pl.ds(share.tile * rows, rows), columns]
            copy_in(source, w_smem.at[stage, pl.ds(0, rows)], ready.at[stage], once=once)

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
            if refills:
                pl.when(step + t.stages < steps)(lambda: fetch(step + t.stages))

        return acc[...]

    pl.loop(0, t.stages)(fetch)
    return pl.run_scoped(accumulate, plgpu.ACC((t.rows, t.tokens), jnp.float32))


def project(
    name: str,
    x: jax.Array | Rounded,
    weights: Sequence[Weight],
    t: Tiles,
    epilogue: Callable[..., Callable[[Total], None]],
    operands: Sequence[Any],
    out_type: Sequence[jax.ShapeDtypeStruct],
    interpret: bool,
    upcoming: jax.Array | None = None,
) -> list[jax.Array]:
    """Multiply `x` by each of `weights` [out, in], and hand the products to an epilogue.

    `epilogue(share, *operands, *outputs)` runs first, so that what it loads arrives while the
    weights do. The function that it returns is called with the products. The weights must be
    of one `kind_of`. FP8 takes `Rounded` rows or 16-bit ones. The router passes what is
    `upcoming`, to be prefetched once its own weights have arrived.
    """
    bounds = [0, *itertools.accumulate(-(-len(w) // t.rows) for w in weights)]
    token_tiles, own_tokens = x.shape[0] // t.tokens, t.tokens // t.splits
    fp8, once = is_fp8(weights[0]), token_tiles == 1 and not interpret
    unpacker = None
    if is_four_bits(weights[0]) and not isinstance(x, Rounded):
        unpacker = Unpacker(weights[0], t.depth, x.dtype, interpret)

    def body(upcoming: Ref | None, x: Ref, *refs: Ref) -> None:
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

        finish = epilogue(share, *others)
        tokens, scratch = pl.ds(token_tile * t.tokens, t.tokens), (w_smem, x_smem, ready)
        if unpacker:
            own = unpacker, ws, x.at[tokens], matrix, within
            product = hopper_four_bits.multiply(*own, t, *scratch, once=once)
        elif fp8:
            product = hopper_fp8.multiply(ws, x, tokens, matrix, within, t, *scratch, once=once)
        else:
            product = _multiply(ws, x.at[tokens], share, t, *scratch, once=once)
        store_transposed(partials.mine, product)
        block = cluster * t.splits + lax.axis_index("split")
        prefetch(upcoming, BY_ROUTER, block, clusters * t.splits)
        partials.sync()
        finish(functools.partial(partials.total, rows=pl.ds(first, own_tokens)))
        partials.sync()

    clusters = bounds[-1] * token_tiles
    extra, exchange = Exchange.types((t.tokens, t.rows), clusters, t.splits, interpret)
    if unpacker:
        scratch = hopper_four_bits.scratch(unpacker, t)
    else:
        scratch = hopper_fp8.scratch(x, weights[0], t) if fp8 else _scratch(x, t)
    return launch(
        body,
        name,
        interpret=interpret,
        out_type=[*out_type, *extra],
        scratch_types=[*exchange, *scratch],
        grid=(bounds[-1], token_tiles),
        grid_names=("tile", "token_tile"),
        cluster=(t.splits,),
        cluster_names=("split",),
    )(upcoming, x, *map(flat_scales, weights), *operands)[: len(out_type)]


def _as_one_group(
    x: jax.Array | Rounded, w: Any, dtype: Any, tiles: Any, interpret: bool
) -> jax.Array:
    """Many rows by a quantized weight, in the grouped matmul. TMA drops the last spare rows."""
    tokens, depth = x.shape

    def read() -> list[jax.Array]:
        group = iota((WARPGROUP,), 0, block_layout(WARPGROUP))
        return [group * 0, (group == 0).astype(jnp.int32) * tokens]

    blocks = multiprocessors(interpret)
    tiles = tiles or dense_tiles(tokens, len(w), depth, w.format, blocks, is_widened(w))
    name = f"linear_{w.format.removesuffix('_block')}"
    return multiply_groups(
        x, w[None], Groups(WARPGROUP, (), read), tiles,
        name=name, spaced=True, dtype=dtype, interpret=interpret,
    )  # fmt: skip


@functools.partial(jax.jit, static_argnames=("dtype", "interpret", "tiles"))
def linear(
    x: jax.Array,
    weights: tuple[Weight, ...],
    *,
    dtype: DTypeLike | None = None,
    interpret: bool,
    tiles: Any = None,
) -> tuple[jax.Array, ...]:
    dtype = dtype or x.dtype
    fp8, depth, widths = takes_fp8(weights[0]), x.shape[1], [len(w) for w in weights]
    rows: Any = pad_rows(x, 64 if len(x) > FEW_TOKENS else 8)
    tokens = len(rows)
    sizes = tokens, depth, widths, multiprocessors(interpret)
    is_many = is_fp8(weights[0]) and tokens > MAX_SPLIT_FP8_TOKENS
    if is_four_bits(weights[0]):
        t = tiles or unpacked_tiles(*sizes, weights[0].format)
        # The grouped matmul stores only 16 bits.
        is_many = tokens > MAX_SPLIT_UNPACKED_TOKENS and jnp.dtype(dtype).itemsize == 2
    elif is_widened(weights[0]):
        t = tiles or widened_tiles(tokens, depth, sum(widths), multiprocessors(interpret))
    elif fp8 or tokens > FEW_TOKENS:
        t = tiles or even_tiles(*sizes, itemsize=1 if fp8 else 2)
    else:
        t = tiles or few_token_tiles(*sizes)
    if fp8 and (tokens > MAX_ROUNDED_TOKENS or depth // t.splits > MAX_ROUNDED_COLUMNS):
        rows = round_rows(rows, interpret)
    if is_many:
        outs = [_as_one_group(rows, w, dtype, tiles, interpret) for w in weights]
        return tuple(out[: len(x)] for out in outs)

    def epilogue(share: Share, *outs: Ref) -> Callable[[Total], None]:
        def finish(total: Total) -> None:
            result = total(..., rows_layout(share.tokens, t.rows)).astype(dtype)

            index = pl.ds(share.first_token, share.tokens), pl.ds(share.tile * t.rows, t.rows)
            for out, own in zip(outs, share.matrix, strict=True):
                pl.when(own)(functools.partial(store, out.at[index], result))

        return finish

    out_type = [jax.ShapeDtypeStruct((tokens, width), dtype) for width in widths]
    outs = project("linear", rows, weights, t, epilogue, (), out_type, interpret)
    return tuple(out[: len(x)] for out in outs)
