"""Owns the device's state and the compiled programs, and launches them without waiting."""

import logging
import os
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from mojax.engine import memory, sampling
from mojax.engine.limits import Limits
from mojax.engine.params import SamplingParams
from mojax.engine.plan import SCORED_ROWS, Plan
from mojax.engine.step import Programs
from mojax.engine.store import Store
from mojax.models import Decoder
from pallas_kernels import dispatch

logger = logging.getLogger("mojax")

# Passed to XLA with each program on a GPU. Unlike XLA_FLAGS, they leave the user's programs alone.
GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # By default a loop keeps the sampler out of the CUDA graph, and the host then waits for the
    # device to learn which of the sampler's branches to launch.
    "xla_gpu_enable_command_buffer": (
        "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
    ),
    # Trying out matmuls takes most of a cold start, and cuBLAS's own first choice is as fast.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # Merging the q, k and v matmuls would copy their weights and their results at every step.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # Padding a vocabulary to a multiple of 8 would copy the output layer at every step.
    "xla_disable_hlo_passes": "cublas-pad-for-gemms",
}

Progress = Callable[[str, int, int], None]
_Key = tuple[str, *tuple[int, ...]]  # a method of `Programs`, and its arguments


class Runner:
    """The cache and the sampler's state pass from step to step, donated."""

    _pages: Any
    _state: sampling.SamplerState

    def __init__(
        self, model: Decoder, limits: Limits, device: jax.Device, progress: Progress | None = None
    ) -> None:
        self.limits = limits
        self._device = device
        self._progress = progress or (lambda stage, done, total: None)
        self._programs = Programs(model, limits, device)
        options = GPU_COMPILER_OPTIONS if device.platform == "gpu" else None
        self._store = Store(model, limits, device, options)
        self._weights = jax.device_put(self._programs.weights, device)
        self._working_bytes = memory.working_bytes(model, limits)
        self._compiled: dict[_Key, jax.stages.Compiled] = {}
        self._allocate()

    @property
    def compilations(self) -> int:
        """How many programs have been compiled, or read from the compilation cache."""
        return len(self._compiled)

    def is_compiled(self, bucket: int) -> bool:
        """Whether a step of this bucket can start at once."""
        return ("step", bucket) in self._compiled

    def executable(self, bucket: int) -> jax.stages.Compiled:
        """A bucket's compiled step."""
        return self._get("step", bucket)

    def warmup(self) -> None:
        """Compile all that any request can need."""
        buckets = self.limits.buckets
        # The slowest to compile go first.
        steps = [("step", bucket) for bucket in reversed(buckets)]
        self._compile([*steps, ("score",), *(("take_rows", bucket) for bucket in buckets)])
        self.install(self.limits.max_num_seqs, [0], SamplingParams(), [])  # no slot: writes nothing

    def install(
        self, slot: int, token_ids: Sequence[int], params: SamplingParams, stop_ids: Collection[int]
    ) -> None:
        """Set a slot's penalties, biases and forbidden tokens."""
        self._state = sampling.install(self._state, slot, token_ids, params, stop_ids)

    def run(self, plan: Plan) -> tuple[jax.Array, jax.Array]:
        """Launch a step. Returns its packed result, on its way to the host, and hidden states."""
        step = self.executable(plan.bucket)
        try:
            self._pages, self._state, result, hidden = step(
                self._weights, self._pages, self._state, plan.packed
            )
        except BaseException as error:
            # A notebook keeps the traceback, whose frames could keep a lost cache in memory.
            traceback.clear_frames(error.__traceback__)
            raise
        result.copy_to_host_async()
        return result, hidden

    def score(self, hidden: jax.Array, first_row: int, tokens: Sequence[int]) -> jax.Array:
        """Launch the scoring of up to `SCORED_ROWS` tokens, which follow rows of `hidden`."""
        padded = np.zeros(SCORED_ROWS, np.int32)
        padded[: len(tokens)] = tokens
        rows = np.arange(first_row, first_row + SCORED_ROWS, dtype=np.int32)
        taken = self._get("take_rows", len(hidden))(hidden, rows)
        result = self._get("score")(self._weights, taken, padded)
        result.copy_to_host_async()
        return result

    def recover(self) -> None:
        """Replace the state if a step failed, or took it by donation and was interrupted."""
        arrays = jax.tree.leaves((self._pages, self._state))
        if not any(array.is_deleted() for array in arrays):
            try:
                jax.block_until_ready(arrays)
                return
            except jax.errors.JaxRuntimeError as error:
                logger.warning("Starting again with an empty cache after: %s", error)
        self.free()
        self._allocate()

    def free(self) -> None:
        """Give the state's memory back."""
        for array in jax.tree.leaves((self._pages, self._state)):
            array.delete()

    def _allocate(self) -> None:
        with jax.default_device(self._device), memory.set_aside(self._working_bytes, self._device):
            self._gap = memory.leave_gap(self._device)
            state = jax.block_until_ready(self._programs.new_state(self._weights))
        self._pages, self._state = jax.device_put(state, self._device)

    def _get(self, *key: Any) -> jax.stages.Compiled:
        if key not in self._compiled:
            self._compile([key])
        return self._compiled[key]

    def _compile(self, keys: list[_Key]) -> None:
        """Lower in turn, since that is Python; load and compile in threads, since they are not."""
        keys = [key for key in keys if key not in self._compiled]
        if not keys:
            return
        self._progress("compile", 0, len(keys))
        pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="mojax-compile")
        try:
            paths = {key: self._store.path(key) for key in keys}
            futures: dict[_Key, Future] = {
                key: pool.submit(self._store.load, paths[key]) for key in keys
            }
            for key in keys:
                if futures[key].result() is None:
                    # Kernels are chosen for the default device.
                    with jax.default_device(self._device), dispatch.record_choices() as choices:
                        lowered = getattr(self._programs, key[0])(*key[1:]).lower()
                    futures[key] = pool.submit(self._store.compile, lowered, choices, paths[key])
            for done, key in enumerate(keys, 1):
                self._compiled[key], choices = futures[key].result()
                for choice in choices:
                    dispatch.report(choice)
                self._progress("compile", done, len(keys))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
