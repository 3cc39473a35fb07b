"""Attention's options, on the module alone."""

import jax
import numpy as np
from flax import nnx

from mojax.models.mixers import Attention


def test_shared_values_are_the_keys_before_their_norm_and_rotation():
    options = {"qk_norm": True, "qkv_bias": True, "value_norm": True, "norm_eps": 0.0}
    shared, apart = (
        Attention(16, 4, 2, 8, shared_kv=s, rngs=nnx.Rngs(0), **options) for s in (True, False)
    )
    assert shared.qkv.v is None and shared.qkv.v_bias is None
    random = np.random.default_rng(0)
    shared.k_norm[...] = apart.k_norm[...] = np.float32(random.normal(size=8))
    shared.qkv.k_bias[...] = apart.qkv.k_bias[...] = np.float32(random.normal(size=16) / 9)
    apart.out.weight[...] = shared.out.weight[...]
    # The values' norm takes the factor out again.
    apart.qkv.v[...], apart.qkv.v_bias[...] = 4 * shared.qkv.k[...], 4 * shared.qkv.k_bias[...]
    call, x = jax.jit(Attention.__call__), np.float32(random.normal(size=(1, 5, 16)))
    np.testing.assert_allclose(call(shared, x), call(apart, x), rtol=0, atol=1e-6)
