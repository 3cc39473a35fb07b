"""Speeds up tracing and lowering, which run in one thread and are most of a cold start."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator

import jax

_FRAME_WORDS = 2**16


def lower(trace: Callable[[], jax.stages.Traced]) -> jax.stages.Lowered:
    """`trace().lower()`, sooner."""
    _remember_ptx_version()
    return _in_large_frame(lambda: trace().lower())


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause the garbage collector, which would walk the growing traces again and again."""
    if not gc.isenabled():  # whoever paused it, in any thread, also resumes it
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()


def _in_large_frame[T](function: Callable[[], T]) -> T:
    """CPython keeps frames in chunks of 16 KiB, and maps or unmaps one at each call across an edge.

    JAX's deep stacks cross thousands of times. A large frame gets a chunk of twice its size, whose
    other half holds all the frames below it.
    """
    return function()


_in_large_frame.__code__ = _in_large_frame.__code__.replace(co_stacksize=_FRAME_WORDS)


@functools.cache
def _remember_ptx_version() -> None:
    """Mosaic runs `ptxas` to learn its version at each cast from or to a boolean or a byte."""
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.lib.mosaic_gpu import _mosaic_gpu_ext as extension

        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)
