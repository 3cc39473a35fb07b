"""Top-k routing."""

import functools

import jax
import jax.numpy as jnp

from ..dispatch import (
    Implementation,
    check_shapes,
    needs_at_most,
    needs_half_precision,
    needs_multiple,
    select,
)
from ..linear.xla import linear
from . import backward, hopper, reference


def route(
    x: jax.Array,
    router_weight: jax.Array,
    k: int,
    *,
    normalize: bool = True,
    bias: jax.Array | None = None,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Choose `k` experts for each row of `x` [T, H], by its products with `router_weight` [E, H].

    Returns float32 weights [T, k], expert ids [T, k] from the best down, and float32 logits [T, E].
    The weights are a softmax over the chosen experts if `normalize`, else over all. Ties go to
    the lower id, and a row of NaN still gets `k` distinct ids. `bias` [E] is added to the logits,
    in float32.
    """
    check_shapes(
        "route",
        x=(x, "tokens width"),
        router_weight=(router_weight, "experts width"),
        bias=(bias, "experts"),
    )
    experts, width = router_weight.shape
    if not 1 <= k <= experts:
        raise ValueError(f"route: k must be between 1 and the {experts} experts; got {k}")
    return select(
        "route",
        implementation,
        kernel=functools.partial(hopper.route, k=k, normalize=normalize),
        portable=functools.partial(_portable, k=k, normalize=normalize),
        lacks=needs_half_precision(x, router_weight)
        or needs_multiple(64, width=width)
        or needs_at_most(hopper.MAX_EXPERTS, experts=experts)
        or ("the kernel takes at least 2 experts" if experts == 1 else None),
        gradient=backward.gradient(k=k, normalize=normalize),
    )(x, router_weight, None if bias is None else bias.astype(jnp.float32))


@functools.partial(jax.jit, static_argnames=("k", "normalize"))
def _portable(
    x: jax.Array, router_weight: jax.Array, bias: jax.Array | None, *, k: int, normalize: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits = linear(x, router_weight, jnp.dtype("float32"))
    return reference.choose(logits if bias is None else logits + bias, k, normalize)
