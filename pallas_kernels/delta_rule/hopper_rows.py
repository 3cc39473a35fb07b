"""`delta_rule` on Hopper. The chunk kernels take each row as one sequence, which restarts.

In the backward pass XLA has what comes before and after the state: convolution, gates and norms.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..dispatch import vary, varying_axes
from . import hopper_backward, xla
from .hopper_chunks import CHUNK, STRENGTH, Chunks, Prepared
from .hopper_head import DIM, Operands
from .hopper_prepare import prepare
from .hopper_scan import lanes_for, scan
from .reference import DeltaInputs, DeltaWeights, gated_norm, gates, unit


class _Rows(NamedTuple):
    """The tokens of all rows, flat, in the order of `xla.segments`."""

    order: jax.Array  # [B, padded T]
    positions: jax.Array  # [chunks, CHUNK]
    tokens: int

    @classmethod
    def of(cls, segment_ids: jax.Array) -> "_Rows":
        order, positions = jax.vmap(lambda ids: xla.segments(ids, CHUNK))(segment_ids)
        return cls(order, positions.reshape(-1, CHUNK), segment_ids.shape[1])

    def gather[T](self, arrays: T) -> T:
        taken = jax.vmap(xla.take)(arrays, self.order)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), taken)

    def restore[T](self, arrays: T) -> T:
        """The inverse of `gather`, with zeros for padding. XLA gathers faster than it scatters."""

        def row(arrays: T, order: jax.Array) -> T:
            places = jnp.full(self.tokens, len(order))
            return xla.take(arrays, places.at[order].set(jnp.arange(len(order)), mode="drop"))

        arrays = jax.tree.map(lambda x: x.reshape(*self.order.shape, *x.shape[1:]), arrays)
        return jax.vmap(row)(arrays, self.order)

    def prepare(
        self, x: DeltaInputs, weights: DeltaWeights, interpret: bool
    ) -> tuple[Operands, Chunks, Prepared]:
        (rows, length), (tokens, heads, _) = self.order.shape, x.v.shape
        operands = Operands(jax.tree.map(lambda a: a.reshape(tokens, -1), x), weights)
        offsets, lanes = jnp.arange(rows + 1) * length, lanes_for(heads, interpret)
        chunks = Chunks.cut(offsets, tokens, 1, tokens // CHUNK, lanes, in_place=False)
        return operands, chunks, prepare(operands, None, chunks, self.positions, interpret)


@functools.partial(jax.jit, static_argnames=("eps", "interpret"))
def delta_rule(
    x: DeltaInputs, weights: DeltaWeights, segment_ids: jax.Array, *, eps: float, interpret: bool
) -> jax.Array:
    rows = _Rows.of(segment_ids)
    x = rows.gather(x)
    y = scan(*rows.prepare(x, weights, interpret), eps=eps, interpret=interpret)
    return rows.restore(y.reshape(x.z.shape))


@functools.partial(jax.jit, static_argnames=("eps", "interpret"))
def backward(arguments: tuple, dy: jax.Array, *, eps: float, interpret: bool) -> tuple:
    # Or XLA would keep the forward pass's gathered tokens and chunks, to save making them again.
    (x, weights, segment_ids), dy = jax.lax.optimization_barrier((arguments, dy))
    rows, count = _Rows.of(segment_ids), len(segment_ids)
    x, dy = rows.gather((x, dy))
    prepared = rows.prepare(x, weights, interpret)[-1]
    states, written, reads = hopper_backward.replay(prepared, count, interpret)

    def finish(reads: jax.Array, z: jax.Array, norm: jax.Array) -> jax.Array:
        reads = reads.reshape(z.shape).astype(jnp.float32)
        return gated_norm(reads, z, weights._replace(norm=norm), eps)

    d_reads, dz, d_norm = _pull(finish, (reads, x.z, weights.norm), dy)
    d_states, y = hopper_backward.reverse(prepared, d_reads, count, interpret)
    d = hopper_backward.within_chunks(
        prepared, rows.positions, [written, y, d_reads], [states, d_states], interpret
    )

    def by_token(vectors: jax.Array) -> jax.Array:
        return vectors.mT.reshape(x.b.shape)

    def shared(array: jax.Array) -> jax.Array:
        return array.reshape(*x.k.shape[:2], -1, DIM).sum(2, jnp.float32)

    # A log decay is part of the totals of the tokens that see it.
    apart = jnp.arange(CHUNK)[:, None] - jnp.arange(CHUNK)
    sees = (apart >= 0) & (apart <= rows.positions[:, None, :, None])
    total = d.total + jnp.where(jnp.arange(CHUNK) == CHUNK - 1, d.last_total.sum(2)[..., None], 0)
    d_log_decay = jnp.where(sees, total[..., None], 0).sum(2)
    dv = y.reshape(x.v.shape) * by_token(prepared.gates[:, :, STRENGTH])[..., None]
    cotangents = shared(d.q), shared(d.k), dv, by_token(d.log_strength), by_token(d_log_decay)
    dx, dw = _pull(functools.partial(_begin, rows.positions.ravel()), (x, weights), cotangents)
    return rows.restore(dx._replace(z=dz)), dw._replace(norm=d_norm), None


def _begin(positions: jax.Array, x: DeltaInputs, weights: DeltaWeights) -> tuple[jax.Array, ...]:
    """q, k and v as they meet the state, and the logarithms of the gates."""
    q, k, v = (
        jax.nn.silu(xla.convolve(part, w.T.reshape(-1, *part.shape[1:]), positions))
        for part, w in zip(x[:3], weights[:3], strict=True)
    )
    log_strength = jax.nn.log_sigmoid(x.b.astype(jnp.float32))
    return unit(q) * DIM**-0.5, unit(k), v, log_strength, gates(x.b, x.a, weights)[1]


def _pull(function: Callable[..., Any], arguments: tuple, cotangent: Any) -> tuple:
    """A checked `shard_map` does not know that the kernels' results differ between devices."""
    arguments, cotangent = vary((arguments, cotangent), varying_axes(arguments))
    return jax.vjp(function, *arguments)[1](cotangent)
