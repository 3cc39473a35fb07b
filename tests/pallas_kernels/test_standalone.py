"""A decode loop from `pallas_kernels` alone, in a process that cannot import mojax or flax."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from tests.h100 import H100

BATCH, STEPS, PAGE, VOCAB = 2, 20, 16, 1024
HEADS, KV_HEADS, DIM, EXPERTS, WIDTH = 4, 2, 64, 8, 64
HIDDEN = HEADS * DIM
SHAPES = {
    "embedding": (VOCAB, HIDDEN),
    "qkv": (HIDDEN, HEADS + 2 * KV_HEADS, DIM),
    "router": (EXPERTS, HIDDEN),
    "gate_up": (EXPERTS, 2, WIDTH, HIDDEN),
    "down": (EXPERTS, HIDDEN, WIDTH),
    "head": (HIDDEN, VOCAB),
}


def project(w, tokens):
    x = w["embedding"][tokens] * 16
    qkv = jnp.tensordot(x, w["qkv"], 1)
    return x, *jnp.split(qkv, [HEADS, HEADS + KV_HEADS], axis=-2)


def predict(w, x, attended):
    x = (x + attended.reshape(x.shape)).reshape(-1, HIDDEN)
    weights, expert_ids, _ = pk.route(x, w["router"], 2)
    x += pk.fused_moe(x, w["gate_up"], w["down"], weights, expert_ids)
    return pk.softmax(jnp.dot(x, w["head"], preferred_element_type=jnp.float32))


@jax.jit
def decode(w, first_tokens):
    """Greedy steps over a paged cache. Returns each step's input and probabilities."""
    page_table = jnp.array([[3, 0], [1, 2]])

    def step(state, position):
        tokens, cache = state
        x, q, k, v = project(w, tokens)
        cache = pk.write_kv(cache, k, v, page_table[:, position // PAGE] * PAGE + position % PAGE)
        attended = pk.paged_attention(q, cache, page_table, jnp.full(BATCH, position + 1))
        probabilities = predict(w, x, attended)
        return (probabilities.argmax(-1), cache), (tokens, probabilities)

    cache = jnp.full((page_table.size, KV_HEADS, 2, PAGE, DIM), jnp.nan, w["qkv"].dtype)
    _, by_step = jax.lax.scan(step, (first_tokens, cache), jnp.arange(STEPS))
    return [x.swapaxes(0, 1) for x in by_step]


@jax.jit
def whole(w, tokens):
    x, q, k, v = project(w, tokens)
    return predict(w, x, pk.flash_attention(q, k, v, causal=True)).reshape(BATCH, STEPS, VOCAB)


def check_decoding_matches_one_pass():
    rng = np.random.default_rng(0)
    w = {name: rng.standard_normal(shape, np.float32) / 16 for name, shape in SHAPES.items()}
    tokens, probabilities = decode(w, jnp.array([1, 2]))
    assert len(np.unique(tokens)) > STEPS
    np.testing.assert_allclose(probabilities, whole(w, tokens), rtol=1e-4)


def test_decode_loop_needs_neither_mojax_nor_flax():
    script = (
        "import sys; sys.modules.update(mojax=None, models=None, flax=None);"
        f"from {__name__} import check_decoding_matches_one_pass as check; check()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.lowering
def test_the_same_loop_gets_the_kernels_on_hopper():
    w = {name: jax.ShapeDtypeStruct(shape, jnp.bfloat16) for name, shape in SHAPES.items()}
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=H100)
    with jax.sharding.use_abstract_mesh(mesh), pk.dispatch.record_choices() as choices:
        traced = decode.trace(w, jax.ShapeDtypeStruct((BATCH,), jnp.int32))
        traced.lower(lowering_platforms=("cuda",))
    operations = "write_kv", "paged_attention", "route", "fused_moe", "softmax"
    assert [choice[:2] for choice in choices] == [(name, "mosaic") for name in operations]
