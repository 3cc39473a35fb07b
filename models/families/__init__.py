"""Model families: how each one's config.json and tensor names map onto the one decoder."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..config import Config
from . import (
    deepseek_v3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granitemoe,
    llama,
    ministral,
    mistral,
    mixtral,
    olmoe,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)
from .common import REPEATING_KEYS
from .family import Family
from .naming import ExpertNames, Naming
from .rotary import in_older_spelling
from .settings import Settings

__all__ = [
    "FAMILIES",
    "ExpertNames",
    "Family",
    "Naming",
    "Settings",
    "family_of",
    "settings_for",
    "text_model",
]

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# What a multimodal model may say of its text model, outside `text_config`.
_OUTER_KEYS = (
    *_TOKEN_KEYS,
    *("dtype", "torch_dtype", "tie_word_embeddings", "transformers_weights"),
    *("quantization_config", "compression_config"),
)

FAMILIES = {
    "deepseek_v3": deepseek_v3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe_lite.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "ministral": ministral.FAMILY,
    "mixtral": mixtral.FAMILY,
    "olmoe": olmoe.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen2_moe": qwen2_moe.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
}


def text_model(settings: Settings) -> Settings:
    """Of a multimodal model's config.json, that of the text model alone. Any other stays whole.

    Its `model_type` is the one that transformers would load it as.
    """
    kind = settings.values.get("model_type")
    if kind == "mistral" and settings.has("layer_types"):
        return Settings(settings.values | {"model_type": "ministral"})
    for name, family in FAMILIES.items():
        if kind in family.aliases:
            return Settings(settings.values | {"model_type": name})
        if family.wrapper and family.wrapper == kind:
            inner = settings.section("text_config")
            if not inner.values:
                raise ValueError(f"text_config is missing; without one, model_type is {name!r}")
            stated = inner.text("model_type", name)
            if stated not in (name, family.wrapper, *family.aliases):
                raise ValueError(
                    f"text_config.model_type {stated!r} is not supported in {family.wrapper}"
                )
            outer = {key: settings.values[key] for key in _OUTER_KEYS if settings.has(key)}
            return Settings(inner.values | outer | {"model_type": name})
    return settings


def family_of(settings: Settings) -> Family:
    """The family that a config.json names."""
    name = settings.text("model_type")
    if name not in FAMILIES:
        names = {x for own, f in FAMILIES.items() for x in (own, f.wrapper or own, *f.aliases)}
        known = ", ".join(sorted(x for x in names if not x.endswith("_text")))
        raise ValueError(f"model_type {name!r} is not supported; the families are {known}")
    return FAMILIES[name]


def settings_for(config: Config, source: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A config.json for `config`: in the family of the `source` one, or else the first that fits.

    What a source leaves to be settled is written as it was settled, so that all readers agree.
    """
    misfits = {}
    for name, keys in _descriptions(config.normalized(), source or {}):
        family = FAMILIES[name]
        with contextlib.suppress(ValueError):  # such as a dense model in a family with experts
            if found := family.misfits(config, keys):
                misfits[name] = found
                continue
            family.read(Settings(keys))
            return keys | {"model_type": name, "architectures": [family.architecture]}
    closest = min(misfits, key=lambda name: len(misfits[name]))
    raise ValueError(
        f"no family that transformers loads has this config: the closest, {closest}, "
        f"cannot have {', '.join(misfits[closest])}"
    )


def _descriptions(config: Config, source: Mapping[str, Any]) -> Iterator[tuple[str, dict]]:
    tokens = {key: source.get(key) for key in _TOKEN_KEYS if source}
    for name in (name for name in FAMILIES if name == source.get("model_type")):
        own = FAMILIES[name].describe(config)
        keys = {key: value for key, value in source.items() if key not in REPEATING_KEYS} | own
        if "rope_parameters" in own and "rope_parameters" not in source:
            yield name, in_older_spelling(keys)
        yield name, keys
        yield name, dict(source)  # for a family whose `describe` lacks some of its keys
        yield name, own | tokens
    for name, family in FAMILIES.items():
        yield name, family.describe(config) | tokens
