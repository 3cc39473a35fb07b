"""Splits a reply into its thought, its words and its calls, whole or as it grows.

transformers' parser finds the regions. Each tag that is a token reaches it as a lone surrogate,
which no decoded text holds. So a tag that the model only spells stays text, and a special token
counts although the answer's text leaves it out.
"""

import codecs
import functools
import re
import secrets
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from mojax.outputs import FinishReason, ToolCall
from mojax.text.calls import read_calls
from mojax.text.markup import TAG, Markup, Place
from mojax.text.tokenizer import Tokenizer
from mojax.text.tools import Offer

_START = "\ud800"  # goes before a reply
_SLICE = 1024  # characters; transformers searches all that it has once for each tag
_THOUGHT, _WORDS, _HEADER, _CALL = "thought", "words", "header", "call "
_BARE_CALL = r'(?=\{\s{0,8}"(?:name|type)")'


class ReplyParts(NamedTuple):
    """A reply, or what is new of it."""

    reasoning: str | None
    content: str
    tool_calls: list[ToolCall]


class _Regions:
    """A markup as a response template of transformers'."""

    def __init__(self, markup: Markup, with_calls: bool) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._marks = {tag: chr(ord(_START) + n) for n, tag in enumerate(markup.tokens, 1)}
        self.marks = {markup.tokens[tag]: mark for tag, mark in self._marks.items()}
        self.spellings = {ord(mark): tag for tag, mark in self._marks.items()}
        self._firsts = {_START, *self._marks.values()}
        thought, calls = markup.thought, markup.calls if with_calls else None
        fields: dict[str, Any] = {}
        start, dropped = rf"{_START}\s{{0,8}}", [_START]
        if thought and thought.header:
            start = f"(?:{_START}|{re.escape(self._tag(thought.next_message))})"
            first, last = map(self.marked, thought.header)
            other = re.escape(self.marked(TAG.findall(thought.next_message)[0]))
            opening = f"{start}{re.escape(first)}|{other}"
            fields[_HEADER] = {"open_pattern": opening, "close": self._tag(last)}
            dropped.append(self._tag(thought.close))
        if thought:
            opening = start + re.escape(self.marked(thought.open))
            if thought.header:  # which may say more after the channel's name
                name = opening.removesuffix(end := re.escape(last))
                opening = f"{name}{'(?! to=)' * bool(calls)}(?:(?!{end}).){{0,80}}{end}"
            elif thought.may_recur and self.marked(thought.open) != thought.open:
                opening = opening.replace(start, f"(?:{start})?")
            fields[_THOUGHT] = {"open_pattern": opening, "close": self._tag(thought.close)}
        for way in calls.ways if calls else ():
            assert calls
            field: dict[str, Any] = {"close": self._tag(calls.close)} if calls.close else {}
            if markup.starts_message(way):
                field["open_pattern"] = start + (re.escape(self.marked(way)) or _BARE_CALL)
            else:
                field["open"] = self._tag(way)
            fields[_CALL + way] = field
            dropped += [self._tag(text) for text in (calls.before, calls.after) if text]
        fields[_WORDS] = {"close": dropped}
        self.template = load_response_template({"start_anchor": _START, "fields": fields})
        self.may_hold_tag = re.compile(f"[{re.escape(''.join(self._firsts))}]").search

    def marked(self, text: str) -> str:
        """The text with a mark for each tag that is a token."""
        return TAG.sub(lambda tag: self._marks.get(tag[0], tag[0]), text)

    def _tag(self, text: str) -> str:
        self._firsts.add((text := self.marked(text))[0])
        return text


_regions = functools.lru_cache(maxsize=8)(_Regions)


class _Text:
    """A field's text. Whitespace at its end waits, since it may only lead up to a tag."""

    def __init__(self, leading: str | None, *, waits: bool = True) -> None:
        self.leading = leading  # what to strip from its start
        self.pieces: list[str] = []
        self.spaces: list[str] = []
        self._waits = waits
        self._taken = 0

    def add(self, text: str) -> None:
        text = text if self.pieces else text.lstrip(self.leading)
        if words := text.rstrip() if self._waits else text:
            self.pieces.append("".join(self.spaces) + words)
            self.spaces.clear()
        if len(words) < len(text):
            self.spaces.append(text[len(words) :])

    def part(self) -> None:
        """Keep what comes next apart from what has come."""
        if self.pieces and not self.spaces:
            self.spaces.append("\n")

    def take(self) -> str:
        new, self._taken = self.pieces[self._taken :], len(self.pieces)
        return "".join(new)


class ReplyParser:
    """One answer's parser. How the answer is cut into pieces changes nothing.

    A call comes out whole, once it has ended. One that is cut off is dropped, and a malformed one
    stays text.
    """

    def __init__(
        self, tokenizer: Tokenizer, markup: Markup, place: Place, offer: Offer, skip_special: bool
    ) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._form, self._offer = markup.calls, offer
        self._thought = _Text(None)
        self._words = _Text("\n" * (place == "after"), waits=bool(offer.tools))
        self._calls: list[ToolCall] = []
        self._call_text: list[str] = []
        self._field = _WORDS
        self._parser: Any = None
        if not (markup.thought or offer.tools):
            return
        from transformers.utils.chat_parsing import ResponseParser

        self._regions = regions = _regions(markup, bool(offer.tools))
        self._visible = {ord(_START): ""} | {
            ord(mark): tokenizer.token_bytes(token, skip_special).decode()
            for token, mark in regions.marks.items()
        }
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._due: deque[tuple[int, int, str]] = deque()  # marks, and where in the text they stand
        self._decoded = self._placed = 0
        self._unplaced = ""
        self._parser = ResponseParser(regions.template, prefix="")
        if place == "thought" and markup.thought:
            self._split(_START + regions.marked(markup.thought.open))
            self._field = _THOUGHT
        elif place != "answer":
            self._split(_START)

    def feed(
        self, token_ids: Sequence[int], text: str, finish_reason: FinishReason | None = None
    ) -> ReplyParts:
        """What these tokens add. `text` is what they added to the answer's text."""
        if self._parser is None:
            self._words.add(text)
            return ReplyParts(None, self._words.take(), [])
        done = len(self._calls)
        marked = self._mark(token_ids, text, is_last=finish_reason is not None)
        for start in range(0, len(marked), _SLICE):
            self._split(marked[start : start + _SLICE])
        if finish_reason == "stop":
            self._follow(self._parser.finalize()[1], is_closed=False)
            if not self._calls:
                self._words.pieces += self._words.spaces
        return ReplyParts(self._thought.take() or None, self._words.take(), self._calls[done:])

    def total(self) -> ReplyParts:
        """All that `feed` has returned."""
        thought, words = "".join(self._thought.pieces), "".join(self._words.pieces)
        return ReplyParts(thought or None, words, list(self._calls))

    def _mark(self, token_ids: Sequence[int], text: str, *, is_last: bool) -> str:
        """The text with marks. It lags behind the tokens while a stop string may be beginning."""
        marks, due = self._regions.marks, self._due
        for token in token_ids:
            data = self._tokenizer.token_bytes(token, self._skip_special)
            self._decoded += len(self._utf8.decode(data))
            if token in marks:
                due.append((self._decoded - len(data.decode()), self._decoded, marks[token]))
        text, base, at, pieces = self._unplaced + text, self._placed, 0, list[str]()
        while due and due[0][1] <= base + len(text):
            start, stop, mark = due.popleft()
            pieces += text[at : start - base], mark
            at = stop - base
        end = min(due[0][0] - base, len(text)) if due and not is_last else len(text)
        self._unplaced, self._placed = text[end:], base + end
        return "".join(pieces) + text[at:end]

    def _split(self, text: str) -> None:
        parser = self._parser
        if not parser._buffer and not self._regions.may_hold_tag(text):
            self._add(text)
            return
        events = parser.feed(text)
        # transformers would keep the whole reply, and copy it for each token.
        parser._buffer, parser._pos, parser._body = parser._buffer[parser._pos :], 0, ""
        self._follow(events, is_closed=True)

    def _follow(self, events: list[dict[str, Any]], *, is_closed: bool) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_chunk":
                is_call = self._field.startswith(_CALL)
                self._add(event["text"] if is_call else event["text"].translate(self._visible))
            elif kind == "region_open":
                self._field = field
                if field in (_THOUGHT, _HEADER):
                    (self._thought if field == _THOUGHT else self._words).part()
            else:
                self._field = _WORDS
                if field == _THOUGHT:
                    self._words.leading = "\n"
                elif field.startswith(_CALL):
                    self._end_call(field.removeprefix(_CALL), is_closed)

    def _add(self, text: str) -> None:
        if self._field == _WORDS:
            self._words.add(text)
        elif self._field == _THOUGHT:
            self._thought.add(text)
        elif self._field != _HEADER:
            self._call_text.append(text)

    def _end_call(self, opening: str, is_closed: bool) -> None:
        assert self._form
        text, self._call_text = "".join(self._call_text), []
        spelled = text.translate(self._regions.spellings)
        # A closing tag that is a stop string is in the tokens, though not in the text.
        due = "".join(mark for *_, mark in self._due).translate(self._regions.spellings)
        is_whole = is_closed or (bool(due) and due == self._form.close)
        try:
            tools = self._offer.tools
            calls, words = read_calls(self._form, opening, spelled, tools, is_closed=is_whole)
        except ValueError:
            first, last = map(self._regions.marked, (opening, self._form.close * is_closed))
            calls, words = [], (first + text + last).translate(self._visible)
        if not self._offer.is_parallel:
            calls = calls[: 1 - len(self._calls)]
        self._calls += [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in calls]
        self._words.add(words)
