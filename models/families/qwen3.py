"""Dense Qwen3: normed queries and keys, and optionally a window in some layers."""

from typing import Any

from ..config import Config
from .common import decoder_fields, decoder_keys, switched_window_keys, window_fields
from .family import Family
from .settings import Settings


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        head_dim=128, num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096
    )
    first = settings.integer("max_window_layers", 28, least=0)
    windows = settings.flag("use_sliding_window")
    return Config(
        **decoder_fields(settings),
        mlp_size=settings.integer("intermediate_size"),
        qk_norm=True,
        attention_bias=settings.flag("attention_bias"),
        **(window_fields(settings, slides=lambda layer: layer >= first) if windows else {}),
    )


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        **switched_window_keys(config),
        "intermediate_size": config.mlp_size,
        "attention_bias": config.attention_bias,
    }


FAMILY = Family("Qwen3ForCausalLM", translate, describe=describe)
