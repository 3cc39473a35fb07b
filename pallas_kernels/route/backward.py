"""The gradient of the routing kernel, from the choices that it made.

The portable path would choose again, which takes a sort and may settle a near tie the other way.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ..dispatch import Gradient
from ..linear.xla import einsum
from . import hopper


def gradient(*, k: int, normalize: bool) -> Gradient:
    def forward(*arrays: Any, interpret: bool) -> tuple[Any, Any]:
        results = hopper.route(*arrays, k=k, normalize=normalize, interpret=interpret)
        return results, (arrays, results)

    return Gradient(forward, lambda saved, cotangents, **_: _backward(saved, cotangents, normalize))


@functools.partial(jax.jit, static_argnums=2)
def _backward(saved: Any, cotangents: Any, normalize: bool) -> tuple[Any, ...]:
    (x, router_weight, bias, _), (weights, ids, logits) = saved
    d_weights, _, d_logits = cotangents
    d_chosen = weights * d_weights
    total = d_chosen.sum(axis=1, keepdims=True)
    if normalize:
        d_chosen -= total * weights
    else:
        d_logits -= total * jax.nn.softmax(logits)
    chosen = ids[:, :, None] == jnp.arange(len(router_weight))
    d_logits += jnp.where(chosen, d_chosen[:, :, None], 0).sum(axis=1)
    rounded = d_logits.astype(x.dtype)
    return (
        einsum("te,eh->th", rounded, router_weight, x.dtype),
        einsum("te,th->eh", rounded, x).astype(x.dtype),
        None if bias is None else d_logits.sum(axis=0),
        None,  # what was prefetched
    )
