"""Whether a model's weights fit the device, and what would make them."""

import math
import os
from typing import Any

import psutil

from ..decoder import Decoder
from ..mesh import obstacle
from ..offload import LAYERS_IN_TRANSIT, on_host
from .formats import can_take
from .outline import default_device, expert_matrices, formats_of, parameters_of, share_bytes

PINNED_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
JAX_PINNED_LIMIT_GIB = 64
_RESERVE = 0.08  # of the free memory: what advice leaves for a cache and for a step


def offloaded_bytes(model: Decoder) -> int:
    """The bytes that the host holds for each device."""
    return share_bytes([layer for layer in expert_matrices(model) if on_host(layer)])


def transit_bytes(model: Decoder) -> int:
    """The most that a device holds at a time of the offloaded weights."""
    sizes = sorted(share_bytes(layer) for layer in expert_matrices(model) if on_host(layer))
    return sum(sizes[-LAYERS_IN_TRANSIT:])


def pinned_limit() -> int:
    """The bytes of host memory that JAX may pin."""
    return int(float(os.environ.get(PINNED_VARIABLE) or JAX_PINNED_LIMIT_GIB) * 2**30)


def check_fits(name: str, model: Decoder) -> None:
    """Refuse an `outline` if a device has no room for its share, or the host for the rest."""
    sharding = model.norm.weight.get_value().sharding
    devices = sharding.addressable_devices if sharding else [default_device()]
    total, offloaded = share_bytes(model), offloaded_bytes(model)
    on_cpu = any(device.platform == "cpu" for device in devices)
    if offloaded and not on_cpu:
        _check_host(offloaded * len(devices))
    copies = len(devices) if on_cpu else 1
    needed = copies * (total if on_cpu else total - offloaded + transit_bytes(model))
    room = min(filter(None, map(_room, devices)), default=None)
    if room is None or needed <= room[0]:
        return
    each = " on each device" if len(devices) > 1 and not on_cpu else ""
    moved = f" beside the {size_text(offloaded)} offloaded" if offloaded and not on_cpu else ""
    remedies = _remedies(model, int(room[0] * (1 - _RESERVE)) // copies, on_cpu)
    raise ValueError(
        f"the weights of {name} take {size_text(needed)}{each} in "
        f"{model.quantization or model.dtype.name}{moved}, but only {size_text(room[0])} is free "
        f"{room[1]}" + (f". They would fit with {', or '.join(remedies)}" if remedies else "")
    )


def _remedies(model: Decoder, room: int, on_cpu: bool) -> list[str]:
    """The arguments that would each bring a device's share of the weights within `room`."""
    total, itemsize, layout = share_bytes(model), model.dtype.itemsize, model.layout
    sizes = {}
    if not model.quantization:
        matrices = share_bytes([x for p, x in parameters_of(model).items() if can_take(p, "fp8")])
        sizes["dtype='bfloat16'"] = total * 2 // itemsize
        sizes["quantization='fp8'"] = total - matrices + matrices // itemsize
    if on_cpu:
        return [f"{option} ({size_text(size)})" for option, size in sizes.items() if size <= room]

    if layers := [share_bytes(layer) for layer in expert_matrices(model)]:
        rest = total + LAYERS_IN_TRANSIT * max(layers)
        if (count := math.ceil((rest - room) / min(layers))) <= len(layers):
            gb = math.floor(count * min(layers) / 1e8) / 10  # which is rounded up to whole layers
            sizes[f"cpu_offload_gb={gb:g}"] = rest - count * min(layers)
    tensor, config = layout.size(layout.tensor), model.config
    formats = formats_of(model).values()
    splits = {
        f"tensor_parallel_size={n}{' and enable_expert_parallel=True' * spread}": total
        * tensor
        // n
        for n in range(math.ceil(total * tensor / max(room, 1)), config.num_heads + 1)
        for spread in (False, True)
        if not obstacle(config, 1, n, spread, max(formats, default=None))
    }
    sizes |= list(splits.items())[:1]
    return [f"{option} ({size_text(size)})" for option, size in sizes.items() if size <= room]


def _check_host(needed: int) -> None:
    limit = pinned_limit()
    if needed > (free := psutil.virtual_memory().available):
        raise ValueError(
            f"cpu_offload_gb asks for {size_text(needed)}, "
            f"but the host has only {size_text(free)} free"
        )
    if needed > limit:
        raise ValueError(
            f"cpu_offload_gb asks for {size_text(needed)} of pinned host memory, "
            f"but JAX's limit is {size_text(limit)}; set {PINNED_VARIABLE} before JAX starts"
        )


def _room(device: Any) -> tuple[int, str] | None:
    """The free bytes of a device, and where that limit comes from, if it is known."""
    if device.platform == "cpu":
        return psutil.virtual_memory().available, "in this machine's memory"
    stats = device.memory_stats() or {}
    if not (limit := stats.get("bytes_limit")):
        return None
    return limit - stats.get("bytes_in_use", 0), (
        f"in JAX's pool of {size_text(limit)} on the {device.device_kind}; "
        "XLA_PYTHON_CLIENT_MEM_FRACTION sets the pool's share of the card before JAX starts"
    )


def size_text(count: int) -> str:
    """A number of bytes, for a message."""
    units = (1e9, "GB"), (1e6, "MB")
    scale, unit = next((pair for pair in units if abs(count) >= pair[0]), (1e3, "kB"))
    return f"{count / scale:,.1f} {unit}"
