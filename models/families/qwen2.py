"""Dense Qwen2 and Qwen2.5: Llama with biases on q, k and v, and optionally Qwen3's window."""

import sys
from typing import Any

from ..config import Config
from .common import decoder_fields, decoder_keys, qwen_window_fields, switched_window_keys
from .family import Family
from .settings import Settings


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096
    )
    fields = decoder_fields(settings)
    # Beyond one chunk, Qwen2.5-1M's dual chunk attention gives keys other positions.
    chunk = settings.section("dual_chunk_attention_config").integer("chunk_size", sys.maxsize)
    fields["max_length"] = min(fields["max_length"], chunk)
    return Config(
        **fields,
        **qwen_window_fields(settings),
        mlp_size=settings.integer("intermediate_size"),
        qkv_bias=True,
    )


def describe(config: Config) -> dict[str, Any]:
    return (
        decoder_keys(config) | switched_window_keys(config) | {"intermediate_size": config.mlp_size}
    )


FAMILY = Family("Qwen2ForCausalLM", translate, describe=describe)
