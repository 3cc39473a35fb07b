"""The config.json of a model that mojax 0.1.0 saved.

That release copied its source's keys, even those that it had passed over. The weights were
computed and trained without them, so here a disagreement has only one right reading.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..families.rotary import ORIGINAL

_DTYPE_KEYS = {"dtype", "torch_dtype"}
_PASSED_OVER = (
    *("compression_config", "experts_per_token", "hidden_activation", "transformers_weights"),
    *("attn_factor", "extrapolation_factor"),
)


def is_its_own(path: Path, values: Mapping[str, Any]) -> bool:
    """Whether the file is as that release wrote it: it put a second key for the dtype last."""
    is_marked = values.keys() >= _DTYPE_KEYS and list(values)[-1] in _DTYPE_KEYS
    return is_marked and path.read_bytes() == f"{json.dumps(values, indent=2)}\n".encode()


def keys_in_force(values: Mapping[str, Any]) -> dict[str, Any]:
    """What it read of them, with one spelling of RoPE."""
    kept = {key: value for key, value in values.items() if key not in _PASSED_OVER}
    if not (kept.get("rope_scaling") or "rope_parameters" in kept):
        return kept
    section = kept.pop("rope_scaling", None) or kept["rope_parameters"] or {}
    rope = {k: v for k, v in section.items() if v is not None and k not in _PASSED_OVER}
    if rope.setdefault("rope_type", rope.pop("type", "default")) == "default":
        rope.pop("factor", None)
    if "rope_theta" in rope:
        kept.pop("rope_theta", None)
    if kept.get(ORIGINAL):
        rope.pop(ORIGINAL, None)
    return kept | {"rope_parameters": rope}
