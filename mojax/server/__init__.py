"""An OpenAI-compatible server around an `LLM`. It needs the extra `serve`."""

from mojax.server.process import serve
from mojax.server.settings import Settings

__all__ = ["Settings", "serve"]
