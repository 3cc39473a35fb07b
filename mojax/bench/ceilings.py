"""How fast a device reads its memory and multiplies matrices."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Ceilings:
    read_bytes_per_s: float
    matmul_flops: float
    source: str = "known"

    @property
    def fp8_flops(self) -> float:
        """Scaled as measured on an H100. All known ceilings are Hopper's; others may lack FP8."""
        return self.matmul_flops * (1488 / 726 if self.source == "known" else 1)


# Measured with tuned kernels, which reach more than the quick probes below.
KNOWN = {
    ("NVIDIA H100 80GB HBM3", "bfloat16"): Ceilings(3.10e12, 726e12),
    ("NVIDIA H200", "bfloat16"): Ceilings(4.3e12, 788e12),
}

_READ_SHAPE = (2**14, 2**12)  # 256 MiB of float32: beyond the caches, yet room is left for it
_ROUNDS = 3


@functools.cache
def ceilings(dtype: str, *, roomy: bool = False) -> Ceilings:
    """The default device's ceilings: known ones, or else measured in a second or two.

    With `roomy`, a GPU's probes take 2 GiB, so that even a slow host cannot hold them back.
    """
    device = jax.devices()[0]
    if known := KNOWN.get((device.device_kind, dtype)):
        return known
    calls, size = (1, 1024) if device.platform == "cpu" else (20, 4096)
    rows, columns = _READ_SHAPE
    if roomy and device.platform != "cpu":
        rows, size = 8 * rows, 2 * size

    # A backend may be good at only one of these two ways to read an array.
    data, row = jnp.ones((rows, columns)), jnp.ones(columns)
    read = min(_seconds(jnp.sum, calls, data), _seconds(jnp.matmul, calls, data, row))
    # Where the device lacks `dtype`, an engine does best to compute in float32.
    squares = (jnp.ones((size, size), name) for name in {dtype, "float32"})
    matmul = min(_seconds(jnp.matmul, calls, square, square) for square in squares)
    return Ceilings(data.nbytes / read, 2 * size**3 / matmul, source="measured")


def _seconds(function: Callable[..., jax.Array], calls: int, *arguments: jax.Array) -> float:
    """A call's best time. Queueing several calls hides the cost of launching them."""
    compiled = jax.jit(function)
    compiled(*arguments).block_until_ready()
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            result = compiled(*arguments)
        result.block_until_ready()
        rounds.append((time.perf_counter() - start) / calls)
    return min(rounds)
