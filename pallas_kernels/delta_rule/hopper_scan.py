"""The delta rule's recurrence over prepared chunks on Hopper.

A block takes one head of some sequences. Two warpgroups each keep half of its state's rows in their
registers, as the left operand: so what they read and write has the tokens as columns. A third
fetches the chunks, and norms and gates what the two have read.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..mosaic import (
    Ref,
    ceil_div,
    full,
    launch,
    load,
    multiprocessors,
    spread,
    store,
    store_transposed,
)
from .hopper_chunks import (
    CHUNK,
    ERASED,
    KEPT,
    LASTING,
    ROWS,
    SLAB,
    Chunks,
    Place,
    Prepared,
    gated,
    halves,
    product,
    silu,
    transposed,
)
from .hopper_head import DIM, PARTS, VECTOR, Head, Operands, wide
from .reference import DeltaCache

HALF = DIM // 2
_STAGES = 3


class Ring(NamedTuple):
    """The stages of shared memory through which the third warpgroup feeds the other two."""

    stages: Prepared
    ready: Ref
    free: Ref

    @classmethod
    def types(cls, prepared: Prepared, stages: int) -> "Ring":
        ready, free = (plgpu.Barrier(num_arrivals=n, num_barriers=stages) for n in (4, 2))
        return cls(prepared.stages(stages), ready, free)

    def feed(
        self,
        count: Any,
        source: Callable[[jax.Array], Prepared],
        finish: Callable[[jax.Array, Prepared], None] = lambda turn, stage: None,
    ) -> None:
        """Fetch each turn's `source`, and `finish` its stage once both halves are done with it."""
        stages = self.stages.gates.shape[0]

        def fetch(turn: jax.Array) -> None:
            index, stage = self._at(turn)
            for each, target in zip(source(turn), stage, strict=True):
                plgpu.copy_gmem_to_smem(each, target, self.ready.at[index])

        pl.loop(0, jnp.minimum(count, stages))(fetch)

        @pl.loop(0, count)
        def _(turn: jax.Array) -> None:
            index, stage = self._at(turn)
            plgpu.barrier_wait(self.free.at[index])
            finish(turn, stage)
            pl.when(turn + stages < count)(lambda: fetch(turn + stages))

    def take[T](self, turn: jax.Array, action: Callable[[Prepared], T]) -> T:
        """Pass a stage to `action`, with only this warpgroup's half of the values."""
        index, stage = self._at(turn)
        plgpu.barrier_wait(self.ready.at[index])
        result = action(stage._replace(values=stage.values.at[:, own_half()]))
        plgpu.commit_smem()  # or the next copy could overtake what was read and written
        plgpu.barrier_arrive(self.free.at[index])
        return result

    def _at(self, turn: jax.Array) -> tuple[jax.Array, Prepared]:
        index = lax.rem(turn, self.stages.gates.shape[0])
        return index, Prepared(*(ref.at[index] for ref in self.stages))


def lanes_for(sequences: int, heads: int, interpret: bool) -> int:
    """How many sequences are taken at a time."""
    return min(max(multiprocessors(interpret) // heads, 1), sequences)


def own_half() -> Any:
    """This warpgroup's rows of the state."""
    return pl.ds(lax.axis_index("warpgroup") * HALF, HALF)


def specialize(feed: Callable[[], None], multiply: Callable[[], None]) -> None:
    """Give the three warpgroups their parts, and the registers that those need."""

    @pl.when(lax.axis_index("warpgroup") == 2)
    def _() -> None:
        plgpu.set_max_registers(104, action="decrease")
        feed()

    @pl.when(lax.axis_index("warpgroup") < 2)
    def _() -> None:
        plgpu.set_max_registers(200, action="increase")
        multiply()


def load_transposed(ref: Ref) -> jax.Array:
    value = plgpu.load(transposed(ref), layout=plgpu.Layout.WGMMA_TRANSPOSED)
    return plgpu.layout_cast(value, plgpu.Layout.WGMMA)


def advance(state: jax.Array, stage: Prepared) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Half of the state after a chunk, and what its tokens write and read, in 16 bits."""
    (inverse, scores), gates, dtype = halves(stage.squares), stage.gates, stage.keys.dtype
    both = product(state, transposed(stage.keys))
    new = load_transposed(stage.values).astype(jnp.float32)
    written = product(new - gated(both[:, :CHUNK], gates, ERASED, 1), transposed(inverse))
    lasting, written = gated(written, gates, LASTING, 1).astype(dtype), written.astype(dtype)
    reads = product(written, transposed(scores), gated(both[:, CHUNK:], gates, KEPT, 1))
    state = product(lasting, halves(stage.keys)[0], state * gates[KEPT, CHUNK - 1])
    return state, written, reads.astype(dtype)


class _Lane(NamedTuple):
    """A block's chunks, one for each turn."""

    head: Head
    chunks: Chunks
    first: jax.Array
    turns: jax.Array
    ring: Ring

    def place(self, turn: Any) -> Place:
        return self.chunks(self.first + turn)


def scan(
    operands: Operands,
    chunks: Chunks,
    prepared: Prepared,
    cache: DeltaCache | None = None,
    out: Ref | None = None,
    *,
    eps: float,
    interpret: bool,
) -> Any:
    """Write the chunks' results to `out`, or else return them. Save the sequences' last states."""
    z, lanes = operands.x.z, len(chunks.bounds) - 1

    def body(operands: Operands, chunks: Chunks, prepared: Prepared, *refs: Any) -> None:
        histories, states, out, ring, *z_slabs = refs
        head, lane = Head(*operands, histories, lax.axis_index("head")), lax.axis_index("lane")
        first = chunks.bounds[lane]
        own = _Lane(head, chunks, first, chunks.bounds[lane + 1] - first, ring)
        specialize(
            lambda: _feed(own, prepared, *z_slabs, out=out, eps=eps), lambda: _multiply(own, states)
        )

    return launch(
        body,
        "delta_rule_scan",
        interpret=interpret,
        out_type=jax.ShapeDtypeStruct(z.shape, z.dtype) if out is None else (),
        scratch_types=[
            Ring.types(prepared, _STAGES),
            plgpu.SMEM((CHUNK // SLAB, SLAB, DIM), z.dtype),
            plgpu.Barrier(num_barriers=CHUNK // SLAB),
        ],
        grid=(lanes, z.shape[1] // DIM),
        grid_names=("lane", "head"),
        num_threads=3,
        thread_name="warpgroup",
    )(operands, chunks, prepared, *(cache or (None, None)), *([] if out is None else [out]))


def _multiply(lane: _Lane, states: Ref | None) -> None:
    head = lane.head

    def one_chunk(turn: jax.Array, state: jax.Array) -> jax.Array:
        def action(stage: Prepared) -> jax.Array:
            after, _, reads = advance(state, stage)
            store_transposed(stage.values, reads, swizzled=True)
            return after

        return lane.ring.take(turn, action)

    def one_sequence(turn: jax.Array) -> jax.Array:
        start, _, end, sequence = lane.place(turn)
        last = turn + ceil_div(end - start, CHUNK)
        if states is None:
            lax.fori_loop(turn, last, one_chunk, full((HALF, DIM), 0))
            return last
        source, target = head.sources[sequence], head.targets[sequence]
        before, after = (states.at[row, head.number, own_half()] for row in (source, target))
        [state] = head.read(source, [before], plgpu.Layout.WGMMA)
        head.write(target, [after], [lax.fori_loop(turn, last, one_chunk, state)])
        return last

    lax.while_loop(lambda turn: turn < lane.turns, one_sequence, jnp.int32(0))


def _feed(lane: _Lane, prepared: Prepared, z: Ref, ready: Ref, *, out: Ref, eps: float) -> None:
    """The stages leave room for only one chunk of `z`, so each slab of it is refilled at once."""
    head, each_slab = lane.head, pl.loop(0, CHUNK // SLAB)

    def fetch_z(start: jax.Array, slab: jax.Array) -> None:
        source = head.x.z.at[pl.ds(start + slab * SLAB, SLAB), head.columns()]
        plgpu.copy_gmem_to_smem(source, z.at[slab], ready.at[slab])

    def finish(turn: jax.Array, stage: Prepared) -> None:
        own, upcoming = lane.place(turn), lane.place(jnp.minimum(turn + 1, lane.turns - 1))

        @each_slab
        def _(slab: jax.Array) -> None:
            plgpu.barrier_wait(ready.at[slab])
            reads = stage.values.at[pl.ds(slab * SLAB, SLAB)]
            _finish(head, reads, z.at[slab], out, own.start + slab * SLAB, own.end, eps)
            plgpu.commit_smem()
            pl.when(turn + 1 < lane.turns)(lambda: fetch_z(upcoming.start, slab))

        if head.histories is not None:
            pl.when(own.start + CHUNK >= own.end)(lambda: _save_history(head, own))

    pl.when(lane.turns > 0)(lambda: each_slab(lambda slab: fetch_z(lane.place(0).start, slab)))
    lane.ring.feed(lane.turns, lambda turn: prepared.of(lane.first + turn, head.number), finish)


def _finish(
    head: Head, reads: Ref, z: Ref, out: Ref, start: jax.Array, end: jax.Array, eps: float
) -> None:
    """Norm and gate a slab, and store the sequence's own rows."""
    x, gain = wide(reads, ROWS), wide(head.weights.norm, ROWS.reduce(0))
    x *= spread(lax.rsqrt((x * x).sum(axis=1) * (1 / DIM) + eps), x, 0, ROWS)
    y = (x * spread(gain, x, 1, ROWS) * silu(wide(z, ROWS))).astype(out.dtype)
    pl.when(start + SLAB <= end)(lambda: store(out.at[pl.ds(start, SLAB), head.columns()], y))

    @pl.when(start + SLAB > end)
    def _() -> None:
        store(z, y)

        @pl.loop(start, end)
        def _(token: jax.Array) -> None:
            store(out.at[token, head.columns()], load(z.at[token - start], VECTOR))


def _save_history(head: Head, last: Place) -> None:
    """Only now, as the first chunk was prepared from it. The sequence is longer than it is."""
    target, tokens = head.targets[last.sequence], pl.ds(last.end - head.past, head.past)
    inputs = [load(head.x[part].at[tokens, head.columns(part)], head.recent) for part in PARTS]
    head.write(target, [head.history(target, part) for part in PARTS], inputs)
