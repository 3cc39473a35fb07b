"""Dense Qwen3: normed queries and keys, and optionally a window in some layers."""

from ..config import Config
from .common import decoder_fields, sliding_window
from .family import Family
from .settings import Settings

LAYER_TYPES = ("full_attention", "sliding_attention")


def translate(settings: Settings) -> Config:
    settings = settings.with_defaults(
        head_dim=128, num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096
    )
    window = sliding_window(settings) if settings.flag("use_sliding_window") else None
    return Config(
        **decoder_fields(settings),
        mlp_size=settings.integer("intermediate_size"),
        qk_norm=True,
        attention_bias=settings.flag("attention_bias"),
        sliding_window=window,
        full_attention_layers=_full_attention_layers(settings) if window else (),
    )


def _full_attention_layers(settings: Settings) -> tuple[int, ...]:
    layers = settings.integer("num_hidden_layers")
    if not settings.has("layer_types"):
        return tuple(range(min(layers, settings.integer("max_window_layers", 28, least=0))))
    types = settings.values["layer_types"]
    if not isinstance(types, list) or [t in LAYER_TYPES for t in types] != [True] * layers:
        raise ValueError(
            f"layer_types must list {' or '.join(LAYER_TYPES)} for {layers} layers, got {types}"
        )
    return tuple(layer for layer in range(layers) if types[layer] == "full_attention")


FAMILY = Family(translate)
