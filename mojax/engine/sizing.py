"""Fitting the options to a model and its device, and allocating a runner of that size."""

import logging

import jax
from jax.typing import DTypeLike

from mojax.engine import memory
from mojax.engine.compile import Progress
from mojax.engine.limits import CPU_LADDER, GPU_STEPS, STATE_WINDOW, Group, Limits
from mojax.engine.runner import Runner
from mojax.models import Config, Decoder, hosts
from mojax.models.cache import cache_dtype
from mojax.models.offload import on_host
from mojax.models.sharding import Layout
from mojax.options import EngineOptions

logger = logging.getLogger("mojax")

_CPU_NUM_SEQS, _CPU_BATCHED_TOKENS = 32, 256
_LEAST_BATCHED_TOKENS = 512
_ALLOCATION_ATTEMPTS = 3


def check_model(options: EngineOptions, config: Config, dtype: DTypeLike) -> None:
    """Refuse a length that the model was not made for, or a cache that it cannot have."""
    cache_dtype(options.kv_cache_dtype, dtype)
    if options.max_model_len and options.max_model_len > config.max_length:
        raise ValueError(
            f"max_model_len={options.max_model_len} is more than the model's "
            f"{config.max_length} positions"
        )


def fit_limits(options: EngineOptions, model: Decoder, device: jax.Device) -> Limits:
    """Fill in the defaults for this model and device, and size the cache."""
    on_cpu = device.platform == "cpu"
    usual = _CPU_BATCHED_TOKENS if on_cpu else gpu_batched_tokens(model.layout)
    tokens = options.max_num_batched_tokens or max(usual, options.max_num_seqs or 1)
    sequences = options.max_num_seqs or (_CPU_NUM_SEQS if on_cpu else Limits.max_num_seqs)
    wanted = Limits(
        num_pages=0,
        groups=cache_groups(model, bool(options.enable_return_routed_experts)),
        max_model_len=int(options.max_model_len or model.config.max_length),
        page_size=int(options.block_size or Limits.page_size),
        max_num_seqs=int(min(sequences, tokens)),
        max_num_batched_tokens=int(tokens),
        ladder=CPU_LADDER if on_cpu else Limits.ladder,
        max_steps=1 if on_cpu else gpu_steps(model),
        replicas=model.layout.size(model.layout.data),
        returns_experts=bool(options.enable_return_routed_experts),
        kv_cache_dtype=options.kv_cache_dtype,
    )
    return memory.fit_cache(
        model,
        wanted,
        device,
        memory_share=options.gpu_memory_utilization,
        kv_cache_tokens=options.kv_cache_tokens,
        min_tokens=options.max_model_len,
        prefix_caching=options.enable_prefix_caching,
    )


def start(options: EngineOptions, model: Decoder, progress: Progress | None) -> Runner:
    """Allocate a runner on the model's devices."""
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
    runner = allocate(options, model, device, progress)
    logger.info("Running on %s with %s", device.device_kind, runner.limits)
    return runner


def allocate(
    options: EngineOptions, model: Decoder, device: jax.Device, progress: Progress | None = None
) -> Runner:
    """Allocate the cache; a smaller one if free memory lies in gaps too small to use."""
    limits = fit_limits(options, model, device)
    least = limits.pages_needed(options.max_model_len or 2)
    if options.kv_cache_tokens or hosts.are_several(model.layout.mesh):  # no host shrinks alone
        least = limits.num_pages
    for _ in range(_ALLOCATION_ATTEMPTS):
        try:
            return Runner(model, limits, device, progress)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if not memory.is_exhausted(error):
                raise
        tokens, fewer = limits.cache_tokens, limits.num_pages * 9 // 10
        if fewer < least:
            break
        limits = memory.with_pages(limits, fewer)
    raise ValueError(
        f"there is no room for a cache of {tokens:,} tokens: {memory.describe_pool(device)}. "
        "Lower kv_cache_tokens or max_model_len"
    )


def cache_groups(model: Decoder, keeps_routes: bool = False) -> tuple[Group, ...]:
    """The model's layers in groups. Routes are kept by the pages of one without a window."""
    plan = model.cache_plan().regrouped()
    groups = [
        Group(layers, STATE_WINDOW, True)
        if plan.is_recurrent(layers)
        else Group(layers, plan.window(layers))
        for layers in plan.groups
    ]
    if keeps_routes and all(group.window for group in groups):
        groups.append(Group(()))
    return tuple(groups)


def gpu_steps(model: Decoder) -> int:
    """The most steps in a launch. Collectives and fetches from the host stay out of the loop."""
    return 1 if model.layout.data or model.layout.tensor or on_host(model) else GPU_STEPS


def gpu_batched_tokens(layout: Layout) -> int:
    """A replica's default. A device with whole experts needs room for all replicas' tokens."""
    sharing = layout.size(layout.data) if layout.experts else 1
    return max(Limits.max_num_batched_tokens // sharing, _LEAST_BATCHED_TOKENS)
