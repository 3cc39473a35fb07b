"""Model families: how each one's config.json and tensor names map onto the one decoder."""

from . import granitemoe, llama, mixtral, qwen3, qwen3_moe
from .family import Family
from .settings import Settings

__all__ = ["FAMILIES", "Family", "Settings", "family_of"]

FAMILIES = {
    "granitemoe": granitemoe.FAMILY,
    "llama": llama.FAMILY,
    "mixtral": mixtral.FAMILY,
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
