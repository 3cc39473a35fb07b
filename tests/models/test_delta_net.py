"""The Gated DeltaNet mixer in a decoder."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mojax.models import Decoder
from mojax.models.mesh import make_mesh
from mojax.models.mixers import DeltaNet
from tests.parallel.helpers import CONFIG, assert_trees_close

TOKENS = np.random.default_rng(0).integers(0, 100, (2, 6))


def make(**options):
    def build():
        model = Decoder(replace(CONFIG, num_layers=1, vocab_size=100), rngs=nnx.Rngs(0), **options)
        model.layers[0].attention = DeltaNet(32, 2, 6, 8, 4, rngs=nnx.Rngs(0))
        return model

    model, rng = nnx.eval_shape(build), np.random.default_rng(0)
    return model.layout.apply(
        jax.tree.map(lambda x: np.float32(rng.normal(0, 0.5, x.shape)), model)
    )


def test_chunks_on_split_heads_equal_whole_rows_on_one_device():
    model = make(mesh=make_mesh(2, 2), fully_sharded=True)
    cache, parts = model.init_cache(2, 6), []
    for part in np.arange(6).reshape(3, 2):
        logits, cache = jax.jit(Decoder.decode)(model, TOKENS[:, part], part, cache)
        parts.append(logits)
    assert_trees_close(np.concatenate(parts, 1), jax.jit(Decoder.__call__)(make(), TOKENS))


@pytest.mark.slow
def test_gradients_through_chunks_shorter_than_the_history_equal_one_pass():
    model, rng = make(), np.random.default_rng(1)
    tokens, cotangent = rng.integers(0, 100, (2, 11)), rng.normal(size=(2, 11, 100))

    def in_chunks(model):
        cache, parts = model.init_cache(2, 11), []
        for part in np.split(np.arange(11), np.cumsum([1, 2, 3])):
            logits, cache = model.decode(tokens[:, part], part, cache)
            parts.append(logits)
        return jnp.concatenate(parts, 1)

    def gradient(logits):
        return jax.jit(jax.grad(lambda model: (logits(model) * cotangent).mean()))(model)

    assert_trees_close(gradient(in_chunks), gradient(lambda model: model(tokens)))
