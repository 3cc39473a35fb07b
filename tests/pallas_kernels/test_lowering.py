"""The kernels lower for Hopper at awkward shapes. The interpreter accepts more than Mosaic does."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.mosaic.gpu import FragmentedArray

import pallas_kernels as kernels
from pallas_kernels.linear import linear


def half(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def moe(tokens, k, experts):
    weights = half(experts, 2, 192, 384), half(experts, 384, 192)
    return kernels.fused_moe, half(tokens, 384), *weights, half(tokens, k), ints(tokens, k)


def paged(q, cache, table, lengths, offsets, **options):
    return kernels.paged_attention(q, cache, table, lengths, query_offsets=offsets, **options)


def flash(q, k, segments, **options):
    return kernels.flash_attention(q, k, k, segment_ids=segments, causal=True, **options)


CASES = {
    "moe of a handful": moe(3, 3, 5),
    "moe, one choice": moe(13, 1, 130),
    "moe, counted by blocks": moe(64, 4, 60),
    "route, one choice": (partial(kernels.route, k=1), half(5, 192), half(24, 192)),
    "route, odd experts": (partial(kernels.route, k=3), half(5, 192), half(7, 192)),
    "grouped matmul": (kernels.grouped_matmul, half(301, 192), half(5, 192, 320), ints(5)),
    "linear": (linear, half(3, 576), [half(192, 576)]),
    "write": (kernels.write_kv, half(9, 3, 2, 8, 64), half(5, 3, 64), half(5, 3, 64), ints(5)),
    "paged": (
        partial(paged, window=9),
        *(half(50, 9, 64), half(9, 3, 2, 256, 64), ints(3, 2), ints(3), ints(4)),
    ),
    "flash": (flash, half(2, 70, 2, 128), half(2, 70, 1, 128), ints(2, 70)),
}


@pytest.mark.lowering
@pytest.mark.parametrize("name", CASES)
def test_lowers_and_no_select_loses_its_sign(name, monkeypatch):
    select = FragmentedArray.select

    def checked_select(where, value, other):
        result = select(where, value, other)
        assert result.is_signed == value.is_signed, "use mosaic.put"
        return result

    monkeypatch.setattr(FragmentedArray, "select", checked_select)
    operation, *arrays = CASES[name]
    traced = jax.jit(partial(operation, implementation="mosaic")).trace(*arrays)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_mosaic_never_falls_back():
    x, w = jnp.zeros((8, 64)), jnp.zeros((8, 64))
    with pytest.raises(ValueError, match=r"route has no Mosaic kernel.*not float32"):
        kernels.route(x, w, 2, implementation="mosaic")


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"router_weight must be \[.*width=64\]; got \[8, 32\]"):
        kernels.route(jnp.zeros((8, 64)), jnp.zeros((8, 32)), 2)
