"""Llama 1 to 3, and models of the same build such as SmolLM2."""

from typing import Any

from ..config import Config
from .common import decoder_fields, decoder_keys
from .family import Family
from .settings import Settings


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(max_position_embeddings=2048)
    return Config(
        **decoder_fields(settings),
        mlp_size=settings.integer("intermediate_size"),
        attention_bias=settings.flag("attention_bias"),
        mlp_bias=settings.flag("mlp_bias"),
    )


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        "intermediate_size": config.mlp_size,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
    }


FAMILY = Family("LlamaForCausalLM", translate, describe=describe)
