"""Dense Mistral: Llama with a window in every layer, unless `sliding_window` is null."""

from typing import Any

from ..config import Config
from .common import decoder_fields, decoder_keys, sliding_window
from .family import Family
from .settings import Settings


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096
    )
    return Config(
        **decoder_fields(settings),
        mlp_size=settings.integer("intermediate_size"),
        sliding_window=sliding_window(settings),
    )


def describe(config: Config) -> dict[str, Any]:
    own = {"intermediate_size": config.mlp_size, "sliding_window": config.sliding_window}
    return decoder_keys(config) | own


FAMILY = Family("MistralForCausalLM", translate, describe=describe)
