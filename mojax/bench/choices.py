"""Which implementation each operation gets at a model's shapes. It traces, and runs nothing."""

from collections.abc import Callable
from functools import partial

import jax

import pallas_kernels as kernels
from mojax.engine.limits import CPU_LADDER, GPU_LADDER, Limits
from mojax.engine.sizing import cache_groups
from mojax.engine.step import Programs
from mojax.models import Config, Decoder
from pallas_kernels.dispatch import Choice, record_choices, target_device
from pallas_kernels.latent_attention.reference import expanded_dim

QWEN3_30B_A3B = Config(
    vocab_size=151936,
    hidden_size=2048,
    num_layers=48,
    num_heads=32,
    num_kv_heads=4,
    head_dim=128,
    num_experts=128,
    experts_per_token=8,
    expert_size=768,
)


def find_choices(model: Decoder, kv_cache_dtype: str = "auto") -> dict[Choice, list[int]]:
    """Each choice, with the engine's buckets that make it: none, if the engine has no such call."""
    jax.clear_caches()  # a function whose trace is cached would report nothing
    config, dtype = model.config, model.dtype.name
    ladder = CPU_LADDER if target_device().platform == "cpu" else GPU_LADDER
    limits = Limits(
        num_pages=64, max_model_len=1024, max_num_batched_tokens=ladder[-1], ladder=ladder,
        kv_cache_dtype=kv_cache_dtype, num_states=2, groups=cache_groups(model),
    )  # fmt: skip
    programs = Programs(model, limits)
    found: dict[Choice, list[int]] = {}
    for bucket in limits.buckets:
        for choice in _made_by(partial(programs.step, bucket)):
            found.setdefault(choice, []).append(bucket)

    def shaped(*shape: int, dtype: str = dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    c, tokens = config, 128
    calls: list[tuple] = [(kernels.softmax, shaped(tokens, c.vocab_size))]
    if c.kv_rank:  # Training expands the heads, to one size for keys and values.
        q = shaped(1, tokens, c.num_heads, expanded_dim(c.head_dim, c.value_dim))
        calls.append((kernels.flash_attention, q, q, q))
    else:
        for kv_heads, dim in {c.heads(layer)[:2] for layer in range(c.num_layers)}:
            q, kv = (shaped(1, tokens, heads, dim) for heads in (c.num_heads, kv_heads))
            row, slots = shaped(tokens, kv_heads, dim), shaped(tokens, dtype="int32")
            cache = shaped(64, kv_heads, 2, limits.page_size, dim, dtype=programs.pages[0].dtype)
            calls += (
                (kernels.flash_attention, q, kv, kv),
                (kernels.write_kv, cache, row, row, slots),
            )
    if c.num_experts:
        x, w = shaped(tokens, c.hidden_size), shaped(c.num_experts, c.hidden_size, c.expert_size)
        calls.append((kernels.grouped_matmul, x, w, shaped(c.num_experts, dtype="int32")))
    for call in calls:
        for choice in _made_by(partial(jax.eval_shape, *call)):
            found.setdefault(choice, [])
    return found


def _made_by(trace: Callable[[], object]) -> set[Choice]:
    with record_choices() as choices:
        trace()
    return set(choices)
