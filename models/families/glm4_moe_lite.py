"""GLM-4.7-Flash: DeepSeek-V3 with other defaults, and a list of which layers are dense."""

from typing import Any

from ..config import Config
from . import deepseek_v3
from .family import PER_EXPERT, STACKED, Family
from .settings import Settings

_DEFAULTS = {
    "max_position_embeddings": 202_752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "first_k_dense_replace": 1,
}
_DENSE, _SPARSE = "dense", "sparse"


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(**_DEFAULTS)
    fields = deepseek_v3.latent_fields(settings) | deepseek_v3.sparse_fields(settings)
    if types := settings.texts("mlp_layer_types"):
        if len(types) != fields["num_layers"] or not set(types) <= {_DENSE, _SPARSE}:
            raise ValueError(
                f"mlp_layer_types must list {_DENSE} or {_SPARSE} for {fields['num_layers']} "
                f"layers, got {types}"
            )
        fields["dense_layers"] = [layer for layer, kind in enumerate(types) if kind == _DENSE]
        fields["mlp_size"] = settings.integer("intermediate_size") if _DENSE in types else 0
    return Config(**fields)


def describe(config: Config) -> dict[str, Any]:
    types = [_SPARSE if config.is_sparse(i) else _DENSE for i in range(config.num_layers)]
    return deepseek_v3.describe(config) | {"mlp_layer_types": types}


FAMILY = Family(
    "Glm4MoeLiteForCausalLM", translate, (PER_EXPERT, STACKED), describe,
    deepseek_v3.NAMING, deepseek_v3.fit,
)  # fmt: skip
