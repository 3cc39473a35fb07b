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
ROUND_SECONDS = 0.02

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
    the compiler cannot merge calls, and none finds its data in L2. Going through the turns
    for several `laps` keeps the device busy for longer than the host takes to launch them.
    """

    function: Callable[..., Any]
    turns: Sequence[Any]
    shared: tuple[Any, ...] = ()
    laps: int = 1
    compiler_options: Mapping[str, Any] | None = None

    def trace(self) -> jax.stages.Traced:
        call = jax.jit(self.function)

        def run(turns: Sequence[Any], shared: tuple[Any, ...]) -> jax.Array:
            results: list[Any] = []
            for _ in range(self.laps):
                # Past the barrier the turns count as new data, and results are computed in full.
                lap = [call(turn, *shared) for turn in turns]
                turns, lap = jax.lax.optimization_barrier((turns, lap))
                results += jax.tree.leaves(lap)
            # One small array, as many would be slow to return.
            return jnp.stack([x[(0,) * x.ndim].astype(jnp.float32) for x in results])

        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._inputs)
        return jax.jit(run).trace(*shapes)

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
        seconds = median_seconds(lambda: compiled(*inputs), jax.block_until_ready)
        return seconds / (self.laps * len(self.turns))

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


def median_seconds(launch: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The time of a launch, with many queued at once. A slow one is repeated less."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = launch()
        wait(result)
        return (time.perf_counter() - start) / count

    timed(1)  # loads the kernels and records the graph
    once = timed(1)
    if once > ROUNDS * ROUND_SECONDS:
        return once
    return statistics.median(timed(math.ceil(ROUND_SECONDS / once)) for _ in range(ROUNDS))
