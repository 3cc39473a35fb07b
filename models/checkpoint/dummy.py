"""Random weights for benchmarks, drawn on the device.

The embedding is large and the projections back into the residual stream are small. Tokens
then stay distinct through all layers, and spread over the experts as in a trained model.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

BLOCK = 1 << 22  # values drawn at a time, which bounds the float32 temporaries


def draw_weights(
    shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype
) -> Iterator[tuple[str, jax.Array]]:
    """Each parameter with its values, which are the same every time."""
    random = {path: shape for path, shape in shapes.items() if _fixed(path, shape) is None}
    lowered = {s: _normal.lower(0, 1.0, shape=s, dtype=dtype) for s in set(random.values())}
    with ThreadPoolExecutor() as pool:
        compiled = {shape: pool.submit(program.compile) for shape, program in lowered.items()}
    for seed, (path, shape) in enumerate(shapes.items()):
        if path in random:
            yield path, compiled[shape].result()(seed, _std(path))
        else:
            yield path, jax.device_put(np.full(shape, _fixed(path, shape), dtype))


def _fixed(path: str, shape: tuple[int, ...]) -> float | np.ndarray | None:
    # A DeltaNet's heads remember from about one token to a thousand.
    if path.endswith("a_log"):
        return np.log(np.linspace(1, 16, shape[0]))
    if path.endswith("dt_bias"):
        return np.log(np.geomspace(1e-3, 1 / 16, shape[0]))
    if path.endswith(("bias", "sinks")):
        return 0.0
    return 1.0 if "norm" in path or path.endswith("_scale") else None


def _std(path: str) -> float:
    if path == "embedding.weight":
        return 1.0
    if path.endswith("_conv"):
        return 0.5
    return 0.002 if path.endswith(("attention.out.weight", "down.weight", "moe.down")) else 0.02


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(seed: int, std: float, *, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    rows, columns = math.prod(shape[:-1]), shape[-1]
    block_rows = min(rows, max(1, BLOCK // columns))
    key = jax.random.key(seed)

    def fill(block: jax.Array, weight: jax.Array) -> jax.Array:
        # Drawn in bfloat16 itself, a normal takes only 128 values.
        values = jax.random.normal(jax.random.fold_in(key, block), (block_rows, columns), "float32")
        # The last block's start is clamped, so it overlaps the one before.
        start = (block * block_rows, 0)
        return jax.lax.dynamic_update_slice(weight, (values * std).astype(dtype), start)

    weight = jax.lax.fori_loop(0, -(-rows // block_rows), fill, jnp.zeros((rows, columns), dtype))
    return jnp.reshape(weight, shape)
