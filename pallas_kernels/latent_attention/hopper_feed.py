"""Blocks of latents on their way from the pages to one or two warpgroups, which keep in step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..attention.hopper_pages import Sequence, copies_per_block, widen
from ..kv_cache.reference import FP8_CACHE
from ..mosaic import Ref, operand

KEYS = 64  # a step: the fewest that the tensor cores take, and 72 KiB at the published width
STAGES = 2
WIDENED_COLUMNS = 192  # at once, of 32 rows


def as_one_head(cache: jax.Array) -> jax.Array:
    """The latents as the keys of a cache that `Sequence` reads."""
    return cache[:, None, None]


def sequence_of(cache: Ref, pages: Ref, length: jax.Array) -> Sequence:
    return Sequence(cache, pages, jnp.int32(0), jnp.int32(0), length)


class LatentFeed(NamedTuple):
    stages: Ref
    ready: Ref
    together: Ref  # None for one warpgroup
    wide: Ref  # an FP8 stage in the queries' dtype

    @classmethod
    def types(cls, cache: jax.Array, dtype: DTypeLike, warpgroups: int) -> "LatentFeed":
        """The scratch memory, for queries of `dtype`."""
        page_size, width = cache.shape[1:]
        return cls(
            operand((STAGES, KEYS, width), cache.dtype),
            plgpu.Barrier(num_arrivals=copies_per_block(KEYS, page_size), num_barriers=STAGES),
            plgpu.Barrier(num_arrivals=warpgroups) if warpgroups > 1 else None,
            operand((KEYS, width), dtype) if cache.dtype == FP8_CACHE else None,
        )

    def sync(self) -> None:
        if self.together is not None:
            plgpu.barrier_arrive(self.together)
            plgpu.barrier_wait(self.together)

    def start(
        self, steps: jax.Array, locate: Callable[[Any], tuple[Sequence, jax.Array]], once: bool
    ) -> Callable[[jax.Array], None]:
        """Fetch the first of `steps` blocks. `locate(step)` gives a sequence and a first key.

        Returns `release(step)`, which each warpgroup calls once it has read that step's block.
        """

        def fetch(step: jax.Array) -> None:
            @pl.when((step < steps) & (lax.axis_index("warpgroup") == 0))
            def _() -> None:
                (sequence, first_key), stage = locate(step), lax.rem(step, STAGES)
                sequence.fetch(first_key, {0: self.stages.at[stage]}, self.ready.at[stage], once)

        def release(step: jax.Array) -> None:
            self.sync()
            fetch(step + STAGES)

        pl.loop(0, STAGES)(fetch)
        return release

    def acquire(self, step: jax.Array) -> Ref:
        """Wait for a step's block, [KEYS, width]."""
        stage = lax.rem(step, STAGES)
        plgpu.barrier_wait(self.ready.at[stage])
        if self.wide is None:
            return self.stages.at[stage]
        width = self.wide.shape[1]

        @pl.loop(lax.axis_index("warpgroup"), KEYS // 32, step=1 if self.together is None else 2)
        def _(piece: jax.Array) -> None:
            for first in range(0, width, WIDENED_COLUMNS):
                index = pl.ds(piece * 32, 32), pl.ds(first, min(WIDENED_COLUMNS, width - first))
                widen(self.stages.at[stage].at[index], self.wide.at[index])

        plgpu.commit_smem()
        self.sync()
        return self.wide
