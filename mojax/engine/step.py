"""The programs that run on the device, traced from shapes alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from mojax.engine import sampling
from mojax.engine.limits import Limits
from mojax.engine.plan import SCORED_ROWS, Scores, input_size, unpack_inputs
from mojax.models import Decoder
from mojax.models.attention import Paged


class Programs:
    """Traces the engine's programs for a model, which may be abstract (`nnx.eval_shape`).

    Each takes the weights as a flat list, so that no call walks the model. Nothing is allocated:
    `Programs(model, limits).step(8).lower(lowering_platforms=("cuda",))` works on any host.
    """

    def __init__(self, model: Decoder, limits: Limits, device: jax.Device | None = None) -> None:
        self._limits = limits
        self._config = model.config
        self._sharding = device and jax.sharding.make_single_device_sharding(device)
        self._graph, state = nnx.split(model)
        self.weights, self._tree = jax.tree.flatten(state)
        self._hidden_dtype = model.dtype

    def step(self, bucket: int) -> jax.stages.Traced:
        """(weights, pages, sampler state, packed inputs) -> (pages, state, result, hidden).

        The result is the packed `Scores` of each sequence, then the number of experts touched.
        """

        def step(weights: list, pages: Any, state: Any, packed: jax.Array) -> tuple:
            model = self._model(weights)
            with jax.named_scope("inputs"):
                inputs = unpack_inputs(packed, self._limits, bucket)
                sampled = state.last_token.at[~inputs.tokens].get(mode="clip")
                tokens = jnp.where(inputs.tokens < 0, sampled, inputs.tokens)
            context = Paged(
                page_table=inputs.page_table,
                kv_lengths=inputs.kv_lengths,
                query_offsets=inputs.query_offsets,
                slots=inputs.cache_slots,
            )
            with jax.named_scope("model"):
                hidden, pages, routed = model.forward(tokens, inputs.positions, context, pages)
            with jax.named_scope("logits"):
                logits = model.logits(hidden.at[inputs.last_rows].get(mode="promise_in_bounds"))
            with jax.named_scope("sample"):
                state, scores = sampling.sample(
                    state, logits, inputs.options, inputs.sampler_slots, inputs.kv_lengths
                )
            with jax.named_scope("result"):
                touched = _count_experts(tuple(r.ids for r in routed), self._config.num_experts)
                return pages, state, _pack(scores, touched), hidden

        pages, state = jax.eval_shape(self.new_state, self.weights)
        packed = jax.ShapeDtypeStruct((input_size(self._limits, bucket),), jnp.int32)
        return self._trace(step, self.weights, pages, state, packed, donate=(1, 2))

    def take_rows(self, bucket: int) -> jax.stages.Traced:
        """(a step's hidden states, row numbers) -> those rows. It lets buckets share `score`."""

        def take_rows(hidden: jax.Array, rows: jax.Array) -> jax.Array:
            return hidden.at[rows].get(mode="clip")

        rows = jax.ShapeDtypeStruct((SCORED_ROWS,), jnp.int32)
        return self._trace(take_rows, self._hidden(bucket), rows)

    def score(self) -> jax.stages.Traced:
        """(weights, hidden states, the tokens that follow them) -> their packed `Scores`."""

        def score(weights: list, hidden: jax.Array, tokens: jax.Array) -> jax.Array:
            return _pack(sampling.score(self._model(weights).logits(hidden), tokens))

        tokens = jax.ShapeDtypeStruct((SCORED_ROWS,), jnp.int32)
        return self._trace(score, self.weights, self._hidden(SCORED_ROWS), tokens)

    def new_state(self, weights: list) -> tuple[Any, sampling.SamplerState]:
        """Empty pages and sampler state."""
        limits, vocab_size = self._limits, self._config.vocab_size
        state = sampling.init_state(limits.max_num_seqs, limits.max_model_len, vocab_size)
        return self._model(weights).init_pages(limits.num_pages, limits.page_size), state

    def _model(self, weights: list) -> Decoder:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, weights))

    def _hidden(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, self._config.hidden_size), self._hidden_dtype)

    def _trace(
        self, function: Callable, *arguments: Any, donate: tuple[int, ...] = ()
    ) -> jax.stages.Traced:
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding), arguments
        )
        return jax.jit(function, donate_argnums=donate).trace(*shapes)


def _count_experts(expert_ids: tuple[jax.Array, ...], num_experts: int) -> jax.Array:
    """How many distinct experts the tokens chose, summed over the layers."""
    if not expert_ids:
        return jnp.int32(0)
    # A user's router may choose more or fewer experts than the others.
    most = max(ids.size for ids in expert_ids)
    chosen = jnp.stack(
        [jnp.pad(ids.ravel(), (0, most - ids.size), constant_values=-1) for ids in expert_ids]
    )
    # Sets of experts as bits, 32 to a word: far fewer comparisons than one for each expert.
    words = jnp.arange(-(-num_experts // 32))[:, None]
    chosen = chosen[:, None, :]
    mine = (chosen >> 5 == words) & (chosen < num_experts)
    bits = jnp.where(mine, jnp.uint32(1) << (chosen & 31).astype(jnp.uint32), jnp.uint32(0))
    return jax.lax.population_count(jnp.bitwise_or.reduce(bits, axis=-1)).sum(dtype=jnp.int32)


def _pack(scores: sampling.Sampled, *extra: jax.Array) -> jax.Array:
    parts = [*(getattr(scores, name) for name in Scores._fields), *extra]
    return jnp.concatenate([jax.lax.bitcast_convert_type(x, jnp.int32).ravel() for x in parts])
