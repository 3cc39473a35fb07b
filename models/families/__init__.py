"""Model families: how each one's config.json and tensor names map onto the one decoder."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ..config import Config
from . import gpt_oss, granitemoe, llama, mixtral, olmoe, qwen2_moe, qwen3, qwen3_moe
from .common import REPEATING_KEYS
from .family import Family
from .naming import ExpertNames, Naming
from .rotary import in_older_spelling
from .settings import Settings

__all__ = ["FAMILIES", "ExpertNames", "Family", "Naming", "Settings", "family_of", "settings_for"]

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")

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
