"""The delta rule token by token on Hopper. A block keeps one head's state in its registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import (
    Ref,
    block_layout,
    ceil_div,
    full,
    launch,
    load,
    multiprocessors,
    rows_layout,
    spread,
    store,
    warp_layout,
)
from .hopper_head import DIM, PARTS, VECTOR, Head, Operands, gates_of, wide
from .reference import UNIT_EPS, DeltaCache, GateWeights

# Eight lanes share a row, and so read whole cache lines and sum it in three shuffles.
_STATE = rows_layout(DIM, 32)
_KEYS, _VALUES = _STATE.reduce(0), _STATE.reduce(1)
_WHOLE = warp_layout(DIM)
_RESIDENT = 2  # blocks, whose states fill a multiprocessor's registers


class _Weights(NamedTuple):
    """A head's own, which arrive while the kernel before still runs."""

    taps: list[list[jax.Array]]
    gain: jax.Array
    rates: list[jax.Array]
    projections: list[Ref]  # of b and a, unless those are given


def step(
    operands: Operands,
    cache: DeltaCache,
    offsets: jax.Array,
    gate_weights: GateWeights,
    *,
    longest: int,
    eps: float,
    interpret: bool,
) -> jax.Array:
    """The result for the sequences of up to `longest` tokens, and for the padding."""
    z, sequences, heads = operands.x.z, len(operands.sources), cache.state.shape[1]
    # Blocks loop: starting some for each unused sequence would take longer than a short prompt.
    lanes = min(max(_RESIDENT * multiprocessors(interpret) // heads, 1), sequences)

    def body(
        operands: Operands, offsets: Ref, gate_weights: Ref, *refs: Any, wait: Callable[[], None]
    ) -> None:
        (histories, states, out, vectors, projections), lane = refs, lax.axis_index("lane")
        head = Head(*operands, histories, lax.axis_index("head"))
        taps, gain = [head.taps(part) for part in PARTS], load(head.weights.norm, _WHOLE)
        weights = _Weights(taps, gain, head.rates(), projections)
        rows = [load(w.at[head.number], block_layout(w.shape[1])) for w in gate_weights or ()]
        for ref, row in zip(projections, rows, strict=True):
            store(ref, row)
        wait()
        padding = offsets[sequences]

        @pl.loop(0, ceil_div(sequences - lane, lanes))
        def _(turn: jax.Array) -> None:
            own = lane + turn * lanes
            first, end = offsets[own], jnp.minimum(offsets[own + 1], len(z))
            sequence = first, end, head.sources[own], head.targets[own]

            @pl.when((first < end) & (end - first <= longest))
            def _() -> None:
                _advance(head, states, weights, sequence, out, vectors, eps)

        @pl.loop(padding + lane * heads + head.number, len(z), step=lanes * heads)
        def _(token: jax.Array) -> None:
            store(out.at[token], full(z.shape[1:], 0, block_layout(z.shape[1])).astype(z.dtype))

    return launch(
        body,
        "delta_rule_step",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(z.shape, z.dtype),
        early=(operands.weights, gate_weights),
        scratch_types=[
            plgpu.SMEM((4, DIM), jnp.float32),
            [plgpu.SMEM(w.shape[1:], w.dtype) for w in gate_weights or ()],
        ],
        grid=(lanes, heads),
        grid_names=("lane", "head"),
    )(operands, offsets, gate_weights, *cache)


def _gate_inputs(head: Head, projections: list[Ref], token: jax.Array) -> list[jax.Array]:
    """A token's b and a."""
    if not projections:
        return [ref[token, head.number] for ref in head.x[4:]]
    terms = [  # all loads come before the first sum's barrier
        wide(rows.at[token], layout := block_layout(w.shape[0])) * wide(w, layout)
        for rows, w in zip(head.x[4:], projections, strict=True)
    ]
    return [each.sum().astype(rows.dtype) for each, rows in zip(terms, head.x[4:], strict=True)]


def _advance(
    head: Head,
    states: Ref,
    weights: _Weights,
    sequence: tuple[jax.Array, ...],
    out: Ref,
    vectors: Ref,
    eps: float,
) -> None:
    """`vectors` carry q, k, v and what q reads from one layout to another."""
    first, end, source, target = sequence

    def saved(row: jax.Array) -> list[Ref]:
        """q, k and v of the oldest token, then of the next."""
        return [head.history(row, part).at[i] for i in range(head.past) for part in PARTS]

    # Nothing is widened yet, so that all these loads are under way together.
    history = head.read(source, saved(source), VECTOR)
    [state] = head.read(source, [states.at[source, head.number]], _STATE)

    def along(vector: jax.Array, axis: int) -> jax.Array:
        return spread(vector, state, axis, _STATE)

    def unit(part: int) -> jax.Array:
        vector = load(vectors.at[part], _KEYS)
        return vector * lax.rsqrt((vector * vector).sum() + UNIT_EPS)

    def one(token: jax.Array, carry: tuple) -> tuple:
        state, history = carry
        window = history + [load(head.x[i].at[token, head.columns(i)], VECTOR) for i in PARTS]
        z = wide(head.x.z.at[token, head.columns()], _WHOLE)
        strength, log_decay = gates_of(
            *_gate_inputs(head, weights.projections, token), *weights.rates
        )
        for part in PARTS:
            pairs = zip(window[part::3], weights.taps[part], strict=True)
            terms = [x.astype(jnp.float32) * tap.astype(jnp.float32) for x, tap in pairs]
            store(vectors.at[part], jax.nn.silu(sum(terms[1:], terms[0])))
        k, decay = along(unit(1), 1), jnp.exp(log_decay)
        delta = strength * (load(vectors.at[2], _VALUES) - decay * (state * k).sum(axis=1))
        state = decay * state + along(delta, 0) * k
        store(vectors.at[3], (state * along(unit(0), 1)).sum(axis=1) * DIM**-0.5)
        read = load(vectors.at[3], _WHOLE)
        normed = (
            read
            * lax.rsqrt((read * read).sum() * (1 / DIM) + eps)
            * weights.gain.astype(jnp.float32)
        )
        store(out.at[token, head.columns()], (normed * jax.nn.silu(z)).astype(out.dtype))
        return state, window[3:]

    state, history = lax.fori_loop(first, end, one, (state, history))
    head.write(target, [states.at[target, head.number], *saved(target)], [state, *history])
