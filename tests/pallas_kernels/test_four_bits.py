"""NVFP4 and int4: what their codes mean, and how weights are rounded to them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from pallas_kernels.linear import linear
from pallas_kernels.quantized import dequantize, pack_int4, pack_nvfp4, quantize

from .hopper import assert_rows_close, normal

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
decode = jax.jit(dequantize)


def random_codes(*shape):
    codes = np.random.default_rng(shape).integers(16, size=shape, dtype=np.uint8)
    return codes, codes[..., ::2] | codes[..., 1::2] << 4


@pytest.mark.parametrize(("rows", "pack"), [(128, pack_nvfp4), (24, jax.jit(pack_nvfp4))])
def test_nvfp4_means_what_the_checkpoint_does(rows, pack):
    codes, packed = random_codes(2, rows, 96)
    every = np.array([bits for bits in range(256) if bits & 127 < 127], np.uint8)
    scales = np.resize(every, (2, rows, 6)).view(jnp.float8_e4m3fn)
    overall = np.array([0.3, 1e-5], np.float32)
    numbers = FP4[codes] * scales.astype(np.float32).repeat(16, -1) * overall[:, None, None]
    w = pack(packed, scales, overall)
    w.check("w")
    assert {isinstance(x, np.ndarray) for x in jax.tree.leaves(w)} == {pack is pack_nvfp4}
    assert_array_equal(decode(w), numbers)
    x = normal(3, 96, dtype=jnp.float32)
    assert_rows_close(linear(x, [w[1]])[0], x @ numbers[1].T, 1e-5)


@pytest.mark.parametrize(
    ("depth", "group", "stored", "dtype", "symmetric"),
    [
        (64, 32, 32, jnp.bfloat16, True),
        (256, 128, 128, jnp.float16, False),
        (192, 192, 64, jnp.float32, False),
    ],
)
def test_int4_means_what_the_checkpoint_does(depth, group, stored, dtype, symmetric):
    codes, packed = random_codes(2, 96, depth)
    rng, shape = np.random.default_rng(0), (2, 96, depth // group)
    scales = rng.standard_normal(shape).astype(dtype)
    zeros = np.full(shape, 8, np.uint8) if symmetric else rng.integers(17, size=shape, dtype="u1")
    w = pack_int4(packed, scales, None if symmetric else zeros)
    w.check("w")
    assert w.group_size == stored and isinstance(w.values, np.ndarray)
    points, steps = (x.astype(np.float32).repeat(group, -1) for x in (zeros, scales))
    assert_array_equal(decode(w), (codes - points) * steps)


@pytest.mark.parametrize("symmetric", [True, False])
def test_int4_is_nearer_than_with_the_scales_that_just_hold_each_group(symmetric):
    w = np.array(normal(64, 8, 32, dtype=jnp.float32, std=0.02))
    low = -np.abs(w).max(-1, keepdims=True) if symmetric else w.min(-1, keepdims=True)
    step = -low / 7.5 if symmetric else (w.max(-1, keepdims=True) - low) / 15
    zero = 8 if symmetric else np.round(-low / step)
    plain = (np.clip(np.round(w / step) + zero, 0, 15) - zero) * step
    own = decode(quantize(w.reshape(64, -1), "int4", symmetric=symmetric)).reshape(w.shape)
    assert np.square(own - w).sum() < (0.8 if symmetric else 0.95) * np.square(plain - w).sum()


def test_bad_four_bit_weights_are_named():
    _, codes = random_codes(64, 256)
    scales = np.ones((64, 2), np.float16)
    w = pack_int4(codes, scales)
    for match, refused in {
        r"scale of 16 or 32 bits.*got float64": lambda: pack_int4(codes, np.float64(scales)),
        r"multiple of 32 weights; got float16\[64, 16\]": lambda: pack_int4(
            codes, scales.repeat(8, 1)
        ),
        r"zeros of uint8\[64, 2\]": lambda: pack_int4(codes, scales, scales),
        r"scales of float8_e4m3fn\[64, 16\]": lambda: pack_nvfp4(codes, scales, 1.0),
        "multiple of 128 entries; got 64": lambda: quantize(normal(1, 64), "int4", group_size=128),
        r"split 4 ways.*multiple of 128": lambda: w.partition(jax.P(None, "t"), {"t": 4}),
        "global_scales of this int4 weight": lambda: replace(w, global_scales=scales).check("w"),
    }.items():
        with pytest.raises(ValueError, match=match):
            refused()
