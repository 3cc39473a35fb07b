"""The cache write on Hopper, alone, after the rotation, or after the projection too."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from ..dispatch import needs_half_precision, needs_multiple
from ..linear.hopper import Share, Total, project
from ..linear.hopper_tiles import Tiles, head_tiles, widened_tiles
from ..mosaic import Ref, launch, load, multiprocessors, pad_rows, rows_layout, spread, store, whole
from ..quantized import Weight
from ..quantized.activations import is_widened, takes_fp8
from .reference import for_cache

# The epilogue takes tokens one by one; with more, a second launch is faster.
MAX_PROJECTED_TOKENS = 8

type Halves = list[jax.Array]
type Scales = list[jax.Array | None]  # of the keys and of the values


def lacks(cache: jax.Array, *inputs: jax.Array) -> str | None:
    return needs_half_precision(*inputs) or needs_multiple(64, head_dim=cache.shape[4])


def lacks_rotation(cache: jax.Array, cos: jax.Array) -> str | None:
    turned, dim = 2 * cos.shape[1], cache.shape[4]
    return None if turned == dim else f"only {turned} of a head's {dim} entries are rotated"


def _load_halves(heads: Ref) -> Halves:
    """The first and second half of each head. One thread holds both entries of a rotated pair."""
    rows, half = heads.shape[0], heads.shape[1] // 2
    return [load(heads.at[:, pl.ds(i * half, half)], rows_layout(rows, half)) for i in range(2)]


def _load_scales(kv_scales: Ref | None) -> Scales:
    return [None if kv_scales is None else kv_scales[part] for part in range(2)]


def _store_halves(
    heads: Ref, halves: Halves, dtype: DTypeLike, scale: jax.Array | None = None
) -> None:
    """Values bound for an FP8 cache are rounded to `dtype` first too, as on the XLA path."""
    for i, half in enumerate(halves):
        columns = pl.ds(i * half.shape[1], half.shape[1])
        store(heads.at[:, columns], for_cache(half.astype(dtype), heads.dtype, scale))


def _store_in_slot(
    cache: Ref,
    slot: jax.Array,
    heads: Any,
    parts: dict[int, Halves],
    dtype: DTypeLike,
    scales: Scales,
) -> None:
    """Store keys (part 0) or values (part 1) of some heads, if the slot is in the cache."""
    pages, page_size = cache.shape[0], cache.shape[3]

    @pl.when((slot >= 0) & (slot < pages * page_size))
    def _() -> None:
        page, offset = lax.div(slot, page_size), lax.rem(slot, page_size)
        for part, halves in parts.items():
            _store_halves(cache.at[page, heads, part, offset], halves, dtype, scales[part])


def _rotation(
    rows: int, cos: Ref, sin: Ref, gain: Ref | None, eps: float
) -> Callable[[Halves], Halves]:
    """Load what it takes to norm and rotate `rows` heads of one token."""
    half = cos.shape[0]
    layout = rows_layout(rows, half)
    gains = [] if gain is None else [gain.at[pl.ds(i * half, half)] for i in range(2)]
    vectors = [load(ref, layout.reduce(0)) for ref in (cos, sin, *gains)]

    def rotate(halves: Halves) -> Halves:
        a, b = (x.astype(jnp.float32) for x in halves)
        c, s, *gains = (spread(vector.astype(jnp.float32), a, 1, layout) for vector in vectors)
        if gains:
            scale = spread(
                lax.rsqrt((a * a + b * b).sum(axis=1) * (0.5 / half) + eps), a, 0, layout
            )
            a, b = a * scale * gains[0], b * scale * gains[1]
        return [a * c - b * s, b * c + a * s]

    return rotate


@functools.partial(jax.jit, static_argnames="interpret")
def write_kv(
    cache: jax.Array,
    k: jax.Array,
    v: jax.Array,
    slots: jax.Array,
    kv_scales: jax.Array | None = None,
    *,
    interpret: bool,
) -> jax.Array:
    def body(cache: Ref, k: Ref, v: Ref, slots: Ref, kv_scales: Ref | None) -> None:
        token = lax.axis_index("token")
        parts = {0: _load_halves(k.at[token]), 1: _load_halves(v.at[token])}
        _store_in_slot(cache, slots[token], slice(None), parts, k.dtype, _load_scales(kv_scales))

    cache_ref = jax.new_ref(whole(cache))
    launch(body, "write_kv", interpret=interpret, grid=(len(k),), grid_names=("token",))(
        cache_ref, k, v, slots, kv_scales
    )
    return jax.freeze(cache_ref)


@functools.partial(jax.jit, static_argnames=("eps", "interpret"))
def rotate_and_write_kv(
    cache: jax.Array,
    qkv: tuple[jax.Array, jax.Array, jax.Array],
    slots: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
    norms: tuple[jax.Array, jax.Array] | None,
    kv_scales: jax.Array | None = None,
    *,
    eps: float,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    def body(
        cache: Ref, q: Ref, k: Ref, v: Ref, slots: Ref, cos: Ref, sin: Ref, *rest: Ref
    ) -> None:
        *gains, kv_scales, q_out = rest
        q_gain, k_gain = gains or (None, None)
        token = lax.axis_index("token")
        slot, values = slots[token], _load_halves(v.at[token])
        queries, keys = (
            _rotation(x.shape[1], cos.at[token], sin.at[token], gain, eps)(
                _load_halves(x.at[token])
            )
            for x, gain in ((q, q_gain), (k, k_gain))
        )
        _store_halves(q_out.at[token], queries, q.dtype)
        _store_in_slot(
            cache, slot, slice(None), {0: keys, 1: values}, k.dtype, _load_scales(kv_scales)
        )

    cache_ref = jax.new_ref(whole(cache))
    q = launch(
        body,
        "rotate_and_write_kv",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(qkv[0].shape, qkv[0].dtype),
        grid=(len(slots),),
        grid_names=("token",),
    )(cache_ref, *qkv, slots, *rotation, *(norms or ()), kv_scales)
    return jax.freeze(cache_ref), q


@functools.partial(jax.jit, static_argnames=("eps", "interpret", "tiles"))
def project_and_write_kv(
    cache: jax.Array,
    x: jax.Array,
    weights: tuple[Weight, Weight, Weight],
    slots: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
    norms: tuple[jax.Array, jax.Array] | None,
    kv_scales: jax.Array | None = None,
    *,
    eps: float,
    interpret: bool,
    tiles: Tiles | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The few-token matmul with one head as its tile, so that its epilogue can do the rest."""
    dim, padded = cache.shape[4], pad_rows(x, 8)
    half, sizes = dim // 2, (len(padded), x.shape[1])
    if is_widened(weights[0]):
        t = widened_tiles(*sizes, sum(map(len, weights)), multiprocessors(interpret), dim)
    else:
        t = head_tiles(*sizes, dim, takes_fp8(weights[0]))

    def epilogue(
        share: Share, cache: Ref, slots: Ref, cos: Ref, sin: Ref, *rest: Ref
    ) -> Callable[[Total], None]:
        *gains, kv_scales, q_out = rest
        (is_q, is_k, is_v), head = share.matrix, pl.ds(share.tile, 1)
        scales = _load_scales(kv_scales)

        def prepare(i: int) -> Callable[[Total], None]:
            token = share.first_token + i
            slot = slots[token]
            rotate_q, rotate_k = (
                _rotation(1, cos.at[token], sin.at[token], gain, eps)
                for gain in gains or (None, None)
            )

            def finish(total: Total) -> None:
                halves = [
                    total((pl.ds(i, 1), pl.ds(j * half, half)), rows_layout(1, half)).astype(
                        x.dtype
                    )
                    for j in range(2)
                ]
                to_q = functools.partial(_store_halves, dtype=x.dtype)
                to_cache = functools.partial(
                    _store_in_slot, cache, slot, head, dtype=x.dtype, scales=scales
                )
                pl.when(is_q)(lambda: to_q(q_out.at[token, head], rotate_q(halves)))
                pl.when(is_k)(lambda: to_cache({0: rotate_k(halves)}))
                pl.when(is_v)(lambda: to_cache({1: halves}))

            return finish

        each_token = [prepare(i) for i in range(share.tokens)]

        def finish(total: Total) -> None:
            for finish_token in each_token:
                finish_token(total)

        return finish

    cache_ref = jax.new_ref(whole(cache))
    operands = [cache_ref, pad_rows(slots, 8, -1), *(pad_rows(part, 8) for part in rotation)]
    [q] = project(
        "project_and_write_kv",
        padded,
        weights,
        tiles or t,
        epilogue,
        [*operands, *(norms or ()), kv_scales],
        [jax.ShapeDtypeStruct((len(padded), len(weights[0]) // dim, dim), x.dtype)],
        interpret,
    )
    return jax.freeze(cache_ref), q[: len(x)]
