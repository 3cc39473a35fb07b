"""RoPE in config.json: `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""

import json
import math
from dataclasses import replace
from typing import Any, cast

from ..config import Rope, RopeKind
from .settings import Settings

ORIGINAL = "original_max_position_embeddings"
_FRACTION = "partial_rotary_factor"
_BESIDE = ("rope_theta", _FRACTION, ORIGINAL)  # may also stand outside a section
ROPE_KEYS = ("rope_parameters", "rope_scaling", *_BESIDE)
_FIELDS = {  # of each kind of `Rope`, by their keys
    "default": {},
    "linear": {"factor": "factor"},
    "proportional": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        ORIGINAL: "original_length",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
    },
    "yarn": {
        "factor": "factor",
        ORIGINAL: "original_length",
        "beta_fast": "beta_fast",
        "beta_slow": "beta_slow",
        "truncate": "truncate",
        "attention_factor": "amplitude",
    },
}


def read_rope(settings: Settings) -> Rope:
    """The RoPE that all its spellings describe together.

    Only a family that has a default for `partial_rotary_factor`, or the type `proportional`,
    turns a part of each head.
    """
    usual = _usual(settings)
    inner = _merged(settings, usual)
    if inner.values.get("rope_type") == "proportional":
        usual.setdefault(_FRACTION, 1)
    if nested := [key for key, value in inner.values.items() if isinstance(value, dict)]:
        raise ValueError(f"RoPE that differs by type of layer is not supported, got {nested}")
    for key in ("partial_rotary_factor", "extrapolation_factor"):
        if key not in usual and (value := inner.number(key, settings.number(key, 1))) != 1:
            raise ValueError(f"{key} {value} is not supported; only 1 is")
    rope = _of_whole_heads(settings, inner, usual["rope_theta"])
    return replace(rope, fraction=inner.number(_FRACTION, usual.get(_FRACTION, 1)))


def _usual(settings: Settings) -> dict[str, float]:
    defaults = settings.defaults
    usual = {"rope_theta": defaults.number("rope_theta", 10_000)}
    return usual | ({_FRACTION: defaults.number(_FRACTION)} if defaults.has(_FRACTION) else {})


def _of_whole_heads(settings: Settings, inner: Settings, usual_theta: float) -> Rope:
    kind, theta = inner.text("rope_type", "default"), inner.number("rope_theta", usual_theta)
    length = settings.integer("max_position_embeddings")
    original = inner.integer(ORIGINAL, length)
    match kind:
        case "default" if inner.number("factor", 1) != 1:
            raise ValueError(f"a RoPE factor of {inner.values['factor']} needs a rope_type")
        case "linear":
            return Rope(kind=kind, theta=theta, factor=inner.number("factor"))
        case "proportional":
            return Rope(kind=kind, theta=theta, factor=inner.number("factor", 1))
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


def rope_keys(rope: Rope) -> dict[str, Any]:
    """The `rope_parameters` that describe `rope`."""
    own = {key: getattr(rope, field) for key, field in _FIELDS[rope.kind].items()}
    if own.get("attention_factor") == _yarn_amplitude(Settings({}), rope.factor):
        del own["attention_factor"]  # which then follows a factor that someone changes
    if rope.kind == "proportional" and rope.factor == 1:
        del own["factor"]
    own |= {} if rope.fraction == 1 else {_FRACTION: rope.fraction}
    return {"rope_type": rope.kind, "rope_theta": rope.theta, **own}


def score_gain(settings: Settings, rope: Rope) -> float:
    """What `mscale_all_dim` multiplies the scores of latent attention by."""
    inner = _merged(settings, _usual(settings))
    if not inner.values.get("mscale_all_dim"):
        return 1.0
    return (1 + _growth(rope.factor) * inner.number("mscale_all_dim")) ** 2


def gain_keys(rope: Rope, gain: float) -> dict[str, float]:
    """The keys that give this `score_gain`, and leave the amplitude as it is."""
    if not (growth := _growth(rope.factor)) or math.isclose(gain, 1):
        return {}
    of_all = {"mscale": rope.amplitude * gain**0.5, "mscale_all_dim": gain**0.5}
    keys = {key: round((value - 1) / growth, 12) for key, value in of_all.items()}
    return keys | {"attention_factor": rope.amplitude}  # which the rounded two would not give


def in_older_spelling(keys: dict[str, Any]) -> dict[str, Any]:
    """A config.json that transformers 4 reads too: it would pass over `rope_parameters`."""
    scaling = dict(keys["rope_parameters"])
    beside = {key: scaling.pop(key) for key in ("rope_theta", _FRACTION) if key in scaling}
    others = {key: value for key, value in keys.items() if key != "rope_parameters"}
    return others | beside | {"rope_scaling": scaling if len(scaling) > 1 else None}


def longest(rope: Rope, stated: int) -> int:
    """Qwen's way to a longer context is to add YaRN and leave the stated length as it is."""
    return max(stated, int(rope.original_length * rope.factor)) if rope.kind == "yarn" else stated


def _merged(settings: Settings, usual: dict[str, float]) -> Settings:
    """One section with what the file states. A stated value never gives way to a default.

    transformers 5 writes only `rope_parameters`, so a `rope_scaling` beside it came later.
    transformers 4 carries `rope_parameters` along, and adds its default `rope_theta`.
    """
    stated = settings.stated
    scaling = _section(stated, "rope_scaling")
    parameters = _section(stated, "rope_parameters")
    if not (scaling or parameters):
        parameters = _section(settings.defaults, "rope_parameters")
    beside = {key: stated.values[key] for key in _BESIDE if stated.has(key)}
    beside = {key: value for key, value in beside.items() if value != usual.get(key)}
    name, own = ("rope_scaling", scaling) if scaling else ("rope_parameters", parameters)
    for key in beside.keys() & own.keys():
        _agreed({key: beside[key], f"{name}.{key}": own[key]})
    if own.get("rope_type") not in (None, parameters.get("rope_type")):
        parameters = {k: v for k, v in parameters.items() if k in _BESIDE and k != ORIGINAL}
    return Settings(parameters | beside | own, f"{name}.")


def _section(settings: Settings, name: str) -> dict[str, Any]:
    """Without nulls, and with the older `type` as `rope_type`."""
    values = {k: v for k, v in settings.section(name).values.items() if v is not None}
    if kinds := {f"{name}.{key}": values[key] for key in ("rope_type", "type") if key in values}:
        values["rope_type"] = _agreed(kinds)
    return values


def _agreed(places: dict[str, Any]) -> Any:
    first, *others = places.values()
    if any(value != first for value in others):
        found = " but ".join(f"{place} is {json.dumps(value)}" for place, value in places.items())
        raise ValueError(f"{found}; keep the one that is meant")
    return first


def _growth(factor: float) -> float:
    return 0.1 * math.log(max(factor, 1))


def _yarn_amplitude(inner: Settings, factor: float) -> float:
    growth = _growth(factor)
    if inner.values.get("mscale") and inner.values.get("mscale_all_dim"):
        return (1 + growth * inner.number("mscale")) / (1 + growth * inner.number("mscale_all_dim"))
    return (1 + growth) * inner.number("attn_factor", 1)
