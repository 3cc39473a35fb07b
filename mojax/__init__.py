"""Mixture-of-Experts language models in JAX. Importing the package does not import JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mojax.llm import LLM
    from mojax.loading import load
    from mojax.models.checkpoint import save
    from mojax.outputs import CompletionOutput, Logprob, RequestOutput
    from mojax.params import RequestOutputKind, SamplingParams
    from mojax.structured import StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "load",
    "save",
]

_PACKAGES = ("models", "training")
_MODULES = {
    "LLM": "mojax.llm",
    "CompletionOutput": "mojax.outputs",
    "Logprob": "mojax.outputs",
    "RequestOutput": "mojax.outputs",
    "RequestOutputKind": "mojax.params",
    "SamplingParams": "mojax.params",
    "StructuredOutputsParams": "mojax.structured",
    "load": "mojax.loading",
    "save": "mojax.models.checkpoint",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"mojax.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'mojax' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
