"""`route` on Hopper: one launch for few tokens; for many, cuBLAS and then the selection."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ..linear.hopper import Share, Total, project
from ..linear.hopper_tiles import choose_tiles
from ..mosaic import Ref, iota, launch, load, pad_rows, put, round_up, store, warp_layout

MAX_EXPERTS = 256  # the most rows of one bulk copy
FUSED_TOKENS = 256  # every 8 tokens read all of the router's weights again
_TAKEN = -(2**31)


def _in_order(bits: jax.Array) -> jax.Array:
    """A float's bits as an integer that compares as the float does, and back."""
    return jnp.where(bits < 0, _TAKEN - bits, bits)


def _choose(logits: jax.Array, weights_out: Ref, ids_out: Ref, normalize: bool) -> None:
    """Write one token's top k. Mosaic has no argmax, so a maximum is followed by a search."""
    (experts,), (k,) = logits.shape, ids_out.shape
    index = iota(logits.shape, 0, warp_layout(experts))
    choice = iota((k,), 0, warp_layout(k))
    lowest = jnp.finfo(jnp.float32).min  # stands in for NaN and -inf
    # A warp finds the largest integer in one instruction, and the largest float in five rounds.
    left = _in_order(lax.bitcast_convert_type(jnp.where(logits > lowest, logits, lowest), "int32"))
    ids, chosen = choice, choice.astype(jnp.float32)
    total = jnp.float32(0)
    for j in range(k):
        key = left.max()
        expert = jnp.where(left == key, index, experts).min()
        left = put(left, index == expert, _TAKEN)
        best = lax.bitcast_convert_type(_in_order(key), jnp.float32)
        ids, chosen = put(ids, choice == j, expert), put(chosen, choice == j, best)
        if j == 0:
            top = jnp.where(best == lowest, jnp.nan, best)
        total += jnp.exp(best - top)
    if not normalize:
        total = jnp.exp(logits - top).sum()
    store(weights_out, jnp.exp(chosen - top) / total)
    store(ids_out, ids)


def choose_for_token(
    products: jax.Array, bias: jax.Array | None, token: jax.Array, outs: Ref, normalize: bool
) -> None:
    """Write one token's row of each of the `output_types`."""
    weights, ids, logits_out = (out.at[token] for out in outs)
    logits = products if bias is None else products + bias
    store(logits_out, logits)
    _choose(logits, weights, ids, normalize)


def output_types(tokens: int, k: int, experts: int) -> list[jax.ShapeDtypeStruct]:
    """Of the weights, the ids and the logits."""
    kinds = (k, jnp.float32), (k, jnp.int32), (experts, jnp.float32)
    return [jax.ShapeDtypeStruct((tokens, width), dtype) for width, dtype in kinds]


def _route_few(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    upcoming: jax.Array | None,
    k: int,
    normalize: bool,
    interpret: bool,
) -> list[jax.Array]:
    experts = len(w)
    tiles = choose_tiles(8, x.shape[1], rows=round_up(experts, 64), slice_size=64 * 128)

    def epilogue(share: Share, *refs: Ref) -> Callable[[Total], None]:
        offsets = None if bias is None else load(refs[0], warp_layout(experts))

        def finish(total: Total) -> None:
            @pl.loop(0, share.tokens)
            def _(i: jax.Array) -> None:
                products = total((i, pl.ds(0, experts)), warp_layout(experts))
                choose_for_token(products, offsets, share.first_token + i, refs[-3:], normalize)

        return finish

    out_type = output_types(len(x), k, experts)
    operands = [] if bias is None else [bias]
    return project("route", x, [w], tiles, epilogue, operands, out_type, interpret, upcoming)


def _choose_each(logits: jax.Array, k: int, normalize: bool, interpret: bool) -> list[jax.Array]:
    tokens, experts = logits.shape

    def body(logits: Ref, weights: Ref, ids: Ref) -> None:
        token = lax.axis_index("token")
        row = load(logits.at[token], warp_layout(experts))
        _choose(row, weights.at[token], ids.at[token], normalize)

    return launch(
        body,
        "choose_experts",
        interpret=interpret,
        out_type=output_types(tokens, k, experts)[:2],
        grid=(tokens,),
        grid_names=("token",),
    )(logits)


@functools.partial(jax.jit, static_argnames=("k", "normalize", "interpret"))
def route(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    upcoming: jax.Array | None,
    *,
    k: int,
    normalize: bool,
    interpret: bool,
) -> tuple[jax.Array, ...]:
    if len(x) <= FUSED_TOKENS and len(w) % 8 == 0:
        outs = _route_few(pad_rows(x, 8), w, bias, upcoming, k, normalize, interpret)
        return tuple(out[: len(x)] for out in outs)
    logits = jnp.einsum("th,eh->te", x, w, preferred_element_type=jnp.float32)
    if bias is not None:
        logits += bias
    return (*_choose_each(logits, k, normalize, interpret), logits)
