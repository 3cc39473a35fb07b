"""Text in and out: the tokenizer, chat templates, and streaming with stop strings."""

from mojax.text.stream import TextStream
from mojax.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
