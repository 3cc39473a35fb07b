"""Which tokens may come next in an answer: by its grammar, `allowed_token_ids` and `bad_words`.

A mask has a bit for each token, from the lowest bit of its first word on.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mojax.engine.grammars import Grammars
from mojax.params import SamplingParams
from mojax.text import Tokenizer
from mojax.text.prompts import need_tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

logger = logging.getLogger("mojax")


def mask_words(vocab_size: int) -> int:
    """The length of a mask. It has room for one more token, which stands for a grammar's end."""
    return vocab_size // 32 + 1


class Rules(NamedTuple):
    """What is worked out once for all answers with the same parameters."""

    book: Rulebook
    matcher: LLMatcher | None  # at its start
    allowed: np.ndarray | None  # a mask that holds at every position
    phrases: dict[int, list[list[int]]]  # bad words of several tokens, by their last but one


class Rulebook:
    """An engine's `Rules`. Each is kept for as long as its `SamplingParams` lives."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_ids: Collection[int]):
        self.vocab_size, self.eos_ids = vocab_size, eos_ids
        self._tokenizer = tokenizer
        self._rules: dict[int, Rules] = {}
        self._lock = threading.Lock()

    @property
    def grammars(self) -> Grammars:
        """The compiler, which takes about a second to make."""
        with self._lock:
            return self._grammars

    @functools.cached_property
    def _grammars(self) -> Grammars:
        return Grammars(need_tokenizer(self._tokenizer, "structured_outputs"), self.vocab_size)

    def warmup(self) -> None:
        """Make the compiler now, if there is a tokenizer."""
        if self._tokenizer:
            _ = self.grammars

    def rules(self, params: SamplingParams) -> Rules | None:
        """Compile the rules of these parameters, if they have any. Any thread may call it."""
        if not params.has_mask:
            return None
        if (key := id(params)) not in self._rules:
            self._rules[key] = self._compile(params)
            weakref.finalize(params, self._rules.pop, key, None)
        return self._rules[key]

    def _compile(self, params: SamplingParams) -> Rules:
        matcher = allowed = None
        phrases: dict[int, list[list[int]]] = {}
        if params.structured_outputs:
            matcher = self.grammars.compile(params.structured_outputs.lark())
        if params.allowed_token_ids or params.bad_words:
            bits = np.full(32 * mask_words(self.vocab_size), not params.allowed_token_ids)
            bits[list(params.allowed_token_ids or ())] = True
            for tokens in self._spellings(params.bad_words):
                if len(tokens) == 1:
                    bits[tokens] = False
                else:
                    phrases.setdefault(tokens[-2], []).append(tokens)
            allowed = np.packbits(bits, bitorder="little").view(np.uint32)
        return Rules(self, matcher, allowed, phrases)

    def _spellings(self, words: Iterable[str]) -> Iterable[list[int]]:
        """Each word's tokens at the start of a text, and after a space."""
        for word in words:
            tokenizer = need_tokenizer(self._tokenizer, "bad_words")
            for text in {word, word.lstrip() or word, " " + word.lstrip()}:
                tokens = tokenizer.encode(text, add_special_tokens=False)
                if tokens and max(tokens) < self.vocab_size and text.isspace() == word.isspace():
                    yield tokens

    def fill(self, masks: np.ndarray, constraints: Sequence[tuple[Constraint, int]]) -> None:
        """Write the mask of each answer's next token to its row of `masks`."""
        if matchers := [(each.matcher, row) for each, row in constraints if each.matcher]:
            self._grammars.fill(masks, matchers)
        for each, row in constraints:
            each.finish_mask(masks[row])


class Constraint:
    """One answer's place in its rules.

    A grammar alone says where the answer may end, so that one which stops is always valid.
    """

    def __init__(self, rules: Rules, stop_ids: Collection[int], min_tokens: int) -> None:
        self._book, self._rules = rules.book, rules
        self._stop_ids, self._min_tokens = stop_ids, min_tokens
        self._tokens: list[int] = []

    @functools.cached_property
    def matcher(self) -> LLMatcher | None:
        """Copied at first use, so that a request which waits holds none."""
        return self._rules.matcher and self._rules.matcher.deep_copy()

    def restarted(self) -> Constraint:
        """The same rules, before the first token."""
        return Constraint(self._rules, self._stop_ids, self._min_tokens)

    @property
    def is_complete(self) -> bool:
        """Whether the grammar is met, and lets nothing follow."""
        matcher = self.matcher
        return matcher is not None and matcher.is_stopped() and not matcher.is_error()

    def finish_mask(self, mask: np.ndarray) -> None:
        """Add the ways to stop to what a grammar allows, then apply the bans."""
        matcher, (*_, allowed, phrases), tokens = self.matcher, self._rules, self._tokens
        if matcher is None:
            mask[:] = allowed
        elif self.is_complete:  # which some grammars find out only now: any token would end it
            return _allow(mask, self._stop_ids or self._book.eos_ids or [0])
        elif matcher.is_error():
            logger.warning("A grammar has failed: %.200s", matcher.get_error())
        else:
            if self._may_stop():
                _allow(mask, self._stop_ids)
            if allowed is not None:
                mask &= allowed
        for *start, last in phrases.get(tokens[-1], ()) if tokens else ():
            if tokens[-len(start) :] == start:
                mask[last // 32] &= ~np.uint32(1 << last % 32)

    def take(self, token: int) -> bool:
        """Advance by a token, and return whether it is a stop token and so no part of the text."""
        matcher, is_stop = self.matcher, token in self._stop_ids
        if matcher is not None:
            if is_stop and self._may_stop():
                return True
            if matcher.is_accepting() and not matcher.validate_tokens([token]):
                return True
            matcher.consume_token(token)
            # A grammar may name an end-of-sequence token itself.
            is_eos = is_stop and token in self._book.eos_ids
            is_stop = is_eos and self._book.grammars.is_special(token) and matcher.is_accepting()
        self._tokens.append(token)
        return is_stop

    def allows_cut(self, size: int) -> bool:
        """Whether the answer would be valid without its last `size` bytes."""
        matcher = self.matcher
        return matcher is None or self._book.grammars.accepts_less(matcher, self._tokens, size)

    def _may_stop(self) -> bool:
        assert self.matcher
        return len(self._tokens) >= self._min_tokens and self.matcher.is_accepting()


def _allow(mask: np.ndarray, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token // 32] |= np.uint32(1 << token % 32)
