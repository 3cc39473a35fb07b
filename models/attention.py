"""Grouped-query attention, over packed sequences or over a paged cache."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Implementation, flash_attention, paged_attention
from pallas_kernels.kv_cache import FP8_CACHE, project_and_write_kv, rotate_and_write_kv
from pallas_kernels.kv_cache.reference import rotate_qk
from pallas_kernels.linear import linear
from pallas_kernels.quantized import Weight

from .config import Rope
from .layers import Linear, normal, ones, zeros
from .quantized import Frozen
from .rope import rotation
from .sharding import Axes, Roles, Sharded, psum


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """The flat tokens are `batch_size` whole rows; a token sees its own segment of its row."""

    batch_size: int = field(metadata={"static": True})
    segment_ids: jax.Array | None = None  # [B, T]

    num_tokens = None

    @property
    def is_live(self) -> jax.Array | None:
        """Which flat tokens are not padding, which has a negative segment id."""
        return None if self.segment_ids is None else self.segment_ids.reshape(-1) >= 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paged:
    """The flat tokens continue sequences whose keys and values lie in pages. Padding comes last."""

    page_table: jax.Array  # [S, max_pages]
    kv_lengths: jax.Array  # [S], counting the new tokens
    query_offsets: jax.Array  # [S + 1]: where each sequence's new tokens start
    slots: jax.Array  # [T]: where each token is cached; -1 for padding

    is_live = None

    @property
    def num_tokens(self) -> jax.Array:
        return self.query_offsets[-1]


type Context = Packed | Paged


class QKV(Sharded):
    """The query, key and value projections. Each weight is [heads * head_dim, hidden_size]."""

    def __init__(
        self,
        hidden_size: int,
        q_size: int,
        kv_size: int,
        *,
        bias: bool,
        dtype: DTypeLike,
        implementation: Implementation,
        rngs: nnx.Rngs,
    ) -> None:
        self.implementation = implementation
        self.q = normal((q_size, hidden_size), dtype, rngs)
        self.k = normal((kv_size, hidden_size), dtype, rngs)
        self.v = normal((kv_size, hidden_size), dtype, rngs)
        self.q_bias = zeros((q_size,), dtype) if bias else None
        self.k_bias = zeros((kv_size,), dtype) if bias else None
        self.v_bias = zeros((kv_size,), dtype) if bias else None

    @property
    def roles(self) -> Mapping[str, Roles]:
        heads = {"q": "tensor", "k": "kv", "v": "kv"}
        biases = {f"{name}_bias": (role,) for name, role in heads.items()}
        return {**{name: (role, "hidden") for name, role in heads.items()}, **biases}

    @property
    def weights(self) -> tuple[Weight, Weight, Weight]:
        return self.q[...], self.k[...], self.v[...]

    def __call__(self, x: jax.Array) -> list[jax.Array]:
        ys = linear(x, self.weights, implementation=self.implementation)
        biases = self.q_bias, self.k_bias, self.v_bias
        return [y if b is None else y + b[...] for y, b in zip(ys, biases, strict=True)]


class Attention(Sharded):
    """Causal self-attention with rotary positions. `window` counts the current token.

    With `sinks`, each head's softmax has one more logit, which is learned and has no value.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        rope: Rope | None = None,
        scale: float | None = None,
        window: int | None = None,
        bias: bool = False,
        qkv_bias: bool = False,
        qk_norm: bool = False,
        qk_norm_across_heads: bool = False,
        clip_qkv: float | None = None,
        sinks: bool = False,
        norm_eps: float = 1e-6,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        self.num_kv_heads = num_kv_heads
        self.head_dim = head_dim
        self.rope = rope or Rope()
        self.scale = scale
        self.window = window
        self.norm_eps = norm_eps
        self.qk_norm_across_heads = qk_norm_across_heads
        self.clip_qkv = clip_qkv
        self.implementation = implementation
        q_size, kv_size = num_heads * head_dim, num_kv_heads * head_dim
        self.qkv = QKV(
            hidden_size, q_size, kv_size,
            bias=bias or qkv_bias, dtype=dtype, implementation=implementation, rngs=rngs,
        )  # fmt: skip
        self.out = Linear(
            q_size, (hidden_size,),
            split="in", bias=bias, dtype=dtype, implementation=implementation, rngs=rngs,
        )  # fmt: skip
        q_normed, k_normed = (q_size, kv_size) if qk_norm_across_heads else (head_dim, head_dim)
        self.q_norm = ones((q_normed,), dtype) if qk_norm else None
        self.k_norm = ones((k_normed,), dtype) if qk_norm else None
        self.sinks = zeros((num_heads,), jnp.float32) if sinks else None
        # What a checkpoint has keys and values divided by in an FP8 cache: float32 [2].
        self.cache_scales: Frozen | None = nnx.data(None)

    @property
    def roles(self) -> Mapping[str, Roles]:
        norms = {"q_norm": ("tensor",), "k_norm": ("kv",)} if self.qk_norm_across_heads else {}
        return {"sinks": ("tensor",), **norms}

    def __call__(
        self,
        x: jax.Array,
        *,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Attend within each row of `x` [B, T, hidden_size]."""
        if x.ndim != 3:
            raise ValueError(f"x must be [batch, tokens, hidden_size]; got {list(x.shape)}")
        positions = flat_positions(x.shape[:2], positions)
        y, _ = self.forward(x.reshape(-1, x.shape[2]), positions, Packed(len(x), segment_ids), None)
        return y.reshape(x.shape)

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """The shape of one page of the cache, heads first."""
        return self.num_kv_heads, 2, page_size, self.head_dim

    def forward(
        self, x: jax.Array, positions: jax.Array, context: Context, pages: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None]:
        """Attend with flat tokens `x` [T, hidden_size]; return the output and the pages."""
        cos_sin = rotation(self.rope, self.head_dim, positions)
        norms = None if self.qk_norm_across_heads else self._norms()
        sinks = None if self.sinks is None else self.sinks[...]

        if isinstance(context, Paged):
            assert pages is not None
            arrays = context.slots, cos_sin, norms
            options: dict[str, Any] = {"eps": self.norm_eps, "implementation": self.implementation}
            is_plain = not self.qk_norm_across_heads and self.clip_qkv is None
            if is_plain and type(self.qkv) is QKV and self.qkv.q_bias is None:  # only the matmuls
                pages, q = project_and_write_kv(pages, x, self.qkv.weights, *arrays, **options)
            else:
                pages, q = rotate_and_write_kv(pages, self._heads(x), *arrays, **options)
            y = paged_attention(
                q, pages, context.page_table, context.kv_lengths,
                query_offsets=context.query_offsets, sinks=sinks,
                scale=self.scale, window=self.window, implementation=self.implementation,
            )  # fmt: skip
        else:
            q, k, v = self._heads(x)
            q, k = rotate_qk(q, k, cos_sin, norms, self.norm_eps)
            y = flash_attention(
                *(part.reshape(context.batch_size, -1, *part.shape[1:]) for part in (q, k, v)),
                causal=True, segment_ids=context.segment_ids, sinks=sinks,
                scale=self.scale, window=self.window, implementation=self.implementation,
            )  # fmt: skip
        return self.out(y.reshape(len(x), -1)), pages

    def _heads(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        q, k, v = self.qkv(x)
        if self.qk_norm_across_heads and (norms := self._norms()):
            q = self._norm_across(q, norms[0], self.layout.tensor)
            k = self._norm_across(k, norms[1], self.layout.kv)
        if self.clip_qkv is not None:
            q, k, v = (jnp.clip(y, -self.clip_qkv, self.clip_qkv) for y in (q, k, v))
        q, k, v = (y.reshape(len(x), -1, self.head_dim) for y in (q, k, v))
        return q, k, v

    def _norms(self) -> tuple[jax.Array, jax.Array] | None:
        if self.q_norm is None or self.k_norm is None:
            return None
        return self.q_norm[...], self.k_norm[...]

    def _norm_across(self, y: jax.Array, weight: jax.Array, axes: Axes) -> jax.Array:
        """RMSNorm of rows whose columns the devices of `axes` share."""
        wide = y.astype(jnp.float32)
        mean = psum(jnp.square(wide).mean(1, keepdims=True), axes) / psum(1, axes)
        return (wide * jax.lax.rsqrt(mean + self.norm_eps) * weight).astype(y.dtype)


def cache_dtype(kv_cache_dtype: str, model_dtype: DTypeLike) -> jnp.dtype:
    """The dtype of a cache's arrays. The names are vLLM's."""
    own = jnp.dtype(model_dtype)
    if kv_cache_dtype not in ("auto", own.name, "fp8", "fp8_e4m3"):
        raise ValueError(
            f"kv_cache_dtype must be 'auto', 'fp8' or the model's {own.name!r}, "
            f"got {kv_cache_dtype!r}"
        )
    return FP8_CACHE if kv_cache_dtype.startswith("fp8") else own


def flat_positions(shape: tuple[int, ...], positions: jax.Array | None) -> jax.Array:
    """Flatten the positions of [B, T] tokens; by default each row counts from 0."""
    if positions is None:
        return jnp.tile(jnp.arange(shape[1]), shape[0])
    positions = jnp.asarray(positions)
    if positions.shape not in (shape, shape[1:], (1, shape[1])):
        raise ValueError(f"positions must be {list(shape)}; got {list(positions.shape)}")
    return jnp.broadcast_to(positions, shape).reshape(-1)
