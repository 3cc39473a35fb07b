"""Reading Hugging Face checkpoints, from the Hub or from a folder."""

from .hub import resolve
from .loading import load
from .metadata import eos_token_ids, read_config

__all__ = ["eos_token_ids", "load", "read_config", "resolve"]
