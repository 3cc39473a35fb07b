"""From a parameter's tensors to any shard of it, in the format that the kernels read."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_kernels.quantized import Quantized, dequantize, mxfp4, pack_mxfp4, quantize
from pallas_kernels.quantized.four_bits import BLOCK
from pallas_kernels.quantized.weight import FP8, FP8_BLOCK

from ..families.naming import Shape
from .formats import Coding
from .matching import Stored
from .shards import Index, Reader, read_shard

_pack_mxfp4 = jax.jit(pack_mxfp4)
_dequantize = jax.jit(dequantize, static_argnums=1)


def from_files(stored: Stored, shape: Shape, dtype: np.dtype, pool: ThreadPoolExecutor) -> Reader:
    """A reader of a parameter as it is stored: in FP8 or MXFP4, or else in `dtype`."""
    read = functools.partial(read_shard, order=stored.order, pool=pool)

    def plain(index: Index, device: Any) -> np.ndarray:
        values = read(stored.values, shape, index, dtype=dtype)
        return values + stored.offset if stored.offset else values

    def in_fp8(index: Index, device: Any) -> Quantized:
        values = read(stored.values, shape, index, dtype=FP8)
        if stored.format == "fp8":
            return Quantized(values, scales[index[:-1]], "fp8")
        blocks = (_divided(part, FP8_BLOCK) for part in index[-2:])
        return Quantized(values, scales[*index[:-2], *blocks], "fp8_block")

    def in_mxfp4(index: Index, device: Any) -> Quantized:
        def bytes_of(tensors: Any, weights_each: int) -> np.ndarray:
            own = *index[:-1], _divided(index[-1], weights_each)
            return read(tensors, (*shape[:-1], shape[-1] // weights_each), own, dtype=np.uint8)

        exponents = bytes_of(stored.scales, BLOCK)
        if exponents.max() > mxfp4.MAX_EXPONENT:
            raise ValueError(
                f"{stored.scales[0].name} has a scale of 2**{int(exponents.max()) - 127}; "
                f"the limit is 2**{mxfp4.MAX_EXPONENT - 127}"
            )
        blocks = bytes_of(stored.values, 2).reshape(*exponents.shape, -1)
        return _pack_mxfp4(*jax.device_put((blocks, exponents), device))

    if stored.format in (None, "mxfp4"):
        return in_mxfp4 if stored.format else plain
    scales = _fp8_scales(stored, shape)
    return in_fp8


def quantizing(read: Reader, coding: Coding, padded: Shape) -> Reader:
    """Quantize what `read` gives. In FP8 and int4, the result does not depend on the layout."""

    def read_own(index: Index, device: Any) -> Quantized:
        if coding.format != "fp8":
            weight = jax.device_put(read(index, device), device)
            own = tuple(len(range(size)[part]) for size, part in zip(padded, index))
            return _quantize(weight, coding, own[-2:])
        # A row has one scale. Shards of the same rows come one after another.
        if index[:-1] not in last:
            last.clear()
            rows = jax.device_put(read((*index[:-1], slice(None)), device), device)
            last[index[:-1]] = _quantize(rows, coding, rows.shape[-2:])
        whole = last[index[:-1]]
        return Quantized(whole.values[..., index[-1]], whole.scales, coding.format)

    last: dict[Index, Quantized] = {}
    return read_own


def dequantizing(read: Reader, shape: Shape, dtype: np.dtype) -> Reader:
    """For what a checkpoint has quantized but the kernels take plain, such as a router."""
    whole, unpadded = (slice(None),) * len(shape), tuple(map(slice, shape))
    return lambda index, device: _dequantize(read(whole, device), dtype)[unpadded][index]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _quantize(weight: jax.Array, coding: Coding, sides: Shape) -> Quantized:
    """An expert at a time, which bounds the float32 temporaries. Zeros pad it to these `sides`."""

    def convert(matrices: jax.Array) -> Quantized:
        own = *matrices.shape[:-2], *sides
        padding = [(0, wanted - size) for wanted, size in zip(own, matrices.shape)]
        return quantize(jax.numpy.pad(matrices, padding), **coding._asdict())

    return lax.map(convert, weight) if weight.ndim > 2 and weight.size else convert(weight)


def _fp8_scales(stored: Stored, shape: Shape) -> np.ndarray:
    """The scales of a whole parameter. Each of its tensors keeps its own."""
    each = [tensor.as_scales() for tensor in stored.scales]
    if stored.format == "fp8_block":
        return np.concatenate(each).reshape(*shape[:-2], *(-(-n // FP8_BLOCK) for n in shape[-2:]))
    rows = math.prod(shape[:-1]) // len(each)
    return np.concatenate([x.repeat(rows // len(x)) for x in each]).reshape(*shape[:-1], 1)


def _divided(part: slice, unit: int) -> slice:
    return slice(part.start and part.start // unit, part.stop and -(-part.stop // unit))
