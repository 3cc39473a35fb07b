"""Qwen2-MoE, which Qwen1.5-MoE is too: a shared expert beside the routed ones."""

from typing import Any

from ..config import Config
from .common import (
    decoder_fields,
    decoder_keys,
    qwen_expert_fields,
    qwen_expert_keys,
    switched_window_keys,
    window_fields,
)
from .family import PER_EXPERT, STACKED, Family
from .naming import Naming
from .settings import Settings

NAMING = Naming(
    layer={
        "moe.shared.gate": ("mlp.shared_expert_gate.weight",),
        "moe.shared.gate_up.weight": (
            "mlp.shared_expert.gate_proj.weight",
            "mlp.shared_expert.up_proj.weight",
        ),
        "moe.shared.down.weight": ("mlp.shared_expert.down_proj.weight",),
    }
)


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        num_key_value_heads=16,
        num_experts_per_tok=4,
        max_position_embeddings=32_768,
        sliding_window=4096,
    )
    end = settings.integer("max_window_layers", 28, least=0)
    windows = settings.flag("use_sliding_window")
    return Config(
        **decoder_fields(settings),
        **qwen_expert_fields(settings),
        **(window_fields(settings, slides=lambda i: i % 2 == 0 and i < end) if windows else {}),
        shared_expert_size=settings.integer("shared_expert_intermediate_size", 5632),
        qkv_bias=settings.flag("qkv_bias", True),
    )


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        **qwen_expert_keys(config),
        **switched_window_keys(config),
        "shared_expert_intermediate_size": config.shared_expert_size,
        "qkv_bias": config.qkv_bias,
    }


FAMILY = Family("Qwen2MoeForCausalLM", translate, (PER_EXPERT, STACKED), describe, NAMING)
