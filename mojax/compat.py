"""Every private name of JAX that mojax uses, and its process-wide settings.

Whatever the user has set is left alone.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import stat
from pathlib import Path
from typing import Any

import jax
import psutil
import pynvml
from jax import export
from jax._src import config, distributed, xla_bridge
from jax.experimental.compilation_cache import compilation_cache

from mojax.options import DEFAULT_MEMORY_SHARE, lone_share
from pallas_kernels.dispatch import kernels_for

logger = logging.getLogger("mojax")

POOL_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", POOL_VARIABLE)
_NEEDS = {
    "mosaic": "a Hopper GPU, such as an H100",
    "mma": "an NVIDIA GPU of compute capability 8.0 or later",
}
_JAX_POOL_SHARE = 0.75
PINNED_VARIABLE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_JAX_PINNED_LIMIT_GIB = 64
_PINNED_SHARE = 0.7  # of the host's memory; JAX pins ahead of need, up to its limit
_CENTURY_MS = 100 * 365 * 86_400_000


def prepare(memory_share: float = DEFAULT_MEMORY_SHARE) -> None:
    """Size JAX's GPU and pinned pools, unless the backend runs, and set how it compiles."""
    # Short of memory, XLA computes values twice, even by a matmul that adds to its result in place.
    if "JAX_COMPILER_ENABLE_REMAT_PASS" not in os.environ:
        jax.config.update("jax_compiler_enable_remat_pass", False)
    started = xla_bridge.backends_are_initialized()
    if not started and not any(os.environ.get(name) for name in _POOL_VARIABLES):
        os.environ[POOL_VARIABLE] = str(max(memory_share, _JAX_POOL_SHARE))
    if not started and not os.environ.get(PINNED_VARIABLE):
        gib = int(_PINNED_SHARE * psutil.virtual_memory().total / 2**30)
        os.environ[PINNED_VARIABLE] = str(max(gib, _JAX_PINNED_LIMIT_GIB))
    if jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir is None:
        _use_compilation_cache()


@functools.cache
def whole_card_share() -> float:
    """The share for an engine that has a GPU to itself, from what is free before JAX starts."""
    if xla_bridge.backends_are_initialized() or any(map(os.environ.get, _POOL_VARIABLES)):
        return DEFAULT_MEMORY_SHARE
    try:
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        memories = list(map(pynvml.nvmlDeviceGetMemoryInfo, cards))
    except pynvml.NVMLError:  # no NVIDIA driver, or a card that is divided
        return DEFAULT_MEMORY_SHARE
    # NVML numbers the cards otherwise than CUDA, so the fullest stands for all.
    return min((lone_share(x.free, x.total) for x in memories), default=DEFAULT_MEMORY_SHARE)


def check_can_run(implementation: str) -> None:
    """Refuse kernels that would trace on this machine, and then fail to compile."""
    if implementation not in _NEEDS:
        return
    device = jax.local_devices()[0]
    if kernels_for(device) not in ("mosaic", implementation):
        raise ValueError(
            f"implementation {implementation!r} needs {_NEEDS[implementation]}, but the device is "
            f"{device.device_kind}; use 'auto'"
        )


def pool_share() -> float:
    """The share of the card that JAX's pool may take."""
    values = [os.environ[name] for name in _POOL_VARIABLES if os.environ.get(name)]
    return float(values[0]) if values else _JAX_POOL_SHARE


def pinned_limit() -> int:
    """The bytes of host memory that JAX may pin."""
    return int(float(os.environ.get(PINNED_VARIABLE) or _JAX_PINNED_LIMIT_GIB) * 2**30)


def without_caching() -> contextlib.AbstractContextManager[None]:
    """Keep what this thread compiles out of JAX's persistent cache."""
    return config.persistent_cache_min_compile_time_secs(math.inf)


def without_locations() -> contextlib.AbstractContextManager[None]:
    """Keep the callers' source lines out of what this thread lowers."""
    return config.traceback_in_locations_limit(0)


def picklable(exported: export.Exported) -> export.Exported:
    """An export without the closure that would make its gradient."""
    return dataclasses.replace(exported, _get_vjp=None)


def join_hosts(address: str, count: int, index: int, *, joining: int, heartbeat: int) -> None:
    """Start JAX's distributed runtime, whose coordinator runs on host 0. Timeouts are seconds."""
    # Otherwise JAX aborts all hosts when one is lost, and takes SIGTERM for itself.
    jax.config.update("jax_enable_recoverability", True)
    jax.config.update("jax_enable_preemption_service", False)
    # CPU hosts match their collectives by a hash of the program, which includes its callers' lines.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",  # under SLURM it would take only one GPU
        initialization_timeout=joining,
        heartbeat_timeout_seconds=heartbeat,
    )


def post(key: str, value: bytes) -> None:
    """Leave a value with the coordinator, under a new key."""
    _coordinator().key_value_set_bytes(key, value)


def collect(key: str) -> bytes:
    """Sleep until the coordinator has a value under this key, and remove it."""
    value = _coordinator().blocking_key_value_get_bytes(key, _CENTURY_MS)
    _coordinator().key_value_delete(key)
    return value


def outlive(host: int) -> None:
    """Sleep until another host has left or is lost."""
    # This is a barrier among those that live, to which the other never comes.
    _coordinator().get_live_nodes([distributed.global_state.process_id, host])


def leave_hosts() -> None:
    """Go without waiting for the others."""
    _coordinator().shutdown()


def _coordinator() -> Any:
    return distributed.global_state.client


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can have written a file, or into a folder."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def make_private(folder: Path) -> bool:
    """Make a folder for compiled programs, which are code. False if it cannot be trusted."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        if status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH:
            folder.chmod(0o700)  # a umask of 002 is common, where each user has a group
        if not is_private(folder.stat()):
            raise PermissionError(f"another user owns {folder}, or anyone may write to it")
    except OSError as error:
        _warn_once(str(error))
        return False
    return True


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("Compiled programs will not be kept between runs: %s", reason)


def _use_compilation_cache() -> None:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not (os.path.isabs(home) and make_private(folder := Path(home, "mojax", "xla"))):
        return
    compilation_cache.set_cache_dir(str(folder))
    # JAX decides whether there is a cache at its first compilation, which may be in the past.
    compilation_cache.reset_cache()
