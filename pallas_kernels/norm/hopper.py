"""`add_rms_norm` on Hopper: a block a token."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ..mosaic import Ref, block_layout, launch, load, store


def add_and_norm(
    branch: Callable[[], jax.Array],
    token: jax.Array,
    refs: tuple[Ref, ...],
    *,
    eps: float,
    scale: float,
) -> None:
    """Finish one token. `refs` are the stream, the norm's weight, and the two outputs.

    Those load while `branch()` does.
    """
    stream, weight, total_out, normed_out = refs
    layout = block_layout(weight.shape[0])
    loaded = load(weight, layout), load(stream.at[token], layout), branch()
    gain, before, added = (x.astype(jnp.float32) for x in loaded)
    total = (before + scale * added).astype(total_out.dtype)
    wide = total.astype(jnp.float32)
    normed = wide * lax.rsqrt((wide * wide).sum() * (1 / len(wide)) + eps) * gain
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
        row = functools.partial(load, branch.at[token], block_layout(width))
        add_and_norm(row, token, refs, eps=eps, scale=scale)

    out = jax.ShapeDtypeStruct(stream.shape, stream.dtype)
    return launch(
        body,
        "add_rms_norm",
        interpret=interpret,
        out_type=(out, out),
        grid=(tokens,),
        grid_names=("token",),
    )(branch, stream, weight)
