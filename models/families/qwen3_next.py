"""Qwen3-Next: Qwen3.5's layers, with the DeltaNet's projections interleaved by key head."""

from dataclasses import replace
from typing import Any

from ..config import Config
from .common import qwen_expert_fields, qwen_expert_keys
from .family import PER_EXPERT, STACKED, Family
from .naming import Naming
from .qwen3_5 import HYBRID_NAMING, delta_rows, fit_hybrid, hybrid_fields, hybrid_keys
from .settings import Settings

NAMING = replace(
    HYBRID_NAMING,
    layer={
        **HYBRID_NAMING.layer,
        **{f"attention.{x}": ("linear_attn.in_proj_qkvz.weight",) for x in "qkvz"},
        **{f"attention.{x}": ("linear_attn.in_proj_ba.weight",) for x in "ba"},
    },
)


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(num_experts_per_tok=10, norm_topk_prob=True)
    return Config(
        **hybrid_fields(settings, kv_heads=2),
        **qwen_expert_fields(settings),
        shared_expert_size=settings.integer("shared_expert_intermediate_size", 512),
    )


def describe(config: Config) -> dict[str, Any]:
    shared = {"shared_expert_intermediate_size": config.shared_expert_size}
    return hybrid_keys(config) | qwen_expert_keys(config) | shared


def fit(naming: Naming, config: Config) -> Naming:
    qkvz, ba = (delta_rows(config, *x, groups=config.delta_key_heads) for x in ("qkvz", "ba"))
    return fit_hybrid(replace(naming, rows={**qkvz, **ba}), config)


FAMILY = Family("Qwen3NextForCausalLM", translate, (PER_EXPERT, STACKED), describe, NAMING, fit)
