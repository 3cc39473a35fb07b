"""An expert that every token visits, beside those that it chose."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..linear import portable_linear
from ..quantized import Weight
from .activation import Activation, activate


class Shared(NamedTuple):
    """Its output for `x` counts `sigmoid(x @ gate)` times, or once if there is no `gate`."""

    gate_up: Weight  # [2, I, H]
    down: Weight  # [H, I]
    gate: jax.Array | None = None  # [H]

    def is_like(self, gate_up: Weight, down: Weight) -> bool:
        """Whether it has the shapes and the formats of these experts."""

        def kind(weights: tuple[Weight, Weight], skipped: int) -> tuple[object, ...]:
            leaves, tree = jax.tree.flatten(weights)
            return tree, [(leaf.shape[skipped:], leaf.dtype) for leaf in leaves]

        return kind((self.gate_up, self.down), 0) == kind((gate_up, down), 1)

    def __call__(self, x: jax.Array, activation: Activation) -> jax.Array:
        """The output in float32, in plain XLA."""
        gate, up = portable_linear(x, (self.gate_up[0], self.gate_up[1]), jnp.float32)
        [y] = portable_linear(activate(gate, up, activation).astype(x.dtype), (self.down,))
        if self.gate is None:
            return y.astype(jnp.float32)
        return y * jax.nn.sigmoid((x.astype(jnp.float32) * self.gate).sum(1, keepdims=True))
