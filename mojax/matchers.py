"""Makes llguidance's matchers. Run as a script, this is the process that tries each one first.

llguidance cannot be interrupted, and grammars of many shapes take it minutes and gigabytes. Its
reader of GBNF is Python, and would hold the GIL too. A process can be ended when its time is up.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

SECONDS = 2.0  # of CPU time, so that a busy machine refuses no more than an idle one
_PATIENCE = 0.25  # seconds

# The compiler recurses along references, by up to 1 KB a character, and an overflow would end the
# process. Only the part of a stack that is used takes memory.
_STACK_BYTES, _STACK_A_CHARACTER = 2**23, 2**11
_STACK_SETTING = threading.Lock()
# Where a grammar leaves no choice of text, the model still chooses its tokens. Otherwise a ban on
# the usual token would leave none, and each mask could call the tokenizer, which needs the GIL.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class ByteVocabulary:
    """What llguidance asks of a tokenizer, with the very bytes that tokens add to an answer.

    Its end-of-sequence token is one past the model's, since each request has its own stop tokens.
    """

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: Collection[int]) -> None:
        self.key, self.arguments = uuid.uuid4(), (tokens, special)
        self.tokens, self.eos_token_id = [*tokens, b"<end of grammar>"], len(tokens)
        self.special_token_ids = [*special, len(tokens)]
        self._single = {
            data[0]: token
            for token, data in enumerate(tokens)
            if len(data) == 1 and token not in special
        }

    def __call__(self, text: bytes) -> list[int]:
        """A token for each byte. A byte that has none gets the last, which no text matches."""
        return [self._single.get(byte, self.eos_token_id) for byte in text]


class MatcherMaker:
    """Makes the matchers of one vocabulary."""

    def __init__(self, vocabulary: ByteVocabulary) -> None:
        import llguidance

        self._vocabulary = vocabulary
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary))

    def compile(self, lark: str) -> LLMatcher:
        """A matcher at its start, or soon a ValueError."""
        _try(lark, self._vocabulary)
        return self.compile_here(lark)

    def compile_here(self, lark: str) -> LLMatcher:
        """The same with no limit on its time, on a thread whose stack suits the grammar."""
        size = _STACK_BYTES + (len(lark) * _STACK_A_CHARACTER & -(2**20))
        with ThreadPoolExecutor(1, "mojax-grammar") as thread:
            with _STACK_SETTING:
                usual = threading.stack_size(size)
                try:
                    matcher = thread.submit(self._new_matcher, lark)
                finally:
                    threading.stack_size(usual)
            return matcher.result()

    def _new_matcher(self, lark: str) -> LLMatcher:
        """The first mask shows more faults, and speeds up the matcher's copies."""
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, lark + _OPTIONS, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = re.split(r"\n +\d+ \| ", matcher.get_error())[0]  # then it lists our Lark
            raise ValueError(f"the schema or grammar cannot be compiled: {cause[:400]}")
        return matcher


def as_lark(grammar: str) -> str:
    """A grammar in Lark or in GBNF, as Lark."""
    return grammar if grammar.startswith("start:") else _try(grammar, None)


class _Trier(subprocess.Popen):
    """The other process. It ends with its input, and a terminal's Ctrl-C does not reach it."""

    known: uuid.UUID | None = None  # the vocabulary that it has

    def __init__(self) -> None:
        path, pipe = os.pathsep.join(filter(None, map(str, sys.path))), subprocess.PIPE
        command, variables = [sys.executable, "-P", __file__], os.environ | {"PYTHONPATH": path}
        super().__init__(command, stdin=pipe, stdout=pipe, env=variables, start_new_session=True)

    def ask(self, grammar: str, vocabulary: ByteVocabulary | None) -> str | ValueError:
        assert self.stdin and self.stdout
        news = None
        if vocabulary and vocabulary.key != self.known:
            self.known, news = vocabulary.key, vocabulary.arguments
        pickle.dump((grammar, bool(vocabulary), news, SECONDS), self.stdin)
        self.stdin.flush()
        return pickle.load(self.stdout)

    def end(self) -> None:
        self.kill()
        self.communicate()


class _Spare:
    """The one process that is kept, since to start one takes longer than most grammars do."""

    def __init__(self) -> None:
        self._place: queue.Queue[_Trier | None] = queue.Queue(1)
        self._place.put(None)

    def take(self) -> _Trier:
        """That process, or a new one if a slow grammar has it."""
        with contextlib.suppress(queue.Empty):
            if (trier := self._place.get(timeout=_PATIENCE)) and trier.poll() is None:
                return trier
            if trier:
                trier.end()
        return _Trier()

    def give(self, trier: _Trier) -> None:
        try:
            self._place.put_nowait(trier)
        except queue.Full:
            trier.end()

    def end(self) -> None:
        with contextlib.suppress(queue.Empty):
            if trier := self._place.get_nowait():
                trier.end()


_spare = _Spare()
atexit.register(_spare.end)
os.register_at_fork(after_in_child=_spare.__init__)  # type: ignore[misc]


def _try(grammar: str, vocabulary: ByteVocabulary | None) -> str:
    """Compile a grammar, or without a vocabulary convert it. Any thread may call this."""
    trier = _spare.take()
    try:
        reply = trier.ask(grammar, vocabulary)
    except BaseException:
        trier.end()
        if trier.returncode != -signal.SIGPROF:
            raise
        reason = f"the schema or grammar is too complex to compile in {SECONDS:g} s"
        raise ValueError(reason) from None
    _spare.give(trier)
    if isinstance(reply, ValueError):
        raise reply
    return reply


def _convert(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar)
    except Exception as error:  # it raises no narrower kind
        raise ValueError(
            "structured_outputs: grammar is neither Lark, with a rule `start:`, "
            f"nor GBNF: {str(error)[:300]}"
        ) from None


def _serve() -> None:
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    while source.peek():  # type: ignore[union-attr]
        grammar, compiles, news, seconds = pickle.load(source)
        if news:
            compiler = MatcherMaker(ByteVocabulary(*news))
        signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
        reply: str | ValueError = ""
        try:
            if compiles:
                compiler.compile_here(grammar)
            else:
                reply = _convert(grammar)
        except ValueError as error:
            reply = ValueError(str(error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        pickle.dump(reply, sink)
        sink.flush()


if __name__ == "__main__":
    _serve()
