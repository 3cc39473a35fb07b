"""Flax NNX modules for Mixture-of-Experts decoders."""

from .attention import Attention
from .config import Config, Rope
from .decoder import Decoder
from .moe import MoE
from .router import Router
from .routing import Routing

__all__ = ["Attention", "Config", "Decoder", "MoE", "Rope", "Router", "Routing"]
