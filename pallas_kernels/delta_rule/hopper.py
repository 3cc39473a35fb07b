"""`cached_delta_rule` on Hopper: which kernel takes which sequences."""

import functools

import jax

from ..dispatch import MAX_GRID, needs_at_most, needs_half_precision
from ..mosaic import WARPGROUP, pad_rows, whole
from .hopper_chunks import TILE, chunks
from .hopper_head import DIM
from .hopper_step import step
from .reference import DeltaCache, DeltaInputs, DeltaWeights, GateWeights
from .xla import project

MAX_STEPPED_TOKENS = 32  # up to this many in all, the second launch is saved
_SHORT = 4  # otherwise, only sequences of up to this many go token by token
_MAX_TAPS = 4  # for more, shared memory runs out


def lacks(x: DeltaInputs, taps: int, sequences: int) -> str | None:
    if not x.k.shape[2] == x.v.shape[2] == DIM:
        return f"key_dim and value_dim are {x.k.shape[2]} and {x.v.shape[2]}, not both {DIM}"
    return (
        needs_half_precision(x.q)
        or needs_at_most(_MAX_TAPS, taps=taps)
        or needs_at_most(MAX_GRID, sequences=sequences)
    )


@functools.partial(jax.jit, static_argnames=("eps", "interpret"))
def cached_delta_rule(
    x: DeltaInputs,
    weights: DeltaWeights,
    cache: DeltaCache,
    offsets: jax.Array,
    sources: jax.Array,
    targets: jax.Array,
    gate_weights: GateWeights,
    *,
    eps: float,
    interpret: bool,
) -> tuple[jax.Array, DeltaCache]:
    tokens, is_small = len(x.z), len(x.z) <= MAX_STEPPED_TOKENS
    if not is_small or x.b.shape[1] % WARPGROUP or x.a.shape[1] % WARPGROUP:
        x, gate_weights = project(x, gate_weights), None
    flat = jax.tree.map(lambda a: pad_rows(a.reshape(tokens, -1), 1 if is_small else TILE), x)
    refs = jax.tree.map(jax.new_ref, whole(cache))
    sequences = tuple(a.astype("int32") for a in (offsets, sources, targets))
    operands = flat, weights, sequences, *refs
    longest = tokens if is_small else _SHORT
    y = step(operands, gate_weights, longest=longest, eps=eps, interpret=interpret)
    if not is_small:
        y = chunks(operands, y, shortest=_SHORT + 1, eps=eps, interpret=interpret)
    return y[:tokens].reshape(x.z.shape), DeltaCache(*map(jax.freeze, refs))
