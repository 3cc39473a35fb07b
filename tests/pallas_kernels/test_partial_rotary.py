"""Rotating only the start of each head."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.kv_cache import rotate_and_write_kv

from .hopper import assert_rows_close, normal


@pytest.mark.parametrize("turned", [0, 6, 16])
def test_the_start_of_a_normed_head_turns_as_complex_numbers(turned):
    qkv, angles = tuple(normal(3, 2, 16) for _ in "qkv"), normal(3, turned // 2, dtype=jnp.float32)
    norms = tuple(normal(16, dtype=jnp.float32) for _ in "qk")
    arrays = normal(1, 2, 2, 3, 16), qkv, np.arange(3), (np.cos(angles), np.sin(angles)), norms
    cache, q = rotate_and_write_kv(*arrays, eps=0, implementation="xla")
    assert q.dtype == jnp.bfloat16
    for got, x, weight in zip((q, cache[0, :, 0].swapaxes(0, 1)), map(np.float32, qkv), norms):
        x = x / np.sqrt(np.square(x).mean(axis=2, keepdims=True)) * np.asarray(weight)
        real, imaginary = np.split(x[..., :turned], 2, axis=2)
        z = (real + 1j * imaginary) * np.exp(1j * np.asarray(angles))[:, None]
        assert_rows_close(got, np.concatenate([z.real, z.imag, x[..., turned:]], axis=2))


@pytest.mark.parametrize(
    "cos,sin,norm,message",
    [
        ((3, 9), (3, 9), 16, "9 pairs to rotate exceed a head of 16"),
        ((3, 4), (3, 8), 16, r"sin must be \[3, pairs=4\]"),
        ((2, 4), (2, 4), 16, r"cos must be \[3, pairs\]"),
        ((3, 4), (3, 4), 8, r"q_norm must be \[16\]"),
    ],
)
def test_a_rotation_that_does_not_fit_is_refused(cos, sin, norm, message):
    arrays = normal(1, 2, 2, 3, 16), (normal(3, 2, 16),) * 3, np.arange(3)
    with pytest.raises(ValueError, match=message):
        rotate_and_write_kv(*arrays, (np.ones(cos), np.ones(sin)), (normal(norm),) * 2, eps=0)
