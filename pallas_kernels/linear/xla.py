"""A dense projection in plain XLA."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ..quantized import Quantized, Weight, dequantize
from ..quantized.weight import split_row_scales


def einsum(spec: str, a: jax.Array, b: jax.Array, out_dtype: DTypeLike = jnp.float32) -> jax.Array:
    """A product summed in float32, in which a GPU does not round float32 inputs to TF32."""
    precision = lax.Precision.HIGHEST if jnp.result_type(a, b) == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=out_dtype)


def factors(w: Weight, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
    """`w` as a matrix [N, K], in `dtype` if that holds it, and a scale of the outputs.

    Only int4 is rounded, as the kernels round it.
    """
    if not isinstance(w, Quantized):
        return w, None
    if w.format == "fp8":
        return w.values.reshape(-1, w.shape[-1]).astype(dtype), w.scales.reshape(-1)
    if w.format == "fp8_block" or (w.format == "mxfp4" and dtype == jnp.float16):
        return dequantize(w).reshape(-1, w.shape[-1]), None
    numbers, scales = split_row_scales(w)
    matrix = numbers.astype(dtype).reshape(-1, w.shape[-1])
    return matrix, None if scales is None else scales.ravel()


def linear(x: jax.Array, w: Weight, out_dtype: DTypeLike) -> jax.Array:
    """`x[T, K] @ w[N, K].T`, summed in float32."""
    if isinstance(w, Quantized):
        matrix, scale = factors(lax.stop_gradient(w), x.dtype)
        y = linear(x, matrix, jnp.float32)
        return (y if scale is None else y * scale).astype(out_dtype)

    def on_cpu(x: jax.Array, w: jax.Array) -> jax.Array:
        y = times_vector(w, x[0])[None] if len(x) == 1 else einsum("tk,nk->tn", x, w)
        return y.astype(out_dtype)

    # A GPU's matmul rounds its float32 sums as it stores them, which saves a pass.
    on_gpu = partial(einsum, "tk,nk->tn", out_dtype=out_dtype)
    return lax.platform_dependent(x, w, cpu=on_cpu, default=on_gpu)


def times_vector(w: jax.Array, x: jax.Array) -> jax.Array:
    """`w[N, K] @ x[K]` in float32, as one pass over `w` that fuses with a slice or gather of it."""
    return _sum_rows(w.astype(jnp.float32) * x.astype(jnp.float32))


@jax.custom_jvp
def _sum_rows(terms: jax.Array) -> jax.Array:
    # XLA's CPU backend gives a dot or a plain sum to a library, which needs its operand copied out
    # first. A reduction of two arrays stays in the fused, vectorised loop: over twice as fast.
    total, zero = lax.reduce(
        (terms, jnp.zeros_like(terms, jnp.int32)),
        (jnp.float32(0), jnp.int32(0)),
        lambda a, b: (a[0] + b[0], a[1]),
        dimensions=(1,),
    )
    return total + zero  # unused, it would be pruned


_sum_rows.defjvps(lambda tangent, total, terms: tangent.sum(axis=1))
