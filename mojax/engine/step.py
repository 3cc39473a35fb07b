"""The programs that run on the device, traced from shapes alone."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec, Sharding

from mojax.engine import sampling
from mojax.engine.batch import SCORED_ROWS, Scores, input_size, unpack_inputs
from mojax.engine.limits import Limits
from mojax.engine.weights import Structure
from mojax.models import Decoder
from mojax.models.attention import Paged
from mojax.models.routing import count_tokens, stack_ids
from mojax.models.sharding import all_gather

_WHOLE = PartitionSpec()


class Programs:
    """Traces the engine's programs for a model, which may be abstract (`nnx.eval_shape`).

    It neither holds nor allocates an array:
    `Programs(model, limits).step(8).lower(lowering_platforms=("cuda",))` works on any host.
    """

    def __init__(self, model: Decoder, limits: Limits, device: jax.Device | None = None) -> None:
        self.structure = structure = Structure(model, device)
        self._limits = limits
        self._layout = model.layout
        self._pages_spec = model.pages_spec()
        pages, state = jax.eval_shape(self.new_state, structure.shapes)
        self.pages = tuple(map(structure.shaped, pages, self._pages_spec))
        self.state = structure.shaped(state, self._layout.batch)

    def step(self, bucket: int) -> jax.stages.Traced:
        """(weights, pages, sampler state, packed inputs) -> (pages, state, result, hidden).

        The result has for each replica the packed `Scores`, then what `ExpertLog` reads. If the
        bucket has room for several steps, it has that for each, and `hidden` is the last one's.
        """
        limits, layout = self._limits, self._layout

        def on_device(model: Decoder, pages: Any, state: Any, packed: jax.Array) -> tuple:
            with jax.named_scope("inputs"):
                inputs = unpack_inputs(packed, limits, bucket)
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
            # The devices of a replica draw the same numbers, and so sample the same tokens.
            with jax.named_scope("sample"):
                state, scores = sampling.sample(
                    state, logits, inputs.options, inputs.sampler_slots, inputs.kv_lengths
                )
            with jax.named_scope("result"):
                ids = stack_ids(routed, bucket)
                counts = count_tokens(ids, model.config.num_experts)
                result = _pack(scores, counts, *([ids] if limits.returns_experts else []))
                return pages, state, all_gather(result, layout.data), hidden

        rows = layout.batch
        specs = (self._pages_spec, rows, rows), (self._pages_spec, rows, _WHOLE, rows)

        def step(weights: list, *arrays: Any) -> tuple:
            return layout.call(on_device, self.structure.merge(weights), *arrays, specs=specs)

        count = limits.most_steps(bucket)
        if count > 1:
            step = _looped(step, limits, bucket)
        size = count * limits.replicas * input_size(limits, bucket)
        packed = self._array((size,), jnp.int32, rows)
        arguments = self.structure.shapes, self.pages, self.state, packed
        return self._trace(step, *arguments, results=specs[1], donate=(1, 2))

    def take_rows(self, bucket: int) -> jax.stages.Traced:
        """(a step's hidden states, row numbers) -> those rows. It lets buckets share `score`."""

        def take_rows(hidden: jax.Array, rows: jax.Array) -> jax.Array:
            return hidden.at[rows].get(mode="clip")

        hidden = self._hidden(self._limits.replicas * bucket, self._layout.batch)
        return self._trace(take_rows, hidden, self._array((SCORED_ROWS,), jnp.int32))

    def score(self) -> jax.stages.Traced:
        """(weights, hidden states, the tokens that follow them) -> their packed `Scores`."""

        def on_device(model: Decoder, hidden: jax.Array, tokens: jax.Array) -> jax.Array:
            return _pack(sampling.score(model.logits(hidden), tokens))

        def score(weights: list, *arrays: jax.Array) -> jax.Array:
            model = self.structure.merge(weights)
            return self._layout.call(on_device, model, *arrays, specs=(_WHOLE, _WHOLE))

        tokens = self._array((SCORED_ROWS,), jnp.int32)
        return self._trace(score, self.structure.shapes, self._hidden(SCORED_ROWS), tokens)

    def new_state(
        self, weights: list, rows: Sharding | None = None
    ) -> tuple[Any, sampling.SamplerState]:
        """Empty pages, and sampler state that is split as `rows`. The weights may be shapes."""
        limits, vocab_size = self._limits, self.structure.config.vocab_size
        slots = limits.replicas * limits.max_num_seqs
        state = sampling.init_state(slots, limits.max_model_len, vocab_size, rows)
        model = self.structure.merge(weights)
        return model.init_pages(limits.num_pages, limits.page_size, limits.kv_cache_dtype), state

    def _hidden(self, rows: int, spec: PartitionSpec = _WHOLE) -> jax.ShapeDtypeStruct:
        return self._array((rows, self.structure.config.hidden_size), self.structure.dtype, spec)

    def _array(self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec = _WHOLE) -> Any:
        return self.structure.shaped(jax.ShapeDtypeStruct(shape, dtype), spec)

    def _trace(
        self, function: Callable, *shapes: Any, results: Any = _WHOLE, donate: tuple[int, ...] = ()
    ) -> jax.stages.Traced:
        where = jax.tree.map(self.structure.sharding, results) if self._layout.mesh else None
        return jax.jit(function, donate_argnums=donate, out_shardings=where).trace(*shapes)


def _looped(one_step: Callable[..., tuple], limits: Limits, bucket: int) -> Callable[..., tuple]:
    """Take the steps of a launch, as many as have tokens."""
    take = jax.jit(one_step)  # so that it is traced once

    def step(weights: list, pages: Any, state: Any, packed: jax.Array) -> tuple:
        plans = packed.reshape(limits.most_steps(bucket), -1)
        tokens = jax.vmap(lambda plan: unpack_inputs(plan, limits, bucket).query_offsets[-1])(plans)

        def body(index: jax.Array, carry: tuple) -> tuple:
            pages, state, results, _ = carry
            pages, state, result, hidden = take(weights, pages, state, plans[index])
            return pages, state, results.at[index].set(result), hidden

        *_, result, hidden = take.eval_shape(weights, pages, state, plans[0])
        empty = jnp.zeros((len(plans), result.size), result.dtype), jnp.zeros_like(hidden)
        return jax.lax.fori_loop(0, (tokens > 0).sum(), body, (pages, state, *empty))

    return step


def _pack(scores: sampling.Sampled, *extra: jax.Array) -> jax.Array:
    parts = [*(getattr(scores, name) for name in Scores._fields), *extra]
    return jnp.concatenate([jax.lax.bitcast_convert_type(x, jnp.int32).ravel() for x in parts])
