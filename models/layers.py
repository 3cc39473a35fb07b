"""The small modules that attention, experts and the decoder are made of."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Implementation
from pallas_kernels.linear import linear
from pallas_kernels.linear.xla import linear as xla_linear
from pallas_kernels.norm import add_rms_norm

INIT_STD = 0.02


def normal(shape: tuple[int, ...], dtype: DTypeLike, rngs: nnx.Rngs) -> nnx.Param[jax.Array]:
    return nnx.Param((INIT_STD * jax.random.normal(rngs.params(), shape)).astype(dtype))


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> nnx.Param[jax.Array]:
    return nnx.Param(jnp.zeros(shape, dtype))


def ones(shape: tuple[int, ...], dtype: DTypeLike) -> nnx.Param[jax.Array]:
    return nnx.Param(jnp.ones(shape, dtype))


class Linear(nnx.Module):
    """Maps [T, in_size] to [T, *out_shape]. The weight is [*out_shape, in_size]."""

    def __init__(
        self,
        in_size: int,
        out_shape: tuple[int, ...],
        *,
        bias: bool,
        dtype: DTypeLike,
        implementation: Implementation,
        rngs: nnx.Rngs,
    ) -> None:
        self.implementation = implementation
        self.weight = normal((*out_shape, in_size), dtype, rngs)
        self.bias = zeros(out_shape, dtype) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        *out_shape, in_size = self.weight.shape
        [y] = linear(
            x,
            [self.weight[...].reshape(math.prod(out_shape), in_size)],
            implementation=self.implementation,
        )
        y = y.reshape(len(x), *out_shape)
        return y if self.bias is None else y + self.bias[...]


class MLP(nnx.Module):
    """A dense SwiGLU layer."""

    def __init__(
        self,
        hidden_size: int,
        width: int,
        *,
        bias: bool,
        dtype: DTypeLike,
        implementation: Implementation,
        rngs: nnx.Rngs,
    ) -> None:
        def project(in_size: int, *out_shape: int) -> Linear:
            return Linear(
                in_size, out_shape, bias=bias, dtype=dtype, implementation=implementation, rngs=rngs
            )

        self.gate_up = project(hidden_size, 2, width)
        self.down = project(width, hidden_size)

    def __call__(self, x: jax.Array) -> jax.Array:
        both = self.gate_up(x).astype(jnp.float32)
        activation = (jax.nn.silu(both[:, 0]) * both[:, 1]).astype(x.dtype)
        return self.down(activation)


class AddNorm(nnx.Module):
    """Adds a branch's output to the residual stream, and norms the sum for the next branch."""

    def __init__(
        self,
        size: int,
        *,
        eps: float,
        scale: float,
        dtype: DTypeLike,
        implementation: Implementation,
    ) -> None:
        self.eps = eps
        self.scale = scale
        self.implementation = implementation
        self.weight = ones((size,), dtype)

    def __call__(self, stream: jax.Array, branch: jax.Array) -> tuple[jax.Array, jax.Array]:
        return add_rms_norm(
            stream,
            branch,
            self.weight[...],
            eps=self.eps,
            scale=self.scale,
            implementation=self.implementation,
        )


class Vocabulary(nnx.Module):
    """A vector for each token id: the embedding, the output layer, or both."""

    def __init__(self, size: int, hidden_size: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.weight = normal((size, hidden_size), dtype, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Look up `tokens`. An id outside the vocabulary gives NaN, not another token's vector."""
        return self.weight[...].at[tokens].get(mode="fill", wrap_negative_indices=False)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return xla_linear(hidden, self.weight[...], jnp.dtype("float32"))
