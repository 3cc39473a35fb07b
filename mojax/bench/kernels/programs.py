"""Timing a call that takes less time than the host needs to launch it."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

ROUNDS = 5
ROUND_SECONDS = 0.04

_seeds = itertools.count()


@dataclass(frozen=True)
class Normal:
    """A random array that is yet to be drawn."""

    shape: tuple[int, ...]
    std: float = 1.0
    dtype: str = "bfloat16"


@dataclass(frozen=True)
class Program:
    """`function(turn, *shared)` for each of `turns`, compiled as one. Inputs are NumPy or `Normal`.

    A turn holds the data that a call reads, or picks it out of `shared`. As each call has its own,
    the compiler cannot merge calls, and none finds its data in L2. A loop on the device goes
    through the turns for a given number of laps, so that the host's part can be taken out.
    """

    function: Callable[..., Any]
    turns: Sequence[Any]
    shared: tuple[Any, ...] = ()
    compiler_options: Mapping[str, Any] | None = None

    def trace(self) -> jax.stages.Traced:
        call = jax.jit(self.function)

        def run(laps: jax.Array, turns: Sequence[Any], shared: tuple[Any, ...]) -> jax.Array:
            def lap(index: jax.Array) -> jax.Array:
                # Past a barrier the turns count as new data, and results are computed in full.
                fresh, _ = jax.lax.optimization_barrier((turns, index))
                results = jax.lax.optimization_barrier([call(turn, *shared) for turn in fresh])
                firsts = [x[(0,) * x.ndim].astype(jnp.float32) for x in jax.tree.leaves(results)]
                return jnp.stack(firsts)

            nothing = jnp.zeros_like(jax.eval_shape(lap, laps))
            return jax.lax.fori_loop(0, laps, lambda index, _: lap(index), nothing)

        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._inputs)
        return jax.jit(run).trace(1, *shapes)

    def normals(self) -> set[Normal]:
        return {leaf for leaf in jax.tree.leaves(self._inputs) if isinstance(leaf, Normal)}

    def inputs(self) -> tuple[list[Any], tuple[Any, ...]]:
        """The turns and the shared arrays, on the device."""

        def make(leaf: Any) -> jax.Array:
            return sampler(leaf)(next(_seeds)) if isinstance(leaf, Normal) else jax.device_put(leaf)

        return jax.block_until_ready(jax.tree.map(make, self._inputs))

    def seconds(self, compiled: jax.stages.Compiled) -> float:
        """The time of one call."""
        inputs = self.inputs()
        seconds = median_seconds(lambda laps: compiled(laps, *inputs).block_until_ready())
        return seconds / len(self.turns)

    @property
    def _inputs(self) -> tuple[list[Any], tuple[Any, ...]]:
        return list(self.turns), self.shared


@functools.cache
def sampler(normal: Normal) -> jax.stages.Compiled:
    """A program from a seed to an array."""

    def draw(seed: jax.Array) -> jax.Array:
        values = jax.random.normal(jax.random.key(seed), normal.shape)
        return (normal.std * values).astype(normal.dtype)

    return jax.jit(draw).lower(0).compile()


def median_seconds(run: Callable[[int], object]) -> float:
    """The time of a lap, from what more laps add to `run(1)`. A slow one is repeated less."""

    def timed(laps: int) -> float:
        start = time.perf_counter()
        run(laps)
        return time.perf_counter() - start

    timed(1)  # loads the kernels and records the graph
    if (once := timed(1)) > ROUNDS * ROUND_SECONDS:
        return once
    more = math.ceil(ROUND_SECONDS / once)
    while timed(1 + more) < once + ROUND_SECONDS / 2:  # `once` was mostly the host's
        more *= 4
    return statistics.median((timed(1 + more) - timed(1)) / more for _ in range(ROUNDS))
