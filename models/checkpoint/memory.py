"""Whether a model's weights fit the device."""

from typing import Any

import jax
import numpy as np
import psutil


def check_fits(name: str, needed: int, dtype: np.dtype) -> None:
    """Refuse weights of `needed` bytes that the default device has no room for."""
    room = _room()
    if room is None or needed <= room[0]:
        return
    smaller = f" ({_size(needed // 2)} with dtype='bfloat16')" if dtype.itemsize == 4 else ""
    raise ValueError(
        f"the weights of {name} take {_size(needed)} in {dtype.name}{smaller}, "
        f"but only {_size(room[0])} is free {room[1]}"
    )


def _room() -> tuple[int, str] | None:
    """The free bytes of the default device, and where that limit comes from, if it is known."""
    device = _default_device()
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
