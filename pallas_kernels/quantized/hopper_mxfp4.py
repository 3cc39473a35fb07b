"""Unpacking MXFP4 into the registers from which the tensor cores take their left operand.

Hopper has no instruction for it. Shifts and masks make two bfloat16 at a time, and one
multiplication applies their scale: under two instructions a weight.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..compat import arith, ir
from ..mosaic import PER_ROW, Ref, load
from .four_bits import BLOCK
from .mxfp4 import MAX_EXPONENT, decode_pairs, to_pairs

# The pairs are 2**126 times too small. Their scales make up for as much of that as bfloat16 allows,
# and the caller multiplies its sums by the rest.
_BOOST = 254 - MAX_EXPONENT
REMAINDER = 2.0 ** (126 - _BOOST)

# Word `4 * row + q` goes to the thread that holds columns 2q and 2q + 1 of that row in `WGMMA`.
_WORDS = plgpu.Layout.TILED(plgpu.Tiling(((256,), (64,), (32,), (1,))), (-4,), (-2,), -1)


def unpack(words: Ref, exponents: Ref, interpret: bool) -> jax.Array:
    """From n blocks of 64 rows, [n, 256] and [n, 64], to bfloat16 [64, 32n] over `REMAINDER`."""
    pairs, scales = [], []
    for block in range(words.shape[0]):
        pairs += to_pairs(load(words.at[block], _WORDS))
        exponent = load(exponents.at[block], PER_ROW).astype(jnp.uint32)
        scales += [(exponent + _BOOST) * np.uint32(0x10001 << 7)] * (BLOCK // 8)
    return (_emulate if interpret else _scale_pairs)(pairs, scales)


def _scale_pairs(pairs: list[jax.Array], scales: list[jax.Array]) -> jax.Array:
    """Multiply words as two bfloat16 each. Pallas cannot cast between widths, so this is Mosaic."""
    shape = 64, 8 * len(pairs)

    @plgpu.inline_mgpu(
        arg_types=([_WORDS] * len(pairs), [PER_ROW] * len(scales)),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.bfloat16), plgpu.Layout.WGMMA),
    )
    def multiply(_: Any, pairs: list[Any], scales: list[Any]) -> Any:
        two = ir.VectorType.get((2,), ir.BF16Type.get())
        # For each 8 columns, a thread has a register for its upper row and one for its lower.
        registers = [
            arith.mulf(mgpu.utils.bitcast(a, two), mgpu.utils.bitcast(b, two))
            for pair, scale in zip(pairs, scales, strict=True)
            for a, b in zip(pair.registers.flat, scale.registers.flat, strict=True)
        ]
        layout = mgpu.WGMMA_LAYOUT
        array = np.array(registers, object).reshape(layout.registers_shape(shape))
        return mgpu.FragmentedArray(_registers=array, _layout=layout, _is_signed=None)

    return multiply(pairs, scales)


def _emulate(pairs: list[jax.Array], scales: list[jax.Array]) -> jax.Array:
    """`_scale_pairs` for the interpreter."""
    columns = [
        decode_pairs(pair.reshape(64, 4))
        * (lax.bitcast_convert_type(scale << 16, jnp.float32) * 2.0**-126)[:, None]
        for pair, scale in zip(pairs, scales, strict=True)
    ]
    return jnp.concatenate(columns, axis=1).astype(jnp.bfloat16)
