"""Reading the part of a parameter that a device holds, and putting it there."""

import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from .tensors import Tensor

COPY_BLOCK = 1 << 24  # values that a thread copies at a time

type Index = tuple[slice, ...]


def place(
    read: Callable[[Index], Any], shape: tuple[int, ...], sharding: Sharding | None
) -> jax.Array:
    """An array of which this host reads only its devices' shards, each once, and one at a time.

    Rows beyond what `read` has are zeros. Without a sharding, it goes to the default device.
    """
    if sharding is None:
        return jax.device_put(read((slice(None),) * len(shape))).block_until_ready()
    holders: dict[Any, list] = defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(shape).items():
        holders[index].append(device)
    shards = []
    for index, devices in holders.items():
        values = read(index)
        if missing := sharding.shard_shape(shape)[0] - len(values):
            values = jnp.pad(values, [(0, missing)] + [(0, 0)] * (len(shape) - 1))
        shards += jax.block_until_ready([jax.device_put(values, device) for device in devices])
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def read_shard(
    tensors: list[Tensor],
    shape: tuple[int, ...],
    index: Index,
    *,
    dtype: np.dtype,
    pool: ThreadPoolExecutor,
) -> np.ndarray:
    """Copy `index` of the parameter whose values are the tensors', end to end.

    A memory map is never handed to JAX: on a CPU the model could then share the file's pages,
    and would change or crash when the file is overwritten.
    """
    # The leading dimensions count the tensors, such as experts, or experts and gate or up.
    depth = next(n for n in range(len(shape)) if math.prod(shape[:n]) == len(tensors))
    numbers = np.asarray(np.arange(len(tensors)).reshape(shape[:depth])[index[:depth]])
    inner = index[depth:]
    rows, *rest = (len(range(size)[part]) for size, part in zip(shape[depth:], inner))
    shard = np.empty((*numbers.shape, rows, *rest), dtype)
    step = max(1, COPY_BLOCK // max(math.prod(rest), 1))

    def copy(where: tuple[int, ...], start: int) -> None:
        source = tensors[numbers[where]].map().reshape(shape[depth:])[inner][start : start + step]
        target = shard[where][start : start + step]
        if source.dtype == target.dtype:
            # NumPy holds the GIL while it copies bfloat16, but not while it copies bytes.
            source, target = source.view(np.uint8), target.view(np.uint8)
        np.copyto(target, source, casting="unsafe")

    blocks = [(where, row) for where in np.ndindex(numbers.shape) for row in range(0, rows, step)]
    list(pool.map(lambda block: copy(*block), blocks))
    return shard
