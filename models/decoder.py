"""The one decoder that every family runs on, for training and for generation.

A public method checks its arguments, then runs its private twin on each device.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, PartitionSpec
from jax.typing import DTypeLike

from pallas_kernels import Implementation
from pallas_kernels.dispatch import check_implementation

from . import offload
from .attention import Context, Packed, Paged, cache_dtype, flat_positions
from .block import Layer, add_norm
from .config import Config
from .mesh import decoder_layout, padded_expert_size, two_axes
from .quantized import quantization_of
from .routing import Routed, Routing, summarize
from .sharding import Axes, Layout, Sharded, gather_weights
from .state import apply_changes, with_changes
from .vocabulary import Vocabulary

PAGE_SIZE = 32

type Pages = tuple[jax.Array, ...]  # an entry a layer


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """Keys and values for `Decoder.decode`. Each row of the batch owns a run of pages."""

    pages: Pages
    batch_size: int = field(metadata={"static": True})
    max_len: int = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Batch:
    """Arrays that start with [B, T], and the options that a device needs to know."""

    tokens: jax.Array
    positions: jax.Array
    segment_ids: jax.Array | None = None
    routed_experts: jax.Array | None = None
    remat: bool = field(default=False, metadata={"static": True})


def _call_layer(layout: Layout, layer: Layer, stream: jax.Array, *arguments: Any) -> Any:
    return gather_weights(layer, layout, after=stream)(stream, *arguments)


# Under `jit`, equal layers are traced and lowered once. It would hide what a user's module changes
# in itself, which matters in training but not in generation.
_jitted_layer = jax.jit(_call_layer, static_argnums=0)


def _recomputed_layer(layout: Layout, layer: Layer, *arguments: Any) -> Any:
    """The backward pass runs the layer again, and gathers its weights again."""
    call = partial(with_changes, partial(_call_layer, layout))
    result, changes = jax.checkpoint(call)(layer, *arguments)
    apply_changes(layer, changes)
    return result


class Decoder(nnx.Module):
    """A causal language model.

    On a `mesh`, sequences are split over the axis `data`, and heads, widths and the vocabulary over
    `tensor`. `enable_expert_parallel` spreads whole experts over both instead. `fully_sharded` also
    splits the matrices over `data`, and gathers each layer's when it runs (ZeRO-3).
    """

    def __init__(
        self,
        config: Config,
        *,
        mesh: Mesh | AbstractMesh | None = None,
        enable_expert_parallel: bool = False,
        fully_sharded: bool = False,
        dtype: DTypeLike = jnp.float32,
        implementation: Implementation = "auto",
        rngs: nnx.Rngs,
    ) -> None:
        check_implementation(implementation)
        self.config = config
        self.layout = layout = decoder_layout(config, mesh, enable_expert_parallel, fully_sharded)
        self.implementation = implementation
        self.source: str | None = None  # the folder that the weights were loaded from

        def vocabulary() -> Vocabulary:
            size, parts = (config.vocab_size, config.hidden_size), layout.size(layout.tensor)
            options: dict[str, Any] = {"dtype": dtype, "implementation": implementation}
            return layout.apply(Vocabulary(*size, multiple=parts, rngs=rngs, **options))

        self.embedding = vocabulary()
        layer = partial(
            Layer, config, padded_expert_size=padded_expert_size(config, layout),
            dtype=dtype, implementation=implementation, rngs=rngs,
        )  # fmt: skip
        self.layers = nnx.List(layout.apply(layer(i)) for i in range(config.num_layers))
        self.norm = layout.apply(add_norm(config, dtype, implementation))
        self.head = None if config.tie_embeddings else vocabulary()

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.embedding.weight.dtype)

    @property
    def quantization(self) -> str | None:
        """How the quantized weights are stored, if there are any: "fp8" or "mxfp4"."""
        return quantization_of(self)

    @property
    def mesh(self) -> Mesh | AbstractMesh | None:
        """The mesh that the model is on, with the axes `data` and `tensor`, if it was given one."""
        return two_axes(self.layout)

    def __call__(
        self,
        tokens: jax.Array,
        *,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
    ) -> jax.Array:
        """Map `tokens` [B, T] to float32 logits [B, T, V].

        A token sees only those with its own `segment_ids` [B, T]; a negative one marks padding.
        Positions default to 0, 1, ...
        """
        batch, rows = self._batch(tokens, positions, segment_ids), self.layout.batch
        return self.layout.call(Decoder._logits, self, batch, specs=(rows, rows))[: len(tokens)]

    def _logits(self, batch: _Batch) -> jax.Array:
        return self.logits(self._packed(batch)[0]).reshape(*batch.tokens.shape, -1)

    def token_logprobs(
        self,
        tokens: jax.Array,
        *,
        positions: jax.Array | None = None,
        segment_ids: jax.Array | None = None,
        routed_experts: jax.Array | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, Routing]:
        """The log-prob [B, T - 1] of each token after the first, without holding all logits.

        It is 0 for padding and for the first token of a segment. `routed_experts` [B, T, L, k]
        replaces the routers' choices, except where it is -1; it may lack the last token. With
        `remat`, the backward pass computes each layer again instead of keeping its activations.
        """
        batch = self._batch(tokens, positions, segment_ids, routed_experts)
        rows, whole = self.layout.batch, PartitionSpec()
        logprobs, routing = self.layout.call(
            Decoder._token_logprobs, self, replace(batch, remat=bool(remat)),
            specs=(rows, (rows, Routing._make((whole, whole, whole, rows)))),
        )  # fmt: skip
        return logprobs[: len(tokens)], routing._replace(experts=routing.experts[: len(tokens)])

    def _token_logprobs(self, batch: _Batch) -> tuple[jax.Array, Routing]:
        hidden, routed = self._packed(batch)
        tokens = batch.tokens
        segments = jnp.zeros_like(tokens) if batch.segment_ids is None else batch.segment_ids
        counts = (segments >= 0) & (segments == jnp.roll(segments, -1, axis=1))
        targets = jnp.where(counts, jnp.roll(tokens, -1, axis=1), 0).reshape(-1)
        with jax.named_scope("head"):
            logprobs = self._output(hidden).logprobs(hidden, targets, self.config.logit_scale)
        if batch.routed_experts is not None:  # an unknown expert gives NaN, as a token does
            is_unknown = (batch.routed_experts >= self.config.num_experts).any((2, 3))
            logprobs = jnp.where(is_unknown.reshape(-1), jnp.nan, logprobs)
        routing = summarize(routed, segments >= 0, self.config.num_experts, self.layout.data)
        return jnp.where(counts, logprobs.reshape(tokens.shape), 0)[:, :-1], routing

    def init_cache(self, batch_size: int, max_len: int, kv_cache_dtype: str = "auto") -> Cache:
        """An empty cache for `decode`, for `batch_size` sequences of up to `max_len` tokens."""
        if batch_size < 1 or max_len < 1:
            raise ValueError(
                f"batch_size and max_len must be positive; got {batch_size}, {max_len}"
            )
        rows = -(-batch_size // self.layout.size(self.layout.data))
        pages = self.init_pages(rows * -(-max_len // PAGE_SIZE), PAGE_SIZE, kv_cache_dtype)
        return Cache(pages, batch_size, max_len)

    def decode(
        self, tokens: jax.Array, positions: jax.Array, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        """Add `tokens` [B, T] to the cache; return float32 logits [B, T, V] and the cache.

        A row's `positions` are consecutive, and all earlier ones have been decoded. A row whose
        positions are not consecutive, or do not fit the cache, gets NaN logits and writes nothing.
        """
        batch = self._batch(tokens, positions)
        shape = [len(tokens), batch.tokens.shape[1]]
        if shape[0] != cache.batch_size or shape[1] > cache.max_len:
            raise ValueError(
                f"tokens are {shape}, but the cache has {cache.batch_size} rows "
                f"of up to {cache.max_len} tokens"
            )
        specs = self.layout.batch, replace(cache, pages=self.pages_spec())
        logits, cache = self.layout.call(Decoder._decode, self, batch, cache, specs=(specs, specs))
        return logits[: len(tokens)], cache

    def _decode(self, batch: _Batch, cache: Cache) -> tuple[jax.Array, Cache]:
        (rows, length), positions = batch.tokens.shape, batch.positions
        in_order = positions == positions[:, :1] + jnp.arange(length)
        fits = (in_order & (positions >= 0) & (positions < cache.max_len)).all(1, keepdims=True)
        page_table = jnp.arange(len(cache.pages[0])).reshape(rows, -1)
        context = Paged(
            page_table=page_table,
            kv_lengths=jnp.where(fits[:, 0], positions[:, -1] + 1, length),
            query_offsets=jnp.arange(rows + 1) * length,
            slots=jnp.where(fits, page_table[:, :1] * PAGE_SIZE + positions, -1).reshape(-1),
        )
        hidden, pages, _ = self.forward(
            batch.tokens.reshape(-1), positions.reshape(-1), context, cache.pages
        )
        logits = jnp.where(fits[..., None], self.logits(hidden).reshape(rows, length, -1), jnp.nan)
        return logits, replace(cache, pages=pages)

    def init_pages(self, num_pages: int, page_size: int, kv_cache_dtype: str = "auto") -> Pages:
        """An empty cache with `num_pages` for each replica, in the model's dtype or in "fp8"."""
        layout, dtype = self.layout, cache_dtype(kv_cache_dtype, self.dtype)
        count = layout.size(layout.data) * num_pages
        return tuple(
            layout.zeros((count, *layer.attention.page_shape(page_size)), dtype, spec)
            for layer, spec in zip(self.layers, self.pages_spec(), strict=True)
        )

    def pages_spec(self) -> Any:
        """How the devices split each layer's pages. An attention put in later keeps its heads."""

        def heads(attention: nnx.Module) -> Axes:
            parts = (part for _, part in nnx.iter_modules(attention) if isinstance(part, Sharded))
            return next((part.layout.kv for part in parts), ())

        data, kv = self.layout.data, self.layout.kv
        return tuple(
            PartitionSpec(data or None, (kv and heads(layer.attention)) or None)
            for layer in self.layers
        )

    def forward(
        self,
        tokens: jax.Array,
        positions: jax.Array,
        context: Context,
        pages: Pages = (),
        *,
        replay: jax.Array | None = None,
        remat: bool = False,
    ) -> tuple[jax.Array, Pages, list[Routed]]:
        """Run a device's flat `tokens` [T]; return hidden states, pages and the routing."""
        stream = gather_weights(self.embedding, self.layout)(tokens)
        if self.config.embedding_scale != 1:
            stream = (stream.astype(jnp.float32) * self.config.embedding_scale).astype(self.dtype)
        norms = [*(layer.attention_norm for layer in self.layers), self.norm]
        stream, x = norms[0](stream, jnp.zeros_like(stream))
        call: Any = _recomputed_layer if remat else _call_layer
        call = _jitted_layer if isinstance(context, Paged) else call
        visits_all = offload.visits_all(self.config, len(tokens))
        ahead = offload.Prefetcher(self.layers) if visits_all and not remat else None
        written: list[jax.Array] = []
        routing: list[Routed] = []
        for layer, norm, entry in zip(self.layers, norms[1:], pages or [None] * len(self.layers)):
            ids = None if replay is None or layer.moe is None else replay[:, len(routing)]
            layer, stream = ahead.arrive(layer, stream) if ahead else (layer, stream)
            arguments = stream, x, norm, positions, context, entry, ids
            stream, x, entry, routed = call(self.layout, layer, *arguments)
            written += [] if entry is None else [entry]
            routing += [] if routed is None else [routed]
        return x, tuple(written), routing

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Map hidden states [T, H] to float32 logits [T, V]."""
        with jax.named_scope("head"):
            logits = self._output(hidden).logits(hidden)
            return logits if self.config.logit_scale == 1 else logits * self.config.logit_scale

    def _output(self, hidden: jax.Array) -> Vocabulary:
        head = self.embedding if self.head is None else self.head
        return gather_weights(head, self.layout, after=hidden)

    def _packed(self, batch: _Batch) -> tuple[jax.Array, list[Routed]]:
        context, tokens = Packed(len(batch.tokens), batch.segment_ids), batch.tokens.reshape(-1)
        if context.is_live is not None:
            tokens = jnp.where(context.is_live, tokens, 0)
        replay = batch.routed_experts
        hidden, _, routed = self.forward(
            tokens, batch.positions.reshape(-1), context,
            replay=None if replay is None else replay.reshape(len(tokens), *replay.shape[2:]),
            remat=batch.remat,
        )  # fmt: skip
        return hidden, routed

    def _batch(
        self, tokens: Any, positions: Any, segment_ids: Any = None, experts: Any = None
    ) -> _Batch:
        """Check a call's arrays, and add rows of padding until the replicas can share them."""
        if self.layout.mesh and (axes := jax.sharding.get_abstract_mesh().explicit_axes):
            raise ValueError(
                f"the model's weights are on axes of type Auto, but {list(axes)} of the current "
                "mesh are Explicit: use jax.set_mesh(model.mesh), or set no mesh"
            )
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(
                f"tokens must be integers of shape [batch, length]; got {tokens.dtype} "
                f"{list(tokens.shape)}"
            )
        shape, pad = tokens.shape, self.layout.pad_batch
        if segment_ids is not None and jnp.shape(segment_ids := jnp.asarray(segment_ids)) != shape:
            raise ValueError(f"segment_ids must be {list(shape)}; got {list(segment_ids.shape)}")
        if segment_ids is None and shape[0] % self.layout.size(self.layout.data):
            segment_ids = jnp.zeros(shape, jnp.int32)
        return _Batch(
            pad(tokens.astype(jnp.int32)),
            pad(flat_positions(shape, positions).reshape(shape)),
            None if segment_ids is None else pad(segment_ids.astype(jnp.int32), -1),
            None if experts is None else pad(self._replayed(jnp.asarray(experts), *shape), -1),
        )

    def _replayed(self, experts: jax.Array, rows: int, length: int) -> jax.Array:
        layers = sum(layer.moe is not None for layer in self.layers)
        shapes = [(rows, length, layers), (rows, length - 1, layers)]
        if experts.shape[:-1] not in shapes or not jnp.issubdtype(experts.dtype, jnp.integer):
            raise ValueError(
                f"routed_experts must be integers of shape [{rows}, {length} or {length - 1}, "
                f"{layers}, k]; got {experts.dtype} {list(experts.shape)}"
            )
        missing = (0, 0), (0, length - experts.shape[1]), (0, 0), (0, 0)
        return jnp.pad(experts.astype(jnp.int32), missing, constant_values=-1)
