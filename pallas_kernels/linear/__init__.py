"""Dense projections."""

from collections.abc import Sequence

import jax

from ..dispatch import Implementation, check_shapes, needs_half_precision, needs_multiple, select
from . import hopper, xla


def linear(
    x: jax.Array, weights: Sequence[jax.Array], *, implementation: Implementation = "auto"
) -> tuple[jax.Array, ...]:
    """`x @ w.T` for each `w` [out, in] of `weights`, in one launch."""
    for w in weights:
        check_shapes("linear", x=(x, "tokens in"), weight=(w, "out in"))
    sizes = {f"width {i}": w.shape[0] for i, w in enumerate(weights)}
    return select(
        "linear",
        implementation,
        kernel=hopper.linear,
        portable=_portable,
        lacks=needs_half_precision(x, *weights) or needs_multiple(64, depth=x.shape[1], **sizes),
        slower="cuBLAS is faster for many tokens" if len(x) > hopper.MAX_TOKENS else None,
    )(x, tuple(weights))


@jax.jit
def _portable(x: jax.Array, weights: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(xla.linear(x, w, x.dtype) for w in weights)
