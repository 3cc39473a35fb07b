"""Compiles grammars for one vocabulary, and fills their masks. llguidance does both."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from mojax.text import Tokenizer
from mojax.text.markup import markup_ids

if TYPE_CHECKING:
    from llguidance import LLMatcher

_KEPT = 32  # compiled grammars
_MAX_RULES = 10_000  # a chain of them can take quadratic time
_RULE = re.compile(r'^[ \t]*[?!]?\w[^\n:"/]*:', re.MULTILINE)
# The compiler recurses along references, by up to 1 KB a character, and an overflow would end the
# process. Only the part of a stack that is used takes memory.
_STACK_BYTES, _STACK_A_CHARACTER = 2**23, 2**11
_STACK_SETTING = threading.Lock()
# Where a grammar leaves no choice of text, the model still chooses its tokens. Otherwise a ban on
# the usual token would leave none, and each mask could call the tokenizer, which needs the GIL.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class _Vocabulary:
    """What llguidance asks of a tokenizer, with the very bytes that tokens add to an answer.

    Its end-of-sequence token is one past the model's, since each request has its own stop tokens.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokens = [*map(tokenizer.token_bytes, range(size)), b"<end of grammar>"]
        self.eos_token_id = size
        special = {token for token in markup_ids(tokenizer) if token < size}
        self.special_token_ids = [*special, size]
        self._single = {
            data[0]: token
            for token, data in enumerate(self.tokens)
            if len(data) == 1 and token not in special
        }

    def __call__(self, text: bytes) -> list[int]:
        """A token for each byte. A byte that has none gets the last, which no text matches."""
        return [self._single.get(byte, self.eos_token_id) for byte in text]


class Grammars:
    """Making one holds the GIL for about half a second. Its methods let other threads run."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        import llguidance

        self._vocabulary = _Vocabulary(tokenizer, vocab_size)
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self._vocabulary))
        self._threads = llguidance.LLExecutor()
        self._skipped = tokenizer.special_ids
        self.compile = functools.lru_cache(_KEPT)(functools.partial(_compile, self._tokenizer))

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


def _compile(tokenizer: object, lark: str) -> LLMatcher:
    """A matcher at its start, made on a thread whose stack suits the grammar."""
    if (rules := len(_RULE.findall(lark))) > _MAX_RULES:
        raise ValueError(f"structured_outputs has {rules:,} rules, and the limit is {_MAX_RULES:,}")
    with ThreadPoolExecutor(1, "mojax-grammar") as thread:
        with _STACK_SETTING:
            usual = threading.stack_size(_STACK_BYTES + (len(lark) * _STACK_A_CHARACTER & -(2**20)))
            try:
                matcher = thread.submit(_new_matcher, tokenizer, lark)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def _new_matcher(tokenizer: object, lark: str) -> LLMatcher:
    """The first mask shows more faults, and speeds up the matcher's copies."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, lark + _OPTIONS, log_level=0, limits=limits)  # type: ignore[arg-type]
    matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(f"structured_outputs cannot be compiled: {matcher.get_error()[:400]}")
    return matcher
