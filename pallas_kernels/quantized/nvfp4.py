"""NVFP4: MXFP4's codes, an FP8 scale for each 16 of them, and a float32 scale for a matrix.

The FP8 scales are stored without a sign and with 5 bits of exponent, so that none is subnormal. One
integer multiply-add then makes two bfloat16 of a scale.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from . import mxfp4
from .four_bits import in_groups, to_bytes

GROUP = 16
BOOST = 106  # `scale_pairs` is 2**BOOST times too large


def recode(codes: Any, scales: Any) -> tuple[Any, Any]:
    """Bytes of codes [..., in / 2] and float8_e4m3fn `scales`, as they are stored. NumPy or JAX.

    The codes take over a scale's sign, and become 0 if it is 0.
    """
    xp, bits = codes.__array_namespace__(), scales.view(np.uint8)
    sizes = np.arange(128, dtype=np.uint8).view(scales.dtype).astype(np.float32)
    table = (np.maximum(sizes, 2.0**-9).view(np.uint32) >> 20) - ((127 - 9) << 3)
    table = np.where(np.isnan(sizes), 255, table).astype(np.uint8)
    signs, kept = (bits >> 7) * np.uint8(0x88), ((bits & 127) > 0) * np.uint8(255)
    groups = (in_groups(codes, GROUP // 2) ^ signs[..., None]) & kept[..., None]
    return groups.reshape(codes.shape), xp.asarray(table)[bits & 127]


def scale_pairs(scales: jax.Array) -> jax.Array:
    """From stored scales to words that hold each twice, in bfloat16."""
    return scales.astype(jnp.uint32) * np.uint32(0x10001 << 4) + np.uint32(0x70007000)


def decode_scales(scales: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(scale_pairs(scales) << 16, jnp.float32) * 2.0**-BOOST


def encode(w: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Round float32 `w` [..., out, in] to a checkpoint's bytes, scales and global scales [...]."""
    w = in_groups(w, GROUP)
    needed = jnp.abs(w).max(axis=-1) / mxfp4.MAGNITUDES[-1]
    overall = jnp.maximum(needed.max(axis=(-2, -1), keepdims=True, initial=0), 2.0**-100) / 448
    # Without the barrier, XLA may drop a cast that is undone at once.
    scales = lax.optimization_barrier(
        jnp.clip(needed / overall, 2.0**-9, 448).astype(jnp.float8_e4m3fn)
    )
    codes = mxfp4.nearest(w / (scales.astype(jnp.float32) * overall)[..., None])
    return to_bytes(codes), scales, overall[..., 0, 0]
