"""The delta rule token by token on Hopper. A block keeps one head's state in its registers."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import Ref, block_layout, full, launch, load, rows_layout, spread, store, warp_layout
from .hopper_head import DIM, PARTS, VECTOR, Head, wide
from .reference import UNIT_EPS, GateWeights

# Eight lanes share a row, and so read whole cache lines and sum it in three shuffles.
_STATE = rows_layout(DIM, 32)
_KEYS, _VALUES = _STATE.reduce(0), _STATE.reduce(1)


def step(
    operands: tuple, gate_weights: GateWeights, *, longest: int, eps: float, interpret: bool
) -> jax.Array:
    """The result for the sequences of up to `longest` tokens, and for the padding."""
    x, _, (_, sources, _), _, states = operands

    def body(gate_weights: Ref, *refs: Ref) -> None:
        head, own = Head(*refs[:-1]), lax.axis_index("sequence")
        first, end, source, target = head.sequence(own)
        padding = head.sequences[0][len(sources)]

        @pl.when((first < end) & (end - first <= longest))
        def _() -> None:
            _advance(head, gate_weights, (first, end, source, target), refs[-1], eps)

        @pl.loop(padding + own, len(x.z), step=len(sources))
        def _(token: jax.Array) -> None:
            store(head.out.at[token, head.columns()], full((DIM,), 0, VECTOR).astype(x.z.dtype))

    return launch(
        body,
        "delta_rule_step",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(x.z.shape, x.z.dtype),
        scratch_types=[plgpu.SMEM((4, DIM), jnp.float32)],
        grid=(len(sources), states.shape[1]),
        grid_names=("sequence", "head"),
    )(gate_weights, *operands)


def _gate_inputs(head: Head, gate_weights: Ref, token: jax.Array) -> list[jax.Array]:
    """A token's b and a."""
    if gate_weights is None:
        return [ref[token, head.number] for ref in head.x[4:]]

    def project(rows: Ref, w: Ref) -> jax.Array:
        layout = block_layout(w.shape[1])
        return (
            (wide(rows.at[token], layout) * wide(w.at[head.number], layout))
            .sum()
            .astype(rows.dtype)
        )

    return [project(rows, w) for rows, w in zip(head.x[4:], gate_weights, strict=True)]


def _advance(
    head: Head, gate_weights: Ref, sequence: tuple[jax.Array, ...], vectors: Ref, eps: float
) -> None:
    """`vectors` carry q, k, v and what q reads from one layout to another."""
    first, end, source, target = sequence
    # Nothing is widened yet, so that all these loads are under way together.
    taps, whole = [head.taps(part) for part in PARTS], warp_layout(DIM)
    gain = load(head.weights.norm, whole)
    history = head.read(source, head.history(source), VECTOR)
    [state] = head.read(source, [head.states.at[source, head.number]], _STATE)

    def along(vector: jax.Array, axis: int) -> jax.Array:
        return spread(vector, state, axis, _STATE)

    def unit(part: int) -> jax.Array:
        vector = load(vectors.at[part], _KEYS)
        return vector * lax.rsqrt((vector * vector).sum() + UNIT_EPS)

    def one(token: jax.Array, carry: tuple) -> tuple:
        state, history = carry
        window = history + [load(head.x[i].at[token, head.columns(i)], VECTOR) for i in PARTS]
        z = wide(head.x.z.at[token, head.columns()], whole)
        strength, log_decay = head.gates(*_gate_inputs(head, gate_weights, token))
        for part in PARTS:
            pairs = zip(window[part::3], taps[part], strict=True)
            terms = [x.astype(jnp.float32) * tap.astype(jnp.float32) for x, tap in pairs]
            store(vectors.at[part], jax.nn.silu(sum(terms[1:], terms[0])))
        k, decay = along(unit(1), 1), jnp.exp(log_decay)
        delta = strength * (load(vectors.at[2], _VALUES) - decay * (state * k).sum(axis=1))
        state = decay * state + along(delta, 0) * k
        store(vectors.at[3], (state * along(unit(0), 1)).sum(axis=1) * DIM**-0.5)
        read = load(vectors.at[3], whole)
        normed = read * lax.rsqrt((read * read).sum() * (1 / DIM) + eps) * gain.astype(jnp.float32)
        store(head.out.at[token, head.columns()], (normed * jax.nn.silu(z)).astype(head.out.dtype))
        return state, window[3:]

    state, history = lax.fori_loop(first, end, one, (state, history))
    refs = [head.states.at[target, head.number], *head.history(target)]
    head.write(target, refs, [state, *history])
