"""`token_logprobs`: its values, its routing, and the replay of routed experts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mojax.models import Decoder
from tests.parallel.helpers import CONFIG, abstract, assert_trees_close, model_on

SPARSE = dataclasses.replace(CONFIG, dense_layers=(), logit_scale=0.5, tie_embeddings=True)
TOKENS = np.random.default_rng(0).integers(CONFIG.vocab_size, size=(2, 70))  # two chunks
SEGMENTS = np.repeat([[0, 0], [3, 4]], 35, axis=1)


@jax.jit
def loss_and_grads(model, tokens, **arrays):
    def loss(model):
        logprobs, routing = model.token_logprobs(tokens, **arrays)
        return logprobs.sum() / 64 + routing.balance_loss + routing.z_loss, (logprobs, routing)

    return jax.grad(loss, has_aux=True)(model)


def test_logprobs_and_gradients_are_those_of_the_whole_logits():
    counts = SEGMENTS[:, 1:] == SEGMENTS[:, :-1]

    def whole(model):
        logprobs = jax.nn.log_softmax(model(TOKENS, segment_ids=SEGMENTS))[:, :-1]
        return jnp.take_along_axis(logprobs, TOKENS[:, 1:, None], 2)[..., 0] * counts

    def chunked(model):
        return model.token_logprobs(TOKENS, segment_ids=SEGMENTS)[0]

    def with_gradient(function):
        values, backward = jax.vjp(function, model_on(config=SPARSE))
        return values, backward(jnp.cos(TOKENS[:, 1:]) / 16)

    assert_trees_close(*(jax.jit(with_gradient, static_argnums=0)(f) for f in (chunked, whole)))


@pytest.mark.slow
def test_padding_changes_neither_losses_nor_gradients_whatever_it_holds():
    model, tokens = model_on(config=SPARSE), TOKENS[:, :6]
    grads, (logprobs, routing) = loss_and_grads(model, tokens)
    more = (0, 0), (0, 5)
    padded_grads, (padded_logprobs, padded) = loss_and_grads(
        model,
        np.pad(tokens, more, constant_values=-100),
        segment_ids=np.pad(0 * tokens, more, constant_values=-1),
    )
    assert_trees_close((padded_grads, padded_logprobs, padded[:3]), (grads, logprobs, routing[:3]))
    assert (padded.experts[:, :6] == routing.experts).all() and (padded.experts[:, 6:] == -1).all()
    for layer, counts in enumerate(routing.tokens_per_expert):
        assert (counts == np.bincount(routing.experts[:, :, layer].ravel(), minlength=8)).all()


def test_even_routing_gives_the_textbook_losses():
    model = model_on(config=SPARSE)
    for layer in model.layers:
        layer.moe.router.weight[...] *= 0
    routing = loss_and_grads(model, TOKENS[:, :6])[1][1]
    assert routing.balance_loss == pytest.approx(CONFIG.experts_per_token)
    assert routing.z_loss == pytest.approx(np.log(CONFIG.num_experts) ** 2)


@pytest.mark.parametrize("normalize", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_routed_experts_are_replayed(normalize):
    config = dataclasses.replace(SPARSE, normalize_routing=normalize)
    model, tokens = model_on(config=config), TOKENS[:, :6]
    wanted = _, (logprobs, routing) = loss_and_grads(model, tokens)
    own = routing.experts[:, :-1]
    assert_trees_close(loss_and_grads(model, tokens, routed_experts=own), wanted)
    others = ((own + 1) % 8).at[1].set(-1)
    _, (changed, replayed) = loss_and_grads(model, tokens, routed_experts=others)
    assert (replayed.experts[0, :-1] == others[0]).all()
    assert not np.allclose(changed[0], logprobs[0], atol=1e-2)
    np.testing.assert_allclose(changed[1], logprobs[1], atol=1e-5)
    _, (unknown, _) = loss_and_grads(model, tokens, routed_experts=own.at[0, 2, 1, 0].set(8))
    assert np.isnan(unknown[0, 2]) and np.isfinite(unknown[1]).all()


def test_routed_experts_that_cannot_be_replayed_are_refused():
    model, tokens = model_on(config=SPARSE), TOKENS[:, :6]

    def replay(*shape):
        jax.eval_shape(lambda: model.token_logprobs(tokens, routed_experts=np.zeros(shape, int)))

    with pytest.raises(ValueError, match=r"shape \[2, 6 or 5, 2, k\]; got int32 \[2, 4, 2, 3\]"):
        replay(2, 4, 2, 3)
    with pytest.raises(ValueError, match="has 2 experts a token, but the router chooses 3"):
        replay(2, 6, 2, 2)

    class Plain(nnx.Module):
        def __call__(self, x):
            return *jax.lax.top_k(x[:, :8], 3), x[:, :8]

    model.layers[0].moe.router = Plain()
    with pytest.raises(ValueError, match="Plain needs a method weigh"):
        replay(2, 6, 2, 3)


def test_the_logits_are_never_held_at_once():
    config = dataclasses.replace(CONFIG, vocab_size=1 << 15, num_layers=1, max_length=1 << 13)
    tokens = jax.ShapeDtypeStruct((64, 128), jnp.int32)
    gradient = jax.jit(jax.grad(lambda model, tokens: model.token_logprobs(tokens)[0].sum()))
    memory = gradient.lower(abstract(config=config), tokens).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * tokens.size * config.vocab_size / 2


def test_a_dense_model_has_no_routing():
    config = dataclasses.replace(CONFIG, num_layers=1, num_experts=0, experts_per_token=0)
    routing = jax.jit(Decoder.token_logprobs)(model_on(config=config), TOKENS[:, :2])[1]
    assert (routing.balance_loss, routing.z_loss, routing.experts.shape) == (0, 0, (2, 2, 0, 0))
