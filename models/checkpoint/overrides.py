"""A checkpoint with other values in its config.json, while its own folder stays as it is."""

import contextlib
import functools
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .metadata import CONFIG, read_settings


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
    settings = json.loads((folder / CONFIG).read_bytes())
    for name, value in overrides.items():
        is_part = name == "text_config" and isinstance(value, dict)
        settings[name] = {**settings.get(name, {}), **value} if is_part else value
    own = Path(_folder(folder, key).name)
    (own / CONFIG).write_text(json.dumps(settings))
    for path in folder.iterdir():
        with contextlib.suppress(FileExistsError):
            (own / path.name).symlink_to(path)
    return own


@functools.cache
def _folder(source: Path, overrides: str) -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix=f"{source.name}-hf_overrides-")
