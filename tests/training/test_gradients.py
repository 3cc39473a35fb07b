"""Losses and gradients: against PyTorch, with padding, and on many devices."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from mojax.models.checkpoint import load
from mojax.models.mesh import make_mesh
from mojax.models.vocabulary import Vocabulary
from tests import fixtures
from tests.models.helpers import shared_model
from tests.training.helpers import GRADIENTS, pytorch_record

slow = pytest.mark.slow
FAMILIES = [
    pytest.param(path.stem, marks=[] if path.stem in ("mixtral", "qwen3_moe") else slow)
    for path in sorted(GRADIENTS.iterdir())
]
NOT_A_TOKEN = 10_000  # its embedding is NaN


def padded(rows, length, fill=0):
    tokens = np.array([row + [fill] * (length - len(row)) for row in rows], np.int32)
    return tokens, np.array([[0] * len(row) + [-1] * (length - len(row)) for row in rows], np.int32)


@jax.jit
def gradients(model, tokens, segment_ids, balance, z):
    def objective(model):
        logprobs, routing = model.token_logprobs(tokens, segment_ids=segment_ids)
        loss = -logprobs.sum() / (segment_ids[:, 1:] >= 0).sum()
        total = loss + balance * routing.balance_loss + z * routing.z_loss
        return total, (loss, routing.balance_loss, routing.z_loss)

    return nnx.grad(objective, has_aux=True)(model)


def assert_close(actual, wanted, tolerance=2e-5):
    """Each array is within `tolerance` of the largest of its wanted values."""
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(wanted), strict=True)
    for (path, a), b in pairs:
        limit = tolerance * max(np.abs(b).max(), 1e-3)
        np.testing.assert_allclose(a, b, 0, limit, equal_nan=False, err_msg=str(path))


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_pytorchs(family, tmp_path):
    record = pytorch_record(family)
    shutil.copy(fixtures.checkpoint(family) / "config.json", tmp_path)
    shutil.copy(GRADIENTS / f"{family}.safetensors", tmp_path / "model.safetensors")
    grads, (loss, balance, _) = gradients(
        shared_model(family), *padded(record["rows"], 24), record["settings"]["balance_loss"], 0.0
    )
    first = record["steps"][0]
    np.testing.assert_allclose([loss, balance], [first["loss"], first["balance_loss"]], 1e-5)
    assert_close(grads, nnx.state(load(tmp_path), nnx.Param))


def test_padding_changes_no_loss_and_no_gradient():
    rows, model = [row[:19] for row in pytorch_record("mixtral")["rows"]], shared_model("mixtral")
    rows[1] = rows[0][::-1]
    wanted = gradients(model, *padded(rows, 19), 0.5, 0.1)
    for fill in (0, 77, NOT_A_TOKEN):
        assert_close(gradients(model, *padded(rows, 24, fill), 0.5, 0.1), wanted)


@slow
@pytest.mark.parametrize(("data", "tensor"), [(2, 1), (1, 2)])
def test_expert_parallel_gradients_equal_one_devices(data, tensor):
    """Two steps of experts with biases, with NaN in the padding, on one shard and on both."""
    batch = padded(pytorch_record("gpt_oss")["rows"], 24, NOT_A_TOKEN)
    folder, mesh = fixtures.checkpoint("gpt_oss"), make_mesh(data, tensor)

    def two_steps(model, lopsided):
        if lopsided:
            for layer in model.layers:
                layer.moe.router.bias[...] += np.float32([30, 30, 0, 0])
        for _ in range(2):
            grads, losses = gradients(model, *batch, 0.5, 0.1)
            yield jax.device_get((grads, losses))
            nnx.update(model, descend(nnx.state(model), grads))

    descend = jax.jit(lambda params, grads: optax.tree.add_scale(params, -0.1, grads))
    for lopsided in (True, False):
        wanted = list(two_steps(load(folder), lopsided))
        spread = load(folder, mesh=mesh, enable_expert_parallel=True)
        assert_close(list(two_steps(spread, lopsided)), wanted, 1e-4)
        down = wanted[0][0]["layers"][0]["moe"]["down"].get_value()
        assert jnp.any(down[:2]) and bool(jnp.any(down[2:])) != lopsided


def test_a_frequent_token_gets_its_whole_gradient_in_bfloat16():
    embedding = Vocabulary(4, 2, multiple=1, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    tokens = np.repeat([0, 2, 3], [4096, 1024, 1])
    grads = nnx.jit(nnx.grad(lambda embedding: embedding(tokens).sum()))(embedding)
    assert grads["weight"][...][:, 0].tolist() == [4096, 0, 1024, 1]
