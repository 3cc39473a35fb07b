"""Gemma 4, dense or with experts beside each MLP. Only the text model is read.

Its layers without a window have larger and fewer KV heads, and a RoPE of their own.
"""

from typing import Any

from ..config import Config
from .common import FULL, SLIDING, decoder_fields, decoder_keys, window_fields, window_keys
from .family import Family
from .naming import ExpertNames, Naming
from .rotary import ROPE_KEYS, read_rope, rope_keys
from .settings import Settings

_ACTIVATION = "gelu_pytorch_tanh"
_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000},
}
_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm_1",
    "moe_norm": "pre_feedforward_layernorm_2",
    "post_moe_norm": "post_feedforward_layernorm_2",
    "post_feed_forward_norm": "post_feedforward_layernorm",
}
NAMING = Naming(
    other_prefixes=("model.language_model.",),
    layer={
        **{f"{ours}.weight": (f"{theirs}.weight",) for ours, theirs in _NORMS.items()},
        "router_norm.weight": ("router.scale",),
        "moe.router.expert_scale": ("router.per_expert_scale",),
        "output_scale": ("layer_scalar",),
    },
    skipped=r"(.*\.)?(vision_tower|embed_vision|audio_tower|embed_audio)\..*|" + Naming.skipped,
)
STACKED = ExpertNames(
    router="router.proj.weight", gate_up=("experts.gate_up_proj",), down="experts.down_proj"
)
PER_EXPERT = ExpertNames(
    router=STACKED.router,
    gate_up=("experts.{expert}.gate_proj.weight", "experts.{expert}.up_proj.weight"),
    down="experts.{expert}.down_proj.weight",
)


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(**_DEFAULTS)
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if value := settings.integer(key, 0, least=0):
            raise ValueError(
                f"{key} {value}, as in Gemma 4's E models, is not supported; only 0 is"
            )
    if settings.values.get("use_bidirectional_attention") == "all":
        raise ValueError("use_bidirectional_attention 'all' is not supported; attention is causal")
    fields = decoder_fields(_with_rope_of(settings, SLIDING), activation=_ACTIVATION)
    windows = _window_fields(settings)
    has_cap = settings.has("final_logit_softcapping")
    return Config(
        **fields,
        **windows,
        **_full_heads(settings, windows["full_attention_layers"]),
        **(_expert_fields(settings) if settings.flag("enable_moe_block") else {}),
        full_rope=read_rope(_with_rope_of(settings, FULL)),
        full_shared_kv=settings.flag("attention_k_eq_v"),
        mlp_size=settings.integer("intermediate_size"),
        sandwich_layers=True,
        qk_norm=True,
        value_norm=True,
        attention_bias=settings.flag("attention_bias"),
        attention_scale=1.0,
        embedding_scale=fields["hidden_size"] ** 0.5,
        round_embedding_scale=True,
        logit_cap=settings.number("final_logit_softcapping") if has_cap else None,
    )


def _with_rope_of(settings: Settings, layer_type: str) -> Settings:
    """The settings as those of a model with one RoPE."""
    ropes = settings.section("rope_parameters").values or _ROPES
    beside = [key for key in ROPE_KEYS if key != "rope_parameters" and settings.has(key)]
    if stray := [*beside, *(key for key in ropes if key not in _ROPES)]:
        raise ValueError(f"{stray[0]} must be in rope_parameters, under {SLIDING} or {FULL}")
    own = Settings(ropes, "rope_parameters.").section(layer_type).values
    flat = Settings(settings.values | {"rope_parameters": own or _ROPES[layer_type]})
    return flat.with_defaults(rope_theta=_ROPES[layer_type]["rope_theta"])


def _window_fields(settings: Settings) -> dict[str, Any]:
    settings.integer("sliding_window")  # which the family cannot be without
    last = settings.integer("num_hidden_layers") - 1
    fields = window_fields(settings, slides=lambda layer: layer % 6 < 5 and layer < last)
    if last not in fields["full_attention_layers"]:
        raise ValueError(f"layer_types must end in {FULL}; transformers would change it to that")
    return fields


def _full_heads(settings: Settings, layers: tuple[int, ...]) -> dict[str, Any]:
    """From the published keys, or from `per_layer_config`, as which transformers saves them."""
    keys = {"full_kv_heads": "num_key_value_heads", "full_head_dim": "head_dim"}
    usual = {key: settings.integer(key) for key in keys.values()}
    if "per_layer_config" not in settings.values:
        kv_heads = usual["num_key_value_heads"]
        if settings.flag("attention_k_eq_v"):
            kv_heads = settings.integer("num_global_key_value_heads", kv_heads)
        return dict(zip(keys, (kv_heads, settings.integer("global_head_dim", 512))))
    listed = settings.section("per_layer_config")
    by_layer = {key.lstrip("0") or "0": listed.section(key).values for key in listed.values}
    full = Settings(usual | by_layer.get(str(layers[0]), {}), "per_layer_config.")
    for layer in range(settings.integer("num_hidden_layers")):
        wanted = {key: full.values[key] for key in usual} if layer in layers else usual
        if usual | by_layer.get(str(layer), {}) != wanted:
            raise ValueError(
                f"per_layer_config of layer {layer} is not supported; it may only give all "
                f"layers of {FULL} one head_dim and one num_key_value_heads"
            )
    return {field: full.integer(key) for field, key in keys.items()}


def _expert_fields(settings: Settings) -> dict[str, Any]:
    return {
        "num_experts": settings.integer("num_experts"),
        "experts_per_token": settings.integer("top_k_experts"),
        "expert_size": settings.integer("moe_intermediate_size"),
        "expert_scale": True,
    }


def describe(config: Config) -> dict[str, Any]:
    kv_heads, head_dim, rope, shared_kv = config.heads(config.num_layers - 1)
    keys = {
        **decoder_keys(config),
        **window_keys(config),
        "sliding_window": config.sliding_window or _DEFAULTS["sliding_window"],
        "rope_parameters": {SLIDING: rope_keys(config.rope), FULL: rope_keys(rope)},
        "global_head_dim": head_dim,
        "num_global_key_value_heads": kv_heads,
        "attention_k_eq_v": shared_kv,
        "attention_bias": config.attention_bias,
        "intermediate_size": config.mlp_size,
        "hidden_activation": _ACTIVATION,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": config.logit_cap,
        "enable_moe_block": config.num_experts > 0,
        "num_experts": config.num_experts or None,
        "top_k_experts": config.experts_per_token or None,
        "moe_intermediate_size": config.expert_size or None,
    }
    if kv_heads != config.num_kv_heads and not shared_kv:  # which the published keys cannot say
        own = {"head_dim": head_dim, "num_key_value_heads": kv_heads}
        keys["per_layer_config"] = {str(layer): own for layer in config.full_attention_layers}
    return keys


FAMILY = Family(
    "Gemma4ForCausalLM", translate, (STACKED, PER_EXPERT), describe, NAMING, wrapper="gemma4"
)
