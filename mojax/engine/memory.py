"""How much memory the cache may have, worked out from shapes before anything is compiled."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from mojax import compat
from mojax.engine import sampling
from mojax.engine.limits import Limits
from mojax.engine.scores import SCORED_ROWS
from mojax.engine.step import plan_for
from mojax.models import Decoder, hosts
from mojax.models.cache import cache_dtype
from mojax.models.checkpoint.memory import NoRoomError, transit_bytes
from mojax.models.checkpoint.outline import shard_shape, share_bytes, total_bytes

_CPU_CACHE_BYTES = 2**30
_PREFIX_CACHE_ROOM = 4  # a cache may be this many times what the running requests can fill
_STATES_A_REQUEST = 4
MAX_ELEMENTS = 2**31 - 1  # of one layer's pages, which are indexed with int32
_LOGITS_COPIES = 6
_GAP_BYTES = 2**22
SLACK_BYTES = 2**28  # for the gap, and for holes in the pool that no layer of the cache fits
_MARGIN, _FIXED_BYTES = 1.25, 2**28  # for the error of the estimate, and libraries' workspaces


def working_bytes(model: Decoder, limits: Limits) -> int:
    """An estimate of the largest step's temporary memory."""
    config, tokens = model.config, limits.max_num_batched_tokens
    hidden, itemsize = config.hidden_size, jnp.dtype(model.dtype).itemsize
    experts = config.experts_per_token * (2 * hidden + config.expert_size)
    if model.layout.experts:  # every replica's tokens may come to one device
        experts = limits.replicas * (experts + 4 * hidden)
    heads = (config.num_heads + config.num_kv_heads) * config.head_dim
    dense = 3 * max(config.mlp_size, config.shared_expert_size, heads)
    layer = tokens * itemsize * (max(experts, dense) + 8 * hidden)
    logits = _LOGITS_COPIES * max(limits.max_num_seqs, SCORED_ROWS) * config.vocab_size * 4
    # The layers are done with their memory before the logits need theirs.
    own = int(_MARGIN * max(layer, logits)) + _FIXED_BYTES
    return own + transit_bytes(model) + _gathered_bytes(model)


def _gathered_bytes(model: Decoder) -> int:
    """What `fully_sharded` puts together at a time: one part, as it arrives and once in order."""
    layout = model.layout
    if not (layout.fully_sharded and layout.data):
        return 0

    def gathered(part: nnx.Module) -> int:
        # Experts that are spread over the devices stay where they are.
        arrays = [x for x in jax.tree.leaves(part) if not (layout.experts and x.ndim > 2)]
        return total_bytes(arrays) // layout.size(layout.tensor)

    return 2 * max(map(gathered, [model.embedding, *model.layers]))


@contextlib.contextmanager
def set_aside(size: int, device: jax.Device) -> Iterator[None]:
    """Hold one block of a GPU's pool meanwhile, so that a step later finds it in one piece."""
    block = _zeros(size, device) if _pool(device) else None
    try:
        yield
    finally:
        if block is not None:
            block.delete()


def leave_gap(device: jax.Device) -> list[jax.Array]:
    """Leave a small gap in a GPU's pool, which lasts as long as the arrays returned.

    A step's inputs and results fit there best. Cut from the large free block instead, they could
    move the step's temporary memory, to which every node of its CUDA graph points.
    """
    if not _pool(device):
        return []
    before, gap, after = (_zeros(_GAP_BYTES, device) for _ in range(3))
    gap.delete()
    return [before, after]


def fit_cache(
    model: Decoder,
    limits: Limits,
    device: jax.Device,
    *,
    memory_share: float,
    kv_cache_tokens: int | None,
    min_tokens: int | None,
    prefix_caching: bool,
) -> Limits:
    """Set `num_pages`, and cut `max_model_len` down to it, but not below `min_tokens`."""
    dtype, groups = cache_dtype(limits.kv_cache_dtype, model.dtype), len(limits.paged_groups)
    plan, several = plan_for(model, limits), hosts.are_several(model.layout.mesh)
    page, state = (plan.shapes(n, limits.page_size, dtype, 1 - n) for n in (1, 0))
    page_bytes = max(share_bytes(page), 1)
    indexable = MAX_ELEMENTS // max(
        [1, *(math.prod(shard_shape(x)) for x in jax.tree.leaves(page))]
    )
    room, budget = _room(model, limits, device, memory_share)
    if state_bytes := share_bytes(state):
        # Up to half the room, for running requests and for the places where a prompt may resume.
        wanted = limits.max_num_seqs * (_STATES_A_REQUEST if prefix_caching else 2)
        states = hosts.least(max(min(wanted, room // 2 // state_bytes), 2), several)
        limits, room = replace(limits, num_states=states), room - states * state_bytes
    fitting = hosts.least(min(max(room, 0) // page_bytes, indexable), several)
    least = limits.pages_needed(min_tokens or 2)

    if kv_cache_tokens is not None:
        asker = f"kv_cache_tokens={kv_cache_tokens}"
        pages = groups * limits.pages_for(kv_cache_tokens)
        if pages < least:
            raise ValueError(f"max_model_len={min_tokens or 2} does not fit in {asker}")
    else:
        asker = f"max_model_len={min_tokens}" if min_tokens else ""
        useful = groups * limits.max_num_seqs * limits.pages_per_sequence
        pages = min(fitting, useful * (_PREFIX_CACHE_ROOM if prefix_caching else 1))
        if not _pool(device):
            pages = min(pages, _CPU_CACHE_BYTES // page_bytes)
        pages = max(pages, least)
    if pages > fitting:
        if fitting == indexable:
            budget = f"a layer's cache is limited to {MAX_ELEMENTS:,} elements"
        held = fitting // groups * limits.page_size if kv_cache_tokens else limits.longest(fitting)
        lack = (
            f"{asker} needs {_gb(pages * page_bytes)} of cache, but there is room for only "
            f"{held:,} tokens ({_gb(fitting * page_bytes)})"
            if asker
            else "there is no room for a cache"
        )
        missing = pages * page_bytes - room if pages <= indexable else math.inf
        raise NoRoomError(f"{lack}: {budget}", missing)
    return with_pages(limits, pages)


def with_pages(limits: Limits, num_pages: int) -> Limits:
    """Limits for a cache of this size, which must hold any one request."""
    return replace(limits, num_pages=num_pages, max_model_len=limits.longest(num_pages))


def is_exhausted(error: Exception) -> bool:
    """Whether an error is XLA running out of memory."""
    return "RESOURCE_EXHAUSTED" in str(error)


def describe_pool(device: jax.Device) -> str:
    """The size of JAX's pool and how to change it, for an error message."""
    pool = _pool(device)
    if not pool:
        return f"the machine has {_gb(_host_bytes())} of memory"
    return (
        f"JAX's memory pool is {_gb(pool['bytes_limit'])}, {compat.pool_share():.0%} of the card "
        f"(set {compat.POOL_VARIABLE} before JAX starts to change it)"
    )


def _room(model: Decoder, limits: Limits, device: jax.Device, share: float) -> tuple[int, str]:
    """The bytes left for the cache, and an account of the rest."""
    sizes = limits.max_num_seqs, limits.max_model_len, model.config.vocab_size
    sampler = jax.eval_shape(lambda: sampling.init_state(*sizes))
    working = working_bytes(model, limits) + total_bytes(sampler) + SLACK_BYTES
    jax.block_until_ready(model)  # so that the loader's temporary arrays are gone
    if pool := _pool(device):
        allowed = int(share * pool["bytes_limit"] / compat.pool_share())
        total, used = min(allowed, pool["bytes_limit"]), pool["bytes_in_use"]
        source = f"gpu_memory_utilization={share} allows {_gb(allowed)}, {describe_pool(device)}"
    else:
        total, used, source = _host_bytes(), total_bytes(model), describe_pool(device)
    return total - used - working, (
        f"{source}, {_gb(used)} are in use, and a step needs {_gb(working)} "
        f"with max_num_batched_tokens={limits.max_num_batched_tokens} "
        f"and max_num_seqs={limits.max_num_seqs}"
    )


def fullest(devices: Iterable[jax.Device]) -> jax.Device:
    """The device with the least free memory."""

    def free(device: jax.Device) -> int:
        return pool["bytes_limit"] - pool["bytes_in_use"] if (pool := _pool(device)) else 0

    return min(devices, key=free)


def _zeros(size: int, device: jax.Device) -> jax.Array:
    return jnp.zeros(size // 4, jnp.int32, device=device).block_until_ready()


def _pool(device: jax.Device) -> dict[str, int] | None:
    """The statistics of the device's memory pool. A CPU has none."""
    stats = device.memory_stats()
    return stats if stats and stats.get("bytes_limit") else None


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _gb(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
