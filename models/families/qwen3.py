"""Dense Qwen3: normed queries and keys, and optionally a window in some layers."""

from typing import Any

from ..config import Config
from .common import decoder_fields, decoder_keys, qwen_window_fields, switched_window_keys
from .family import Family
from .settings import Settings


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        head_dim=128, num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096
    )
    return Config(
        **decoder_fields(settings),
        mlp_size=settings.integer("intermediate_size"),
        qk_norm=True,
        attention_bias=settings.flag("attention_bias"),
        **qwen_window_fields(settings),
    )


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        **switched_window_keys(config),
        "intermediate_size": config.mlp_size,
        "attention_bias": config.attention_bias,
    }


FAMILY = Family("Qwen3ForCausalLM", translate, describe=describe)
