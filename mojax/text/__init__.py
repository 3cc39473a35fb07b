"""Text in and out: the tokenizer, chat templates, stop strings, thoughts and calls of tools."""

from mojax.text.stream import TextStream
from mojax.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
