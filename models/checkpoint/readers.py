"""From a parameter's tensors to any shard of it, in the format that the kernels read."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_kernels.quantized import Quantized, dequantize, mxfp4, pack_mxfp4, quantize
from pallas_kernels.quantized.weight import FP8, FP8_BLOCK, Format

from ..families.naming import Shape
from .matching import Stored
from .shards import Index, Reader

_pack_mxfp4 = jax.jit(pack_mxfp4)


def from_files(
    stored: Stored, shape: Shape, dtype: np.dtype, read_shard: Callable[..., np.ndarray]
) -> Reader:
    """A reader of a parameter as it is stored: `Quantized`, or else in `dtype`."""
    read = functools.partial(read_shard, order=stored.order)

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

        exponents = bytes_of(stored.scales, mxfp4.BLOCK)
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


def quantizing(read: Reader, format: Format) -> Reader:
    """Quantize what `read` gives. The result does not depend on how devices split it."""

    def read_shard(index: Index, device: Any) -> Quantized:
        if format != "fp8":
            return _quantize(jax.device_put(read(index, device), device), format)
        # A row has one scale. Shards of the same rows come one after another.
        if index[:-1] not in last:
            last.clear()
            rows = jax.device_put(read((*index[:-1], slice(None)), device), device)
            last[index[:-1]] = _quantize(rows, format)
        whole = last[index[:-1]]
        return Quantized(whole.values[..., index[-1]], whole.scales, format)

    last: dict[Index, Quantized] = {}
    return read_shard


def dequantizing(read: Reader, dtype: np.dtype) -> Reader:
    """For what a checkpoint has quantized but the kernels take plain, such as a head."""
    return lambda index, device: dequantize(read((slice(None),) * len(index), device), dtype)[index]


@functools.partial(jax.jit, static_argnums=1)
def _quantize(weight: jax.Array, format: Format) -> Quantized:
    """An expert at a time, which bounds the float32 temporaries."""
    convert = functools.partial(quantize, format=format)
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
