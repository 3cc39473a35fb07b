"""Model families: how each one's config.json and tensor names map onto the one decoder."""

from . import gpt_oss, granitemoe, llama, mixtral, olmoe, qwen2_moe, qwen3, qwen3_moe
from .family import Family
from .settings import Settings

__all__ = ["FAMILIES", "Family", "Settings", "family_of"]

FAMILIES = {
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "llama": llama.FAMILY,
    "mixtral": mixtral.FAMILY,
    "olmoe": olmoe.FAMILY,
    "qwen2_moe": qwen2_moe.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
}


def family_of(settings: Settings) -> Family:
    """The family that a config.json names."""
    name = settings.text("model_type")
    if name not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise ValueError(f"model_type {name!r} is not supported; the families are {known}")
    return FAMILIES[name]
