"""The portable linear, grouped matmul and expert layer against their references."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pallas_kernels.grouped_matmul import reference as grouped_reference
from pallas_kernels.grouped_matmul import xla as grouped
from pallas_kernels.linear import xla as linear
from pallas_kernels.moe import reference as moe_reference
from pallas_kernels.moe import xla as moe

EXPERTS, HIDDEN, WIDTH = 5, 16, 24
close = partial(assert_allclose, rtol=1e-5, atol=1e-5, equal_nan=False)


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=shape) / 3).astype(dtype) for shape in shapes]


def with_gradients(function, inputs):
    """Jit `function` to return its output, then the gradients of its first `inputs` arguments."""

    def run(*args):
        out, pull = jax.vjp(lambda *a: function(*a, *args[inputs:]), *args[:inputs])
        return out, *pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))

    return jax.jit(run)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linear_sums_in_float32(rows, dtype):
    x, w = normal((rows, 512), (7, 512), dtype=dtype)
    out, dx, dw = with_gradients(partial(linear.linear, out_dtype=jnp.float32), 2)(x, w)
    x, w, dy = x.astype(float), w.astype(float), np.cos(np.arange(out.size)).reshape(out.shape)
    close(out, x @ w.T)
    step = 2 * float(jnp.finfo(dtype).eps)
    assert_allclose(dx.astype(np.float32), dy @ w, rtol=step, atol=step)
    assert_allclose(dw.astype(np.float32), dy.T @ x, rtol=step, atol=step)


@pytest.mark.parametrize(("dtype", "highest"), [(jnp.float32, True), (jnp.bfloat16, False)])
def test_linear_is_one_dot_on_a_gpu_and_never_tf32(dtype, highest):
    run = jax.jit(partial(linear.linear, out_dtype=dtype))
    lowered = run.trace(*normal((1, 8), (4, 8), dtype=dtype)).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("dot_general") == 1
    assert ("HIGHEST" in lowered.as_text()) == highest


GROUPS = {
    4: [[0, 3, 0, 1, 0], [0, 0, 0, 0, 4], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0]],
    43: [[8, 9, 1, 16, 9], [0, 0, 43, 0, 0], [0, 17, 0, 2, 1], [0, 0, 0, 0, 0]],
}


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("rows", GROUPS)
def test_grouped_matmul_ignores_empty_groups_and_spare_rows(rows, transpose):
    x, w = normal((rows, 8), (5, 6, 8) if transpose else (5, 8, 6))
    ours = with_gradients(partial(grouped.grouped_matmul, transpose_rhs=transpose), 2)
    theirs = with_gradients(partial(grouped_reference.grouped_matmul, transpose_rhs=transpose), 2)
    gathered = jax.jit(partial(grouped._by_gather, transpose=transpose, dtype=jnp.float32))
    for sizes in np.array(GROUPS[rows]):
        bad_x, bad_w = x.copy(), w.copy()
        bad_x[sizes.sum() :] = bad_w[sizes == 0] = np.nan
        got, expected = ours(bad_x, bad_w, sizes), theirs(x, w, sizes)
        jax.tree.map(close, got, expected)
        close(gathered(bad_x, bad_w, sizes), expected[0])
        assert_array_equal(np.asarray(got[2])[sizes == 0], 0)


def layer(tokens, dtype=np.float32):
    shapes = (tokens, HIDDEN), (EXPERTS, 2, WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    return *normal(*shapes, dtype=dtype), *normal((tokens, 2))


our_moe = with_gradients(moe.fused_moe, 4)
reference_moe = with_gradients(moe_reference.fused_moe, 4)


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize(
    "choices",
    [[0, 1, 2, 3, 4], [4], [1, 1, 1, 1, 1, 3], [-1, 2, EXPERTS, 0, -7], [-1]],
    ids=["even", "repeated", "skewed", "some invalid", "all padding"],
)
def test_moe_touches_only_what_was_chosen(tokens, choices):
    ids = np.random.default_rng(1).choice(choices, (tokens, 2))
    expected = reference_moe(*layer(tokens), ids)
    x, gate_up, down, weights = layer(tokens)
    invalid, idle = (ids < 0) | (ids >= EXPERTS), ~np.isin(np.arange(EXPERTS), ids)
    x[invalid.all(axis=1)] = weights[invalid] = gate_up[idle] = down[idle] = np.nan
    got = our_moe(x, gate_up, down, weights, ids)
    jax.tree.map(close, got, expected)
    out, _, d_gate_up, d_down, _ = map(np.asarray, got)
    for untouched in out[invalid.all(axis=1)], d_gate_up[idle], d_down[idle]:
        assert_array_equal(untouched, 0)


def test_moe_inside_a_checked_shard_map():
    split, whole = jax.P("data"), jax.P()
    sharded = jax.shard_map(
        moe.fused_moe,
        mesh=jax.sharding.Mesh(jax.devices()[:1], ("data",)),
        in_specs=(split, whole, whole, split, split),
        out_specs=split,
    )
    args = *layer(21), np.random.default_rng(1).integers(EXPERTS, size=(21, 2))
    jax.tree.map(close, with_gradients(sharded, 4)(*args), reference_moe(*args))


def test_moe_in_bfloat16():
    ids = np.random.default_rng(1).integers(EXPERTS, size=(21, 2))
    narrow = layer(21, jnp.bfloat16)
    expected = reference_moe(*(a.astype(np.float32) for a in narrow), ids)
    for got, want, like in zip(our_moe(*narrow, ids), expected, (narrow[0], *narrow), strict=True):
        assert got.dtype == like.dtype
        assert np.linalg.norm(got.astype(np.float32) - want) < 2**-7 * np.linalg.norm(want)


@pytest.mark.parametrize("tokens", [1, 16])
def test_moe_never_copies_all_the_experts(tokens):
    shapes = (tokens, 1024), (32, 2, 512, 1024), (32, 1024, 512)
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    args += [jax.ShapeDtypeStruct((tokens, 8), dtype) for dtype in (jnp.float32, jnp.int32)]
    memory = jax.jit(moe.fused_moe).lower(*args).compile().memory_analysis()
    # A lone token reads its experts where they are; more tokens copy out one at a time.
    experts_copied = memory.temp_size_in_bytes / (memory.argument_size_in_bytes / 32)
    assert experts_copied < (1 if tokens == 1 else 4)
