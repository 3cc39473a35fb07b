"""The modules that mix tokens. Each is `(x, context, cache) -> (y, cache)`, and has `keeps`."""

from .attention import Attention
from .delta_rule import DeltaNet
from .latent_attention import LatentAttention

__all__ = ["Attention", "DeltaNet", "LatentAttention"]
