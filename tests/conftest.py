"""Process-wide settings, made before any test starts a JAX backend."""

import gc
import os
import re
import tempfile
from pathlib import Path

import pytest

# Through the environment, so that workers and subprocesses follow. Compiling takes most of the
# time, so they share a cache. It goes away at exit, unless the caller names one for several runs.
_own_cache = tempfile.TemporaryDirectory(prefix="mojax-tests-", ignore_cleanup_errors=True)
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ.setdefault("MOJAX_TEST_CACHE", _own_cache.name)
# The Mosaic interpreter's threads wait for each other, and deadlock in a pool as small as 2 cores.
os.environ.setdefault("PJRT_NPROC", "16")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Tiny models run for microseconds, so optimizing their programs is time lost.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
# On a GPU, trying out the references' matmuls would take longer than the tests.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false")
# As `compat.prepare` does, or a reference that nearly fills its pool can be wrong.
os.environ.setdefault("JAX_COMPILER_ENABLE_REMAT_PASS", "false")
# Lets several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# NumPy's idle threads would spin on the cores that other workers need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# By default, the collector would walk the imports and the growing traces again and again.
gc.set_threshold(50_000, 10, 10)


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """JAX keeps the code of each CPU kernel in memory maps, and Linux allows a process 65,530."""
    import jax

    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="module")
def one_bucket():
    """A module's engines compile one step, that of `max_num_batched_tokens`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mojax.engine.sizing.CPU_LADDER", ())
        yield


def pytest_collection_modifyitems(items):
    """Quick files come last, so that no worker idles beside a long one."""
    items.sort(key=lambda item: item.path.parent.name == "text")


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    import jax

    from pallas_kernels.dispatch import kernels_for
    from tests.pallas_kernels.hopper import restart_seeds

    restart_seeds()
    cards = ("mosaic", "mma") if "mma" in re.split("[^a-z]", item.nodeid) else ("mosaic",)
    if item.get_closest_marker("gpu") and kernels_for(jax.devices()[0]) not in cards:
        pytest.skip("needs an NVIDIA GPU" if "mma" in cards else "needs a Hopper GPU")
    is_heavy = any(map(item.get_closest_marker, ("gpu", "hub", "optimized")))
    jax.config.update("jax_disable_most_optimizations", not is_heavy)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_unconfigure():
    _own_cache.cleanup()
