"""What a run needs of the devices and the host, known before any weight is loaded."""

import jax

from mojax.memory import NoRoomError, Room, check_pinned, size_text
from mojax.models.checkpoint.outline import share_bytes
from mojax.training.model_spec import ModelSpec
from mojax.training.optimizer_state import HOST_MEMORY, MasterState
from mojax.training.settings import Settings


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
    room = Room.of(devices)
    if not room.gpu:
        device = {x: len(devices) * (device.get(x, 0) + host.get(x, 0)) for x in device | host}
    if (total := sum(device.values())) > room.free:
        place = f"on each {room.gpu} (in {room})" if room.gpu else f"of {room}"
        parts = ", ".join(f"{name} {size_text(size)}" for name, size in device.items() if size)
        remedies = " or ".join(_remedies(settings, compiled is not None, bool(room.gpu)))
        raise NoRoomError(
            f"training needs at least {size_text(total)} {place}: {parts}. "
            f"Only {size_text(room.free)} is free{f'; try {remedies}' if remedies else ''}"
        )
    if room.gpu:
        check_pinned("the offloaded optimizer", len(devices) * sum(host.values()))


def host_can_copy(spec: ModelSpec) -> bool:
    """Whether a checkpoint, at up to 14 bytes a parameter, fits the host with room to spare."""
    return 14 * sum(x.size for x in spec.shapes.values()) < Room.host().free / 2


def _remedies(settings: Settings, for_activations: bool, on_gpu: bool) -> list[str]:
    rows = settings.batch_size // settings.accumulate // settings.data_parallel_size
    remedies = {
        "--remat": for_activations and settings.remat is False,
        "a larger --accumulate": for_activations and rows > 1,
        "a smaller --seq-len": for_activations,
        "--offload-optimizer": on_gpu and not settings.offload_optimizer,
        "a larger --data-parallel-size": on_gpu,
    }
    return [remedy for remedy, helps in remedies.items() if helps]
