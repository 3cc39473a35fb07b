"""The Mosaic gradient of flash attention against the float32 reference, and the blocks it skips."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import flash_attention
from pallas_kernels.attention import reference
from pallas_kernels.attention.hopper_blocks import Mask

from .hopper import assert_rows_close, cases, in_float32, normal
from .test_hopper_attention import GPT_OSS, GRANITE, MIXTRAL, OLMOE, QWEN, SHARDS, random_sinks


def pack(tokens, *rows):
    """Segment ids for rows of segments of these lengths, padded with -1."""
    ids = [np.repeat(np.arange(len(lengths)), lengths) for lengths in rows]
    return np.stack([np.pad(row, (0, tokens - len(row)), constant_values=-1) for row in ids])


def with_gradients(attention):
    def run(d_out, q, k, v, sinks, segments, **options):
        def attend(q, k, v, sinks):
            return attention(q, k, v, segment_ids=segments, sinks=sinks, **options)

        out, pull = jax.vjp(attend, q, k, v, sinks)
        return out, *pull(d_out)

    return run


def assert_gradients_close(got, want, d_out):
    """Gradients can cancel to nothing, so each is also held to the size of its terms.

    The weights, their gradients, the output and the result are each rounded to 16 bits. A row's
    terms are about as large as a typical row or, early in a segment, as the token's output.
    """
    out, *gradients, d_sinks = jax.tree.map(np.asarray, want)
    assert_rows_close(got[0], out)
    out_size = np.sqrt(np.square(out).sum(axis=3).mean(axis=2))[:, :, None, None]
    for ours, theirs in zip(got[1:4], gradients, strict=True):
        terms = np.full_like(theirs[..., :1], np.sqrt(np.square(theirs).sum(axis=3).mean()))
        if theirs.shape[1] == out.shape[1]:
            terms = np.maximum(terms, out_size)
        assert_rows_close(*(np.concatenate([x, terms], axis=3) for x in (ours, theirs)), 2**-6)
    if d_sinks is not None:
        terms = np.sqrt(np.square((out * np.float32(d_out)).sum(axis=3)).sum(axis=(0, 1)))
        np.testing.assert_array_less(abs(got[4] - d_sinks), 2**-6 * terms)


PACKED = ([700, 1, 64, 1100, 150], [2048])


@cases(
    "heads,tokens,keys,causal,window,rows,sinks",
    interpret=[((2, 1, 64), 380, 380, True, None, ([70, 290],), True)],
    gpu=[
        (GRANITE, 2048, 2048, True, None, PACKED, False),
        (QWEN, 1024, 1024, True, None, None, False),
        (GPT_OSS, 777, 777, True, 128, ([300, 400], [1, 776]), True),
        (OLMOE, 2050, 2050, True, 600, PACKED, True),
        (MIXTRAL, 100, 555, False, None, None, False),
        (SHARDS[0], 2048, 2048, False, None, PACKED, False),
    ],
)
@pytest.mark.slow
def test_gradients(implementation, heads, tokens, keys, causal, window, rows, sinks):
    heads, kv_heads, dim = heads
    batch = len(rows) if rows else 2 if tokens != keys else 1
    arrays = (
        *(normal(batch, tokens, heads, dim) for _ in range(2)),
        *(normal(batch, keys, kv_heads, dim) for _ in "kv"),
        random_sinks(heads) if sinks else None,
        pack(tokens, *rows) if rows else None,
    )
    options = {"causal": causal, "scale": dim**-0.5, "window": window}
    got = with_gradients(flash_attention)(*arrays, implementation=implementation, **options)
    want = in_float32(with_gradients(reference.flash_attention), *arrays, **options)
    assert_gradients_close(got, want, arrays[0])


@pytest.mark.slow
@cases(
    "case",
    interpret=[
        [(1, 1, 128), 500, 500, True, 300, None, False],
        [(2, 2, 64), 20, 150, False, None, None, False],
    ],
    gpu=[],
)
def test_gradients_under_other_masks(implementation, case):
    test_gradients(implementation, *case)


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 21)])
def test_a_plan_visits_all_that_is_seen_and_masks_all_that_is_not(causal, window):
    ordered = pack(64, [64], [5, 30, 1, 20], [8] * 7, [3, 58])
    ids = np.concatenate([ordered, ordered + 1, np.random.default_rng(0).integers(-9, 9, (2, 64))])
    distance = np.arange(64)[:, None] - np.arange(64)
    sees = (ids[:, :, None] == ids[:, None]) & (distance < (window or 64))
    sees &= (distance >= 0) | (not causal)
    mask = Mask(len(ids), 64, 64, causal, window, jnp.asarray(ids))
    for for_keys in (False, True):
        plans = np.asarray(jax.jit(mask.plan, static_argnums=(0, 1, 2))(8, 4, for_keys))
        blocks = (sees.mT if for_keys else sees).reshape(len(ids), 8, 8, 16, 4)
        some, every = blocks.any(axis=(2, 4)), blocks.all(axis=(2, 4))
        for row, tile in itertools.product(range(len(ids)), range(8)):
            first, start, stop, end = plans[row, tile]
            visited = some[row, tile, first:end]
            assert first <= start <= stop <= end
            assert visited.sum() == some[row, tile].sum() and every[row, tile, start:stop].all()
            if row < 2 * len(ordered):  # and for packed rows, no more than that
                assert visited.all() and stop - start == every[row, tile].sum()
