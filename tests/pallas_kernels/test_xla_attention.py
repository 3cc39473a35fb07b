"""The portable attention and cache write against their references."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pallas_kernels as kernels
from pallas_kernels.attention import reference, xla
from pallas_kernels.kv_cache import FP8_CACHE
from pallas_kernels.kv_cache.xla import write_kv

from .test_xla_matmuls import close, normal, with_gradients

FP8 = jnp.float8_e4m3fn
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


SINKS = np.array([3.0, -np.inf, 0.5, 200.0], np.float32)


def test_paged_attention_with_sinks_over_an_fp8_cache():
    q, cache, dirty, (*indices, offsets) = paged_inputs(BATCHES["mixed"], 40)
    options = {"scale": 3.0, "window": 40}
    got = kernels.paged_attention(
        q,
        dirty.astype(FP8).view(FP8_CACHE),
        *indices,
        query_offsets=offsets,
        sinks=SINKS,
        **options,
    )
    rounded = cache.astype(FP8).astype(np.float32)
    theirs = jax.jit(partial(reference.paged_attention, **options))
    close(got, theirs(q, rounded, *indices, offsets, SINKS))


def test_a_sink_takes_its_share_of_the_weight():
    ones, sinks = jnp.ones((1, 3, 1, DIM)), np.log([2.0])
    got = kernels.flash_attention(0 * ones, ones, ones, causal=True, sinks=sinks)
    close(got[0, :, 0, 0], [1 / 3, 2 / 4, 3 / 5])


def test_paged_attention_in_bfloat16():
    q, cache, dirty, indices = paged_inputs(BATCHES["mixed"], dtype=jnp.bfloat16)
    got = jax.jit(partial(xla.paged_attention, scale=3.0, window=None))(q, dirty, *indices)
    wide = q.astype(np.float32), cache.astype(np.float32)
    assert got.dtype == jnp.bfloat16
    expected = jax.jit(partial(reference.paged_attention, scale=3.0))(*wide, *indices)
    assert_allclose(got.astype(np.float32), expected, rtol=2**-8, atol=2**-8)


def flash_with_gradients(module, **options):
    def attend(q, k, v, sinks, segments):
        return module.flash_attention(q, k, v, segments, sinks, **options)

    return with_gradients(attend, 4)


@pytest.mark.parametrize(
    ("tokens", "keys", "causal", "window", "packed"),
    [(300, 300, True, 40, True), (9, 9, True, None, False), (5, 11, False, None, False)],
)
def test_flash_attention_and_its_gradients(tokens, keys, causal, window, packed):
    qkv = normal((2, tokens, HEADS, DIM), *[(2, keys, KV_HEADS, DIM)] * 2)
    segments, sinks = None, None
    if packed:
        segments, sinks = np.arange(tokens) // np.array([[70], [260]]), SINKS
        segments[0, -20:] = segments[1, :5] = -1
    ours, theirs = (
        flash_with_gradients(module, causal=causal, scale=3.0, window=window)
        for module in (xla, reference)
    )
    jax.tree.map(close, ours(*qkv, sinks, segments), theirs(*qkv, sinks, segments))


def test_flash_attention_never_holds_all_scores():
    q = jax.ShapeDtypeStruct((1, 16384, 1, DIM), jnp.float32)
    run = flash_with_gradients(xla, causal=True, scale=1.0, window=999)
    compiled = run.lower(q, q, q, SINKS[:1], np.zeros(q.shape[:2], np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16384**2


def test_write_kv_skips_negative_slots():
    cache, k, v = normal((3, KV_HEADS, 2, PAGE, DIM), *[(5, KV_HEADS, DIM)] * 2)
    expected = cache.copy()
    for token, page, offset in (0, 0, 0), (2, 2, PAGE - 2), (3, 1, 1):
        expected[page, :, 0, offset], expected[page, :, 1, offset] = k[token], v[token]
    slots = np.array([0, -1, 3 * PAGE - 2, PAGE + 1, -PAGE])
    assert_array_equal(jax.jit(write_kv)(cache, k, v, slots), expected)


def test_an_fp8_cache_clips_and_rounds():
    values = np.array([500, -np.inf, 448, 1.06, 1.07, 2**-9, 2**-11, np.nan], np.float32)
    k = np.broadcast_to(values, (3, 1, DIM))
    cache = kernels.write_kv(
        jnp.zeros((2, 1, 2, PAGE, DIM), FP8_CACHE), k, -k, np.array([-1, 17, 32])
    )
    expected = np.zeros(cache.shape, np.float32)
    expected[1, 0, :, 1] = np.outer([1, -1], [448, -448, 448, 1, 1.125, 2**-9, 0, np.nan])
    assert_array_equal(np.asarray(cache).view(FP8).astype(np.float32), expected)


@pytest.mark.parametrize(
    ("cache", "rows"), [(FP8, jnp.bfloat16), (jnp.float16, jnp.bfloat16), (FP8, FP8)]
)
def test_a_cache_of_another_dtype_is_refused(cache, rows):
    cache, k, index = np.zeros((1, 1, 2, 8, DIM), cache), np.zeros((1, 1, DIM), rows), np.zeros(1)
    with pytest.raises(ValueError, match=f"k is {k.dtype}, cache is {cache.dtype}"):
        kernels.write_kv(cache, k, k, index)
    with pytest.raises(ValueError, match=f"q is {k.dtype}, cache is {cache.dtype}"):
        kernels.paged_attention(k, cache, index[None], index)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, FP8_CACHE])
def test_a_step_copies_neither_the_cache_nor_a_full_context(dtype):
    def step(cache, q, k, slots, *indices):
        cache = write_kv(cache, k, k, slots)
        return cache, xla.paged_attention(q, cache, *indices, scale=1.0, window=None)

    args = [jax.ShapeDtypeStruct((8192, 8, 2, 16, 64), dtype)]
    args += [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(8, 16, 64), (8, 8, 64)]]
    args += [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(8,), (2, 8192), (2,), (3,)]]
    memory = jax.jit(step, donate_argnums=0).lower(*args).compile().memory_analysis()
    assert memory.alias_size_in_bytes == args[0].size * args[0].dtype.itemsize
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 16
