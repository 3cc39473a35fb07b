"""The delta rule in chunks on Hopper, with the maths of the XLA path.

A block takes one head of some sequences, and goes through the tiles of 64 flat tokens that each
one touches. Other sequences' tokens become zeros, which change no state. One warpgroup convolves
the next tile while another multiplies. That one keeps the state in its registers, in two halves,
as the left operand: so what it reads and writes comes out with the tokens as columns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import (
    PER_COLUMN,
    PER_ROW,
    Ref,
    block_layout,
    ceil_div,
    drain,
    iota,
    launch,
    load,
    multiprocessors,
    operand,
    spread,
    store,
    store_transposed,
    tile_layout,
)
from .hopper_head import DIM, PARTS, VECTOR, Head, wide
from .reference import UNIT_EPS

TILE = 64
MAX_PAST = 8  # rows that are kept of the tile before
_STAGES = 2
_ROWS, _SQUARE = tile_layout(DIM), (TILE, TILE)
_STRENGTH, _TOTAL = range(2)  # of `gates`; the total is the log decay since the tile began


class _Shared(NamedTuple):
    inputs: Ref  # [3, MAX_PAST + TILE, DIM], as projected
    taps: Ref
    qkv: list[Ref]  # [stages, TILE, DIM] each, as they meet the state
    gates: Ref  # [stages, 2, TILE]
    lower: Ref  # A
    inverse: Ref  # of I + A, so far
    solver: Ref  # that inverse, times the strengths
    scores: Ref
    reads: Ref  # [TILE, DIM], with longer rows so that they start in different banks
    fetched: Ref
    ready: Ref
    free: Ref


class _Span(NamedTuple):
    """A sequence, and how many tiles the block took before it."""

    first: jax.Array
    end: jax.Array
    source: jax.Array
    target: jax.Array
    done: jax.Array

    @property
    def tiles(self) -> jax.Array:
        return ceil_div(self.end - self.start(0), TILE)

    def start(self, tile: Any) -> jax.Array:
        return (lax.div(self.first, TILE) + tile) * TILE

    def stage(self, tile: jax.Array) -> jax.Array:
        return lax.rem(self.done + tile, _STAGES)

    def keep(self, tile: jax.Array, values: jax.Array, layout: Any) -> jax.Array:
        """Zeros in the rows of other sequences, which may hold NaN."""
        token = iota(values.shape, 0, layout) + self.start(tile)
        return jnp.where((self.first <= token) & (token < self.end), values, 0.0)


def chunks(
    operands: tuple, out: jax.Array, *, shortest: int, eps: float, interpret: bool
) -> jax.Array:
    """`out`, with the result for the sequences of at least `shortest` tokens."""
    _, weights, (offsets, sources, _), _, states = operands
    heads, dtype = states.shape[1], out.dtype
    lanes = min(max(multiprocessors(interpret) // heads, 1), len(sources))
    # The same in every layer of a model, so XLA does it once. The longest start first.
    counts = jnp.diff(jnp.minimum(offsets, len(out)))
    order = jnp.append(jnp.argsort(-counts), (counts >= shortest).sum())

    def body(order: Ref, *refs: Any) -> None:
        head, shared, warpgroup = Head(*refs[:-1]), refs[-1], lax.axis_index("warpgroup")

        def for_each_span(action: Callable[[_Span], None]) -> jax.Array:
            def one(i: jax.Array, done: jax.Array) -> jax.Array:
                first, end, source, target = head.sequence(order[lane + i * lanes])
                action(span := _Span(first, end, source, target, done))
                return done + span.tiles

            lane = lax.axis_index("lane")
            return lax.fori_loop(0, ceil_div(order[len(sources)] - lane, lanes), one, jnp.int32(0))

        @pl.when(warpgroup == 0)
        def _produce() -> None:
            drain(for_each_span(lambda span: _convolve(head, shared, span)), _STAGES, shared.free)

        @pl.when(warpgroup == 1)
        def _consume() -> None:
            for_each_span(lambda span: _advance(head, shared, span, eps))

    shared = _Shared(
        inputs=plgpu.SMEM((3, MAX_PAST + TILE, DIM), dtype),
        taps=plgpu.SMEM((3, weights.k_conv.shape[1], DIM), jnp.float32),
        qkv=[operand((_STAGES, TILE, DIM), dtype)] * 3,
        gates=plgpu.SMEM((_STAGES, 2, TILE), jnp.float32),
        # Their entries are small, and the inverse is rounded at every level.
        lower=operand(_SQUARE, jnp.float16),
        inverse=operand(_SQUARE, jnp.float16),
        solver=operand(_SQUARE, dtype),
        scores=operand(_SQUARE, dtype),
        reads=plgpu.SMEM((TILE, DIM + 8), jnp.float32),
        fetched=plgpu.Barrier(num_barriers=3),
        ready=plgpu.Barrier(num_barriers=_STAGES),
        free=plgpu.Barrier(num_barriers=_STAGES),
    )
    out_ref = jax.new_ref(out)
    launch(
        body,
        "delta_rule_chunks",
        interpret=interpret,
        scratch_types=[shared],
        grid=(lanes, heads),
        grid_names=("lane", "head"),
        num_threads=2,
        thread_name="warpgroup",
    )(order, *operands, out_ref)
    return jax.freeze(out_ref)


def _silu(x: jax.Array) -> jax.Array:
    """Without a division."""
    return (half := 0.5 * x) * jnp.tanh(half) + half


def _by_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return spread(vector, like, 0, _ROWS)


def _convolve(head: Head, shared: _Shared, span: _Span) -> None:
    """Fill a stage for each tile of a sequence, and save its history."""

    def fetch(tile: Any, part: int) -> None:
        plgpu.commit_smem()  # or the copy could overtake the last reads
        source = head.x[part].at[pl.ds(span.start(tile), TILE), head.columns(part)]
        inputs = shared.inputs.at[part, pl.ds(MAX_PAST, TILE)]
        plgpu.copy_gmem_to_smem(source, inputs, shared.fetched.at[part])

    def before(token: jax.Array, tile: Any) -> list[Ref]:
        """The inputs that precede a token, in the order of `Head.history`."""
        row = MAX_PAST + token - span.start(tile) - head.past
        return [shared.inputs.at[part, row + i] for i in range(head.past) for part in PARTS]

    def one(tile: jax.Array) -> None:
        stage, tokens = span.stage(tile), pl.ds(span.start(tile), TILE)
        b, a = (load(ref.at[tokens, head.number], block_layout(TILE)) for ref in head.x[4:])
        for part in PARTS:
            plgpu.barrier_wait(shared.fetched.at[part])

        @pl.when(tile == 0)
        def _() -> None:
            history = head.read(span.source, head.history(span.source), VECTOR)
            for ref, value in zip(before(span.first, 0), history, strict=True):
                store(ref, value)

        pl.when(span.done + tile >= _STAGES)(lambda: plgpu.barrier_wait(shared.free.at[stage]))
        for part in PARTS:
            convolve(tile, part)
        gates = shared.gates.at[stage]
        for row, gate in zip((_STRENGTH, _TOTAL), head.gates(b, a), strict=True):
            store(gates.at[row], span.keep(tile, gate, block_layout(TILE)))
        rows, columns = iota(_SQUARE, 0), iota(_SQUARE, 1)
        each = spread(load(gates.at[_TOTAL], PER_COLUMN), rows, 1)
        store(gates.at[_TOTAL], jnp.where(columns <= rows, each, 0.0).sum(axis=1))
        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.ready.at[stage])

    def convolve(tile: jax.Array, part: int) -> None:
        inputs, terms = shared.inputs.at[part], []
        for tap in range(head.past + 1):
            x = wide(inputs.at[pl.ds(MAX_PAST - head.past + tap, TILE)], _ROWS)
            terms.append(x * spread(load(shared.taps.at[part, tap], _ROWS.reduce(0)), x, 1, _ROWS))
        x = _silu(sum(terms[1:], terms[0]))
        if part < 2:
            factor = lax.rsqrt((x * x).sum(axis=1) + UNIT_EPS)
            x *= _by_row(factor if part else factor * DIM**-0.5, x)
        store(shared.qkv[part].at[span.stage(tile)], span.keep(tile, x, _ROWS).astype(inputs.dtype))

        @pl.when(tile + 1 < span.tiles)
        def _() -> None:
            store(inputs.at[pl.ds(0, MAX_PAST)], load(inputs.at[pl.ds(TILE, MAX_PAST)], _ROWS))
            fetch(tile + 1, part)

    for part in PARTS:
        fetch(0, part)
    for part, taps in enumerate([head.taps(part) for part in PARTS]):
        for i, tap in enumerate(taps):
            store(shared.taps.at[part, i], tap.astype(jnp.float32))
    pl.loop(0, span.tiles)(one)
    history = [load(ref, VECTOR) for ref in before(span.end, span.tiles - 1)]
    head.write(span.target, head.history(span.target), history)


def _product(left: Any, right: Ref, start: jax.Array | None = None) -> jax.Array:
    """`start + left @ right`. A `left` in registers is rounded to the dtype of `right`."""
    left = left.astype(right.dtype) if isinstance(left, jax.Array) else left
    if start is not None:
        return pl.run_state(lambda acc: plgpu.wgmma(acc, left, right))(plgpu.ACC.init(start))

    def multiply(acc: Ref) -> jax.Array:
        plgpu.wgmma(acc, left, right)
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((left.shape[0], right.shape[1]), jnp.float32))


def _publish(ref: Ref, value: jax.Array) -> None:
    """Make `value` an operand of the tensor cores."""
    ref[...] = value.astype(ref.dtype)
    plgpu.commit_smem()


def _transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def _solve(shared: _Shared, q: Ref, k: Ref, gates: Ref) -> None:
    """Fill `scores` and `solver`."""
    # Masks that the compiler made once for all tiles would crowd the state out of the registers.
    columns = iota(_SQUARE, 1)
    rows = spread(lax.optimization_barrier(iota((TILE,), 0, PER_ROW)), columns, 0)

    def gate(which: int, axis: int) -> jax.Array:
        return spread(load(gates.at[which], (PER_ROW, PER_COLUMN)[axis]), rows, axis)

    def decayed(left: Ref, sees: jax.Array) -> jax.Array:
        products = _product(left, _transposed(k))
        return jnp.where(sees, products * jnp.exp(gate(_TOTAL, 0) - gate(_TOTAL, 1)), 0.0)

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        _publish(shared.inverse, inverse)
        joins = (rows >> level) ^ 1 == columns >> level
        part = jnp.where(joins, -_product(inverse, shared.lower), 0.0)
        return _product(part, shared.inverse).astype(inverse.dtype) + inverse

    _publish(shared.scores, decayed(q, columns <= rows))
    lower = decayed(k, columns < rows) * gate(_STRENGTH, 0)
    _publish(shared.lower, lower)
    pairs = jnp.where(rows == columns, 1.0, jnp.where(rows ^ 1 == columns, -lower, 0.0))
    inverse = lax.fori_loop(1, TILE.bit_length() - 1, double, pairs.astype(shared.inverse.dtype))
    _publish(shared.solver, inverse.astype(jnp.float32) * gate(_STRENGTH, 1))


def _advance(head: Head, shared: _Shared, span: _Span, eps: float) -> None:
    """Take a sequence's state through its tiles."""
    halves = [pl.ds(first, 64) for first in range(0, DIM, 64)]

    def state_in(row: jax.Array) -> list[Ref]:
        return [head.states.at[row, head.number, half] for half in halves]

    def one(tile: jax.Array, states: list[jax.Array]) -> list[jax.Array]:
        stage = span.stage(tile)
        q, k, v, gates = (ref.at[stage] for ref in (*shared.qkv, shared.gates))
        plgpu.barrier_wait(shared.ready.at[stage])
        _solve(shared, q, k, gates)

        def total() -> jax.Array:
            return load(gates.at[_TOTAL], PER_COLUMN)

        def kept(x: jax.Array) -> jax.Array:
            return x * spread(jnp.exp(total()), x, 1)

        def advance(state: jax.Array, half: Any) -> jax.Array:
            solver, last = _transposed(shared.solver), gates[_TOTAL, TILE - 1]
            erased = _product(-kept(_product(state, _transposed(k))), solver)
            written = _product(_transposed(v.at[:, half]), solver, erased)
            to_end = (written * spread(jnp.exp(last - total()), written, 1)).astype(k.dtype)
            written = written.astype(k.dtype)
            reads = kept(_product(state, _transposed(q)))
            reads = _product(written, _transposed(shared.scores), reads)
            store_transposed(shared.reads.at[:, half], reads)
            return _product(to_end, k, state * jnp.exp(last))

        states = [advance(*each) for each in zip(states, halves, strict=True)]
        plgpu.barrier_arrive(shared.free.at[stage])
        _finish(head, shared.reads.at[:, pl.ds(0, DIM)], span, span.start(tile), eps)
        return states

    states = head.read(span.source, state_in(span.source), plgpu.Layout.WGMMA)
    head.write(span.target, state_in(span.target), lax.fori_loop(0, span.tiles, one, states))


def _finish(head: Head, reads: Ref, span: _Span, start: jax.Array, eps: float) -> None:
    """Norm and gate a tile, and store the sequence's own rows."""
    is_whole = (span.first <= start) & (start + TILE <= span.end)

    @pl.loop(0, TILE, step=TILE // 2)  # all at once would not fit beside the state
    def _(first: jax.Array) -> None:
        own, place = (
            reads.at[pl.ds(first, TILE // 2)],
            (pl.ds(start + first, TILE // 2), head.columns()),
        )
        z, gain = wide(head.x.z.at[place], _ROWS), wide(head.weights.norm, _ROWS.reduce(0))
        x = load(own, _ROWS)
        x *= _by_row(lax.rsqrt((x * x).sum(axis=1) * (1 / DIM) + eps), x)
        y = x * spread(gain, x, 1, _ROWS) * _silu(z)
        pl.when(is_whole)(lambda: store(head.out.at[place], y.astype(head.out.dtype)))
        pl.when(~is_whole)(lambda: store(own, y))

    @pl.when(~is_whole)
    def _() -> None:
        @pl.loop(jnp.maximum(span.first, start), jnp.minimum(span.end, start + TILE))
        def _(token: jax.Array) -> None:
            row = load(reads.at[token - start], VECTOR)
            store(head.out.at[token, head.columns()], row.astype(head.out.dtype))
