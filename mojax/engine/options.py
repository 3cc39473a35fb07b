"""The options that size an engine: checked before a model is loaded, then fitted to it."""

import logging
from dataclasses import dataclass
from numbers import Integral, Real

import jax
from jax.typing import DTypeLike

from mojax.engine import backend, hosts, memory
from mojax.engine.limits import CPU_LADDER, GPU_STEPS, Limits
from mojax.engine.loop import Engine
from mojax.engine.runner import Progress, Runner
from mojax.models import Config, Decoder
from mojax.models.attention import cache_dtype
from mojax.models.offload import on_host
from mojax.models.sharding import Layout

logger = logging.getLogger("mojax")

_CPU_NUM_SEQS, _CPU_BATCHED_TOKENS = 32, 256
_LEAST_BATCHED_TOKENS = 512
_ALLOCATION_ATTEMPTS = 3


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """`LLM`'s arguments of the same names. None leaves the choice to the engine."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str = "auto"
    block_size: int | None = None
    gpu_memory_utilization: float = backend.DEFAULT_MEMORY_SHARE
    enable_prefix_caching: bool = True
    enable_return_routed_experts: bool = False

    def __post_init__(self) -> None:
        minimums = {
            "max_model_len": 2,
            "max_num_seqs": 1,
            "max_num_batched_tokens": 1,
            "kv_cache_tokens": 2,
            "block_size": 1,
        }
        for name, least in minimums.items():
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, least)
        if self.block_size and self.block_size & (self.block_size - 1):
            raise ValueError(f"block_size must be a power of two, not {self.block_size}")
        share = self.gpu_memory_utilization
        if isinstance(share, bool) or not isinstance(share, Real) or not 0 < share <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
        for name in ("enable_prefix_caching", "enable_return_routed_experts"):
            check_flag(name, getattr(self, name))

    def check_model(self, config: Config, dtype: DTypeLike) -> None:
        """Refuse a length that the model was not made for, or a cache that it cannot have."""
        cache_dtype(self.kv_cache_dtype, dtype)
        if self.max_model_len and self.max_model_len > config.max_length:
            raise ValueError(
                f"max_model_len={self.max_model_len} is more than the model's "
                f"{config.max_length} positions"
            )

    def limits(self, model: Decoder, device: jax.Device) -> Limits:
        """Fill in the defaults for this model and device, and size the cache."""
        on_cpu = device.platform == "cpu"
        usual = _CPU_BATCHED_TOKENS if on_cpu else gpu_batched_tokens(model.layout)
        tokens = self.max_num_batched_tokens or max(usual, self.max_num_seqs or 1)
        sequences = self.max_num_seqs or (_CPU_NUM_SEQS if on_cpu else Limits.max_num_seqs)
        wanted = Limits(
            num_pages=0,
            max_model_len=int(self.max_model_len or model.config.max_length),
            page_size=int(self.block_size or Limits.page_size),
            max_num_seqs=int(min(sequences, tokens)),
            max_num_batched_tokens=int(tokens),
            ladder=CPU_LADDER if on_cpu else Limits.ladder,
            max_steps=1 if on_cpu else gpu_steps(model),
            replicas=model.layout.size(model.layout.data),
            returns_experts=bool(self.enable_return_routed_experts),
            kv_cache_dtype=self.kv_cache_dtype,
        )
        return memory.fit_cache(
            model,
            wanted,
            device,
            memory_share=self.gpu_memory_utilization,
            kv_cache_tokens=self.kv_cache_tokens,
            min_tokens=self.max_model_len,
            prefix_caching=self.enable_prefix_caching,
        )

    def start(self, model: Decoder, progress: Progress | None) -> Engine:
        """Allocate an engine on the model's devices."""
        shapes = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(model)]
        hosts.check_same("options", (self, model.config, model.layout, shapes), model.layout)
        hosts.check_same_weights(model)
        if mesh := model.layout.mesh:
            device = memory.fullest(mesh.local_devices)
        else:
            arrays = [leaf for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array)]
            device, *others = {device for array in arrays for device in array.sharding.device_set}
            if others:
                raise ValueError(
                    f"the model's arrays are on {1 + len(others)} devices, but it has no mesh: "
                    "pass one to mojax.load or Decoder"
                )
        runner = self.allocate(model, device, progress)
        logger.info("Running on %s with %s", device.device_kind, runner.limits)
        return Engine(runner, prefix_caching=self.enable_prefix_caching)

    def allocate(
        self, model: Decoder, device: jax.Device, progress: Progress | None = None
    ) -> Runner:
        """Allocate the cache; a smaller one if free memory lies in gaps too small to use."""
        limits = self.limits(model, device)
        least = limits.pages_for(self.kv_cache_tokens or self.max_model_len or 2)
        if hosts.are_several(model.layout):  # no host may shrink its cache alone
            least = limits.num_pages
        for _ in range(_ALLOCATION_ATTEMPTS):
            try:
                return Runner(model, limits, device, progress)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not memory.is_exhausted(error):
                    raise
            tokens, fewer = limits.num_pages * limits.page_size, limits.num_pages * 9 // 10
            if fewer < least:
                break
            limits = memory.with_pages(limits, fewer)
        raise ValueError(
            f"there is no room for a cache of {tokens:,} tokens: {memory.describe_pool(device)}. "
            "Lower kv_cache_tokens or max_model_len"
        )


def gpu_steps(model: Decoder) -> int:
    """The most steps in a launch. Collectives and fetches from the host stay out of the loop."""
    return 1 if model.layout.data or model.layout.tensor or on_host(model) else GPU_STEPS


def gpu_batched_tokens(layout: Layout) -> int:
    """A replica's default. A device with whole experts needs room for all replicas' tokens."""
    sharing = layout.size(layout.data) if layout.experts else 1
    return max(Limits.max_num_batched_tokens // sharing, _LEAST_BATCHED_TOKENS)


def check_flag(name: str, value: object) -> None:
    """Refuse all but True and False."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def check_integer(name: str, value: object, least: int) -> None:
    """Refuse all but an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
