"""From a `Config` back to a config.json: every key is offered, and each family reads its own."""

import dataclasses
import math
from typing import Any

from ..config import Config, Rope
from . import FAMILIES
from .common import FULL, SLIDING
from .settings import Settings

_ROPE_KEYS = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "original_max_position_embeddings": "original_length",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
    },
    "yarn": {
        "factor": "factor",
        "original_max_position_embeddings": "original_length",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
        "truncate": "truncate",
        "attention_factor": "amplitude",
    },
}


class _Offer(dict):
    """Remembers which keys were read."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.read: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        return self.read.setdefault(key, super().__getitem__(key))


def settings_for(config: Config) -> dict[str, Any]:
    """The config.json of the first family that translates it back to `config`."""
    misfits = {}
    for name, family in FAMILIES.items():
        offer = _Offer(_all_keys(config))
        try:
            misfits[name] = _differences(config, family.translate(Settings(offer)))
        except ValueError:
            continue
        if not misfits[name]:
            return {"model_type": name, "architectures": [family.architecture], **offer.read}
    closest = min(misfits, key=lambda name: len(misfits[name]))
    raise ValueError(
        f"no family that transformers loads has this config: the closest, {closest}, "
        f"cannot have {', '.join(misfits[closest])}"
    )


def _all_keys(c: Config) -> dict[str, Any]:
    c = _without_unread(c)
    return {
        "vocab_size": c.vocab_size,
        "hidden_size": c.hidden_size,
        "num_hidden_layers": c.num_layers,
        "num_attention_heads": c.num_heads,
        "num_key_value_heads": c.num_kv_heads,
        "head_dim": c.head_dim,
        "max_position_embeddings": c.max_length,
        "intermediate_size": c.mlp_size or c.expert_size,
        "moe_intermediate_size": c.expert_size,
        "shared_expert_intermediate_size": c.shared_expert_size,
        "num_local_experts": c.num_experts,
        "num_experts": c.num_experts,
        "num_experts_per_tok": c.experts_per_token,
        "norm_topk_prob": c.normalize_routing,
        "mlp_only_layers": list(c.dense_layers),
        "swiglu_limit": c.swiglu_limit,
        "swiglu_alpha": c.swiglu_alpha,
        "rope_parameters": _rope_keys(c.rope),
        "use_sliding_window": c.sliding_window is not None,
        "sliding_window": c.sliding_window,
        "layer_types": [SLIDING if c.window(i) else FULL for i in range(c.num_layers)],
        "clip_qkv": c.clip_qkv,
        "attention_bias": c.attention_bias,
        "qkv_bias": c.qkv_bias,
        "mlp_bias": c.mlp_bias,
        "rms_norm_eps": c.norm_eps,
        "tie_word_embeddings": c.tie_embeddings,
        "attention_multiplier": c.attention_scale,
        "embedding_multiplier": c.embedding_scale,
        "residual_multiplier": c.residual_scale,
        "logits_scaling": 1 / c.logit_scale,
    }


def _rope_keys(rope: Rope) -> dict[str, Any]:
    own = {key: getattr(rope, field) for key, field in _ROPE_KEYS[rope.kind].items()}
    return {"rope_type": rope.kind, "rope_theta": rope.theta, **own}


def _without_unread(c: Config) -> Config:
    """The same model, with one value for each field that makes no difference to it."""
    changes: dict[str, Any] = {"attention_scale": c.attention_scale or c.head_dim**-0.5}
    changes["dense_layers"] = tuple(sorted(set(c.dense_layers))) if c.num_experts else ()
    changes["full_attention_layers"] = tuple(i for i in range(c.num_layers) if not c.window(i))
    if not any(map(c.window, range(c.num_layers))):
        changes["sliding_window"] = None
    if not c.num_experts:
        changes |= {"expert_size": 0, "shared_expert_size": 0, "normalize_routing": True}
        changes |= {"router_bias": False, "expert_bias": False, "swiglu_limit": None}
    elif not c.dense_layers:
        changes |= {"mlp_size": 0, "mlp_bias": False}
    if not (c.num_experts and c.swiglu_limit):
        changes["swiglu_alpha"] = Config.swiglu_alpha
    return dataclasses.replace(c, **changes, qkv_bias=c.qkv_bias and not c.attention_bias)


def _differences(config: Config, other: Config) -> list[str]:
    """The fields in which two configs describe different models. YaRN may lengthen one."""
    ours, theirs = (
        vars(_without_unread(c)) | {"rope": _rope_keys(c.rope), "max_length": 0}
        for c in (config, other)
    )

    def is_same(a: Any, b: Any) -> bool:
        return math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b

    return [f"{k}={getattr(config, k)!r}" for k in ours if not is_same(ours[k], theirs[k])]
