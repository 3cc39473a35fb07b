"""A checkpoint with other values in its config.json, while its own folder stays as it is."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .metadata import CONFIG, read_settings

_OF_ONE_LEVEL = ("text_config", "model_type", "architectures")


def overridden(folder: Path, overrides: Mapping[str, Any] | None) -> Path:
    """A folder of links to this one's present files, which lasts as long as the process.

    Whatever reads the model's files there, a later save included, then sees the same config.
    """
    if not overrides:
        return folder
    try:
        key = json.dumps({**overrides})
    except TypeError as error:
        raise ValueError(f"hf_overrides must be a dict of JSON values: {error}") from None
    read_settings(folder)  # which refuses a missing or broken file
    settings = _changed(json.loads((folder / CONFIG).read_bytes()), overrides)
    own = Path(_folder(folder, key).name)
    (own / CONFIG).write_text(json.dumps(settings))
    for path in folder.iterdir():
        with contextlib.suppress(FileExistsError):
            (own / path.name).symlink_to(path)
    return own


def _changed(settings: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal model's key is replaced at both levels, since either may be the one read."""
    inner, given = settings.get("text_config"), overrides.get("text_config", {})
    if not isinstance(given, dict):
        raise ValueError(f"text_config in hf_overrides must be a dict, got {given!r}")
    own = {key: value for key, value in {**overrides, **given}.items() if key not in _OF_ONE_LEVEL}
    if not isinstance(inner, dict):
        return {**settings, **overrides, **own}
    return {**settings, **overrides, **own, "text_config": inner | own | given}


@functools.cache
def _folder(source: Path, overrides: str) -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix=f"{source.name}-hf_overrides-")
