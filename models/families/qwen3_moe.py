"""Qwen3-MoE: many small experts, in every layer or in some."""

from ..config import Config
from .common import decoder_fields, expert_fields, sliding_window
from .family import STACKED, ExpertNames, Family
from .settings import Settings

PER_EXPERT = ExpertNames(
    router="mlp.gate.weight",
    gate_up=("mlp.experts.{expert}.gate_proj.weight", "mlp.experts.{expert}.up_proj.weight"),
    down="mlp.experts.{expert}.down_proj.weight",
)


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        num_key_value_heads=4,
        num_experts_per_tok=8,
        max_position_embeddings=32_768,
        sliding_window=4096,
    )
    step = settings.integer("decoder_sparse_step", 1)
    listed = settings.indices("mlp_only_layers")
    layers = range(settings.integer("num_hidden_layers"))
    dense_layers = tuple(layer for layer in layers if layer in listed or (layer + 1) % step)
    return Config(
        **decoder_fields(settings),
        **expert_fields(settings, size_key="moe_intermediate_size"),
        normalize_routing=settings.flag("norm_topk_prob"),
        dense_layers=dense_layers,
        mlp_size=settings.integer("intermediate_size") if dense_layers else 0,
        qk_norm=True,
        attention_bias=settings.flag("attention_bias"),
        sliding_window=sliding_window(settings) if settings.flag("use_sliding_window") else None,
    )


FAMILY = Family(translate, (PER_EXPERT, STACKED))
