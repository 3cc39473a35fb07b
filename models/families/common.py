"""The keys of config.json that families share. `*_fields` read what `*_keys` write."""

import json
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

from ..config import Config
from .rotary import ROPE_KEYS, longest, read_rope, rope_keys
from .settings import Settings

# transformers reads any of these, and may save the count under another than it read.
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
# Keys that repeat what others say, and so are not carried over to a saved model.
REPEATING_KEYS = (
    *ROPE_KEYS,
    *EXPERT_COUNT_KEYS,
    "experts_per_token",
    "layer_types",
    "per_layer_config",
)
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def decoder_fields(settings: Settings, *, activation: str = "silu") -> dict[str, Any]:
    """The `Config` fields that all families share."""
    for key in ("hidden_act", "hidden_activation"):
        if (stated := settings.text(key, activation)).replace("swish", "silu") != activation:
            raise ValueError(f"{key} {stated!r} is not supported; only {activation!r} is")
    hidden_size = settings.integer("hidden_size")
    num_heads = settings.integer("num_attention_heads")
    rope = read_rope(settings)
    return {
        "vocab_size": settings.integer("vocab_size"),
        "hidden_size": hidden_size,
        "num_layers": settings.integer("num_hidden_layers"),
        "num_heads": num_heads,
        "num_kv_heads": settings.integer("num_key_value_heads", num_heads),
        "head_dim": settings.integer("head_dim", hidden_size // num_heads),
        "max_length": longest(rope, settings.integer("max_position_embeddings")),
        "rope": rope,
        "activation": activation,
        "norm_eps": settings.number("rms_norm_eps", 1e-6),
        "tie_embeddings": settings.flag("tie_word_embeddings"),
    }


def decoder_keys(config: Config) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.max_length,
        "rope_parameters": rope_keys(config.rope),
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
    }


def expert_fields(settings: Settings, *, size_key: str) -> dict[str, Any]:
    """The `Config` fields of the experts, whose width is under `size_key`."""
    counts = {key: settings.integer(key) for key in EXPERT_COUNT_KEYS if settings.has(key)}
    if not counts:
        raise ValueError(f"the number of experts is missing: {' or '.join(EXPERT_COUNT_KEYS)}")
    if len(set(counts.values())) > 1:
        raise ValueError(f"the numbers of experts disagree: {counts}")
    # gpt-oss has both. transformers trains with the first, and saves the second as it found it.
    spellings = "num_experts_per_tok", "experts_per_token"
    chosen = next(filter(settings.stated.has, spellings), spellings[0])
    return {
        "num_experts": next(iter(counts.values())),
        "experts_per_token": settings.integer(chosen),
        "expert_size": settings.integer(size_key),
    }


def expert_keys(config: Config, *, count_key: str, size_key: str) -> dict[str, Any]:
    return {
        count_key: config.num_experts,
        "num_experts_per_tok": config.experts_per_token,
        size_key: config.expert_size,
    }


def qwen_expert_fields(settings: Settings) -> dict[str, Any]:
    """`expert_fields`, and the layers that Qwen's families leave dense."""
    step = settings.integer("decoder_sparse_step", 1)
    listed = settings.indices("mlp_only_layers")
    layers = range(settings.integer("num_hidden_layers"))
    dense_layers = tuple(layer for layer in layers if layer in listed or (layer + 1) % step)
    return expert_fields(settings, size_key="moe_intermediate_size") | {
        "normalize_routing": settings.flag("norm_topk_prob"),
        "dense_layers": dense_layers,
        "mlp_size": settings.integer("intermediate_size") if dense_layers else 0,
    }


def qwen_expert_keys(config: Config) -> dict[str, Any]:
    return expert_keys(config, count_key="num_experts", size_key="moe_intermediate_size") | {
        "norm_topk_prob": config.normalize_routing,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(config.dense_layers),
        **({"intermediate_size": config.mlp_size} if config.mlp_size else {}),
    }


def window_fields(settings: Settings, *, slides: Callable[[int], bool]) -> dict[str, Any]:
    """The window, and the layers without it: by `layer_types`, or else by the family's rule."""
    if not (window := sliding_window(settings)):
        return {}
    layers = range(settings.integer("num_hidden_layers"))
    by_rule = [SLIDING if slides(layer) else FULL for layer in layers]
    types = stated_layer_types(settings, len(layers), SLIDING) or by_rule
    full = tuple(layer for layer in layers if types[layer] == FULL)
    return {"sliding_window": window, "full_attention_layers": full}


def qwen_window_fields(settings: Settings) -> dict[str, Any]:
    """In Qwen's dense families, a switch gives the window to layers from `max_window_layers` on."""
    first = settings.integer("max_window_layers", 28, least=0)
    is_on = settings.flag("use_sliding_window")
    return window_fields(settings, slides=lambda layer: layer >= first) if is_on else {}


def window_keys(config: Config) -> dict[str, Any]:
    return {"sliding_window": config.sliding_window, "layer_types": layer_types(config)}


def switched_window_keys(config: Config) -> dict[str, Any]:
    """`window_keys` for the families whose window is off unless a switch turns it on."""
    return window_keys(config) | {"use_sliding_window": config.sliding_window is not None}


def sliding_window(settings: Settings) -> int | None:
    """The stated window; null and 0 both mean none."""
    return settings.integer("sliding_window", 0, least=0) or None


def usual_keys(config: Config) -> dict[str, Any]:
    """The config.json of a family that has no keys of its own."""
    experts = qwen_expert_keys(config) | {"num_local_experts": config.num_experts}
    return {
        **decoder_keys(config),
        **switched_window_keys(config),
        **(experts if config.num_experts else {}),
        "intermediate_size": config.mlp_size or config.expert_size,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
    }


def check_unread_keys(settings: Settings, config: Config) -> None:
    """Refuse a key that changes the maths where it is read, if `config` says something else.

    transformers passes over the keys of other families, and computes another model in silence.
    """
    window = config.normalized().sliding_window
    computed: dict[str, Any] = {
        "attention_multiplier": config.attention_scale or config.head_dim**-0.5,
        "embedding_multiplier": config.embedding_scale,
        "residual_multiplier": config.residual_scale,
        "logits_scaling": 1 / config.logit_scale,
        "clip_qkv": config.clip_qkv,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": config.logit_cap,
        "is_causal": True,
        "rotary_pct": config.rope.fraction,
        "rotary_dim": config.rope.width(config.head_dim),
        **({"use_sliding_window": True} if window else {}),
    }
    if config.num_experts:
        computed |= {
            "norm_topk_prob": config.normalize_routing,
            "swiglu_limit": config.swiglu_limit,
            "scoring_func": config.router_score,
            "routed_scaling_factor": config.routing_scale,
        }
    if settings.values.get("use_bidirectional_attention") != "vision":  # which leaves text causal
        computed["use_bidirectional_attention"] = False
    # Qwen2-MoE's switch also empties the window, and then two keys outweigh the list.
    is_off = not (sliding_window(settings) or settings.flag("use_sliding_window", True))
    # Whoever cuts layers from a model without a window often leaves the list as long as it was.
    is_moot = not window and set(settings.texts("layer_types")) <= {FULL}
    other = LINEAR if config.delta_layers else SLIDING
    if not is_moot and stated_layer_types(settings, config.num_layers, other) and not is_off:
        computed["layer_types"] = layer_types(config)
    for key, own in computed.items():
        if settings.has(key) and not is_same(value := settings.values[key], own):
            raise ValueError(
                f"{key} is {json.dumps(value)}, but the family and the other keys mean "
                f"{json.dumps(own)}; remove {key} if the model was trained without it"
            )


def is_same(a: Any, b: Any) -> bool:
    """Equality, but for the rounding of a float, such as a reciprocal's."""
    return math.isclose(a, b) if isinstance(a, Real) and isinstance(b, Real) else bool(a == b)


def layer_types(config: Config) -> list[str]:
    return [
        LINEAR if layer in config.delta_layers else SLIDING if config.window(layer) else FULL
        for layer in range(config.num_layers)
    ]


def stated_layer_types(settings: Settings, count: int, other: str) -> list[str]:
    """The list, if there is one. Each layer has full attention, or is of the `other` type."""
    types = settings.texts("layer_types")
    if settings.has("layer_types") and [t in (FULL, other) for t in types] != [True] * count:
        raise ValueError(f"layer_types must list {FULL} or {other} for {count} layers, got {types}")
    return types
