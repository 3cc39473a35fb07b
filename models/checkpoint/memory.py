"""Whether a model's weights fit the device, and what would make them."""

import contextlib
import gc
import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
from jax.sharding import Mesh

from ..decoder import Decoder
from ..mesh import TENSOR, make_mesh, obstacle
from ..offload import LAYERS_IN_TRANSIT, on_host
from .outline import default_device, expert_matrices, formats_of, share_bytes

PINNED_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
JAX_PINNED_LIMIT_GIB = 64
_NO_REMEDY = "No arguments were found that make it fit here; `mojax plan` tries other machines"

type Outliner = Callable[..., Decoder]  # the outline of a load, with any changes to its arguments


class NoRoomError(ValueError):
    """`missing` is how many bytes a device would have to free, if that would help."""

    def __init__(self, message: str, missing: float = math.inf) -> None:
        super().__init__(message)
        self.missing = missing


@dataclass(frozen=True)
class Foreseen:
    """Stands for a device with `taken` more bytes in use, of a pool `growth` times as large."""

    device: Any
    taken: int = 0
    growth: float = 1

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def device_kind(self) -> str:
        return self.device.device_kind

    def memory_stats(self) -> dict[str, int]:
        stats = self.device.memory_stats() or {}
        return {
            "bytes_limit": int(stats.get("bytes_limit", 0) * self.growth),
            "bytes_in_use": stats.get("bytes_in_use", 0) + self.taken,
        }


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


def check_fits(name: str, model: Decoder, device: Any = None) -> None:
    """Refuse an `outline` if a device has no room for its share, or the host for the rest."""
    device, count = device or _fullest(model), len(_devices(model))
    total, offloaded = share_bytes(model), offloaded_bytes(model)
    on_cpu = device.platform == "cpu"
    if offloaded and not on_cpu:
        _check_host(offloaded * count)
    needed = count * total if on_cpu else total - offloaded + transit_bytes(model)
    room = _room(device)
    if room is None or needed <= room[0]:
        return
    each = " on each device" if count > 1 and not on_cpu else ""
    moved = f" beside the {size_text(offloaded)} offloaded" if offloaded and not on_cpu else ""
    raise NoRoomError(
        f"the weights of {name} take {size_text(needed)}{each} in "
        f"{model.quantization or model.dtype.name}{moved}, but only {size_text(room[0])} is free "
        f"{room[1]}",
        needed - room[0],
    )


class Budget:
    """The room that a load asks for: that of the weights, unless a subclass adds to `check`."""

    reserve = 0.08  # of the free memory: what advice leaves beyond what `check` asks for

    def admit(self, name: str, outline_with: Outliner) -> Decoder:
        """The outline, or a refusal with changes to the arguments that have passed `check`."""
        model = outline_with()
        with contextlib.suppress(NoRoomError):
            self.check(name, model, _fullest(model))
            return model
        gc.collect()  # arrays that only a cycle holds could have gone by the time they matter
        device = _fullest(model)
        try:
            self.check(name, model, device)
        except NoRoomError as error:
            remedies = ", or ".join(self.remedies(model, device, outline_with))
            advice = f"It would fit with {remedies}" if remedies else _NO_REMEDY
            raise ValueError(f"{error}. {advice}") from None
        return model

    def check(self, name: str, model: Decoder, device: Any) -> None:
        """Raise `NoRoomError` unless an outline fits on devices like this one."""
        check_fits(name, model, device)

    def check_with_reserve(self, model: Decoder, device: Any) -> None:
        """The check that advice has to pass."""
        free, _ = _room(device) or (0, "")
        self.check("it", model, Foreseen(device, int(self.reserve * free)))

    def remedies(self, model: Decoder, device: Any, outline_with: Outliner) -> Iterator[str]:
        """Ways to load the model that fit: in fewer bits, with offload, or on more devices."""

        def advice(changes: dict[str, Any]) -> str | None:
            found = self._least_offload(partial(outline_with, **changes), device)
            if found is None:
                return None
            gb, fitted = found
            words = [
                self.mesh_text(value) if option == "mesh" else f"{option}={value!r}"
                for option, value in changes.items()
            ]
            if gb or offloaded_bytes(model):
                words.append(f"cpu_offload_gb={gb:g}")
            size = size_text(share_bytes(fitted) - offloaded_bytes(fitted))
            return f"{' and '.join(words)} ({size})"

        precisions: list[dict[str, Any]] = [{}]
        if model.dtype.itemsize > 2:
            precisions.append({"dtype": "bfloat16"})
        if not model.quantization:
            precisions.append(precisions[-1] | {"quantization": "fp8"})
        yield from filter(None, map(advice, reversed(precisions)))
        if device.platform != "cpu":
            layouts = _wider_layouts(model, device)
            split = (advice(changes | layout) for changes in precisions for layout in layouts)
            yield from itertools.islice(filter(None, split), 1)

    def mesh_text(self, mesh: Mesh) -> str:
        """A mesh in the words of the caller's arguments."""
        return f"mesh=jax.make_mesh({mesh.axis_sizes}, {mesh.axis_names})"

    def _least_offload(self, outline_with: Outliner, device: Any) -> tuple[float, Decoder] | None:
        """The `cpu_offload_gb` with which an outline fits, if any does, and that outline."""
        gb = 0.0
        while True:
            try:
                model = outline_with(cpu_offload_gb=gb)
                self.check_with_reserve(model, device)
            except NoRoomError as error:
                layers = sorted(map(share_bytes, expert_matrices(model)))
                more_in_transit = sum(layers[-LAYERS_IN_TRANSIT:]) - transit_bytes(model)
                wanted = offloaded_bytes(model) + more_in_transit + error.missing
                if device.platform == "cpu" or wanted > sum(layers):
                    return None
                gb = math.ceil(wanted / 1e8) / 10
            except ValueError:  # these arguments do not go together
                return None
            else:
                return gb, model


def _wider_layouts(model: Decoder, device: Any) -> list[dict[str, Any]]:
    """Longer tensor axes on this machine: those that hold the weights, or else the longest."""
    config, layout = model.config, model.layout
    format = max(formats_of(model).values(), default=None)
    data, tensor = layout.size(layout.data), layout.size(layout.tensor)
    found: list[dict[str, Any]] = []
    for n in range(tensor + 1, config.num_heads + 1):
        spread = bool(layout.experts or obstacle(config, data, n, False, format))
        if not obstacle(config, data, n, spread, format):
            more = {"enable_expert_parallel": True} if spread else {}
            with contextlib.suppress(ValueError):  # too few devices
                found.append({"mesh": make_mesh(data, n), **more})
    free, _ = _room(device) or (0, "")
    least = share_bytes(model) * tensor / max(free, 1)
    return [each for each in found if each["mesh"].shape[TENSOR] >= least] or found[-1:]


def _check_host(needed: int) -> None:
    limit = pinned_limit()
    if needed > (free := psutil.virtual_memory().available):
        raise NoRoomError(
            f"cpu_offload_gb asks for {size_text(needed)}, "
            f"but the host has only {size_text(free)} free"
        )
    if needed > limit:
        raise NoRoomError(
            f"cpu_offload_gb asks for {size_text(needed)} of pinned host memory, "
            f"but JAX's limit is {size_text(limit)}; set {PINNED_VARIABLE} before JAX starts"
        )


def _devices(model: Decoder) -> list[Any]:
    sharding = model.norm.weight.get_value().sharding
    return list(sharding.addressable_devices) if sharding else [default_device()]


def _fullest(model: Decoder) -> Any:
    return min(_devices(model), key=lambda device: _room(device) or (math.inf, ""))


def _room(device: Any) -> tuple[int, str] | None:
    """The free bytes of a device, and where that limit comes from, if it is known."""
    if device.platform == "cpu":
        taken = device.taken if isinstance(device, Foreseen) else 0
        return psutil.virtual_memory().available - taken, "in this machine's memory"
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
