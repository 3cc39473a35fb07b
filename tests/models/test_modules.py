"""The modules as a Flax user meets them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mojax.models import Config, Decoder, MoE
from mojax.models.checkpoint import load
from tests import fixtures
from tests.models.helpers import assert_logits, call, shared_model, write_checkpoint

CONFIG = Config(
    vocab_size=16, hidden_size=16, num_layers=1, num_heads=2, num_kv_heads=1, head_dim=8,
    num_experts=4, experts_per_token=2, expert_size=16,
)  # fmt: skip
TOKENS = np.array([[3, 1, 4, 15, 9, 2, 6, 5]])


def loss(model):
    logprobs = jax.nn.log_softmax(model(TOKENS)[0, :-1])
    return -logprobs[np.arange(7), TOKENS[0, 1:]].mean()


value_and_grad = jax.jit(jax.value_and_grad(loss))


@jax.jit
def moved(model, direction, distance):
    return jax.tree.map(lambda weight, step: weight + distance * step, model, direction)


def dense_moe(x, gate_up, down, weights, expert_ids):
    """Run every expert on every token, then pick."""
    gate, up = np.einsum("th,egih->gtei", x, gate_up)
    outputs = np.einsum("tei,ehi->teh", gate / (1 + np.exp(-gate)) * up, down)
    return np.einsum("tk,tkh->th", weights, outputs[np.arange(len(x))[:, None], expert_ids])


@pytest.fixture(scope="module")
def model():
    return Decoder(CONFIG, rngs=nnx.Rngs(0))


def test_a_model_built_from_a_config_learns(model):
    first, gradients = value_and_grad(model)
    assert first == pytest.approx(np.log(CONFIG.vocab_size), abs=0.2)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(gradients))
    for _ in range(100):
        model = moved(model, gradients, -0.1)
        last, gradients = value_and_grad(model)
    assert last < 0.1 * first


def test_gradients_match_finite_differences(model):
    _, gradients = value_and_grad(model)
    for index, gradient in enumerate(map(np.asarray, jax.tree.leaves(gradients))):
        leaves = [np.zeros(leaf.shape, np.float32) for leaf in jax.tree.leaves(model)]
        leaves[index] = gradient / np.linalg.norm(gradient)
        direction = jax.tree.unflatten(jax.tree.structure(model), leaves)
        ahead, behind = (value_and_grad(moved(model, direction, d))[0] for d in (1e-3, -1e-3))
        slope = (float(ahead) - float(behind)) / 2e-3
        assert slope == pytest.approx(np.linalg.norm(gradient), rel=0.02, abs=5e-4)


def test_remat_gives_the_same_gradients(model):
    actual = jax.jit(jax.grad(jax.checkpoint(loss)))(model)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(value_and_grad(model)[1])):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-7)


class OneExpert(nnx.Module):
    """Sends every token to expert 2, with a learned weight."""

    def __init__(self, weight):
        self.weight = nnx.Param(jnp.float32(weight))

    def __call__(self, x):
        shape = (len(x), 1)
        return jnp.full(shape, self.weight[...]), jnp.full(shape, 2), jnp.zeros((len(x), 4))


def test_a_users_router_is_used_by_the_call_and_by_grad(model):
    routed = nnx.clone(model)
    routed.layers[0].moe.router = OneExpert(3.0)
    value, gradients = value_and_grad(routed)
    moe = gradients.layers[0].moe
    assert moe.router.weight[...] != 0
    assert np.any(moe.down[...], axis=(1, 2)).tolist() == [False, False, True, False]

    # With every expert a copy of expert 2, tripled, the built-in router must give the same.
    copies = nnx.clone(model)
    moe = copies.layers[0].moe
    moe.gate_up.set_value(moe.gate_up[np.full(4, 2)])
    moe.down.set_value(3 * moe.down[np.full(4, 2)])
    assert value == pytest.approx(float(value_and_grad(copies)[0]), abs=1e-6)
    assert value != pytest.approx(float(value_and_grad(model)[0]), abs=1e-4)


def test_packed_sequences_do_not_see_each_other():
    expected = fixtures.expected("mixtral")
    lengths = [(15, 25), (33, 7)]
    positions = np.array([np.r_[:a, :b] for a, b in lengths])
    segment_ids = np.array([np.repeat([0, 1], pair) for pair in lengths])
    tokens = expected["tokens"][positions]
    logits = call(shared_model("mixtral"), tokens, positions=positions, segment_ids=segment_ids)
    assert_logits(logits, expected["logits"][positions])


def test_moe_alone_in_another_flax_model():
    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.moe = MoE(16, 16, 4, 2, rngs=rngs)
            self.out = nnx.Linear(16, 4, rngs=rngs)

        def __call__(self, x):
            return self.out(self.moe(x))

    net = Classifier(nnx.Rngs(0))
    x = np.random.default_rng(0).normal(0, 20, (2, 5, 16)).astype(np.float32)
    total, gradients = nnx.jit(nnx.value_and_grad(lambda net: (net(x) ** 2).sum()))(net)

    flat, moe = x.reshape(10, 16), net.moe
    scores = np.exp(flat @ np.asarray(moe.router.weight[...]).T)
    expert_ids = np.argsort(-scores)[:, :2]
    weights = np.take_along_axis(scores, expert_ids, axis=1)
    weights /= weights.sum(axis=1, keepdims=True)
    y = dense_moe(flat, moe.gate_up[...], moe.down[...], weights, expert_ids)
    assert total == pytest.approx(((y @ np.asarray(net.out.kernel[...])) ** 2).sum(), rel=1e-4)
    assert all(np.any(gradient) for gradient in jax.tree.leaves(gradients))


@pytest.mark.parametrize(("normalize", "wanted"), [(False, [0.4, 0.3]), (True, [4 / 7, 3 / 7])])
def test_norm_topk_prob_reaches_the_router(tmp_path, normalize, wanted):
    folder = write_checkpoint(
        tmp_path, "qwen3_moe", norm_topk_prob=normalize, num_experts_per_tok=2
    )
    router = load(folder).layers[0].moe.router
    router.weight.set_value(np.eye(6, 32, dtype=np.float32))
    x = np.zeros((1, 32), np.float32)
    x[0, :6] = np.log([4, 3, 2, 1, 1e-9, 1e-9])
    weights, expert_ids, _ = call(router, x)
    np.testing.assert_allclose(weights, [wanted], rtol=1e-5)
    assert expert_ids.tolist() == [[0, 1]]
