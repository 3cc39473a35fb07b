"""The one decoder that every family runs on, for training and for generation."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from pallas_kernels import Implementation
from pallas_kernels.dispatch import check_implementation

from .attention import Attention, Context, Packed, Paged, flat_positions
from .config import Config
from .layers import MLP, AddNorm, Vocabulary
from .moe import MoE

PAGE_SIZE = 32

type Pages = tuple[jax.Array, ...]  # an entry a layer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """Keys and values for `Decoder.decode`. Each row of the batch owns a run of pages."""

    pages: Pages
    batch_size: int = field(metadata={"static": True})
    max_len: int = field(metadata={"static": True})


def _add_norm(config: Config, dtype: DTypeLike, implementation: Implementation) -> AddNorm:
    return AddNorm(
        config.hidden_size,
        eps=config.norm_eps,
        scale=config.residual_scale,
        dtype=dtype,
        implementation=implementation,
    )


class Layer(nnx.Module):
    """Attention, then experts (`moe`) or a dense `mlp`; the other of the two is None."""

    def __init__(
        self,
        config: Config,
        index: int,
        *,
        dtype: DTypeLike,
        implementation: Implementation,
        rngs: nnx.Rngs,
    ) -> None:
        c = config
        self.attention_norm = _add_norm(c, dtype, implementation)
        self.attention = Attention(
            c.hidden_size, c.num_heads, c.num_kv_heads, c.head_dim,
            rope=c.rope, scale=c.attention_scale, window=c.window(index),
            bias=c.attention_bias, qk_norm=c.qk_norm, norm_eps=c.norm_eps,
            dtype=dtype, implementation=implementation, rngs=rngs,
        )  # fmt: skip
        self.mlp_norm = _add_norm(c, dtype, implementation)
        moe = mlp = None
        if c.is_sparse(index):
            moe = MoE(
                c.hidden_size, c.expert_size, c.num_experts, c.experts_per_token,
                normalize=c.normalize_routing,
                dtype=dtype, implementation=implementation, rngs=rngs,
            )  # fmt: skip
        else:
            mlp = MLP(
                c.hidden_size, c.mlp_size,
                bias=c.mlp_bias, dtype=dtype, implementation=implementation, rngs=rngs,
            )  # fmt: skip
        self.moe, self.mlp = moe, mlp

    def __call__(
        self,
        stream: jax.Array,
        x: jax.Array,
        next_norm: AddNorm,
        positions: jax.Array,
        context: Context,
        pages: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array, jax.Array | None, jax.Array | None]:
        """Return the residual stream, its `next_norm`, the pages and the chosen experts.

        `x` is `attention_norm` of the stream. The layer before applies it, in the same pass that
        adds its own output to the stream.
        """
        with jax.named_scope("attention"):
            branch, pages = self.attention.forward(x, positions, context, pages)
            stream, x = self.mlp_norm(stream, branch)
        if self.moe is None:
            assert self.mlp is not None
            with jax.named_scope("mlp"):
                return *next_norm(stream, self.mlp(x)), pages, None
        with jax.named_scope("moe"):
            stream, x, expert_ids = self.moe.forward(x, stream, next_norm, context.num_tokens)
        return stream, x, pages, expert_ids


def _call_layer(layer: Layer, *arguments: Any) -> Any:
    return layer(*arguments)


_jitted_layer = jax.jit(_call_layer)


class Decoder(nnx.Module):
    """A causal language model."""

    def __init__(
        self,
        config: Config,
        *,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.config = config
        self.implementation = implementation
        self.source: str | None = None  # the folder that the weights were loaded from
        size = config.vocab_size, config.hidden_size
        self.embedding = Vocabulary(*size, dtype=dtype, rngs=rngs)
        self.layers = nnx.List(
            Layer(config, index, dtype=dtype, implementation=implementation, rngs=rngs)
            for index in range(config.num_layers)
        )
        self.norm = _add_norm(config, dtype, implementation)
        self.head = None if config.tie_embeddings else Vocabulary(*size, dtype=dtype, rngs=rngs)

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.embedding.weight.dtype)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Map `tokens` [B, T] to float32 logits [B, T, V].

        A token sees only those with its own `segment_ids` [B, T]. Positions default to 0, 1, ...
        """
        tokens = _as_batch(tokens)
        context = Packed(len(tokens), None if segment_ids is None else jnp.asarray(segment_ids))
        hidden, _, _ = self.forward(
            tokens.reshape(-1), flat_positions(tokens.shape, positions), context
        )
        return self.logits(hidden).reshape(*tokens.shape, -1)

    def init_cache(self, batch_size: int, max_len: int) -> Cache:
        """An empty cache for `decode`, for `batch_size` sequences of up to `max_len` tokens."""
        if batch_size < 1 or max_len < 1:
            raise ValueError(
                f"batch_size and max_len must be positive; got {batch_size}, {max_len}"
            )
        pages = self.init_pages(batch_size * -(-max_len // PAGE_SIZE), PAGE_SIZE)
        return Cache(pages, batch_size, max_len)

    def decode(
        self, tokens: jax.Array, positions: jax.Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """Add `tokens` [B, T] to the cache; return float32 logits [B, T, V] and the cache.

        A row's `positions` are consecutive, and all earlier ones have been decoded. A row whose
        positions are not consecutive, or do not fit the cache, gets NaN logits and writes nothing.
        """
        tokens = _as_batch(tokens)
        batch, length = tokens.shape
        if batch != cache.batch_size or length > cache.max_len:
            raise ValueError(
                f"tokens are {[batch, length]}, but the cache has {cache.batch_size} rows "
                f"of up to {cache.max_len} tokens"
            )
        positions = flat_positions(tokens.shape, positions).reshape(batch, length)
        in_order = positions == positions[:, :1] + jnp.arange(length)
        fits = (in_order & (positions >= 0) & (positions < cache.max_len)).all(1, keepdims=True)
        page_table = jnp.arange(len(cache.pages[0])).reshape(batch, -1)
        context = Paged(
            page_table=page_table,
            kv_lengths=jnp.where(fits[:, 0], positions[:, -1] + 1, length),
            query_offsets=jnp.arange(batch + 1) * length,
            slots=jnp.where(fits, page_table[:, :1] * PAGE_SIZE + positions, -1).reshape(-1),
        )
        hidden, pages, _ = self.forward(
            tokens.reshape(-1), positions.reshape(-1), context, cache.pages
        )
        logits = jnp.where(fits[..., None], self.logits(hidden).reshape(batch, length, -1), jnp.nan)
        return logits, Cache(pages, batch, cache.max_len)

    def init_pages(self, num_pages: int, page_size: int) -> Pages:
        return tuple(
            layer.attention.init_pages(num_pages, page_size, self.dtype) for layer in self.layers
        )

    def forward(
        self, tokens: jax.Array, positions: jax.Array, context: Context, pages: Pages = ()
    ) -> tuple[jax.Array, Pages, tuple[jax.Array, ...]]:
        """Run flat `tokens` [T]; return hidden states, pages and each sparse layer's experts."""
        stream = self.embedding(tokens)
        if self.config.embedding_scale != 1:
            stream = (stream.astype(jnp.float32) * self.config.embedding_scale).astype(self.dtype)
        norms = [*(layer.attention_norm for layer in self.layers), self.norm]
        stream, x = norms[0](stream, jnp.zeros_like(stream))
        # Under `jit`, equal layers are traced and lowered once. It would hide what a user's module
        # changes in itself, which matters in training but not in generation.
        call = _jitted_layer if isinstance(context, Paged) else _call_layer
        written, experts = [], []
        for layer, norm, entry in zip(self.layers, norms[1:], pages or [None] * len(self.layers)):
            stream, x, entry, expert_ids = call(layer, stream, x, norm, positions, context, entry)
            written += [] if entry is None else [entry]
            experts += [] if expert_ids is None else [expert_ids]
        return x, tuple(written), tuple(experts)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Map hidden states [T, H] to float32 logits [T, V]."""
        with jax.named_scope("head"):
            logits = (self.embedding if self.head is None else self.head).logits(hidden)
            return logits if self.config.logit_scale == 1 else logits * self.config.logit_scale


def _as_batch(tokens: jax.Array) -> jax.Array:
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"tokens must be integers of shape [batch, length]; got {tokens.dtype} "
            f"{list(tokens.shape)}"
        )
    return tokens
