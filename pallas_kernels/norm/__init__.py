"""The residual addition and the RMS norm that follows it."""

import functools

import jax

from ..dispatch import Implementation, check_shapes, needs_multiple, select
from . import hopper, reference


def add_rms_norm(
    stream: jax.Array,
    branch: jax.Array,
    weight: jax.Array,
    *,
    eps: float,
    scale: float = 1.0,
    implementation: Implementation = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Return `stream + scale * branch`, and its RMS norm times `weight`."""
    check_norm(stream, branch, weight)
    return select(
        "add_rms_norm",
        implementation,
        kernel=functools.partial(hopper.add_rms_norm, eps=eps, scale=scale),
        portable=functools.partial(reference.add_rms_norm, eps=eps, scale=scale),
        lacks=needs_multiple(64, width=stream.shape[1])
        or ("the kernel does not take float64" if stream.dtype == "float64" else None),
    )(stream, branch, weight)


def check_norm(stream: jax.Array, branch: jax.Array, weight: jax.Array) -> None:
    check_shapes(
        "add_rms_norm",
        stream=(stream, "tokens width"),
        branch=(branch, "tokens width"),
        weight=(weight, "width"),
    )
