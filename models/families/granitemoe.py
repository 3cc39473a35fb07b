"""GraniteMoE: Mixtral's build, with four multipliers.

Its softmax over the chosen logits equals a softmax over all of them, renormalized.
"""

from typing import Any

from ..config import Config
from .common import decoder_fields, decoder_keys, expert_fields, expert_keys
from .family import Family
from .naming import ExpertNames
from .settings import Settings

PUBLISHED = ExpertNames(
    router="block_sparse_moe.router.layer.weight",
    gate_up=("block_sparse_moe.input_linear.weight",),
    down="block_sparse_moe.output_linear.weight",
)
RENAMED = ExpertNames(
    router="block_sparse_moe.router.weight",
    gate_up=("block_sparse_moe.experts.gate_up_proj",),
    down="block_sparse_moe.experts.down_proj",
)


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(num_experts_per_tok=2, max_position_embeddings=2048)
    return Config(
        **decoder_fields(settings),
        **expert_fields(settings, size_key="intermediate_size"),
        attention_bias=settings.flag("attention_bias"),
        attention_scale=settings.number("attention_multiplier", 1),
        embedding_scale=settings.number("embedding_multiplier", 1),
        residual_scale=settings.number("residual_multiplier", 1),
        logit_scale=1 / settings.number("logits_scaling", 1),
    )


def describe(config: Config) -> dict[str, Any]:
    return {
        **decoder_keys(config),
        **expert_keys(config, count_key="num_local_experts", size_key="intermediate_size"),
        "attention_bias": config.attention_bias,
        "attention_multiplier": config.attention_scale,
        "embedding_multiplier": config.embedding_scale,
        "residual_multiplier": config.residual_scale,
        "logits_scaling": 1 / config.logit_scale,
    }


FAMILY = Family("GraniteMoeForCausalLM", translate, (PUBLISHED, RENAMED), describe)
