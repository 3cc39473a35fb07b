import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mojax.models.config import Rope
from mojax.models.context import Packed, Paged
from mojax.models.mixers import LatentAttention
from mojax.models.rope import frequencies

HEADS, RANK, PLAIN, ROTARY, VALUE, PAGE = 4, 32, 16, 8, 12, 4
YARN = Rope(kind="yarn", factor=40.0, original_length=16, amplitude=1.0857)
SCALE = 1.5896 / 24**0.5


def mixer_of(q_rank):
    mixer = LatentAttention(
        48, HEADS, q_rank=q_rank, kv_rank=RANK, plain_dim=PLAIN, rotary_dim=ROTARY,
        value_dim=VALUE, rope=YARN, scale=SCALE, rngs=nnx.Rngs(0),
    )  # fmt: skip
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda w: jnp.asarray(rng.normal(w.ndim == 1, 0.2, w.shape)), mixer)


def by_the_paper(mixer, x):
    w = {".".join(path): np.asarray(p[...]) for path, p in nnx.to_flat_state(nnx.state(mixer))}
    angles = np.arange(len(x))[:, None, None] * frequencies(YARN, ROTARY)

    def norm(y, gain):
        return y / np.sqrt((y * y).mean(1, keepdims=True) + 1e-6) * gain

    def turn(y):
        return (y[..., ::2] + 1j * y[..., 1::2]) * YARN.amplitude * np.exp(1j * angles)

    q = norm(x @ w["q_down"].T, w["q_norm"]) if "q_down" in w else x
    q, kv = (q @ w["q_up"].T).reshape(len(x), HEADS, -1), x @ w["kv_down"].T
    both = (norm(kv[:, :RANK], w["kv_norm"]) @ w["kv_up"].T).reshape(len(x), HEADS, -1)
    scores = np.einsum("thd,shd->hts", q[..., :PLAIN], both[..., :PLAIN])
    key = turn(kv[:, None, RANK:])[:, 0]
    scores += np.einsum("thd,sd->hts", turn(q[..., PLAIN:]), key.conj()).real
    weights = np.tril(np.exp(SCALE * scores))
    y = np.einsum("hts,shd->thd", weights / weights.sum(2, keepdims=True), both[..., PLAIN:])
    return y.reshape(len(x), -1) @ w["out.weight"].T


@pytest.mark.parametrize("q_rank", [24, None])
def test_rows_chunks_and_absorbed_decode_scale_scores_by_the_keys_width_and_yarn(q_rank):
    mixer, x = mixer_of(q_rank), np.random.default_rng(1).normal(size=(11, 48)).astype("float32")
    want, call = by_the_paper(mixer, x), jax.jit(LatentAttention.__call__)
    np.testing.assert_allclose(call(mixer, x, Packed(np.arange(11), 1))[0], want, atol=2e-5)

    cache, table = jnp.full((4, PAGE, mixer.keeps.width), jnp.nan), np.array([[2, 0, 3]])
    for start, end in (0, 5), (5, 10), (10, 11):
        rows = np.minimum(np.arange(start, start + 5), end - 1)
        slots = np.where(
            np.arange(5) < end - start, table[0, rows // PAGE] * PAGE + rows % PAGE, -1
        )
        context = Paged(rows, table, np.array([end]), np.array([0, end - start]), slots, PAGE)
        got, cache = call(mixer, x[rows], context, cache)
        np.testing.assert_allclose(got[: end - start], want[start:end], atol=2e-5)
