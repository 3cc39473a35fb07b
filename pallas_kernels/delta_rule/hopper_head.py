"""What both kernels do for a sequence's value head. Its three parts are q, k and v."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ..mosaic import Ref, block_layout, full, load, store

DIM = 128  # of keys and of values
PARTS = range(3)
VECTOR = block_layout(DIM)  # an entry a thread, so that the entries need not be neighbours


class Head(NamedTuple):
    """The kernels' operands, with the heads of q, k, v, z and the result flattened."""

    x: Ref  # `DeltaInputs`
    weights: Ref  # `DeltaWeights`
    sequences: tuple[Ref, Ref, Ref]  # offsets, sources and targets
    histories: Ref
    states: Ref
    out: Ref

    @property
    def number(self) -> jax.Array:
        return lax.axis_index("head")

    @property
    def past(self) -> int:
        """How many earlier tokens the convolution meets."""
        return self.histories.shape[2]

    def columns(self, part: int = 2) -> Any:
        """This head's channels of a part. Those of z and of the result are v's."""
        sharing = self.x.v.shape[1] // self.x[part].shape[1]
        return pl.ds(lax.div(self.number, sharing) * DIM, DIM)

    def sequence(self, i: jax.Array) -> tuple[jax.Array, ...]:
        """Its first token, the one after its last, its source and its target."""
        offsets, sources, targets = self.sequences
        end = jnp.minimum(offsets[i + 1], self.out.shape[0])
        return offsets[i], end, sources[i], targets[i]

    def taps(self, part: int) -> list[jax.Array]:
        own = self.weights[part].at[self.columns(part)]
        return [load(own.at[:, tap], VECTOR) for tap in range(self.past + 1)]

    def history(self, row: jax.Array) -> list[Ref]:
        """q, k and v of the oldest token, then of the next."""
        own = self.histories.at[row, self.number]
        return [own.at[i, pl.ds(part * DIM, DIM)] for i in range(self.past) for part in PARTS]

    def read(self, row: jax.Array, refs: list[Ref], layout: Any) -> list[jax.Array]:
        """These `refs` into a row of the cache, or zeros if there is no such row."""
        return lax.cond(
            self._has(row),
            lambda: [load(ref, layout) for ref in refs],
            lambda: [full(ref.shape, 0, layout).astype(ref.dtype) for ref in refs],
        )

    def write(self, row: jax.Array, refs: list[Ref], values: list[jax.Array]) -> None:
        @pl.when(self._has(row))
        def _() -> None:
            for ref, value in zip(refs, values, strict=True):
                store(ref, value)

    def gates(self, b: jax.Array, a: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As the reference's. Near 1, the fast logarithm is too coarse for a slow decay."""
        a_log, dt_bias = (ref[self.number].astype(jnp.float32) for ref in self.weights[3:5])
        a = a.astype(jnp.float32) + dt_bias
        small = jnp.exp(-jnp.abs(a))
        series = small * (1 - small * (1 / 2 - small * (1 / 3)))
        softplus = jnp.maximum(a, 0) + jnp.where(small < 2**-5, series, jnp.log(1 + small))
        return jax.nn.sigmoid(b.astype(jnp.float32)), -jnp.exp(a_log) * softplus

    def _has(self, row: jax.Array) -> jax.Array:
        return (row >= 0) & (row < self.states.shape[0])


def wide(ref: Ref, layout: Any) -> jax.Array:
    return load(ref, layout).astype(jnp.float32)
