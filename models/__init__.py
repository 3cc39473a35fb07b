"""Flax NNX modules for Mixture-of-Experts decoders."""

from .cache import Full, Recurrent, Window
from .config import Config, Rope
from .context import Packed, Paged
from .decoder import Decoder
from .layer import Layer, SandwichLayer
from .mixers import Attention, DeltaNet, LatentAttention
from .moe import MoE
from .router import Router
from .routing import Routing

__all__ = [
    "Attention",
    "Config",
    "Decoder",
    "DeltaNet",
    "Full",
    "LatentAttention",
    "Layer",
    "MoE",
    "Packed",
    "Paged",
    "Recurrent",
    "Rope",
    "Router",
    "Routing",
    "SandwichLayer",
    "Window",
]
