"""The keys of config.json that mean the same in every family."""

import math
from collections.abc import Callable
from typing import Any, cast

from ..config import Rope, RopeKind
from .settings import Settings

# transformers reads any of these, and may save the count under another than it read.
EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
FULL, SLIDING = LAYER_TYPES = "full_attention", "sliding_attention"


def decoder_fields(settings: Settings) -> dict[str, Any]:
    """The `Config` fields that all families share."""
    activation = settings.text("hidden_act", "silu")
    if activation not in ("silu", "swish"):
        raise ValueError(f"hidden_act {activation!r} is not supported; only 'silu' is")
    hidden_size = settings.integer("hidden_size")
    num_heads = settings.integer("num_attention_heads")
    rope = _rope(settings)
    max_length = settings.integer("max_position_embeddings")
    if rope.kind == "yarn":
        # Qwen's way to a longer context is to add YaRN and leave the stated length as it is.
        max_length = max(max_length, int(rope.original_length * rope.factor))
    return {
        "vocab_size": settings.integer("vocab_size"),
        "hidden_size": hidden_size,
        "num_layers": settings.integer("num_hidden_layers"),
        "num_heads": num_heads,
        "num_kv_heads": settings.integer("num_key_value_heads", num_heads),
        "head_dim": settings.integer("head_dim", hidden_size // num_heads),
        "max_length": max_length,
        "rope": rope,
        "norm_eps": settings.number("rms_norm_eps", 1e-6),
        "tie_embeddings": settings.flag("tie_word_embeddings"),
    }


def expert_fields(settings: Settings, *, size_key: str) -> dict[str, Any]:
    """The `Config` fields of the experts, whose width is under `size_key`."""
    counts = {key: settings.integer(key) for key in EXPERT_COUNT_KEYS if settings.has(key)}
    if not counts:
        raise ValueError(f"the number of experts is missing: {' or '.join(EXPERT_COUNT_KEYS)}")
    if len(set(counts.values())) > 1:
        raise ValueError(f"the numbers of experts disagree: {counts}")
    return {
        "num_experts": next(iter(counts.values())),
        "experts_per_token": settings.integer("num_experts_per_tok"),
        "expert_size": settings.integer(size_key),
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


def window_fields(settings: Settings, *, slides: Callable[[int], bool]) -> dict[str, Any]:
    """The window, and the layers without it: by `layer_types`, or else by the family's rule."""
    if not (window := sliding_window(settings)):
        return {}
    layers = range(settings.integer("num_hidden_layers"))
    types = settings.values.get("layer_types")
    if types is None:
        types = [SLIDING if slides(layer) else FULL for layer in layers]
    if not isinstance(types, list) or [t in LAYER_TYPES for t in types] != [True] * len(layers):
        raise ValueError(
            f"layer_types must list {FULL} or {SLIDING} for {len(layers)} layers, got {types}"
        )
    full = tuple(layer for layer in layers if types[layer] == FULL)
    return {"sliding_window": window, "full_attention_layers": full}


def sliding_window(settings: Settings) -> int | None:
    """The stated window; null and 0 both mean none."""
    return settings.integer("sliding_window", 0, least=0) or None


def _rope(settings: Settings) -> Rope:
    inner = settings.section("rope_scaling")
    if not inner.values:
        inner = settings.section("rope_parameters")
    if nested := [key for key, value in inner.values.items() if isinstance(value, dict)]:
        raise ValueError(f"RoPE that differs by type of layer is not supported, got {nested}")
    share = inner.number("partial_rotary_factor", settings.number("partial_rotary_factor", 1))
    if share != 1:
        raise ValueError(f"partial_rotary_factor {share} is not supported; only 1 is")

    kind = inner.text("rope_type", inner.text("type", "default"))
    theta = inner.number("rope_theta", settings.number("rope_theta", 10_000))
    length = settings.integer("max_position_embeddings")
    key = "original_max_position_embeddings"
    original = settings.integer(key, inner.integer(key, length))
    match kind:
        case "linear":
            return Rope(kind=kind, theta=theta, factor=inner.number("factor"))
        case "llama3":
            return Rope(
                kind=kind,
                theta=theta,
                factor=inner.number("factor"),
                original_length=original,
                low_freq_factor=inner.number("low_freq_factor"),
                high_freq_factor=inner.number("high_freq_factor"),
            )
        case "yarn":
            factor = inner.number("factor", length / original)
            return Rope(
                kind=kind,
                theta=theta,
                factor=factor,
                original_length=original,
                beta_fast=inner.number("beta_fast", 32),
                beta_slow=inner.number("beta_slow", 1),
                truncate=inner.flag("truncate", True),
                amplitude=inner.number("attention_factor", _yarn_amplitude(inner, factor)),
            )
    return Rope(kind=cast(RopeKind, kind), theta=theta)  # which refuses an unknown kind


def _yarn_amplitude(inner: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if inner.values.get("mscale") and inner.values.get("mscale_all_dim"):
        return (1 + growth * inner.number("mscale")) / (1 + growth * inner.number("mscale_all_dim"))
    return 1 + growth
