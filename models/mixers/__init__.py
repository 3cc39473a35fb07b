"""The modules that mix tokens. Each is `(x, context, cache) -> (y, cache)`, and has `keeps`."""

from .attention import Attention

__all__ = ["Attention"]
