"""The compiled programs of a run: a training step, and the loss of held-out rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mojax.engine.compile.xla_options import not_in_flags
from mojax.training.master import master_weights
from mojax.training.model_spec import ModelSpec, Weights
from mojax.training.offloading import offload
from mojax.training.optimizer_state import MasterState, placed_shapes
from mojax.training.packing import Batch
from mojax.training.settings import Settings

# Trying out matmuls takes long, and a resumed run could pick others, which round differently.
GPU_COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Measures(NamedTuple):
    """Of one batch. `loss` is the mean cross-entropy of the learned tokens, and nothing else."""

    loss: Any
    balance_loss: Any
    z_loss: Any
    tokens_per_expert: Any


class Outcome(NamedTuple):
    measures: Measures
    grad_norm: Any
    applied: Any  # false if the loss or a gradient was not finite


def adamw(settings: Settings) -> optax.GradientTransformationExtraArgs:
    """Clipped AdamW. Its `update` takes the `rate`, and changes nothing unless `applied`."""

    def at(rate: Any) -> optax.GradientTransformation:
        limit = settings.max_grad_norm
        return optax.chain(
            optax.clip_by_global_norm(limit) if limit else optax.identity(),
            optax.adamw(
                rate, settings.beta1, settings.beta2, weight_decay=settings.weight_decay,
                mask=lambda ws: {path: w.ndim > 1 and "bias" not in path for path, w in ws.items()},
            ),
        )  # fmt: skip

    def update(grads: Weights, state: Any, weights: Weights, *, rate: Any, applied: Any) -> Any:
        # A select fuses into the update, which `optax.apply_if_finite`'s branch would prevent.
        moved = at(rate).update(grads, state, weights)
        return optax.tree.where(applied, moved, (optax.tree.zeros_like(grads), state))

    return optax.GradientTransformationExtraArgs(at(0.0).init, update)


class Step:
    """The weights and the optimizer's state pass from step to step, donated."""

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        assert settings.seq_len is not None
        self._spec, self._settings = spec, settings
        if settings.offload_optimizer:
            self.optimizer = offload(adamw(settings), update=settings.offload_update)
        else:
            self.optimizer = master_weights(adamw(settings))
        self.state_shapes = placed_shapes(
            jax.eval_shape(self.optimizer.init, spec.shapes),
            spec.shapes,
            settings.offload_optimizer,
        )
        layout = spec.layout
        self._whole = layout.sharding()
        shape = settings.accumulate, settings.batch_size // settings.accumulate, settings.seq_len
        rows = functools.partial(
            jax.ShapeDtypeStruct, shape, sharding=layout.sharding(None, layout.data)
        )
        self._batch_shapes = Batch(rows(np.int32), rows(np.int32), rows(np.int32), rows(bool))
        is_gpu = spec.mesh.devices.flat[0].platform == "gpu"
        self.compiler_options = not_in_flags(GPU_COMPILER_OPTIONS) if is_gpu else None
        self._held_out = jax.jit(self._held_out_loss, compiler_options=self.compiler_options)

    def trace(self, remat: bool) -> jax.stages.Traced:
        carried = self._spec.shapes, self.state_shapes
        step = jax.jit(
            functools.partial(self._step, remat),
            donate_argnums=(0, 1),
            out_shardings=(*jax.tree.map(lambda shape: shape.sharding, carried), self._whole),
        )
        rate = jax.ShapeDtypeStruct((), np.float32, sharding=self._whole)
        return step.trace(*carried, self._batch_shapes, rate)

    def compile(self, remat: bool) -> jax.stages.Compiled:
        """Make the program that calls will run. It needs no weights yet."""
        self._compiled = self.trace(remat).lower().compile(self.compiler_options)
        return self._compiled

    def __call__(
        self, weights: Weights, state: MasterState, batch: Batch, rate: float
    ) -> tuple[Weights, MasterState, Outcome]:
        """Start a step, without waiting for it."""
        return self._compiled(weights, state, self.place(batch), np.float32(rate))

    def summed_loss(self, weights: Weights, batch: Batch) -> jax.Array:
        """The cross-entropy of all learned tokens."""
        return self._held_out(weights, self.place(batch))

    def place(self, batch: Batch) -> Batch:
        """The batch on the devices, as [micro-batches, rows, length]."""
        return jax.tree.map(
            lambda x, like: jax.device_put(x.reshape(like.shape), like.sharding),
            batch,
            self._batch_shapes,
        )

    def _measure(self, weights: Weights, rows: Batch, remat: bool) -> Measures:
        """The losses of a micro-batch, as sums over its tokens."""
        logprobs, routing = self._spec.model(weights).token_logprobs(
            rows.tokens, positions=rows.positions, segment_ids=rows.segment_ids, remat=remat
        )
        loss, tokens = -jnp.where(rows.learned[:, 1:], logprobs, 0), (rows.segment_ids >= 0).sum()
        auxiliary = tokens * routing.balance_loss, tokens * routing.z_loss
        return Measures(loss.sum(), *auxiliary, routing.tokens_per_expert)

    def _held_out_loss(self, weights: Weights, batch: Batch) -> jax.Array:
        return jax.lax.map(lambda rows: self._measure(weights, rows, False).loss, batch).sum()

    def gradients(self, weights: Weights, batch: Batch, remat: bool) -> tuple[Weights, Measures]:
        """Every token of the batch counts the same, however the micro-batches divide them."""
        settings = self._settings
        learned, tokens = batch.learned.sum(), (batch.segment_ids >= 0).sum()

        def objective(weights: Weights, rows: Batch) -> tuple[jax.Array, Measures]:
            loss, balance, z, counts = self._measure(weights, rows, remat)
            loss, balance, z = loss / learned, balance / tokens, z / tokens
            terms = ((settings.balance_loss, balance), (settings.z_loss, z))
            total = sum((factor * term for factor, term in terms if factor), loss)
            return total, Measures(loss, balance, z, counts)

        gradients = jax.jit(jax.grad(objective, has_aux=True))
        first = jax.tree.map(lambda x: x[0], batch)
        if settings.accumulate == 1:
            return gradients(weights, first)

        def add(sums: Any, rows: Batch) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, gradients(weights, rows)), None

        zeros = {
            path: jnp.zeros(shape.shape, jnp.float32, device=shape.sharding)
            for path, shape in self._spec.shapes.items()
        }
        no_measures = optax.tree.zeros_like(gradients.eval_shape(weights, first)[1])
        return jax.lax.scan(add, (zeros, no_measures), batch)[0]

    def _step(
        self, remat: bool, weights: Weights, state: MasterState, batch: Batch, rate: jax.Array
    ) -> tuple[Weights, MasterState, Outcome]:
        grads, measures = self.gradients(weights, batch, remat)
        with jax.named_scope("optimizer"):
            norm = optax.tree.norm(optax.tree.cast(grads, jnp.float32))
            applied = jnp.isfinite(norm) & jnp.isfinite(measures.loss)
            updates, state = self.optimizer.update(
                grads, state, weights, rate=rate, applied=applied
            )
            return optax.apply_updates(weights, updates), state, Outcome(measures, norm, applied)
