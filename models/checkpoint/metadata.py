"""The JSON files of a checkpoint."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from ..config import Config
from ..families import Family, Settings, family_of
from .formats import Scheme, stated_scheme

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "max_tokens", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def read_config(folder: str | os.PathLike[str]) -> Config:
    """The architecture that a folder's config.json describes."""
    with _reading(Path(folder, CONFIG)) as settings:
        stated_scheme(settings)  # which refuses one that is not supported
        return family_of(settings).translate(settings)


def read_scheme(folder: Path) -> Scheme | None:
    """How a folder's weights are quantized, if they are."""
    with _reading(folder / CONFIG) as settings:
        return stated_scheme(settings)


def read_settings(folder: Path) -> dict[str, Any]:
    """A folder's config.json as it stands."""
    with _reading(folder / CONFIG) as settings:
        return dict(settings.values)


def read_family(folder: Path) -> Family:
    """The family that a folder's config.json names."""
    with _reading(folder / CONFIG) as settings:
        return family_of(settings)


def stated_dtype(folder: Path) -> str:
    """The dtype that config.json states, or bfloat16."""
    with _reading(folder / CONFIG) as settings:
        return settings.text("dtype", settings.text("torch_dtype", "bfloat16"))


def eos_token_ids(folder: str | os.PathLike[str]) -> tuple[int, ...]:
    """Every token that config.json or generation_config.json says ends an answer."""
    ids: list[int] = []
    for path in (Path(folder, CONFIG), Path(folder, GENERATION_CONFIG)):
        if path.exists():
            with _reading(path) as settings:
                ids += settings.indices("eos_token_id")
    return tuple(dict.fromkeys(ids))


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """What generation_config.json says about sampling, under `SamplingParams`' names."""
    with _reading(folder / GENERATION_CONFIG) as settings:
        given = {**settings.values, "max_tokens": settings.values.get("max_new_tokens")}
    return {name: given[name] for name in _SAMPLING if given.get(name) is not None}


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights. They need not be there yet."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    with _reading(folder / INDEX) as settings:
        shards = settings.section("weight_map")
        names = sorted({shards.text(tensor) for tensor in shards.values})
        if not names:
            raise ValueError("weight_map is missing or empty; it must name each tensor's file")
        for name in names:
            if not name or PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise ValueError(f"weight_map names {name!r}, which is not a file in the folder")
        return names


@contextmanager
def _reading(path: Path) -> Iterator[Settings]:
    """Parse a JSON file, and put its path before any complaint about its contents."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    try:
        values = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(values).__name__}")
    try:
        yield Settings(values)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
