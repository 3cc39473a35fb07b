"""Compiles programs side by side, or loads them from the store."""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

import jax

from mojax.engine import interrupts
from mojax.engine.compile import precompile
from mojax.engine.compile.store import Store
from mojax.engine.compile.xla_options import compiler_options
from mojax.engine.limits import Limits
from mojax.models import Decoder
from mojax.models.hosts import without_users_mesh
from pallas_kernels import dispatch

Progress = Callable[[str, int, int], None]
Key = tuple[str, *tuple[int, ...]]  # a method of `programs`, and its arguments


class Executables:
    """The executables of one engine. Each method of `programs` traces one."""

    def __init__(
        self,
        programs: object,
        model: Decoder,
        limits: Limits,
        device: jax.Device,
        progress: Progress | None,
    ) -> None:
        self._programs = programs
        self._device = device
        self._progress = progress
        self._store = Store(model, limits, device, compiler_options(device, model.layout))
        self._compiled: dict[Key, jax.stages.Compiled] = {}

    def __len__(self) -> int:
        return len(self._compiled)

    def __contains__(self, key: Key) -> bool:
        return key in self._compiled

    def __getitem__(self, key: Key) -> jax.stages.Compiled:
        if key not in self._compiled:
            self.compile([key])
        return self._compiled[key]

    @interrupts.allowed()
    @without_users_mesh()
    def compile(self, keys: Sequence[Key], *, quietly: bool = False) -> None:
        """Lower in turn, since that is Python; load and compile in threads, since they are not."""
        keys = [key for key in keys if key not in self._compiled]
        if not keys:
            return
        progress = (None if quietly else self._progress) or (lambda stage, done, total: None)
        progress("compile", 0, len(keys))
        pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="mojax-compile")
        kernel_pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="mojax-kernel")
        paths = dict.fromkeys(keys) | self._store.paths(keys)
        unsaved: dict[Key, Future] = {}
        try:
            futures: dict[Key, Future] = {
                key: pool.submit(self._store.load, paths[key]) for key in keys
            }
            with without_collection():
                for key in keys:
                    if futures[key].result() is None:
                        (lowered, choices), path = self._lower(key), paths[key]
                        # Without a path, JAX's cache may have the program, kernels and all.
                        for kernel in precompile.find(lowered) if path else ():
                            kernel_pool.submit(precompile.precompile, kernel, self._device)
                        futures[key] = pool.submit(self._store.compile, lowered, choices, path)
                        unsaved[key] = futures[key]
            key_of = {future: key for key, future in futures.items()}
            for done, future in enumerate(as_completed(key_of), 1):
                program, key = future.result(), key_of[future]
                if unsaved.pop(key, None):  # saving holds the GIL: a thread would stall lowering
                    self._store.save(program, paths[key])
                progress("compile", done, len(keys))
            for key in keys:
                self._compiled[key], choices = futures[key].result()
                for choice in choices:
                    dispatch.report(choice)
        finally:
            for each in pool, kernel_pool:
                each.shutdown(wait=False, cancel_futures=True)
            for key, future in unsaved.items():  # after Ctrl-C or a failure, keep what is ready
                if future.done() and not future.cancelled() and not future.exception():
                    self._store.save(future.result(), paths[key])

    def _lower(self, key: Key) -> tuple[jax.stages.Lowered, list[dispatch.Choice]]:
        # Kernels are chosen for the default device.
        with jax.default_device(self._device), dispatch.record_choices() as choices:
            return getattr(self._programs, key[0])(*key[1:]).lower(), choices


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
