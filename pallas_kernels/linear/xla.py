"""A dense projection in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product summed in float32, in which a GPU does not round float32 inputs to TF32."""
    precision = lax.Precision.HIGHEST if jnp.result_type(a, b) == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def linear(x: jax.Array, w: jax.Array, out_dtype: DTypeLike) -> jax.Array:
    """`x[T, K] @ w[N, K].T`, summed in float32."""
    if len(x) == 1 and w.dtype == jnp.bfloat16:
        return lax.platform_dependent(x, w, cpu=_as_two_rows, default=_dot).astype(out_dtype)
    return _dot(x, w).astype(out_dtype)


def _dot(x: jax.Array, w: jax.Array) -> jax.Array:
    return einsum("tk,nk->tn", x, w)


def _as_two_rows(x: jax.Array, w: jax.Array) -> jax.Array:
    # For a lone row, JAX 0.11's CPU backend first widens all of `w`, which is 9 times slower.
    return _dot(jnp.pad(x, ((0, 1), (0, 0))), w)[:1]
