"""The cache write on Hopper, alone or after the rotation: a block a token."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ..dispatch import needs_half_precision, needs_multiple
from ..mosaic import Ref, await_previous, launch, load, rows_layout, spread, start_next

type Halves = list[jax.Array]


def lacks(k: jax.Array) -> str | None:
    return needs_half_precision(k) or needs_multiple(64, head_dim=k.shape[2])


def _load_halves(heads: Ref) -> Halves:
    """The first and second half of each head. One thread holds both entries of a rotated pair."""
    rows, half = heads.shape[0], heads.shape[1] // 2
    return [load(heads.at[:, pl.ds(i * half, half)], rows_layout(rows, half)) for i in range(2)]


def _store_halves(heads: Ref, halves: Halves) -> None:
    for i, half in enumerate(halves):
        heads[:, pl.ds(i * half.shape[1], half.shape[1])] = half.astype(heads.dtype)


def _store_in_slot(cache: Ref, slot: jax.Array, k: Halves, v: Halves) -> None:
    pages, _, _, page_size, _ = cache.shape

    @pl.when((slot >= 0) & (slot < pages * page_size))
    def _() -> None:
        page, offset = lax.div(slot, page_size), lax.rem(slot, page_size)
        _store_halves(cache.at[page, :, 0, offset], k)
        _store_halves(cache.at[page, :, 1, offset], v)


def _rotate(heads: Ref, cos: Ref, sin: Ref, gain: Ref | None, eps: float) -> Halves:
    a, b = (half.astype(jnp.float32) for half in _load_halves(heads))
    half, layout = a.shape[1], rows_layout(*a.shape)

    def per_column(ref: Ref) -> jax.Array:
        return spread(load(ref, layout.reduce(0)).astype(jnp.float32), a, 1, layout)

    c, s = per_column(cos), per_column(sin)
    if gain is not None:
        scale = spread(lax.rsqrt((a * a + b * b).sum(axis=1) * (0.5 / half) + eps), a, 0, layout)
        a *= scale * per_column(gain.at[pl.ds(0, half)])
        b *= scale * per_column(gain.at[pl.ds(half, half)])
    return [a * c - b * s, b * c + a * s]


@functools.partial(jax.jit, static_argnames="interpret")
def write_kv(
    cache: jax.Array, k: jax.Array, v: jax.Array, slots: jax.Array, *, interpret: bool
) -> jax.Array:
    def body(cache: Ref, k: Ref, v: Ref, slots: Ref) -> None:
        token = lax.axis_index("token")
        start_next(interpret)
        await_previous(interpret)
        _store_in_slot(cache, slots[token], _load_halves(k.at[token]), _load_halves(v.at[token]))

    cache_ref = jax.new_ref(cache)
    launch(body, "write_kv", interpret=interpret, grid=(len(k),), grid_names=("token",))(
        cache_ref, k, v, slots
    )
    return jax.freeze(cache_ref)


@functools.partial(jax.jit, static_argnames=("eps", "interpret"))
def rotate_and_write_kv(
    cache: jax.Array,
    qkv: tuple[jax.Array, jax.Array, jax.Array],
    slots: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
    norms: tuple[jax.Array, jax.Array] | None,
    *,
    eps: float,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    def body(cache: Ref, q: Ref, k: Ref, v: Ref, slots: Ref, cos: Ref, sin: Ref, *rest: Ref) -> None:
        *gains, q_out = rest
        q_gain, k_gain = gains or (None, None)
        token = lax.axis_index("token")
        start_next(interpret)
        await_previous(interpret)
        slot, values = slots[token], _load_halves(v.at[token])
        queries = _rotate(q.at[token], cos.at[token], sin.at[token], q_gain, eps)
        keys = _rotate(k.at[token], cos.at[token], sin.at[token], k_gain, eps)
        _store_halves(q_out.at[token], queries)
        _store_in_slot(cache, slot, keys, values)

    cache_ref = jax.new_ref(cache)
    q = launch(
        body,
        "rotate_and_write_kv",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(qkv[0].shape, qkv[0].dtype),
        grid=(len(slots),),
        grid_names=("token",),
    )(cache_ref, *qkv, slots, *rotation, *(norms or ()))
    return jax.freeze(cache_ref), q
