"""Generation for asyncio programs, and for the server."""

from mojax.async_llm.api import AsyncLLM

__all__ = ["AsyncLLM"]
