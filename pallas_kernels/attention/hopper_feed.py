"""The prefill kernel's third warpgroup, which keeps the other two supplied with keys and values."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..kv_cache.reference import FP8_CACHE
from ..mosaic import Ref, drain, operand
from .hopper_pages import WIDENED_COLUMNS, Sequence, column_parts, copies_per_block, widen

KEYS = 128  # a step, at most
STAGES = 2
MAX_COLUMNS = 256  # of the values that a block sums; more do not fit the registers
WIDENED_AT_ONCE = 4096  # entries; more do not fit this warpgroup's few registers


def keys_per_step(head_dim: int, fp8: bool = False) -> int:
    """A block of keys takes at most 32 KiB of shared memory.

    At head size 512, the queries leave FP8 room to land only beside blocks of half that.
    """
    return 16 if fp8 and head_dim > MAX_COLUMNS else min(KEYS, KEYS * 128 // head_dim)


def _value_blocks(keys: int, columns: int, dtype: DTypeLike) -> Any:
    """The tensor cores sum over at least as many keys as the swizzle is entries wide."""
    span = min(keys, 64)
    transforms = plgpu.TilingTransform((8, span)), plgpu.SwizzleTransform(2 * span)  # type: ignore[abstract]
    return plgpu.SMEM((STAGES, keys, columns), dtype, transforms=transforms)


class Span(NamedTuple):
    """The part of one sequence that a block works on."""

    number: jax.Array
    keys: Sequence
    first_token: jax.Array
    end_token: jax.Array
    shift: jax.Array  # a token's position, less its flat index
    first_key: jax.Array  # a multiple of a step's keys
    steps: jax.Array


class Stages(NamedTuple):
    """The blocks of keys, or of values. FP8 lands in `narrow`, and is widened into a stage."""

    blocks: Ref
    ready: Ref
    free: Ref
    narrow: Ref = None
    landed: Ref = None


class Feed(NamedTuple):
    keys: Stages
    values: Stages

    @classmethod
    def types(cls, cache: jax.Array, dtype: DTypeLike) -> "Feed":
        """The scratch memory, for queries of `dtype`."""
        (page_size, dim), fp8 = cache.shape[3:], cache.dtype == FP8_CACHE
        keys, columns = keys_per_step(dim, fp8), min(dim, MAX_COLUMNS)
        copies = copies_per_block(keys, page_size)

        def stages(blocks: Any) -> Stages:
            ready, free = (
                plgpu.Barrier(num_arrivals=n, num_barriers=STAGES)
                for n in (1 if fp8 else copies, 2)
            )
            if not fp8:
                return Stages(blocks, ready, free)
            narrow = operand(blocks.shape[1:], cache.dtype)
            return Stages(blocks, ready, free, narrow, plgpu.Barrier(num_arrivals=copies))

        values = _value_blocks(keys, columns, jnp.float16 if fp8 else dtype)
        return cls(stages(operand((STAGES, keys, dim), dtype)), stages(values))

    def fetch(self, span: Span, done: jax.Array) -> None:
        """Supply the steps of `span`, which follow `done` others."""

        def land(part: int, start: jax.Array) -> None:
            span.keys.fetch(start, {part: self[part].narrow}, self[part].landed)

        fp8, keys = self.keys.narrow is not None, self.keys.blocks.shape[1]
        if fp8:
            land(0, span.first_key)
            land(1, span.first_key)

        @pl.loop(0, span.steps)
        def _(step: jax.Array) -> None:
            stage, start = lax.rem(done + step, STAGES), span.first_key + step * keys
            for part, (blocks, ready, free, narrow, landed) in enumerate(self):
                pl.when(done + step >= STAGES)(
                    functools.partial(plgpu.barrier_wait, free.at[stage])
                )
                if fp8:
                    plgpu.barrier_wait(landed)
                    _widen_in_pieces(narrow, blocks.at[stage])
                    plgpu.barrier_arrive(ready.at[stage])
                    pl.when(step + 1 < span.steps)(functools.partial(land, part, start + keys))
                else:
                    span.keys.fetch(start, {part: blocks.at[stage]}, ready.at[stage])

    def finish(self, done: jax.Array) -> None:
        drain(done, STAGES, self.keys.free, self.values.free)


def _widen_in_pieces(source: Ref, target: Ref) -> None:
    keys, dim = source.shape
    size = min(keys, WIDENED_AT_ONCE // min(dim, WIDENED_COLUMNS))

    @pl.loop(0, keys // size)
    def _(piece: jax.Array) -> None:
        rows = pl.ds(piece * size, size)
        for narrow, wide in column_parts(source.at[rows], target.at[rows]):
            widen(narrow, wide)

    plgpu.commit_smem()
