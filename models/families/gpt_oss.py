"""gpt-oss: attention sinks, a window in every other layer, biases, and a clamped activation."""

from typing import Any

from ..config import Config
from .common import (
    decoder_fields,
    decoder_keys,
    expert_fields,
    expert_keys,
    window_fields,
    window_keys,
)
from .family import Family
from .naming import ExpertNames, Naming
from .settings import Settings

PUBLISHED = ExpertNames(
    router="mlp.router.weight",
    gate_up=("mlp.experts.gate_up_proj",),
    down="mlp.experts.down_proj",
    interleaved=True,
)
NAMING = Naming(layer={"attention.sinks": ("self_attn.sinks",)})
YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        rope_theta=150_000,
        rope_parameters=YARN,
        rms_norm_eps=1e-5,
        head_dim=64,
        num_key_value_heads=8,
        num_experts_per_tok=4,
        max_position_embeddings=131_072,
        sliding_window=128,
    )
    return Config(
        **decoder_fields(settings),
        **expert_fields(settings, size_key="intermediate_size"),
        **window_fields(settings, slides=lambda layer: layer % 2 == 0),
        attention_bias=settings.flag("attention_bias", True),
        attention_sinks=True,
        router_bias=True,
        expert_bias=True,
        swiglu_limit=settings.number("swiglu_limit", 7),
        swiglu_alpha=settings.number("swiglu_alpha", 1.702),
    )


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        **expert_keys(config, count_key="num_local_experts", size_key="intermediate_size"),
        **window_keys(config),
        "attention_bias": config.attention_bias,
        "swiglu_limit": config.swiglu_limit,
        "swiglu_alpha": config.swiglu_alpha,
    }


FAMILY = Family("GptOssForCausalLM", translate, (PUBLISHED,), describe, NAMING)
