"""OpenAI's `POST /v1/responses`. Nothing is stored, so each request brings its whole history."""

import itertools
import time
from typing import Any, Literal

from pydantic import Field

from mojax.async_llm.jobs import Job
from mojax.server.blocks import Block, BlockReply, Transcript, function_tool, new_id
from mojax.server.errors import ApiError
from mojax.server.fields import Fields, Json, read_typed
from mojax.server.protocol import TurnBody
from mojax.text import Tokenizer
from mojax.text.messages import function_call

_ECHOED = "instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools"
_PREFIXES = {"thought": "rs", "words": "msg", "call": "fc"}
_EVENTS = {"thought": "reasoning_text", "words": "output_text", "call": "function_call_arguments"}


class _Item(Fields):
    IGNORED = Fields.IGNORED | {
        "annotations", "caller", "encrypted_content", "id", "logprobs", "parsed",
        "parsed_arguments", "phase", "status", "type",
    }  # fmt: skip


class _Part(_Item):
    text: str


class _Refusal(_Item):
    text: str = Field(alias="refusal")


class _Said(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Any]


class _Reasoned(_Item):
    content: list[Any] = Field([])
    summary: list[Any] = Field([])


class _Called(_Item):
    call_id: str
    name: str
    arguments: str


class _Returned(_Item):
    IGNORED = _Item.IGNORED | {"name"}

    call_id: str
    output: str | list[Any]


class _Offered(_Item):
    IGNORED = _Item.IGNORED | {"output_schema"}

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Reasoning(Fields):
    IGNORED = Fields.IGNORED | {"context", "generate_summary", "summary"}

    effort: str | None = None


class _TextOptions(Fields):
    IGNORED = Fields.IGNORED | {"verbosity"}

    format: Json | None = None


_ITEMS: dict[str, type[Fields]] = {
    "message": _Said,
    "reasoning": _Reasoned,
    "function_call": _Called,
    "function_call_output": _Returned,
}
_PARTS: dict[str, type[Fields]] = {"refusal": _Refusal} | dict.fromkeys(
    ("input_text", "output_text", "reasoning_text", "summary_text", "text"), _Part
)


class ResponsesBody(TurnBody):
    """A request."""

    IGNORED = TurnBody.IGNORED | {"client_metadata", "max_tool_calls"}

    n: Literal[1] = 1
    input: str | list[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Any] = Field([])
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = Field({})
    text: Json = Field({})
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)

    @property
    def length(self) -> int | None:
        return self.max_output_tokens

    def conversation(self) -> tuple[list[Json], Json]:
        transcript = Transcript()
        if self.instructions:
            transcript.add_text("system", self.instructions)
        if isinstance(self.input, str):
            transcript.add_text("user", self.input)
        else:
            for index, fields in enumerate(self.input):
                _add(transcript, fields, f"input[{index}].")
        tools = [
            read_typed(each, f"tools[{index}].", {"function": _Offered})
            for index, each in enumerate(self.tools)
        ]
        return transcript.finish(), {
            "tools": [function_tool(**dict(tool)) for tool in tools],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": _Reasoning.read(self.reasoning, "reasoning.").effort,
        }

    def _format(self) -> tuple[Any, str]:
        return _TextOptions.read(self.text, "text.").format, "text.format"


def _add(transcript: Transcript, fields: Any, path: str) -> None:
    match read_typed(fields, path, _ITEMS, "message"):
        case _Said(role=role, content=content):
            transcript.add_text(role, _text(content, f"{path}content"))
        case _Reasoned(content=content, summary=summary):
            text = _text(content, f"{path}content") or _text(summary, f"{path}summary")
            transcript.add("assistant", "reasoning", text)
        case _Called() as call:
            made = function_call(call.call_id, call.name, call.arguments)
            transcript.add("assistant", "tool_calls", made)
        case _Returned(call_id=call_id, output=output):
            transcript.add_result(call_id, _text(output, f"{path}output"))


def _text(content: str | list[Any], path: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(read_typed(x, f"{path}[{n}].", _PARTS).text for n, x in enumerate(content))


class ResponsesReply(BlockReply):
    """A `response`, or its events."""

    BODY = ResponsesBody

    def __init__(self, body: Any, job: Job, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(body, job, model, tokenizer)
        self._numbers = itertools.count()
        self._ids: list[str] = []
        self._output: list[Json] = []
        self._head: Json = {name: getattr(body, name) for name in _ECHOED} | {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": self._params.temperature,
            "top_p": self._params.top_p,
            "store": False,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def _encode(self, event: Json) -> str:
        return super()._encode(event | {"sequence_number": next(self._numbers)})

    def _whole(self) -> Json:
        request, count = self._choice.request, self._choice.count
        cached = {"cached_tokens": request.num_cached or 0, "cache_write_tokens": 0}
        usage = {
            "input_tokens": request.prompt_length,
            "input_tokens_details": cached,
            "output_tokens": count,
            "output_tokens_details": {"reasoning_tokens": self._reader.thought_tokens()},
            "total_tokens": request.prompt_length + count,
        }
        whole = self._head | {"status": "completed", "output": self._output, "usage": usage}
        if self._choice.finish_reason != "stop":
            whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return whole

    def _begun(self) -> list[Json]:
        return [_event(name, response=self._head) for name in ("created", "in_progress")]

    def _opened(self, block: Block) -> list[Json]:
        self._ids.append(new_id(_PREFIXES[block.kind]))
        item = self._item(block, "in_progress")
        events = [_event("output_item.added", output_index=block.index, item=item)]
        if not block.call:
            events.append(self._of_block("content_part.added", block, part=_part(block, "")))
        return events

    def _grown(self, block: Block, text: str) -> Json:
        return self._of_text("delta", block, delta=text)

    def _closed(self, block: Block, is_cut: bool) -> list[Json]:
        self._output.append(item := self._item(block, "incomplete" if is_cut else "completed"))
        if block.call:
            events = [self._of_text("done", block, arguments=block.text, name=block.call.name)]
        else:
            [part] = item["content"]
            events = [self._of_text("done", block, text=part["text"])]
            events.append(self._of_block("content_part.done", block, part=part))
        return [*events, _event("output_item.done", output_index=block.index, item=item)]

    def _ended(self) -> list[Json]:
        whole = self._whole()
        return [_event(whole["status"], response=whole)]

    def _failed(self, error: ApiError) -> list[Json]:
        """The protocol has the fields at the top, and the SDK raises only at an `error` key."""
        body = error.body()
        return [body["error"] | body | {"type": "error"}]

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._ids[block.index], "status": status}
        if call := block.call:
            named = {"type": "function_call", "call_id": call.id, "name": call.name}
            return item | named | {"arguments": block.text}
        content = {"content": [_part(block, block.text)] if block.pieces else []}
        if block.kind == "thought":
            return {"type": "reasoning", "summary": [], **item, **content}
        return {"type": "message", "role": "assistant", **item, **content}

    def _of_block(self, name: str, block: Block, /, **fields: Any) -> Json:
        fields |= {} if block.call else {"content_index": 0}
        return _event(name, item_id=self._ids[block.index], output_index=block.index, **fields)

    def _of_text(self, stage: str, block: Block, **fields: Any) -> Json:
        fields |= {"logprobs": []} if block.kind == "words" else {}
        return self._of_block(f"{_EVENTS[block.kind]}.{stage}", block, **fields)


def _event(name: str, /, **fields: Any) -> Json:
    return {"type": f"response.{name}", **fields}


def _part(block: Block, text: str) -> Json:
    part = {"type": _EVENTS[block.kind], "text": text}
    return {**part, "annotations": []} if block.kind == "words" else part
