"""OLMoE: queries and keys are normed across all heads, and may be clipped."""

from typing import Any

from ..config import Config
from .common import decoder_fields, decoder_keys, expert_fields, expert_keys
from .family import PER_EXPERT, STACKED, Family
from .settings import Settings


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        rms_norm_eps=1e-5, num_experts_per_tok=8, max_position_embeddings=4096
    )
    config = Config(
        **decoder_fields(settings),
        **expert_fields(settings, size_key="intermediate_size"),
        normalize_routing=settings.flag("norm_topk_prob"),
        attention_bias=settings.flag("attention_bias"),
        qk_norm=True,
        qk_norm_across_heads=True,
        clip_qkv=settings.number("clip_qkv") if settings.has("clip_qkv") else None,
    )
    if config.num_heads * config.head_dim != config.hidden_size:
        raise ValueError("OLMoE's head_dim must be hidden_size / num_attention_heads")
    return config


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        **expert_keys(config, count_key="num_experts", size_key="intermediate_size"),
        "norm_topk_prob": config.normalize_routing,
        "attention_bias": config.attention_bias,
        "clip_qkv": config.clip_qkv,
    }


FAMILY = Family("OlmoeForCausalLM", translate, (PER_EXPERT, STACKED), describe)
