"""Process-wide JAX settings that an engine needs. Whatever the user has set is left alone."""

import logging
import os
from pathlib import Path

import jax
import psutil
from jax._src import xla_bridge
from jax.experimental.compilation_cache import compilation_cache

from mojax.models.checkpoint.memory import JAX_PINNED_LIMIT_GIB, PINNED_VARIABLE
from mojax.options import DEFAULT_MEMORY_SHARE
from pallas_kernels.dispatch import is_hopper

logger = logging.getLogger("mojax")

POOL_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_POOL_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", POOL_VARIABLE)
_JAX_POOL_SHARE = 0.75
_PINNED_SHARE = 0.7  # of the host's memory; JAX pins ahead of need, up to its limit


def prepare(memory_share: float = DEFAULT_MEMORY_SHARE) -> None:
    """Size JAX's GPU and pinned pools, unless the backend runs, and keep compiled programs."""
    started = xla_bridge.backends_are_initialized()
    if not started and not any(os.environ.get(name) for name in _POOL_VARIABLES):
        os.environ[POOL_VARIABLE] = str(max(memory_share, _JAX_POOL_SHARE))
    if not started and not os.environ.get(PINNED_VARIABLE):
        gib = int(_PINNED_SHARE * psutil.virtual_memory().total / 2**30)
        os.environ[PINNED_VARIABLE] = str(max(gib, JAX_PINNED_LIMIT_GIB))
    if jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir is None:
        _use_compilation_cache()


def check_can_run(implementation: str) -> None:
    """Refuse kernels that would trace on this machine, and then fail to compile."""
    if implementation == "mosaic" and not is_hopper(device := jax.local_devices()[0]):
        raise ValueError(
            "implementation 'mosaic' needs a Hopper GPU, such as an H100, but the device is "
            f"{device.device_kind}; use 'auto'"
        )


def pool_share() -> float:
    """The share of the card that JAX's pool may take."""
    values = [os.environ[name] for name in _POOL_VARIABLES if os.environ.get(name)]
    return float(values[0]) if values else _JAX_POOL_SHARE


def _use_compilation_cache() -> None:
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mojax", "xla")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        logger.warning("Compiled programs will not be kept between runs: %s", error)
        return
    compilation_cache.set_cache_dir(str(folder))
    # JAX decides whether there is a cache at its first compilation, which may be in the past.
    compilation_cache.reset_cache()
