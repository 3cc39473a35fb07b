"""Multi-head latent attention (MLA), whose cache holds one short latent a token for all heads."""

import functools

import jax
import jax.numpy as jnp

from ..attention import flash_attention
from ..dispatch import Implementation, check_same_dtype, check_shapes
from ..kv_cache import check_cache_dtype, scales_for
from . import reference, xla
from .reference import Rotation

_FLASH_DIMS = 64, 128, 256  # the head sizes that `flash_attention` has kernels for, both ways


def latent_attention(
    q: jax.Array,
    kv: jax.Array,
    kv_up: jax.Array,
    rotation: Rotation,
    norm: jax.Array,
    *,
    batch_size: int = 1,
    segment_ids: jax.Array | None = None,
    scale: float | None = None,
    eps: float,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Causal attention within `batch_size` rows of flat tokens, as [T, heads, v]. Differentiable.

    The arrays are as for `write_latents` and `paged_latent_attention`, and `segment_ids` as for
    `flash_attention`.
    """
    _check_latents("latent_attention", kv, rotation, norm)
    _check_heads("latent_attention", q, kv_up, rotation, kv.shape[1])
    k, v = reference.expand(reference.finish_latents(kv, rotation, norm, eps), kv_up, q.shape[2])
    dim = max(k.shape[2], v.shape[2])
    if dim > _FLASH_DIMS[0] or implementation in ("mosaic", "interpret"):
        dim = next((size for size in _FLASH_DIMS if size >= dim), dim)
    rows = batch_size, len(q) // max(batch_size, 1), q.shape[1], dim
    out = flash_attention(
        *(reference.pad_heads(x, dim).reshape(rows) for x in (reference.rotate(q, rotation), k, v)),
        causal=True, scale=_scale(q, scale), segment_ids=segment_ids, implementation=implementation,
    )  # fmt: skip
    return out[..., : v.shape[2]].reshape(v.shape)


def write_latents(
    cache: jax.Array,
    kv: jax.Array,
    slots: jax.Array,
    rotation: Rotation,
    norm: jax.Array,
    *,
    eps: float,
    kv_scales: jax.Array | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Store `kv` [T, R + p] in `cache` [pages, page_size, R + p]."""
    _check_latents("write_latents", kv, rotation, norm)
    check_cache_dtype("write_latents", cache, kv=kv)
    kv_scales = scales_for("write_latents", cache, kv_scales)
    return _portable_write(cache, kv, slots, rotation, norm, kv_scales, eps=eps)


def paged_latent_attention(
    q: jax.Array,
    cache: jax.Array,
    kv_up: jax.Array,
    rotation: Rotation,
    page_table: jax.Array,
    kv_lengths: jax.Array,
    query_offsets: jax.Array,
    *,
    scale: float | None = None,
    kv_scales: jax.Array | None = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Causal attention of `q` [T, heads, n + p] over the latents in `cache`, as [T, heads, v]."""
    _check_heads("paged_latent_attention", q, kv_up, rotation, cache.shape[-1])
    indices = (a.astype(jnp.int32) for a in (page_table, kv_lengths, query_offsets))
    kv_scales = scales_for("paged_latent_attention", cache, kv_scales)
    return _portable_paged(q, cache, kv_up, rotation, *indices, kv_scales, scale=_scale(q, scale))


def _scale(q: jax.Array, scale: float | None) -> float:
    return max(q.shape[-1], 1) ** -0.5 if scale is None else float(scale)


def _check_latents(operation: str, kv: jax.Array, rotation: Rotation, norm: jax.Array) -> None:
    cos, sin = ((part, "tokens pairs") for part in rotation)
    check_shapes(operation, cos=cos, sin=sin, norm=(norm, "rank"))
    tokens, pairs = rotation[0].shape
    check_shapes(operation, kv=(kv, f"{tokens} {len(norm) + 2 * pairs}"))


def _check_heads(
    operation: str, q: jax.Array, kv_up: jax.Array, rotation: Rotation, width: int
) -> None:
    cos, sin = ((part, "tokens pairs") for part in rotation)
    check_shapes(operation, q=(q, "tokens heads key_dim"), cos=cos, sin=sin)
    turned = 2 * rotation[0].shape[1]
    check_shapes(operation, kv_up=(kv_up, f"{q.shape[1]} rows {max(width - turned, 0)}"))
    check_same_dtype(operation, q=q, kv_up=kv_up)
    if not 0 <= q.shape[2] - turned <= kv_up.shape[1]:
        raise ValueError(
            f"{operation}: a query of {q.shape[2]} entries must be {turned} rotary ones after at "
            f"most the {kv_up.shape[1]} that kv_up makes"
        )


_portable_write = functools.partial(jax.jit, static_argnames="eps")(reference.write_latents)
_portable_paged = jax.jit(xla.paged_latent_attention, static_argnames="scale")
