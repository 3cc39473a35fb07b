"""Mixtral: a few large experts in every layer."""

from typing import Any

from ..config import Config
from .common import decoder_fields, decoder_keys, expert_fields, expert_keys, sliding_window
from .family import STACKED, Family
from .naming import ExpertNames
from .settings import Settings

PUBLISHED = ExpertNames(
    router="block_sparse_moe.gate.weight",
    gate_up=(
        "block_sparse_moe.experts.{expert}.w1.weight",
        "block_sparse_moe.experts.{expert}.w3.weight",
    ),
    down="block_sparse_moe.experts.{expert}.w2.weight",
)


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        rope_theta=1e6,
        rms_norm_eps=1e-5,
        num_key_value_heads=8,
        num_experts_per_tok=2,
        max_position_embeddings=131_072,
    )
    return Config(
        **decoder_fields(settings),
        **expert_fields(settings, size_key="intermediate_size"),
        sliding_window=sliding_window(settings),
    )


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        **expert_keys(config, count_key="num_local_experts", size_key="intermediate_size"),
        "sliding_window": config.sliding_window,
    }


FAMILY = Family("MixtralForCausalLM", translate, (PUBLISHED, STACKED), describe)
