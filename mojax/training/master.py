"""Float32 master weights, without which bfloat16 would round small updates away."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from mojax.training.optimizer_state import MasterState, Tree, create


def master_weights(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Run `optimizer` in float32, on its own copy of each parameter that is narrower.

    Applying its updates sets such a parameter to its rounded copy.
    """
    return with_masters(optimizer, lambda step, *arguments: step(*arguments), on_host=False)


def with_masters(
    optimizer: optax.GradientTransformation,
    run: Callable[..., tuple[Tree, MasterState]],
    *,
    on_host: bool,
) -> optax.GradientTransformationExtraArgs:
    """`master_weights`, with each step made by `run(step, state, *arguments)`."""
    if isinstance(optimizer, optax.MultiSteps):  # which only looks like the others
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError(f"optimizer must be one of optax's, got {type(optimizer)}")
    inner = optax.with_extra_args_support(optimizer)

    def new_state(params: Tree) -> MasterState:
        wide = jax.tree.map(_widen, params)
        pairs = zip(jax.tree.leaves(params), jax.tree.leaves(wide))
        return MasterState(tuple(w if _is_narrow(p) else None for p, w in pairs), inner.init(wide))

    def init(params: Tree) -> MasterState:
        return create(new_state, params, on_host)

    def update(
        grads: Tree, state: MasterState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, MasterState]:
        if params is None:
            raise ValueError("this optimizer needs the parameters: update(grads, state, params)")
        if (count := len(jax.tree.leaves(params))) != len(state.masters):
            raise ValueError(f"the state is for {len(state.masters)} parameters, not {count}")

        def step(state: MasterState, grads: Tree, params: Tree) -> tuple[Tree, MasterState]:
            """Return the new value of each narrow parameter, and the update of any other."""
            leaves, structure = jax.tree.flatten(params)
            wide = jax.tree.unflatten(
                structure, [p if m is None else m for p, m in zip(leaves, state.masters)]
            )
            updates, moved = inner.update(jax.tree.map(_widen, grads), state.inner, wide, **extra)
            changes = jax.tree.leaves(updates)
            masters = [m if m is None else m + u for m, u in zip(state.masters, changes)]
            results = [
                u if m is None else m.astype(p.dtype)
                for p, m, u in zip(leaves, masters, changes, strict=True)
            ]
            return jax.tree.unflatten(structure, results), MasterState(tuple(masters), moved)

        results, state = run(step, state, grads, params)
        updates = jax.tree.map(
            lambda p, new: _widen(new) - _widen(p) if _is_narrow(p) else new, params, results
        )
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)


def _is_narrow(array: Any) -> bool:
    dtype = jnp.result_type(array)
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def _widen(array: Any) -> Any:
    return array.astype(jnp.float32) if _is_narrow(array) else array
