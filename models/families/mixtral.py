"""Mixtral: a few large experts in every layer."""

from ..config import Config
from .common import decoder_fields, expert_fields, sliding_window
from .family import STACKED, ExpertNames, Family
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


FAMILY = Family("MixtralForCausalLM", translate, (PUBLISHED, STACKED))
