"""A `Router`'s rule reaches its choices, replay and the losses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mojax.models import Router
from mojax.models.router import settle
from mojax.models.routing import summarize
from tests.parallel.helpers import CONFIG, model_on

X = jax.random.normal(jax.random.key(0), (6, 16)) * 20


def sigmoid_router(hidden=16):
    """Its selection bias sends every token to experts 5 and 4."""
    router = Router(
        hidden, 8, 2, score="sigmoid", selection_bias=True, groups=4, kept_groups=2,
        routing_scale=2.5, expert_scale=True, rngs=nnx.Rngs(0),
    )  # fmt: skip
    router.selection_bias[...] = jnp.float32([0, 0, 0, 0, 2, 4, 0, 0])
    router.expert_scale[...] = jnp.arange(1.0, 9)
    return router


def test_the_selection_bias_steers_but_neither_weighs_nor_trains():
    router = sigmoid_router()
    weights, ids, logits = router(X)
    scores = jax.nn.sigmoid(logits)[:, [5, 4]]
    assert ids.tolist() == [[5, 4]] * len(X)
    wanted = 2.5 * scores / scores.sum(1, keepdims=True) * np.array([6, 5])
    np.testing.assert_allclose(weights, wanted, rtol=1e-6)
    assert set(nnx.state(router, nnx.Param)) == {"weight", "expert_scale"}


def test_the_balance_loss_takes_each_layers_own_scores():
    class Own:
        rule = "a name that a user's router may have for something else"

    router, is_live = sigmoid_router(), jnp.arange(6) < 5
    chosen = router(X.at[5].set(jnp.nan))

    @jax.jit
    def loss(logits):
        layers = [settle(r, (*chosen[:2], logits), is_live, None)[1] for r in (router, Own())]
        assert len(jax.tree.leaves(layers)) == 4
        return summarize(layers, is_live[None], 8, ()).balance_loss

    logits = np.asarray(chosen[2][:5])
    shares = [s / s.sum(1, keepdims=True) for s in (1 / (1 + np.exp(-logits)), np.exp(logits))]
    value, gradient = jax.value_and_grad(loss)(chosen[2])
    assert value == pytest.approx(8 * np.mean(shares, (0, 1))[4:6].sum(), rel=1e-5)
    assert gradient[:5].all() and not gradient[5].any()


def test_replaying_a_models_own_choices_changes_nothing():
    model = model_on()
    model.layers[1].moe.router = sigmoid_router(CONFIG.hidden_size)

    @jax.jit
    def run(model, experts):
        return model.token_logprobs(
            jnp.arange(12).reshape(2, 6), routed_experts=experts, remat=True
        )

    logprobs, routing = run(model, None)
    model.layers[1].moe.router.selection_bias[...] *= -1
    replayed, again = run(model, routing.experts[:, :-1])
    np.testing.assert_allclose(replayed, logprobs, atol=1e-5)
    assert (again.experts[:, :-1] == routing.experts[:, :-1]).all()
    assert (again.experts[:, -1] != routing.experts[:, -1]).any()


def test_a_rule_that_cannot_be_followed_is_refused_at_once():
    with pytest.raises(ValueError, match="8 experts make no 3 equal groups"):
        Router(16, 8, 2, groups=3, rngs=nnx.Rngs(0))
