"""A quantized weight in the place of a module's parameter."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels.quantized import Quantized, Weight
from pallas_kernels.quantized.weight import FP8_BLOCK

from .changes import Frozen
from .sharding import Roles, Sharded
from .tree import modules_in


class QuantizedWeight(Sharded):
    """Reads like the `nnx.Param` of `dtype` that it replaces, but gives a `Quantized`."""

    def __init__(self, weight: Quantized, roles: Roles, dtype: DTypeLike) -> None:
        self.format = weight.format
        self.rounds_rows = weight.rounds_rows
        self.dtype = jnp.dtype(dtype).name
        self.dimensions = roles
        self.fields = tuple(weight.leaves)
        for name, leaf in weight.leaves.items():
            setattr(self, name, Frozen(leaf))

    @property
    def roles(self) -> Mapping[str, Roles]:
        return self.get_value().leaf_axes(self.dimensions)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.get_value().shape

    def __getitem__(self, index: Any) -> Quantized:
        return self.get_value() if index is ... else self.get_value()[index]

    def get_value(self) -> Quantized:
        leaves = {name: getattr(self, name).get_value() for name in self.fields}
        return Quantized(format=self.format, rounds_rows=self.rounds_rows, **leaves)

    def set_value(self, weight: Quantized) -> None:
        for name in self.fields:
            getattr(self, name).set_value(getattr(weight, name))


def quantization_of(module: nnx.Module) -> str | None:
    """The name under which users ask for the format of a module's quantized weights.

    Where 4 bits are mixed with FP8, it is theirs, which sorts last.
    """
    parts = (part for _, part in modules_in(module) if isinstance(part, QuantizedWeight))
    return max((part.format.removesuffix("_block") for part in parts), default=None)


def as_matrices(weight: Weight) -> list[Weight]:
    """The rows of `weight` [..., out, in], in one matrix unless a block would span two."""
    *leading, out, _ = weight.shape
    if isinstance(weight, Quantized) and weight.format == "fp8_block" and out % FP8_BLOCK:
        return [weight[index] for index in np.ndindex(*leading)]
    axes = len(leading) + 1
    return [jax.tree.map(lambda x: x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:]), weight)]
