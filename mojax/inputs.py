"""Prompts as dicts."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    """A text. Only prompts with equal salts share cached pages."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """Token ids, and a text that is only handed back with the output."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]
