"""A request's answers as the event loop sees them, a little behind the engine."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from mojax.engine.request import Request
from mojax.outputs import FinishReason
from mojax.text.prompts import Prompt

_POINTER_BYTES, _TOKEN_BYTES, _LOGPROB_BYTES = 8, 48, 256  # roughly, as Python's objects


@dataclass(eq=False, slots=True)
class Choice:
    """One answer. The engine only appends to it, so any thread may read `count` tokens of it."""

    index: int
    prompt: Prompt
    request: Request
    count: int = 0
    taken: int = 0
    finish_reason: FinishReason | None = None
    latest: float = 0.0  # when its last token came


class Span(NamedTuple):
    """Tokens `start:stop` of a choice, with the reason if they are its last."""

    choice: Choice
    start: int
    stop: int
    finish_reason: FinishReason | None


class Job:
    """The `n` choices of each prompt. `changed` is set whenever there is something to send."""

    def __init__(
        self, prompts: list[Prompt], groups: list[list[Request]], *, streamed: bool, arrival: float
    ) -> None:
        pairs = [(prompt, request) for prompt, group in zip(prompts, groups) for request in group]
        self.choices = [Choice(index, *pair) for index, pair in enumerate(pairs)]
        self.streamed = streamed
        self.arrival = arrival
        self.unfinished = len(self.choices)
        self.error: Any = None  # an exception, of the kind that the `Listener` chose
        self.changed = asyncio.Event()
        self._n = len(groups[0])

    @property
    def nbytes(self) -> int:
        """About how much memory the prompts and the answers take."""
        total = 0
        for choice in self.choices:
            answer, prompt = choice.request.answer, choice.request.prompt_length
            total += prompt * (_TOKEN_BYTES if self.first_of(choice) is choice else _POINTER_BYTES)
            total += choice.count * 2 * _TOKEN_BYTES  # the id and the text
            if (top := answer.params.logprobs) is not None:
                total += (1 + top) * (choice.count + len(answer.prompt_logprobs)) * _LOGPROB_BYTES
        return total

    def first_of(self, choice: Choice) -> Choice:
        """The first choice of the same prompt, which is the one that scores the prompt."""
        return self.choices[choice.index - choice.index % self._n]

    def take(self) -> list[Span]:
        """All that has come since the last call. A slow reader so gets fewer, longer spans."""
        spans = []
        for choice in self.choices:
            if choice.count > choice.taken and (choice.taken or self.first_of(choice).count):
                spans.append(Span(choice, choice.taken, choice.count, choice.finish_reason))
                choice.taken = choice.count
        return spans
