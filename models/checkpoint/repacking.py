"""From a parameter's int4 or NVFP4 tensors to any shard of it, in the order of the kernels."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.quantized import Quantized, int4, nvfp4, pack_int4, pack_nvfp4
from pallas_kernels.quantized.four_bits import BLOCK
from pallas_kernels.quantized.weight import FP8, Format

from ..families.naming import Shape
from .formats import Coding
from .matching import Stored
from .packings import PackedMatrix
from .shards import COPY_BLOCK, Index, Reader, copy_values


def repacking(
    matrices: Sequence[PackedMatrix],
    shape: Shape,
    coding: Coding,
    padded: Shape,
    pool: ThreadPoolExecutor,
) -> Reader:
    """A reader of the parameter whose rows are the matrices', end to end. Zero scales pad it."""
    is_int4, (*leading, out, depth) = coding.format == "int4", shape
    group = coding.group_size if is_int4 else nvfp4.GROUP
    stacked = math.prod(leading) // len(matrices)  # in one tensor

    def read(index: Index, device: Any) -> Quantized:
        numbers = np.asarray(np.arange(math.prod(leading)).reshape(leading)[index[:-2]])
        rows, columns = (range(size)[part] for size, part in zip(padded[-2:], index[-2:]))
        groups = *numbers.shape, len(rows), len(columns) // group
        codes = np.zeros((*groups[:-1], len(columns) // 2), np.uint8)
        scales = np.zeros(groups, jnp.dtype(coding.scale_dtype if is_int4 else FP8))
        zeros = None if coding.symmetric else np.full(groups, int4.MIDDLE, np.uint8)
        multipliers = None if is_int4 else np.empty(numbers.shape, np.float32)
        rows, columns = range(rows.start, min(rows.stop, out)), columns[: depth - columns.start]
        step = max(1, COPY_BLOCK // len(columns))

        def copy(where: tuple[int, ...], start: int) -> None:
            tensor, place = divmod(numbers[where], stacked)
            own, first = rows[start : start + step], place * out
            parts = matrices[tensor].read(
                range(first + own.start, first + own.stop), columns, group
            )
            for target, part in zip((codes, scales, zeros), parts):
                assert target is not None
                copy_values(target[where][start : start + len(own), : part.shape[1]], part)
            if multipliers is not None:
                multipliers[where] = matrices[tensor].multiplier()

        blocks = [(w, row) for w in np.ndindex(numbers.shape) for row in range(0, len(rows), step)]
        list(pool.map(lambda block: copy(*block), blocks))
        arrays = codes, scales, zeros if is_int4 else multipliers
        return _pack(jax.device_put(arrays, device), coding.format)

    return read


def exact_form(stored: Stored, shape: Shape) -> tuple[Coding, Shape]:
    """A coding and a padded shape that hold a whole parameter, whatever its sizes."""
    assert stored.coding
    return stored.coding._replace(group_size=BLOCK), (*shape[:-1], shape[-1] + -shape[-1] % BLOCK)


@functools.partial(jax.jit, static_argnums=1)
def _pack(arrays: tuple[Any, Any, Any], format: Format) -> Quantized:
    """An expert at a time, which bounds the temporaries."""

    def pack(own: tuple[Any, Any, Any]) -> Quantized:
        return pack_int4(*own) if format == "int4" else pack_nvfp4(*own)

    return lax.map(pack, arrays) if arrays[0].ndim > 2 else pack(arrays)
