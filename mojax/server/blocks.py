"""What OpenAI's responses and Anthropic's messages share: a turn is a row of typed blocks."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from mojax.async_llm.jobs import Job, Span
from mojax.outputs import ToolCall
from mojax.server.errors import ApiError
from mojax.server.fields import Json
from mojax.server.replies import ENCODER, PartsReader, Reply, arguments_text, encode_gently
from mojax.text import Tokenizer

Kind = Literal["thought", "words", "call"]

_QUIET_SECONDS = 5  # A call goes out whole, and a proxy may hang up on a stream that is silent.


class Transcript:
    """Gathers a request's blocks into messages."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add(self, role: str, key: str, item: Any) -> None:
        """Add to a list in the last message, or in a new one if that is another speaker's."""
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        self.messages[-1].setdefault(key, []).append(item)

    def add_text(self, role: str, text: str) -> None:
        self.add(role, "content", {"type": "text", "text": text})

    def add_result(self, call_id: str, content: Any) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def finish(self) -> list[Json]:
        """The messages as `read_turn` takes them."""
        return [
            each | {"reasoning": "\n".join(each["reasoning"])} if "reasoning" in each else each
            for each in self.messages
        ]


def function_tool(name: str, **fields: Any) -> Json:
    """A tool as chat completions and templates have it."""
    given = {key: value for key, value in fields.items() if value is not None}
    return {"type": "function", "function": {"name": name, **given}}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


@dataclass
class Block:
    """A thought, some words, or a call, whose text is its arguments."""

    kind: Kind
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """A reply of one answer. A subclass gives the whole object, and the events of each stage."""

    def __init__(self, body: Any, job: Job, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, job, model, tokenizer)
        [self._choice] = job.choices
        self._model = model
        self._reader = PartsReader(body.turn, self._choice)
        self._blocks: list[Block] = []
        self._open: Block | None = None
        self._written = time.monotonic()

    def write(self, spans: list[Span], *, large: bool = False) -> str:
        events = [event for span in spans for event in self._events(span)]
        if not self.job.streamed:
            return (encode_gently if large else ENCODER.encode)(self._whole())
        if not events and time.monotonic() - self._written < _QUIET_SECONDS:
            return ""
        self._written = time.monotonic()
        return "".join(map(self._encode, events)) or ":\n\n"

    def ending(self, error: ApiError | None) -> str:
        return "".join(map(self._encode, self._failed(error) if error else self._ended()))

    def _encode(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {ENCODER.encode(event)}\n\n"

    def _events(self, span: Span) -> Iterator[Json]:
        if not span.start:
            yield from self._begun()
        reasoning, content, calls = self._reader.read(span)
        if reasoning:
            yield from self._add("thought", reasoning)
        if content:
            yield from self._add("words", content)
        for call in calls:
            yield from self._add("call", arguments_text(call), call)
            yield from self._close()
        if span.finish_reason:
            yield from self._close(is_cut=span.finish_reason != "stop")

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        if self._open is None or self._open.kind != kind:
            yield from self._close()
            self._open = Block(kind, len(self._blocks), call)
            self._blocks.append(self._open)
            yield from self._opened(self._open)
        self._open.pieces.append(text)
        yield self._grown(self._open, text)

    def _close(self, *, is_cut: bool = False) -> Iterator[Json]:
        if block := self._open:
            self._open = None
            yield from self._closed(block, is_cut)

    def _whole(self) -> Json:
        raise NotImplementedError

    def _begun(self) -> list[Json]:
        raise NotImplementedError

    def _opened(self, block: Block) -> list[Json]:
        raise NotImplementedError

    def _grown(self, block: Block, text: str) -> Json:
        raise NotImplementedError

    def _closed(self, block: Block, is_cut: bool) -> list[Json]:
        raise NotImplementedError

    def _ended(self) -> list[Json]:
        raise NotImplementedError

    def _failed(self, error: ApiError) -> list[Json]:
        raise NotImplementedError
