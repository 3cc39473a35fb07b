"""Compiles grammars for one vocabulary, and fills their masks. llguidance does both."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mojax.matchers import ByteVocabulary, MatcherMaker
from mojax.text import Tokenizer
from mojax.text.markup import markup_ids

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT = 32  # compiled grammars


class Grammars:
    """Making one holds the GIL for about half a second. Its methods let other threads run."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        import llguidance

        special = {token for token in markup_ids(tokenizer) if token < vocab_size}
        self._vocabulary = ByteVocabulary([*map(tokenizer.token_bytes, range(vocab_size))], special)
        self._threads = llguidance.LLExecutor()
        self._skipped = tokenizer.special_ids
        self.compile = functools.lru_cache(_KEPT)(MatcherMaker(self._vocabulary).compile)

    def is_special(self, token: int) -> bool:
        """Whether a token is left out of the text."""
        return token in self._skipped

    def fill(self, masks: np.ndarray, matchers: list[tuple[LLMatcher, int]]) -> None:
        """Write each matcher's mask to its row, side by side."""
        from llguidance.numpy import fill_next_token_bitmask_par

        fill_next_token_bitmask_par(self._threads, matchers, masks.view(np.int32))

    def accepts_less(self, matcher: LLMatcher, tokens: Sequence[int], size: int) -> bool:
        """Whether a matcher that took these tokens would accept their text less `size` bytes."""
        count, tail = 0, b""
        while len(tail) < size and count < len(tokens):
            count += 1
            if not self.is_special(tokens[-count]):
                tail = self._vocabulary.tokens[tokens[-count]] + tail
        matcher, kept = matcher.deep_copy(), self._vocabulary(tail[: len(tail) - size])
        return (
            matcher.rollback(count)
            and self._vocabulary.eos_token_id not in kept
            and matcher.try_consume_tokens(kept) == len(kept)
            and matcher.is_accepting()
        )
