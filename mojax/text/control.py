"""Keeps the control tokens that a user spells as text, on their way through a chat template.

A spelled token's first character is swapped for a mark, and the encoder's normalizer swaps it back
once the template's own tokens have been split off. transformers' `sanitize_control_tokens` cannot
spare the assistant's turns, and cuts the text around each such token.
"""

import functools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tokenizers
from tokenizers import normalizers

from mojax.text.tokenizer import Tokenizer, encode_with

# Some templates build such a token from a message's role, and so never spell it.
_ROLE_TOKEN = re.compile(r"\W+(system|developer|user|assistant|tool|observation)\W+", re.IGNORECASE)


def new_mark() -> str:
    """Digits that no text holds. They pass unchanged through `trim`, `tojson`, `upper` and repr."""
    return str(10**15 + secrets.randbelow(9 * 10**15))


class ControlTokens:
    """The special tokens, and the other added tokens that a template writes or looks for."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        listed = tokenizer.pretrained.chat_control_tokens or ()

        def is_control(text: str) -> bool:
            is_markup = len(text) > 2 and not re.fullmatch(r"[\w\s▁]+", text)
            return text in listed or (
                is_markup and (text in template or bool(_ROLE_TOKEN.fullmatch(text)))
            )

        texts = {
            token_id: token.content
            for token_id, token in tokenizer.added.items()
            if token.special or is_control(token.content)
        }
        self.ids = set(texts)
        # Any text may give the unknown token, so it is not counted.
        model = tokenizer.pretrained.backend_tokenizer.model
        unknown = getattr(model, "unk_token", tokenizer.pretrained.unk_token or "<unk>")
        counted = {token_id: text for token_id, text in texts.items() if text != unknown}
        self._counted_ids = np.array(list(counted), np.int32)
        self._spelled = re.compile(_any_of(texts.values()))
        self._counted = re.compile(_any_of(counted.values()))
        self._beginnings = {text[:end] for text in texts.values() for end in range(1, len(text))}
        self._longest = max(map(len, texts.values()), default=0)
        self._marks = {text[0]: new_mark() for text in texts.values()}
        self._starts = re.compile(f"(?={self._spelled.pattern}).", re.DOTALL)

    def escape(self, value: Any) -> Any:
        """The value, with no control token in any of its strings or keys."""
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.escape, value))
        if not isinstance(value, str):
            return value
        if self._spelled.search(value):
            value = self._starts.sub(lambda match: self._marks[match[0]], value)
        # What the template writes next, such as another message, could complete a token.
        end = len(value.rstrip())
        for start in range(end - 1, max(end - self._longest, -1), -1):
            if value[start] in self._marks and value[start:end] in self._beginnings:
                return value[:start] + self._marks[value[start]] + value[start + 1 :]
        return value

    def ending(self, text: str) -> str:
        """The control token that a text ends in, or nothing."""
        last = self._spelled.findall(text[-self._longest :])[-1:]
        return last[0] if last and text.endswith(last[0]) else ""

    def unescape(self, text: str) -> str:
        for character, mark in self._marks.items():
            text = text.replace(mark, character)
        return text

    def encode(self, escaped: str) -> np.ndarray:
        """The ids of a chat that was rendered from escaped values."""
        text, written = self.unescape(escaped), len(self._counted.findall(escaped))
        if len(self._spelled.findall(text)) == len(self._spelled.findall(escaped)):
            ids = self._tokenizer.encode_array(text, add_special_tokens=False)
            if np.isin(ids, self._counted_ids).sum() <= written:  # a normalizer may make more
                return ids
        ids = encode_with(self._backend, escaped)
        if np.isin(ids, self._counted_ids).sum() > written:
            raise ValueError("a message spells a special token that this tokenizer has no text for")
        return ids

    @functools.cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        stages = [normalizers.Replace(mark, character) for character, mark in self._marks.items()]
        if (own := self._tokenizer.pretrained.backend_tokenizer.normalizer) is not None:
            stages.append(own)
        added = dict(self._tokenizer.added)
        for token_id in self.ids:
            # A normalized token would be sought after the swap.
            fields: dict[str, Any] = added[token_id].__getstate__() | {"normalized": False}
            added[token_id] = tokenizers.AddedToken(**fields)
        return self._tokenizer.new_backend(normalizers.Sequence(stages), added.values())


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these. As a trie, it is as quick for thousands as for one."""
    rests: dict[str, list[str]] = {}
    for text in texts:
        rests.setdefault(text[:1], []).append(text[1:])
    branches = [re.escape(first) + _any_of(rest) for first, rest in rests.items() if first]
    branches += [""] * ("" in rests)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches or ['(?!)'])})"
