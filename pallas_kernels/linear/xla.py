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
    return einsum("tk,nk->tn", x, w).astype(out_dtype)
