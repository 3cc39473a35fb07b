"""Copying tokens to their experts' rows, on Hopper.

Expert `e` starts at row `(choices of lower experts) // 8 * 8 + e * (gap + 8)`. That is a multiple
of 8, leaves `gap` free rows after each expert, and takes only a count to compute, not a sort.
A shared expert is one more group, which has all the tokens in their order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ..mosaic import (
    WARPGROUP,
    Ref,
    block_layout,
    iota,
    launch,
    load,
    pad_rows,
    put,
    round_up,
    store,
    warp_layout,
)
from ..prefetch import BY_SCATTER, prefetch
from ..quantized.hopper_fp8 import Rounded, round_row

# Up to here each block counts through all choices itself; that work grows with their square.
MAX_COUNTED_CHOICES = 4096
RANK_CHUNK = 128


def _first_row(expert: jax.Array, lower: jax.Array, gap: int) -> jax.Array:
    return (lower & -8) + expert * (gap + 8)


def rows_needed(choices: int, experts: int, gap: int) -> int:
    """By the routed experts. A shared one's rows start there."""
    return round_up(choices, 8) + experts * (gap + 8)


def _rows_type(x: jax.Array, size: int, to_fp8: bool) -> Any:
    shape = size, x.shape[1]
    return Rounded.types(*shape) if to_fp8 else jax.ShapeDtypeStruct(shape, x.dtype)


def _copy_row(row: jax.Array, rows: Ref, places: list[jax.Array]) -> None:
    pairs = list(zip(rows, round_row(row))) if isinstance(rows, Rounded) else [(rows, row)]

    def copy(place: jax.Array) -> None:
        for ref, value in pairs:
            store(ref.at[place], value)

    for place in places:
        pl.when(place >= 0)(functools.partial(copy, place))


def _count_and_scatter(
    x: jax.Array,
    ids: jax.Array,
    num_tokens: jax.Array,
    rows: Any,
    experts: int,
    gap: int,
    interpret: bool,
    upcoming: jax.Array | None,
    shared_row: int | None,
) -> list[jax.Array]:
    """A block for each token, which finds its places, and one for each entry of the table."""
    (tokens, k), groups = ids.shape, round_up(experts + (shared_row is not None), WARPGROUP)
    # Threads can only share choices out evenly. One that held thousands would not compile.
    is_short = ids.size <= WARPGROUP
    flat = pad_rows(ids.reshape(-1), 32 if is_short else WARPGROUP, -1)
    layout = (warp_layout if is_short else block_layout)(len(flat))

    def body(x: Ref, ids: Ref, num_tokens: Ref, upcoming: Ref | None, *outs: Ref) -> None:
        (rows, places_out, table), block = outs, lax.axis_index("block")
        prefetch(upcoming, BY_SCATTER, block, tokens + groups)
        token, live = jnp.minimum(block, tokens - 1), num_tokens[0]
        row = load(x.at[token], block_layout(x.shape[1]))
        own = [ids[token * k + j] for j in range(k)]
        index, choices = iota(ids.shape, 0, layout), load(ids, layout)
        choices = jnp.where((index < live * k) & (choices >= 0), choices, experts)

        def count(expert: jax.Array, end: jax.Array | int) -> tuple[jax.Array, jax.Array]:
            """The expert's first row, and how many of the first `end` choices are its own."""
            same = ((choices == expert) & (index < end)).astype(jnp.int32)
            both = put(same, choices < expert, 1 << 16).sum()
            return _first_row(expert, both >> 16, gap), both & 0xFFFF

        @pl.when(block < tokens)
        def _() -> None:
            places: list[jax.Array] = []
            vector = choice = iota((k,), 0, warp_layout(k))
            for j, expert in enumerate(own):
                first, rank = count(expert, token * k + j)
                valid = (token < live) & (expert >= 0) & (expert < experts)
                places.append(jnp.where(valid, first + rank, -1))
                vector = put(vector, choice == j, places[-1])
            store(places_out.at[token], vector)
            _copy_row(row, rows, places + ([] if shared_row is None else [shared_row + token]))

        @pl.when(block >= tokens)
        def _() -> None:
            expert = block - tokens
            first, size = count(expert, ids.shape[0])
            size = jnp.where(expert < experts, size, 0)
            if shared_row is not None:
                first = jnp.where(expert == experts, shared_row, first)
                size = jnp.where(expert == experts, jnp.clip(live, 0, tokens), size)
            table[0, expert], table[1, expert] = first, size

    indices = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in (ids.shape, (2, groups))]
    return launch(
        body,
        "experts_scatter",
        interpret=interpret,
        out_type=[rows, *indices],
        grid=(tokens + groups,),
        grid_names=("block",),
    )(x, flat, num_tokens, upcoming)


def _plan(
    ids: jax.Array, num_tokens: jax.Array, experts: int, gap: int, shared_row: int | None
) -> list[jax.Array]:
    """The places and the table for many choices, in XLA: ranks within chunks, then across them."""
    valid = (jnp.arange(len(ids))[:, None] < num_tokens) & (ids >= 0) & (ids < experts)
    chunks = pad_rows(jnp.where(valid, ids, -1).reshape(-1), RANK_CHUNK, -1).reshape(-1, RANK_CHUNK)
    chosen = chunks[:, :, None] == jnp.arange(experts)
    counts = chosen.sum(axis=1)
    sizes = counts.sum(axis=0)
    starts = _first_row(jnp.arange(experts), jnp.cumsum(sizes) - sizes, gap)
    bases = starts + jnp.cumsum(counts, axis=0) - counts
    earlier = jnp.tri(RANK_CHUNK, k=-1, dtype=bool) & (chunks[:, :, None] == chunks[:, None, :])
    places = earlier.sum(axis=2) + jnp.take_along_axis(bases, jnp.maximum(chunks, 0), axis=1)
    places = jnp.where(valid, places.reshape(-1)[: ids.size].reshape(ids.shape), -1)
    if shared_row is not None:
        starts = jnp.append(starts, shared_row)
        sizes = jnp.append(sizes, jnp.clip(num_tokens, 0, len(ids)))
    table = jnp.stack([pad_rows(part, WARPGROUP) for part in (starts, sizes)])
    return [places.astype(jnp.int32), table.astype(jnp.int32)]


def scatter(
    x: jax.Array,
    ids: jax.Array,
    num_tokens: jax.Array,
    experts: int,
    gap: int,
    interpret: bool,
    to_fp8: bool = False,
    upcoming: jax.Array | None = None,
    shared: bool = False,
) -> list[Any]:
    """Return the experts' rows, each choice's row [T, k] or -1, and the table of groups.

    With `to_fp8` the rows are `Rounded`. `upcoming` is for `prefetch`.
    """
    size = rows_needed(ids.size, experts, gap)
    shared_row, size = (size, size + rows_needed(len(x), 1, gap)) if shared else (None, size)
    if ids.size <= MAX_COUNTED_CHOICES:
        rows = _rows_type(x, size, to_fp8)
        options = experts, gap, interpret, upcoming, shared_row
        return _count_and_scatter(x, ids, num_tokens, rows, *options)
    places, table = _plan(ids, num_tokens, experts, gap, shared_row)
    return [copy_to_rows(x, places, size, interpret, to_fp8, shared_row), places, table]


def copy_to_rows(
    x: jax.Array,
    places: jax.Array,
    size: int,
    interpret: bool,
    to_fp8: bool = False,
    shared_row: int | None = None,
) -> Any:
    """`size` rows, with each token at its `places` [T, k]. The other rows are undefined."""
    tokens, k = places.shape

    def body(x: Ref, places: Ref, rows: Ref) -> None:
        token = lax.axis_index("token")
        row = load(x.at[token], block_layout(x.shape[1]))
        shared = [] if shared_row is None else [shared_row + token]
        _copy_row(row, rows, [places[token, j] for j in range(k)] + shared)

    return launch(
        body,
        "experts_scatter",
        interpret=interpret,
        out_type=[_rows_type(x, size, to_fp8)],
        grid=(tokens,),
        grid_names=("token",),
    )(x, places)[0]
