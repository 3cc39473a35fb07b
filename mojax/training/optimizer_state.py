"""The optimizer's state: how it is laid out, where it lives and how it gets there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from mojax.training.pieces import Program, read

Tree = Any
HOST_MEMORY = "pinned_host"


class MasterState(NamedTuple):
    masters: tuple[jax.Array | None, ...]  # one for each parameter; None if that is float32
    inner: optax.OptState


def as_stored(state: MasterState) -> MasterState:
    """The state as the host keeps it: every array but a scalar gains a first axis of length 1.

    `jit` hands a donated argument's buffer to the first result of its shape, even one that belongs
    in another memory, and the process then aborts. The axis keeps the two kinds apart.
    """
    return jax.tree.map(lambda x: x[None] if jnp.ndim(x) else x, state)


def as_plain(state: MasterState) -> MasterState:
    return jax.tree.map(lambda x: x.squeeze(0) if jnp.ndim(x) else x, state)


def placed_shapes(shapes: MasterState, params: Tree, on_host: bool) -> MasterState:
    """Give the state's shapes their shardings. What mirrors a parameter is sharded like it."""
    by_path = dict(jax.tree.leaves_with_path(params))
    leaves = list(by_path.values())
    whole = getattr(leaves[0], "sharding", None) if leaves else None
    if isinstance(whole, NamedSharding):
        whole = NamedSharding(whole.mesh, PartitionSpec())

    def place(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
        if path[0].name == "masters":
            owners = [leaves[path[1].idx]]
        else:
            owners = [by_path[path[i:]] for i in range(len(path) + 1) if path[i:] in by_path]
        mirrors = leaf.ndim and owners and jnp.shape(owners[0]) == leaf.shape[on_host:]
        sharding = getattr(owners[0], "sharding", None) if mirrors else whole
        sharding = sharding or jnp.zeros(()).sharding
        if on_host and leaf.ndim:
            sharding = _on_host(sharding)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map_with_path(place, shapes)


def _on_host(sharding: Sharding) -> Sharding:
    if isinstance(sharding, NamedSharding) and sharding.spec:
        sharding = NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec))
    return sharding.with_memory_kind(HOST_MEMORY)


def create(init: Callable[[Tree], MasterState], params: Tree, on_host: bool) -> MasterState:
    """`init(params)`, an array at a time, so that no device has to hold it all."""
    leaves, structure = jax.tree.flatten(params)

    def make(*leaves: jax.Array) -> MasterState:
        state = init(jax.tree.unflatten(structure, leaves))
        return as_stored(state) if on_host else state

    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return jax.tree.map(
            lambda x: jax.device_put(x, jax.memory.Space.Host) if on_host and jnp.ndim(x) else x,
            make(*leaves),
        )
    shapes, state = jax.tree.flatten(placed_shapes(jax.eval_shape(make, *leaves), params, on_host))
    program = Program(lambda *leaves: jax.tree.leaves(make(*leaves)), leaves)
    values = program.constants | dict(zip(program.inputs, leaves))
    arrays = []
    for output, shape in zip(program.outputs, shapes):
        piece = program.piece([output])
        made = dict(zip(piece.outputs, piece(*(values[var] for var in piece.inputs))))
        array = jnp.asarray(read(made, output), shape.dtype)
        arrays.append(jax.device_put(array, shape.sharding, may_alias=False).block_until_ready())
    return jax.tree.unflatten(state, arrays)
