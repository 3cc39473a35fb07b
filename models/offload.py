"""Experts whose weights stay in pinned host memory, and come to the device for each pass."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from .changes import is_variable
from .config import Config

# From this many choices an expert, even a step that is three quarters padding needs most experts.
CHOICES_TO_FETCH_ALL = 8
# One layer is in use and one on its way, but XLA may give their buffers three places in turn.
LAYERS_IN_TRANSIT = 3
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


def on_host(tree: Any) -> bool:
    """Whether any array of `tree` is in pinned host memory."""
    return any(jax.typeof(x).memory_space == HOST for x in jax.tree.leaves(tree))


def host_sharding(sharding: Sharding) -> Sharding:
    """The same shards in pinned host memory. Only with a mesh does a shape's type show that."""
    if not isinstance(sharding, NamedSharding):
        [device] = sharding.device_set
        sharding = NamedSharding(Mesh(np.array(device), ()), PartitionSpec())
    return sharding.with_memory_kind("pinned_host")


def visits_all(config: Config, tokens: int) -> bool:
    """Whether so many tokens need nearly all experts, which can then come before their routing."""
    return tokens * config.experts_per_token >= CHOICES_TO_FETCH_ALL * config.num_experts


def fetch[T](tree: T) -> T:
    """The arrays of `tree`, in the device's memory."""
    return jax.tree.map(lambda x: jax.device_put(x, DEVICE) if on_host(x) else x, tree)


@jax.jit
def fetch_chosen[T](experts: T, ids: jax.Array) -> T:
    """`fetch` arrays [E, ...], but only the rows in `ids`, each once. The others are undefined."""
    count = len(jax.tree.leaves(experts)[0])
    is_chosen = (ids.reshape(-1, 1) == jnp.arange(count)).any(0)
    [chosen] = jnp.nonzero(is_chosen, size=count)

    def copy(turn: jax.Array, arrived: T) -> T:
        def row(source: jax.Array, target: jax.Array) -> jax.Array:
            values = fetch(lax.dynamic_slice_in_dim(source, chosen[turn], 1))
            return lax.dynamic_update_slice_in_dim(target, values, chosen[turn], 0)

        return jax.tree.map(row, experts, arrived)

    empty = jax.tree.map(lambda x: lax.empty(x.shape, x.dtype), experts)
    return lax.fori_loop(0, is_chosen.sum(), copy, empty)


class Prefetcher:
    """Fetches the next offloaded layer while the layers before it compute."""

    def __init__(self, layers: Iterable[nnx.Module]) -> None:
        self._waiting = [layer for layer in layers if on_host(layer)]
        self._coming: list[jax.Array] = []

    def arrive[M: nnx.Module, S](self, layer: M, stream: S) -> tuple[M, S]:
        """The layer with its weights on the device, and the stream to give it."""
        if self._waiting and not self._coming:
            self._coming = fetch(_offloaded(self._waiting[0]))
        if not self._waiting or layer is not self._waiting[0]:
            return layer, stream
        del self._waiting[0]
        following = _offloaded(self._waiting[0]) if self._waiting else []
        # Without the barrier, XLA could start all the copies at once, and run out of memory.
        arrived, following, stream = lax.optimization_barrier((self._coming, following, stream))
        self._coming = fetch(following)

        def replace(variable: Any) -> Any:
            return (
                jax.tree.map(lambda _: arrived.pop(0), variable) if on_host(variable) else variable
            )

        return jax.tree.map(replace, layer, is_leaf=is_variable), stream


def _offloaded(layer: nnx.Module) -> list[jax.Array]:
    return list(filter(on_host, jax.tree.leaves(layer)))
