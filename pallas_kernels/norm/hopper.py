"""`add_rms_norm` on Hopper: a block a token."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ..mosaic import Ref, await_previous, launch, start_next


@functools.partial(jax.jit, static_argnames=("eps", "scale", "interpret"))
def add_rms_norm(
    stream: jax.Array,
    branch: jax.Array,
    weight: jax.Array,
    *,
    eps: float,
    scale: float,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    tokens, width = stream.shape

    def body(stream: Ref, branch: Ref, weight: Ref, total_out: Ref, normed_out: Ref) -> None:
        token = lax.axis_index("token")
        start_next(interpret)
        await_previous(interpret)
        gain = weight[...].astype(jnp.float32)
        total = stream[token].astype(jnp.float32) + scale * branch[token].astype(jnp.float32)
        total = total.astype(total_out.dtype)
        wide = total.astype(jnp.float32)
        normed = wide * lax.rsqrt((wide * wide).sum() * (1 / width) + eps) * gain
        total_out[token] = total
        normed_out[token] = normed.astype(normed_out.dtype)

    out = jax.ShapeDtypeStruct(stream.shape, stream.dtype)
    return launch(
        body,
        "add_rms_norm",
        interpret=interpret,
        out_type=(out, out),
        grid=(tokens,),
        grid_names=("token",),
    )(stream, branch, weight)
