"""Ministral: Mistral with its window only in the layers that `layer_types` names."""

from dataclasses import replace
from typing import Any

from ..config import Config
from . import mistral
from .common import window_fields, window_keys
from .family import Family
from .settings import Settings


def translate(settings: Settings) -> Config:
    windows = window_fields(settings.with_defaults(sliding_window=4096), slides=lambda layer: True)
    return replace(mistral.translate(settings), **windows)


def describe(config: Config) -> dict[str, Any]:
    return mistral.describe(config) | window_keys(config)


FAMILY = Family("MinistralForCausalLM", translate, describe=describe)
