"""Top-k routing."""

import functools
from typing import Any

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
from ..norm import add_rms_norm, check_norm
from ..norm import reference as norm_reference
from ..prefetch import worth_prefetching
from ..quantized import Weight
from . import backward, hopper, hopper_norm, reference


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
    _check(x, router_weight, k, bias)
    bias = None if bias is None else bias.astype(jnp.float32)
    return _route(x, router_weight, bias, None, k, normalize, implementation)


def _route(
    x: jax.Array,
    router_weight: jax.Array,
    bias: jax.Array | None,
    upcoming: jax.Array | None,
    k: int,
    normalize: bool,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    return select(
        "route",
        implementation,
        kernel=functools.partial(hopper.route, k=k, normalize=normalize),
        portable=functools.partial(_portable, k=k, normalize=normalize),
        lacks=_lacks(router_weight, x),
        gradient=backward.gradient(k=k, normalize=normalize),
    )(x, router_weight, bias, upcoming)


def norm_and_route(
    stream: jax.Array,
    branch: jax.Array,
    norm_weight: jax.Array,
    router_weight: jax.Array,
    k: int,
    *,
    eps: float,
    scale: float = 1.0,
    normalize: bool = True,
    bias: jax.Array | None = None,
    gate_up: Weight | None = None,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, ...]:
    """The results of `add_rms_norm`, then those of `route` for the normed rows. For inference.

    For few tokens it is one kernel. If the experts' `gate_up` is read next, some may be prefetched.
    """
    check_norm(stream, branch, norm_weight)
    _check(stream, router_weight, k, bias)
    norming: dict[str, Any] = {"eps": eps, "scale": scale}
    routing: dict[str, Any] = {"k": k, "normalize": normalize}

    def in_two_steps(norm: Any, choose: Any, *arrays: Any) -> tuple[jax.Array, ...]:
        total, x = norm(*arrays[:3], **norming)
        return total, x, *choose(x, *arrays[3:], **routing)

    bias = None if bias is None else bias.astype(jnp.float32)
    upcoming = worth_prefetching(gate_up, len(stream) * k)
    arrays = stream, branch, norm_weight, router_weight, bias, upcoming
    if _lacks(router_weight, stream) or not hopper_norm.takes(len(stream), *router_weight.shape):
        steps = (
            functools.partial(f, implementation=implementation) for f in (add_rms_norm, _route)
        )
        return in_two_steps(*steps, *arrays)
    return select(
        "route",
        implementation,
        kernel=functools.partial(hopper_norm.norm_and_route, **norming, **routing),
        portable=functools.partial(in_two_steps, norm_reference.add_rms_norm, _portable),
        lacks=None,
    )(*arrays)


def _check(x: jax.Array, router_weight: jax.Array, k: int, bias: jax.Array | None) -> None:
    check_shapes(
        "route",
        x=(x, "tokens width"),
        router_weight=(router_weight, "experts width"),
        bias=(bias, "experts"),
    )
    if not 1 <= k <= (experts := len(router_weight)):
        raise ValueError(f"route: k must be between 1 and the {experts} experts; got {k}")


def _lacks(router_weight: jax.Array, x: jax.Array) -> str | None:
    experts, width = router_weight.shape
    return (
        needs_half_precision(x, router_weight)
        or needs_multiple(64, width=width)
        or needs_at_most(hopper.MAX_EXPERTS, experts=experts)
        or ("the kernel takes at least 2 experts" if experts == 1 else None)
    )


@functools.partial(jax.jit, static_argnames=("k", "normalize"))
def _portable(
    x: jax.Array,
    router_weight: jax.Array,
    bias: jax.Array | None,
    _: Any,
    *,
    k: int,
    normalize: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    logits = linear(x, router_weight, jnp.dtype("float32"))
    return reference.choose(logits if bias is None else logits + bias, k, normalize)
