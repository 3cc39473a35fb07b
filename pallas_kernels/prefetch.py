"""Bringing the first experts' weights into L2 while routing leaves the memory idle.

Each of two kernels takes a part: one gains only from as much as its own work hides.
"""

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .mosaic import Ref
from .quantized import Weight

# From here on the first experts are nearly always chosen, and the kernels last long enough.
PREFETCHING_CHOICES = 1024
PART_BYTES = 8 * 10**6  # larger parts gain no more, nor does a third
BY_SCATTER, BY_ROUTER = 0, 1  # the parts
BOX = 256  # the most rows, and columns, of one copy


def worth_prefetching(gate_up: Weight | None, choices: float) -> jax.Array | None:
    """The operand for `prefetch`, if so many choices of experts gain from it."""
    if gate_up is None or choices < PREFETCHING_CHOICES:
        return None
    values = jax.tree.leaves(gate_up)[0]
    return None if values.size % BOX else values.reshape(-1, BOX)


def prefetch(upcoming: Ref | None, part: int, block: jax.Array, blocks: int) -> None:
    """Start to fetch this block's share of a part, as far as the weights reach."""
    if upcoming is None:
        return
    rows = PART_BYTES // (BOX * upcoming.dtype.itemsize)
    first = part * rows
    if (share := min(BOX, min(rows, upcoming.shape[0] - first) // blocks)) > 0:
        plgpu.async_prefetch(upcoming.at[pl.ds(first + block * share, share)])
