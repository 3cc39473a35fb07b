"""`add_rms_norm` on Hopper: a block a token."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ..mosaic import Ref, block_layout, launch, load, store


def add_and_norm(
    branch: jax.Array, token: jax.Array, refs: tuple[Ref, ...], *, eps: float, scale: float
) -> None:
    """Finish one token. `refs` are the stream, the norm's weight, and the two outputs."""
    stream, weight, total_out, normed_out = refs
    layout = block_layout(len(branch))
    gain, before = (load(ref, layout).astype(jnp.float32) for ref in (weight, stream.at[token]))
    total = (before + scale * branch.astype(jnp.float32)).astype(total_out.dtype)
    wide = total.astype(jnp.float32)
    normed = wide * lax.rsqrt((wide * wide).sum() * (1 / len(branch)) + eps) * gain
    store(total_out.at[token], total)
    store(normed_out.at[token], normed.astype(normed_out.dtype))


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

    def body(branch: Ref, *refs: Ref) -> None:
        token = lax.axis_index("token")
        add_and_norm(load(branch.at[token], block_layout(width)), token, refs, eps=eps, scale=scale)

    out = jax.ShapeDtypeStruct(stream.shape, stream.dtype)
    return launch(
        body,
        "add_rms_norm",
        interpret=interpret,
        out_type=(out, out),
        grid=(tokens,),
        grid_names=("token",),
    )(branch, stream, weight)
