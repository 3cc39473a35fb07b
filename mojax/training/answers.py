"""Turns a conversation into documents in which the assistant's answers are learned."""

import bisect
import contextlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from mojax.text import Tokenizer
from mojax.text.messages import Message
from mojax.text.templating import Chat
from mojax.training.packing import Document

RECENT = 3  # answers that stay in the window; it is cut back when it has twice as many
_OTHER_ANSWER = {"role": "assistant", "content": "\ufffd"}  # shows where a real one begins


class _Answer(NamedTuple):
    """The chat up to an answer: `shared` tokens of the whole chat, and then `tokens`."""

    shared: int
    tokens: np.ndarray
    start: int  # of the answer, in `tokens`
    is_ended: bool  # by a token that a model can stop at


class Answers:
    """Each answer is learned after exactly the tokens that would prompt it in a chat.

    The tokens that end an answer are added to `ends`. Where the template has none, a document ends
    in EOS, or the model would never learn to stop.
    """

    def __init__(
        self, chat: Chat, tokenizer: Tokenizer, eos_id: int | None, ends: set[int]
    ) -> None:
        self._chat, self._tokenizer, self._eos_id, self._ends = chat, tokenizer, eos_id, ends
        self._whole = chat.control.encode(chat.escaped)

    def documents(self, learned: Collection[int]) -> Iterator[Document]:
        """One document, unless the template rewrites earlier turns. Each rewrite starts another."""
        try:
            answers = self._answers(learned, _Window(self._chat, self._whole))
        except ValueError:  # The template may refuse only the turns that a window picks.
            answers = None
        answers = answers or self._answers(learned, _Window(self._chat, self._whole, slides=False))
        assert answers
        spans: list[slice] = []
        for answer, following in zip(answers, [*answers[1:], None]):
            shared, tokens, start, is_ended = answer
            is_last = following is None or not self._continues(answer, following)
            if is_last and not is_ended and self._eos_id is not None:
                self._ends.add(self._eos_id)
                if self._eos_id not in tokens[start:]:
                    tokens = np.append(tokens, self._eos_id)
            spans.append(slice(shared + start, shared + len(tokens)))
            if is_last:
                mask = np.zeros(shared + len(tokens), bool)
                while spans:
                    mask[spans.pop()] = True
                yield Document(np.append(self._whole[:shared], tokens), mask)

    def _continues(self, earlier: _Answer, later: _Answer) -> bool:
        """Whether the later answer's prompt begins with all of the earlier one."""
        first = min(earlier.shared, later.shared)
        before = np.append(self._whole[first : earlier.shared], earlier.tokens)
        prompt = np.append(self._whole[first : later.shared], later.tokens[: later.start])
        return _starts_with(prompt, before)

    def _answers(self, learned: Collection[int], window: "_Window") -> list[_Answer] | None:
        """None if the window turns out to misrepresent the chat."""
        answers = []
        for index in sorted(learned):
            answer = self._answer(index, window)
            if answer is None:
                window.reset()
                answer = self._answer(index, window)
            assert answer is not None
            answers.append(answer)
        return answers if window.ends_as_whole() else None

    def _answer(self, index: int, window: "_Window") -> _Answer | None:
        chat = self._chat
        *before, message = turns = window.turns(index + 1)
        if index in chat.thinned:
            chat.check_last(turns, index)
        tokens = as_last = self._whole if len(turns) == len(chat.messages) else chat.encode(turns)
        prompt = chat.encode(before, add_generation_prompt=True)
        start = common_length(prompt, tokens)
        if start < len(prompt):
            # Mistral's templates write the system message only into a question that is last.
            opening = common_length(chat.encode([*before, _OTHER_ANSWER]), tokens)
            if end := _end_of(prompt[start:], tokens[start:opening]):
                tokens, start = np.append(prompt, tokens[start + end :]), len(prompt)
        if not _starts_with(tokens[:start], window.opening):
            return None
        if not (is_ended := not self._ends.isdisjoint(tokens[start:].tolist())):
            if not (ending := self._end_of_turn(before, message, tokens[start:])):
                ending = self._next_opening(before, message)
                tokens = np.append(tokens, np.array(ending, np.int32))
            self._ends.update(ending[-1:])
            is_ended = bool(ending)
        skipped = len(window.opening)
        answer = _Answer(window.shared, tokens[skipped:].copy(), start - skipped, is_ended)
        window.slide(index + 1, as_last)
        return answer

    def _end_of_turn(self, before: list[Message], message: Message, own: np.ndarray) -> list[int]:
        """The control token that the template ends this answer with, if it has one."""
        special, ids = self._tokenizer.special_ids, self._without_spaces(self._after(before))
        ending = [i for i in ids if i in special][:1] or ids[-1:]
        ending = [i for i in ending if i in self._chat.control.ids and i in own]
        if not ending and "tool_calls" in message:  # gpt-oss ends a call in a token of its own
            return [i for i in self._without_spaces(own)[-1:] if i in special]
        return ending

    def _next_opening(self, before: list[Message], message: Message) -> list[int]:
        """The tokens up to the control token that opens the next turn, which is where GLM stops."""
        follower = {"role": "tool" if "tool_calls" in message else "user", "content": "?"}
        with contextlib.suppress(ValueError):
            ids = self._after(before, follower)
            ids = ids[common_length(self._after(before), ids) :]
            for first in self._chat.control.ids.intersection(self._without_spaces(ids)[:1]):
                return ids[: ids.tolist().index(first) + 1].tolist()
        return []

    def _after(self, before: list[Message], *later: Message) -> np.ndarray:
        """What the template writes after an answer's words."""
        text = self._chat.render([*before, _OTHER_ANSWER, *later])
        return self._chat.control.encode(text.rpartition(_OTHER_ANSWER["content"])[2])

    def _without_spaces(self, ids: np.ndarray) -> list[int]:
        return [i for i in ids.tolist() if self._tokenizer.token_bytes(i).strip()]


class _Window:
    """A chat's first turns and its latest, which stand in for all so far to keep the cost linear.

    The chat's tokens up to some turn are `shared` tokens of the `whole`, and then those of the
    window that follow its `opening`. It slides only where that is seen to hold, which it does not
    under a template that numbers the turns.
    """

    def __init__(self, chat: Chat, whole: np.ndarray, slides: bool = True) -> None:
        self._chat, self._whole, self._slides = chat, whole, slides
        roles = [message["role"] for message in chat.messages]
        self._answers = [i for i, role in enumerate(roles) if role == "assistant" and i]
        self._head = chat.messages[: self._answers[0]]
        self.reset()

    def reset(self) -> None:
        self._first = 0  # of the answers, the first that is in the window
        self._next_try = 2 * RECENT
        self.shared, self.opening = 0, self._whole[:0]

    def turns(self, end: int, first: int | None = None) -> list[Message]:
        start = self._answers[self._first if first is None else first]
        return [*self._head, *self._chat.messages[start:end]]

    def slide(self, end: int, tokens: np.ndarray) -> None:
        """Drop the older turns, if that changes nothing. `tokens` are those of `turns(end)`."""
        count = bisect.bisect_left(self._answers, end)
        if not self._slides or count < self._next_try or not _starts_with(tokens, self.opening):
            return
        self._next_try, first = count + RECENT, count - RECENT
        old, new = tokens[len(self.opening) :], self._chat.encode(self.turns(end, first))
        kept = common_length(old[::-1], new[::-1])
        dropped, opening = old[: len(old) - kept], new[: len(new) - kept]
        # Only the first of the kept answers may read otherwise for what was dropped.
        is_alike = len(opening) <= len(
            self._chat.encode(self.turns(self._answers[first] + 1, first))
        )
        if is_alike and _starts_with(self._whole[self.shared :], dropped):
            self._first, self.opening = first, opening
            self.shared += len(dropped)

    def ends_as_whole(self) -> bool:
        if not self._first:
            return True
        tokens = self._chat.encode(self.turns(len(self._chat.messages)))
        return np.array_equal(tokens[len(self.opening) :], self._whole[self.shared :])


def _starts_with(tokens: np.ndarray, start: np.ndarray) -> bool:
    return np.array_equal(tokens[: len(start)], start)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())


def _end_of(prompt: np.ndarray, tokens: np.ndarray) -> int:
    """Where in `tokens` the longest copy of the prompt's ending stops, or 0 if they have none."""
    ends: list[int] = (np.flatnonzero(tokens == prompt[-1]) + 1).tolist()
    return max(ends, key=lambda end: common_length(prompt[::-1], tokens[:end][::-1]), default=0)
