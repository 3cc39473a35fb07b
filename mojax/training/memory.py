"""Whether a run fits the devices and the host, before any weight is loaded."""

import jax
import psutil

from mojax.compat import POOL_VARIABLE
from mojax.models.checkpoint.memory import PINNED_VARIABLE, pinned_limit, size_text
from mojax.models.checkpoint.outline import share_bytes
from mojax.training.model_spec import ModelSpec
from mojax.training.optimizer_state import HOST_MEMORY, MasterState
from mojax.training.settings import Settings

Needs = dict[str, int]  # bytes for each device, by purpose


class DoesNotFit(ValueError):
    pass


def check_fits(
    spec: ModelSpec,
    settings: Settings,
    state: MasterState,
    compiled: jax.stages.Compiled | None = None,
) -> None:
    """Refuse a run that lacks memory. Without the `compiled` step, only the certain part counts."""
    pinned = [x for x in jax.tree.leaves(state) if x.sharding.memory_kind == HOST_MEMORY]
    host = {"optimizer state": share_bytes(pinned)}
    device = {
        "weights": share_bytes(spec.shapes),
        "optimizer state": share_bytes(state) - share_bytes(pinned),
    }
    if analysis := compiled and compiled.memory_analysis():
        device["gradients and activations"] = analysis.temp_size_in_bytes
        host["the update's buffers"] = analysis.host_temp_size_in_bytes
    else:
        is_widened = settings.accumulate > 1 and spec.dtype.itemsize == 2
        device["gradients"] = device["weights"] * (2 if is_widened else 1)

    devices = list(spec.mesh.devices.flat)
    remedies = _remedies(settings, compiled is not None)
    available = psutil.virtual_memory().available
    if devices[0].platform == "cpu":
        both = {name: device.get(name, 0) + host.get(name, 0) for name in device | host}
        remedies = [
            remedy for remedy in remedies if "offload" not in remedy and "par" not in remedy
        ]
        _check(both, len(devices), available, "of this machine's memory", remedies)
        return
    stats = [each.memory_stats() or {} for each in devices]
    if free := [s["bytes_limit"] - s.get("bytes_in_use", 0) for s in stats if "bytes_limit" in s]:
        place = f"on each {devices[0].device_kind} (in JAX's pool, which {POOL_VARIABLE} sets)"
        _check(device, 1, min(free), place, remedies)
    limit = pinned_limit()
    _check(host, len(devices), available, "of the host's memory", [])
    _check(host, len(devices), limit, "of pinned host memory", [f"a larger {PINNED_VARIABLE}"])


def host_can_copy(spec: ModelSpec) -> bool:
    """Whether a checkpoint, at up to 14 bytes a parameter, fits the host with room to spare."""
    return 14 * spec.num_parameters < psutil.virtual_memory().available / 2


def _remedies(settings: Settings, for_activations: bool) -> list[str]:
    rows = settings.batch_size // settings.accumulate // settings.data_parallel_size
    remedies = {
        "--remat": for_activations and settings.remat is False,
        "a larger --accumulate": for_activations and rows > 1,
        "a smaller --seq-len": for_activations,
        "--offload-optimizer": not settings.offload_optimizer,
        "a larger --data-parallel-size": True,
    }
    return [remedy for remedy, helps in remedies.items() if helps]


def _check(needs: Needs, copies: int, free: int, place: str, remedies: list[str]) -> None:
    if (total := copies * sum(needs.values())) > free:
        parts = ", ".join(f"{name} {size_text(copies * n)}" for name, n in needs.items() if n)
        advice = f"; try {' or '.join(remedies)}" if remedies else ""
        raise DoesNotFit(
            f"training needs at least {size_text(total)} {place}: {parts}. "
            f"Only {size_text(free)} is free{advice}"
        )
