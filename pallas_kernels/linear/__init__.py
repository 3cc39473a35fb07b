"""Dense projections."""

from collections.abc import Sequence

import jax

from ..dispatch import Implementation, check_shapes, needs_half_precision, needs_multiple, select
from ..quantized import Quantized, Weight
from ..quantized.activations import round_for
from . import hopper, xla


def linear(
    x: jax.Array, weights: Sequence[Weight], *, implementation: Implementation = "auto"
) -> tuple[jax.Array, ...]:
    """`x @ w.T` for each `w` [out, in] of `weights`, in one launch.

    FP8 weights multiply `x` rounded to FP8.
    """
    for w in weights:
        if isinstance(w, Quantized):
            w.check("linear")
        check_shapes("linear", x=(x, "tokens in"), weight=(w, "out in"))
    return select(
        "linear",
        implementation,
        kernel=hopper.linear,
        portable=_portable,
        lacks=lacks(x, weights),
        slower="cuBLAS is faster for many tokens" if len(x) > hopper.MAX_TOKENS else None,
    )(x, tuple(weights))


def lacks(x: jax.Array, weights: Sequence[Weight]) -> str | None:
    """Why the kernel cannot take these arguments, if it cannot."""
    if any(isinstance(w, Quantized) for w in weights):
        return "the weights are quantized"
    sizes = {f"width {i}": w.shape[0] for i, w in enumerate(weights)}
    return needs_half_precision(x, *weights) or needs_multiple(64, depth=x.shape[1], **sizes)


@jax.jit
def _portable(x: jax.Array, weights: tuple[Weight, ...]) -> tuple[jax.Array, ...]:
    return tuple(xla.linear(round_for(w, x), w, x.dtype) for w in weights)
