"""The public operations at the ends of their ranges: no entries, too many, and 64-bit types."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pallas_kernels as kernels
from pallas_kernels.grouped_matmul import reference
from pallas_kernels.linear import linear
from pallas_kernels.norm import add_rms_norm
from pallas_kernels.quantized.activations import round_for

from .hopper import assert_rows_close, cases, normal
from .test_lowering import CASES, flash, half, ints, paged

slow = partial(pytest.param, marks=pytest.mark.slow)


def ones(*shape, dtype=jnp.bfloat16):
    return np.ones(shape, dtype)


def indices(*shape):
    return np.ones(shape, np.int32)


def moe(tokens=3, k=2, experts=4, hidden=128, width=64):
    matrices = ones(experts, 2, width, hidden), ones(experts, hidden, width)
    return kernels.fused_moe, ones(tokens, hidden), *matrices, ones(tokens, k), indices(tokens, k)


def grouped(rows=3, groups=2, depth=64, width=64):
    return kernels.grouped_matmul, ones(rows, depth), ones(groups, depth, width), indices(groups)


def attention(batch=1, tokens=3, keys=3, heads=2, dim=64):
    keys = ones(batch, keys, heads, dim)
    return kernels.flash_attention, ones(batch, tokens, heads, dim), keys, keys


def over_pages(tokens=3, sequences=2, pages=2, max_pages=1):
    arrays = ones(tokens, 2, 64), ones(pages, 1, 2, 8, 64), indices(sequences, max_pages)
    return paged, *arrays, indices(sequences), np.arange(sequences + 1)


EMPTY = {
    **{
        f"{make.__name__}, no {size}": make(**{size: 0})
        for make, sizes in {
            moe: ("tokens", "k", "experts", "hidden"),
            grouped: ("rows", "groups", "depth", "width"),
            attention: ("batch", "tokens", "keys", "heads", "dim"),
            over_pages: ("tokens", "sequences", "pages", "max_pages"),
        }.items()
        for size in sizes
    },
    "moe, no width": moe(width=0),
    "softmax, no rows": (kernels.softmax, ones(0, 4)),
    "softmax, no columns": (kernels.softmax, ones(4, 0)),
}


@pytest.mark.parametrize("name", EMPTY)
def test_a_size_of_zero_gives_zeros_and_gradients_of_zero(name):
    operation, x, *rest = EMPTY[name]

    @jax.jit
    def run(x, *rest):
        out, pull = jax.vjp(lambda x: operation(x, *rest, implementation="mosaic"), x)
        return out, *pull(jnp.ones_like(out))

    out, dx = run(x, *rest)
    shape = (len(x), rest[0].shape[2]) if operation is kernels.grouped_matmul else x.shape
    assert (out.shape, out.dtype) == (shape, x.dtype)
    assert not np.any(np.asarray(out)) and not np.any(np.asarray(dx))


def test_no_tokens_are_routed_nowhere():
    route = partial(kernels.route, k=2, implementation="mosaic")
    got = jax.jit(route)(ones(0, 64), ones(8, 64))
    assert [(x.shape, x.dtype) for x in got] == [((0, 2), "f"), ((0, 2), "i"), ((0, 8), "f")]


@pytest.mark.parametrize(("pages", "page_size", "tokens"), [(2, 8, 0), (0, 8, 3), (2, 0, 3)])
def test_a_write_of_nothing_leaves_the_cache(pages, page_size, tokens):
    cache, rows = ones(pages, 1, 2, page_size, 64), 2 * ones(tokens, 1, 64)
    got = kernels.write_kv(cache, rows, rows, indices(tokens), implementation="mosaic")
    assert_array_equal(got, cache, strict=True)


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "mxfp4", "nvfp4", "int4"])
@pytest.mark.parametrize("shape", [(0, 64, 64), (2, 0, 64), (2, 64, 0)])
def test_an_empty_weight_keeps_its_shape(format, shape):
    w = jax.eval_shape(partial(kernels.quantize, format=format), half(*shape))
    w.check("w")
    assert jax.eval_shape(kernels.dequantize, w).shape == shape


def test_queries_need_a_kv_head():
    with pytest.raises(ValueError, match="2 heads are no multiple of 0 KV heads"):
        kernels.flash_attention(ones(1, 3, 2, 64), ones(1, 3, 0, 64), ones(1, 3, 0, 64))


CACHE, MANY_TOKENS = half(2, 1, 2, 8, 64), 65535 * 128 + 1
LACKING = {
    "at least 2 experts": (partial(kernels.route, k=1), half(5, 64), half(1, 64)),
    "65536 sequences exceed 65535": (
        kernels.paged_attention, half(65536, 1, 64), CACHE, ints(65536, 1), ints(65536),
    ),
    "8388481 tokens exceed": (paged, half(MANY_TOKENS, 1, 64), CACHE, ints(1, 1), ints(1), ints(2)),
    "8388608 tokens exceed": (flash, half(2**16, 128, 1, 64), half(2**16, 128, 1, 64), None),
    "4194304 outputs exceed": (linear, half(8, 64), [half(2**22, 64)]),
}  # fmt: skip


@pytest.mark.parametrize("reason", LACKING)
def test_a_size_that_the_kernel_cannot_launch_is_named(reason):
    operation, *arrays = LACKING[reason]
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(partial(operation, implementation="mosaic"), *arrays)


@pytest.mark.parametrize(("batch", "fits"), [slow(65535, True), (65536, False)])
def test_the_gradient_of_too_many_short_sequences_is_left_to_xla(batch, fits):
    def loss(q):
        return flash(q, q, None, implementation="mosaic").sum()

    assert ("attention_dq" in str(jax.make_jaxpr(jax.grad(loss))(half(batch, 4, 1, 64)))) == fits


@pytest.mark.parametrize("operation", [kernels.grouped_matmul, reference.grouped_matmul])
def test_groups_stay_within_the_rows(operation):
    @jax.jit
    def run(sizes):
        x, w = jnp.arange(1, 7.0)[:, None], jnp.array([1.0, 10, 100])[:, None, None]
        y, pull = jax.vjp(lambda x, w: operation(x, w, sizes), x, w)
        return [array.ravel() for array in (y, *pull(jnp.ones_like(y)))]

    for sizes, factors, dw in (
        ([3, 3, 3], [1, 1, 1, 10, 10, 10], [6, 15, 0]),
        ([2, 3, 3], [1, 1, 10, 10, 10, 100], [3, 12, 6]),
        ([2, -1, 3], [1, 1, 100, 100, 100, 0], [3, 0, 12]),
        ([1, 2**31 - 1, 2**31 - 1], [1, 10, 10, 10, 10, 10], [1, 20, 0]),
    ):
        want = [(np.arange(1, 7) * factors).tolist(), factors, dw]
        assert [array.tolist() for array in run(np.array(sizes))] == want


@pytest.mark.slow
@cases("rows", interpret=[16], gpu=[300])
def test_both_paths_agree_on_groups_beyond_the_rows(implementation, rows):
    x, w, dy = normal(rows, 64), normal(4, 64, 64), normal(rows, 64)
    sizes = jnp.array([5, -3, 2**31 - 1, 9])

    def run(how):
        product = partial(kernels.grouped_matmul, group_sizes=sizes, implementation=how)
        y, pull = jax.vjp(product, x, w)
        return y, *pull(dy)

    jax.tree.map(assert_rows_close, run(implementation), run("xla"))


@pytest.mark.parametrize(("given", "live"), [(2**31 - 1, 3), (np.int64(2**40), 3), (-(2**30), 0)])
def test_an_integer_number_of_tokens_is_clipped_to_the_rows(given, live, monkeypatch):
    monkeypatch.setattr(kernels.moe.hopper, "fused_moe", lambda *arrays, **_: arrays[5])
    operation, *arrays = moe()
    assert operation(*arrays, num_tokens=given, implementation="mosaic").tolist() == [live]


def test_rounding_to_fp8_keeps_float16_finite():
    w = kernels.Quantized(None, None, "fp8")
    x = np.array([[64000, -65504, 1024]], np.float16)
    assert jax.jit(partial(round_for, w))(x).tolist() == [[65504, -65504, 1024]]


def summed(operation, x, *rest, **how):
    return jax.grad(lambda x: operation(x, *rest, **how).sum())(x)


WIDE = CASES | {
    "moe gradient": (partial(summed, kernels.fused_moe), *moe(tokens=20)[1:]),
    "grouped gradient": (partial(summed, kernels.grouped_matmul), *grouped()[1:]),
}
QUICK = "write", "grouped gradient"
OTHERS = "moe of a handful", "moe gradient", "paged", "flash", "gpt-oss training"


@pytest.mark.lowering
@pytest.mark.parametrize("name", [*QUICK, *map(slow, OTHERS)])
def test_lowers_with_64_bit_types_enabled(name):
    operation, *arrays = WIDE[name]
    with jax.enable_x64():
        traced = jax.jit(partial(operation, implementation="mosaic")).trace(*arrays)
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_kernel_gets_arrays_of_32_bits(monkeypatch):
    monkeypatch.setattr(kernels.moe.hopper, "fused_moe", lambda *arrays, **_: arrays[6][1])
    operation, *arrays = moe()
    with jax.enable_x64():
        bias = operation(*arrays, biases=(None, np.ones((4, 128))), implementation="mosaic")
    assert bias.dtype == np.float32


def test_the_norm_kernel_lacks_float64():
    with jax.enable_x64(), pytest.raises(ValueError, match="float64"):
        x = ones(2, 64, dtype=np.float64)
        add_rms_norm(x, x, x[0], eps=1e-6, implementation="mosaic")
