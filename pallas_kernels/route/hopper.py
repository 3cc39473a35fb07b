"""`route` on Hopper: one launch for few tokens; for many, cuBLAS and then the selection."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..linear import hopper as linear
from ..mosaic import (
    Exchange,
    Ref,
    await_previous,
    iota,
    launch,
    load,
    pad_rows,
    round_up,
    start_next,
    warp_layout,
)

MAX_EXPERTS = 256  # the most rows of one bulk copy
FUSED_TOKENS = 256  # every 8 tokens read all of the router's weights again


def _choose(logits: jax.Array, weights_out: Ref, ids_out: Ref, normalize: bool) -> None:
    """Write one token's top k. Mosaic has no argmax, so a maximum is followed by a search."""
    (experts,), (k,) = logits.shape, ids_out.shape
    index = iota(logits.shape, 0, warp_layout(experts))
    choice = iota((k,), 0, warp_layout(k))
    # NaN and -inf become the lowest number, which leaves -inf to mark the experts taken.
    lowest = jnp.finfo(jnp.float32).min
    left = jnp.where(logits > lowest, logits, lowest)
    ids, chosen = jnp.zeros_like(choice), jnp.zeros_like(choice, jnp.float32)
    for j in range(k):
        best = left.max()
        expert = jnp.where(left == best, index, experts).min()
        left = jnp.where(index == expert, -jnp.inf, left)
        ids, chosen = jnp.where(choice == j, expert, ids), jnp.where(choice == j, best, chosen)
        if j == 0:
            top = best
    weights = jnp.exp(chosen - top)
    total = weights.sum() if normalize else jnp.exp(logits - top).sum()
    weights_out[...] = weights / total
    ids_out[...] = ids


def _outputs(tokens: int, k: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((tokens, k), dtype) for dtype in (jnp.float32, jnp.int32)]


def _route_few(x: jax.Array, w: jax.Array, k: int, normalize: bool, interpret: bool) -> list[jax.Array]:
    """A cluster splits the matmul for 8 tokens by input width, then shares out the tokens."""
    experts = len(w)
    t = linear.choose_tiles(8, x.shape[1], rows=round_up(experts, 64), slice_depth=128)
    share = t.tokens // t.splits

    def body(x: Ref, w: Ref, weights: Ref, ids: Ref, logits_out: Ref, *rest: Ref) -> None:
        buffer, barrier, *scratch = rest
        tile = lax.axis_index("tile")
        partials = Exchange.open(buffer, barrier, tile, t.splits, interpret)
        start_next(interpret)

        def fetch_weights(columns: Ref, to: Ref, ready: Ref) -> None:
            plgpu.copy_gmem_to_smem(w.at[:, columns], to.at[pl.ds(0, experts)], ready)

        # Nothing says that `w` is final yet. L2 is coherent, so bringing it that far is safe.
        if not interpret:
            for step in range(x.shape[1] // t.splits // t.depth):
                first = lax.axis_index("split") * (x.shape[1] // t.splits) + step * t.depth
                plgpu.async_prefetch(w.at[:, pl.ds(first, t.depth)])
        linear.multiply_slice(
            fetch_weights, x.at[pl.ds(tile * t.tokens, t.tokens)], tuple(scratch),
            partials.mine, t, frozen_weights=False, interpret=interpret,
        )  # fmt: skip
        partials.sync()

        @pl.loop(0, share)
        def _(i: jax.Array) -> None:
            row = lax.axis_index("split") * share + i
            parts = [partials.of(block).at[row, pl.ds(0, experts)] for block in range(t.splits)]
            logits = functools.reduce(jnp.add, [load(p, warp_layout(experts)) for p in parts])
            token = tile * t.tokens + row
            logits_out[token] = logits
            _choose(logits, weights.at[token], ids.at[token], normalize)

        partials.sync()

    clusters = len(x) // t.tokens
    extra, exchange = Exchange.types((t.tokens, t.rows), clusters, t.splits, interpret)
    logits = jax.ShapeDtypeStruct((len(x), experts), jnp.float32)
    return launch(
        body,
        "route",
        interpret=interpret,
        out_type=[*_outputs(len(x), k), logits, *extra],
        scratch_types=[*exchange, *t.scratch(x.dtype)],
        grid=(clusters,),
        grid_names=("tile",),
        cluster=(t.splits,),
        cluster_names=("split",),
    )(x, w)[:3]


def _choose_each(logits: jax.Array, k: int, normalize: bool, interpret: bool) -> list[jax.Array]:
    tokens, experts = logits.shape

    def body(logits: Ref, weights: Ref, ids: Ref) -> None:
        token = lax.axis_index("token")
        start_next(interpret)
        await_previous(interpret)
        row = load(logits.at[token], warp_layout(experts))
        _choose(row, weights.at[token], ids.at[token], normalize)

    return launch(
        body,
        "choose_experts",
        interpret=interpret,
        out_type=_outputs(tokens, k),
        grid=(tokens,),
        grid_names=("token",),
    )(logits)


@functools.partial(jax.jit, static_argnames=("k", "normalize", "interpret"))
def route(
    x: jax.Array, w: jax.Array, *, k: int, normalize: bool, interpret: bool
) -> tuple[jax.Array, ...]:
    if len(x) <= FUSED_TOKENS and len(w) % 8 == 0:
        return tuple(out[: len(x)] for out in _route_few(pad_rows(x, 8), w, k, normalize, interpret))
    logits = jnp.einsum("th,eh->te", x, w, preferred_element_type=jnp.float32)
    return (*_choose_each(logits, k, normalize, interpret), logits)
