"""Whether a model's weights fit the device."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Sharding


def check_fits(
    name: str, weights: Sequence[tuple[tuple[int, ...], Sharding | None]], dtype: np.dtype
) -> None:
    """Refuse weights of these shapes and shardings if a device has no room for its share."""
    sharding = weights[0][1]
    devices = sharding.addressable_devices if sharding else [_default_device()]
    shares = [where.shard_shape(shape) if where else shape for shape, where in weights]
    needed = sum(map(math.prod, shares)) * dtype.itemsize
    on_cpu = any(device.platform == "cpu" for device in devices)
    needed *= len(devices) if on_cpu else 1
    room = min(filter(None, map(_room, devices)), default=None)
    if room is None or needed <= room[0]:
        return
    each = " on each device" if len(devices) > 1 and not on_cpu else ""
    smaller = f" ({_size(needed // 2)} with dtype='bfloat16')" if dtype.itemsize == 4 else ""
    raise ValueError(
        f"the weights of {name} take {_size(needed)}{each} in {dtype.name}{smaller}, "
        f"but only {_size(room[0])} is free {room[1]}"
    )


def _room(device: Any) -> tuple[int, str] | None:
    """The free bytes of a device, and where that limit comes from, if it is known."""
    if device.platform == "cpu":
        return psutil.virtual_memory().available, "in this machine's memory"
    stats = device.memory_stats() or {}
    if not (limit := stats.get("bytes_limit")):
        return None
    return limit - stats.get("bytes_in_use", 0), (
        f"in JAX's pool of {_size(limit)} on the {device.device_kind}; "
        "XLA_PYTHON_CLIENT_MEM_FRACTION sets the pool's share of the card before JAX starts"
    )


def _default_device() -> Any:
    """Where new arrays go, which `jax.default_device` can change."""
    [device] = jax.device_put(np.float32(0)).devices()
    return device


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
