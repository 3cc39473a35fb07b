"""The gradient of the delta rule's recurrence, and of its products within chunks, on Hopper.

With M the inverse, S a chunk's first state and D the decays between its tokens:

    U = M (strength V - erased K Sᵀ)
    O = kept Q Sᵀ + (D * Q Kᵀ) U
    S' = kept S + (lasting U)ᵀ K

`replay` finds each chunk's S, U and O again. `reverse` takes the gradient of S' back through the
chunks, and gives Y, that of strength V. The rest follows for all chunks side by side.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import PER_ROW, Ref, full, launch, operand, store, store_transposed
from .hopper_chunks import (
    CHUNK,
    ERASED,
    KEPT,
    LASTING,
    SQUARE,
    STRENGTH,
    Prepared,
    decayed,
    gated,
    halves,
    indices,
    product,
    publish,
    transposed,
    visible,
)
from .hopper_head import DIM, HALF
from .hopper_scan import Ring, advance, load_transposed, own_half, specialize

_STAGES = 2


class Gradients(NamedTuple):
    """For each value head."""

    q: Any  # [chunks, CHUNK, heads * DIM], as it meets the state
    k: Any
    log_strength: Any  # float32 [chunks, heads, CHUNK]
    total: Any
    last_total: Any  # the sum of these adds to the last token's


def replay(prepared: Prepared, rows: int, interpret: bool) -> list[jax.Array]:
    """S [chunks, heads, DIM, DIM], and U and O in the shape of the values."""
    return _scan("delta_rule_replay", advance, 2, prepared, rows, interpret, backwards=False)


def reverse(prepared: Prepared, d_reads: jax.Array, rows: int, interpret: bool) -> list[jax.Array]:
    """The gradient of S', and Y."""
    prepared = prepared._replace(values=d_reads)
    return _scan("delta_rule_reverse", _retreat, 1, prepared, rows, interpret, backwards=True)


def _retreat(d_state: jax.Array, stage: Prepared, emit: Callable[..., None]) -> jax.Array:
    (k, q), (inverse, scores), gates = halves(stage.keys), halves(stage.squares), stage.gates
    d_reads = load_transposed(stage.values)
    d_written = product(d_reads, scores, gated(product(d_state, transposed(k)), gates, LASTING, 1))
    y = product(d_written, inverse)
    emit(y.astype(k.dtype))
    d_state *= gates[KEPT, CHUNK - 1]
    d_state = product(gated(d_reads.astype(jnp.float32), gates, KEPT, 1), q, d_state)
    return product(-gated(y, gates, ERASED, 1), k, d_state)


def _scan(
    name: str,
    step: Callable[..., jax.Array],
    results: int,
    prepared: Prepared,
    rows: int,
    interpret: bool,
    *,
    backwards: bool,
) -> list[jax.Array]:
    """The state that `step` starts from in each chunk of some equal rows, and what it emits."""
    (chunks, heads, *_), dtype = prepared.gates.shape, prepared.keys.dtype
    count = chunks // rows

    def body(prepared: Prepared, states: Ref, *refs: Any) -> None:
        (*outs, ring, saved, squares), head = refs, lax.axis_index("head")

        def chunk(turn: jax.Array) -> jax.Array:
            return lax.axis_index("row") * count + (count - 1 - turn if backwards else turn)

        def one(turn: jax.Array, state: jax.Array) -> jax.Array:
            half = lax.axis_index("warpgroup")
            plgpu.wait_smem_to_gmem(results, wait_read_only=True)
            publish(saved.at[half], state)
            plgpu.copy_smem_to_gmem(saved.at[half], states.at[chunk(turn), head, own_half()])

            def emit(*values: jax.Array) -> None:
                plgpu.wait_smem_to_gmem(1, wait_read_only=True)
                for i, (out, value) in enumerate(zip(outs, values, strict=True)):
                    store_transposed(squares.at[half, i], value, swizzled=True)
                    plgpu.commit_smem()
                    place = chunk(turn), slice(None), pl.ds((2 * head + half) * HALF, HALF)
                    plgpu.copy_smem_to_gmem(squares.at[half, i], out.at[place])

            return ring.take(turn, functools.partial(step, state, emit=emit))

        def multiply() -> None:
            lax.fori_loop(0, count, one, full((HALF, DIM), 0))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        specialize(lambda: ring.feed(count, lambda turn: prepared.of(chunk(turn), head)), multiply)

    values = jax.ShapeDtypeStruct(prepared.values.shape, dtype)
    return launch(
        body,
        name,
        interpret=interpret,
        out_type=[jax.ShapeDtypeStruct((chunks, heads, DIM, DIM), dtype), *[values] * results],
        scratch_types=[
            Ring.types(prepared, _STAGES),
            operand((2, HALF, DIM), dtype),
            operand((2, results, CHUNK, HALF), dtype),
        ],
        grid=(rows, heads),
        grid_names=("row", "head"),
        num_threads=3,
        thread_name="warpgroup",
    )(prepared)


def within_chunks(
    prepared: Prepared,
    positions: jax.Array,
    tokenwise: list[jax.Array],
    states: list[jax.Array],
    interpret: bool,
) -> Gradients:
    """From U, Y and the gradient of O, and from S and the gradient of S'."""
    (chunks, heads, *_), dtype = prepared.gates.shape, prepared.keys.dtype

    def body(prepared: Prepared, positions: Ref, tokenwise: Ref, states: Ref, *refs: Any) -> None:
        *outs, inputs, squares, results, ready = refs
        chunk, head = lax.axis_index("chunk"), lax.axis_index("head")
        own, place = prepared.of(chunk, head), (chunk, slice(None), pl.ds(head * DIM, DIM))
        sources = [ref.at[place] for ref in tokenwise] + [ref.at[chunk, head] for ref in states]
        for source, target in zip([own.keys, *sources, own.gates], inputs, strict=True):
            plgpu.copy_gmem_to_smem(source, target, ready)
        plgpu.barrier_wait(ready)
        vectors = [ref.at[chunk, head] for ref in outs[2:]]
        _differentiate(inputs, positions.at[chunk], squares, Gradients(*results, *vectors))
        for result, out in zip(results, outs[:2], strict=True):
            plgpu.copy_smem_to_gmem(result, out.at[place])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    tall, short = operand((DIM, DIM), dtype), operand((CHUNK, DIM), dtype)
    inputs = [tall, *[short] * 3, tall, tall, plgpu.SMEM(prepared.gates.shape[2:], jnp.float32)]
    values = jax.ShapeDtypeStruct(prepared.values.shape, dtype)
    outs = launch(
        body,
        "delta_rule_gradients",
        interpret=interpret,
        out_type=[values] * 2 + [jax.ShapeDtypeStruct((chunks, heads, CHUNK), jnp.float32)] * 3,
        scratch_types=[
            inputs,
            [operand(SQUARE, dtype)] * 2,
            [short] * 2,
            plgpu.Barrier(num_arrivals=len(inputs)),
        ],
        grid=(heads, chunks),
        grid_names=("head", "chunk"),
    )(prepared, positions, tokenwise, states)
    return Gradients(*outs)


def _differentiate(inputs: list[Ref], positions: Ref, squares: list[Ref], out: Gradients) -> None:
    """A token's total grows what it reads, as q or as k, and shrinks what others read of its k."""
    keys, u, y, d_reads, state, d_state, gates = inputs
    (k, q), (d_scores, d_overlaps) = halves(keys), squares

    def dot(x: jax.Array, ref: Ref) -> jax.Array:
        return (x * ref[...].astype(jnp.float32)).sum(axis=1)

    publish(d_scores, visible(decayed(product(d_reads, transposed(u)), gates), positions))
    both, (rows, columns) = product(y, transposed(u)), indices()
    store(out.log_strength, jnp.where(rows == columns, both, 0.0).sum(axis=1))
    both = gated(decayed(-both, gates), gates, STRENGTH, 0)
    publish(d_overlaps, visible(both, positions, itself=False))

    d_q = product(d_scores, k, gated(product(d_reads, state), gates, KEPT, 0))
    total = dot(d_q, q)
    publish(out.q, d_q)

    def add_half(half: jax.Array, kept: jax.Array) -> jax.Array:
        own = pl.ds(half * HALF, HALF)
        return kept + dot(state[own].astype(jnp.float32), d_state.at[own])

    kept = lax.fori_loop(0, 2, add_half, full((HALF,), 0, PER_ROW)) * gates[KEPT, CHUNK - 1]
    d_k = gated(product(u, d_state), gates, LASTING, 0)
    store(out.last_total, dot(d_k, k) + kept)
    d_k = product(transposed(d_overlaps), k, product(transposed(d_scores), q, d_k))
    reading = product(d_overlaps, k, -gated(product(y, state), gates, ERASED, 0))
    store(out.total, total + dot(reading - d_k, k))
    publish(out.k, reading + d_k)
