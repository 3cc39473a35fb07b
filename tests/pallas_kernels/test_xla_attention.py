"""The portable attention and cache write against their references."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pallas_kernels.attention import reference, xla
from pallas_kernels.kv_cache.xla import write_kv

from .test_xla_matmuls import close, normal, with_gradients

HEADS, KV_HEADS, DIM, PAGE, MAX_PAGES, SEQUENCES, TOKENS = 4, 2, 8, 16, 21, 6, 320

# Each sequence as (new tokens, all tokens).
BATCHES = {
    "decode": [(1, 1), (1, 336), (1, PAGE + 1), (1, 128), (1, 129), (1, PAGE)],
    "mixed": [(1, 200), (7, 7), (0, 40), (30, 150), (1, 3), (2, 129)],
    "two tiles and a lone row": [(257, 330), (1, 5)],
    "full": [(TOKENS, TOKENS)],
    "rows of an empty sequence": [(1, 0), (3, 0), (2, 9)],
    "nothing": [],
}


def paged_inputs(batch, window=None, dtype=np.float32):
    """Clean inputs, and a cache with NaN in every slot that no query may see."""
    counts, lengths = np.array(batch + [(0, 0)] * (SEQUENCES - len(batch)), np.int32).T
    pages = SEQUENCES * MAX_PAGES
    q, cache = normal((TOKENS, HEADS, DIM), (pages, KV_HEADS, 2, PAGE, DIM), dtype=dtype)
    table = np.random.default_rng(0).permutation(pages).reshape(SEQUENCES, MAX_PAGES)
    dirty = np.full_like(cache, np.nan)
    for row, count, length in zip(table, counts, lengths, strict=True):
        seen = np.arange(max(length - count - window + 1, 0) if window else 0, length)
        slots = row[seen // PAGE], slice(None), slice(None), seen % PAGE
        dirty[slots] = cache[slots]
    return q, cache, dirty, (table, lengths, np.cumsum([0, *counts]))


@pytest.mark.parametrize("window", [None, 1, 140])
@pytest.mark.parametrize(
    "attention",
    [xla.paged_attention, partial(xla._paged, decode_lanes=4, key_block=64)],
    ids=["default", "in lanes as on a GPU"],
)
def test_paged_attention(attention, window):
    ours = jax.jit(partial(attention, scale=3.0, window=window))
    theirs = jax.jit(partial(reference.paged_attention, scale=3.0, window=window))
    for name, batch in BATCHES.items():
        q, cache, dirty, indices = paged_inputs(batch, window)
        close(ours(q, dirty, *indices), theirs(q, cache, *indices), err_msg=name)


def test_paged_attention_in_bfloat16():
    q, cache, dirty, indices = paged_inputs(BATCHES["mixed"], dtype=jnp.bfloat16)
    got = jax.jit(partial(xla.paged_attention, scale=3.0, window=None))(q, dirty, *indices)
    wide = q.astype(np.float32), cache.astype(np.float32)
    assert got.dtype == jnp.bfloat16
    expected = jax.jit(partial(reference.paged_attention, scale=3.0))(*wide, *indices)
    assert_allclose(got.astype(np.float32), expected, rtol=2**-8, atol=2**-8)


@pytest.mark.parametrize(
    ("tokens", "keys", "causal", "window", "packed"),
    [(300, 300, True, 40, True), (9, 9, True, None, False), (5, 11, False, None, False)],
)
def test_flash_attention_and_its_gradients(tokens, keys, causal, window, packed):
    qkv = normal((2, tokens, HEADS, DIM), *[(2, keys, KV_HEADS, DIM)] * 2)
    segments = np.arange(tokens) // np.array([[70], [260]]) if packed else None
    ours, theirs = (
        with_gradients(partial(module.flash_attention, causal=causal, scale=3.0, window=window), 3)
        for module in (xla, reference)
    )
    jax.tree.map(close, ours(*qkv, segments), theirs(*qkv, segments))


def test_flash_attention_never_holds_all_scores():
    q = jax.ShapeDtypeStruct((1, 16384, 1, DIM), jnp.float32)
    run = with_gradients(partial(xla.flash_attention, causal=True, scale=1.0, window=None), 3)
    assert run.lower(q, q, q, None).compile().memory_analysis().temp_size_in_bytes < 16384**2


def test_write_kv_skips_negative_slots():
    cache, k, v = normal((3, KV_HEADS, 2, PAGE, DIM), *[(5, KV_HEADS, DIM)] * 2)
    expected = cache.copy()
    for token, page, offset in (0, 0, 0), (2, 2, PAGE - 2), (3, 1, 1):
        expected[page, :, 0, offset], expected[page, :, 1, offset] = k[token], v[token]
    slots = np.array([0, -1, 3 * PAGE - 2, PAGE + 1, -PAGE])
    assert_array_equal(jax.jit(write_kv)(cache, k, v, slots), expected)


def test_a_step_copies_neither_the_cache_nor_a_full_context():
    def step(cache, q, k, slots, *indices):
        cache = write_kv(cache, k, k, slots)
        return cache, xla.paged_attention(q, cache, *indices, scale=1.0, window=None)

    shapes = (8192, 8, 2, 16, 64), (8, 16, 64), (8, 8, 64)
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    args += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(8,), (2, 8192), (2,), (3,)]]
    memory = jax.jit(step, donate_argnums=0).lower(*args).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * args[0].size
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 16
