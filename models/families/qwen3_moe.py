"""Qwen3-MoE: many small experts, in every layer or in some."""

from typing import Any

from ..config import Config
from .common import (
    decoder_fields,
    decoder_keys,
    qwen_expert_fields,
    qwen_expert_keys,
    sliding_window,
)
from .family import PER_EXPERT, STACKED, Family
from .settings import Settings


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        num_key_value_heads=4,
        num_experts_per_tok=8,
        max_position_embeddings=32_768,
        sliding_window=4096,
    )
    return Config(
        **decoder_fields(settings),
        **qwen_expert_fields(settings),
        qk_norm=True,
        attention_bias=settings.flag("attention_bias"),
        sliding_window=sliding_window(settings) if settings.flag("use_sliding_window") else None,
    )


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        **qwen_expert_keys(config),
        "attention_bias": config.attention_bias,
        "use_sliding_window": config.sliding_window is not None,
        "sliding_window": config.sliding_window,
    }


FAMILY = Family("Qwen3MoeForCausalLM", translate, (PER_EXPERT, STACKED), describe)
