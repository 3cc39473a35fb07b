import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mojax.models.checkpoint import dummy, load
from tests.models.helpers import assert_same_weights, write_config

BFLOAT16 = jnp.dtype("bfloat16")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A config and no weights: sparse and dense layers, with biases, and few distinct shapes."""
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"]
    return write_config(
        tmp_path_factory.mktemp("dummy"), "qwen3_moe",
        **dict.fromkeys(sizes, 64), num_key_value_heads=4, attention_bias=True, dtype="bfloat16",
    )  # fmt: skip


def test_each_weight_has_its_distribution(folder):
    model = load(folder, load_format="dummy")
    sparse, dense = model.layers[0], model.layers[1]
    attention, qkv = sparse.attention, sparse.attention.qkv
    matrices = {
        1: [model.embedding.weight],
        0.02: [model.head.weight, qkv.q, qkv.k, qkv.v, sparse.moe.router.weight,
               sparse.moe.gate_up, dense.mlp.gate_up.weight],
        0.002: [attention.out.weight, sparse.moe.down, dense.mlp.down.weight],
    }  # fmt: skip
    for std, parameters in matrices.items():
        for parameter in parameters:
            assert np.float32(parameter[...]).std() == pytest.approx(std, rel=0.15)
    for norm in (model.norm.weight, sparse.mlp_norm.weight, attention.q_norm):
        assert (np.float32(norm[...]) == 1).all()
    for bias in (qkv.k_bias, attention.out.bias):
        assert (np.float32(bias[...]) == 0).all()
    assert {leaf.dtype for leaf in jax.tree.leaves(nnx.state(model))} == {BFLOAT16}


def test_weights_repeat_between_loads_but_not_between_parameters(folder):
    model = load(folder, load_format="dummy")
    assert_same_weights(model, load(folder, load_format="dummy"))
    matrices = [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(model) if leaf.ndim > 1]
    assert len(set(matrices)) == len(matrices)


def test_a_weight_of_several_blocks_is_normal_throughout(monkeypatch):
    monkeypatch.setattr(dummy, "BLOCK", 1 << 16)
    [(_, weight)] = dummy.draw_weights({"embedding.weight": (701, 512)}, BFLOAT16)
    values = np.float32(weight)
    assert len(np.unique(values, axis=0)) == 701
    np.testing.assert_allclose(values.std(axis=1), 1, atol=0.15)
    assert len(np.unique(values)) > 2000
    assert (np.abs(values) > 3).mean() == pytest.approx(0.0027, rel=0.15)


def test_temporaries_are_small_beside_a_published_weight():
    program = dummy._normal.lower(0, 1.0, shape=(128, 2, 768, 2048), dtype=BFLOAT16).compile()
    sizes = program.memory_analysis()
    assert sizes.temp_size_in_bytes < sizes.output_size_in_bytes / 4
