"""Anthropic's `POST /v1/messages`."""

from typing import Any, Literal

from pydantic import Field

from mojax.server.blocks import Block, BlockReply, Transcript, function_tool, new_id
from mojax.server.errors import ApiError
from mojax.server.fields import Fields, Json, read_typed
from mojax.server.protocol import MAX_STOPS, Stop, TurnBody
from mojax.text.messages import function_call

_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_BUDGETS = {"low": 4096, "medium": 16384}  # a thought's tokens, up to which it has that effort
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "words": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Typed(Fields):
    IGNORED = Fields.IGNORED | {"type", "caller", "citations", "parsed_output", "signature"}


class _TextBlock(_Typed):
    text: str


class _ThoughtBlock(_Typed):
    thinking: str


class _UseBlock(_Typed):
    id: str
    name: str
    input: Json


class _ResultBlock(_Typed):
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


class _CustomTool(_Typed):
    IGNORED = _Typed.IGNORED | {"eager_input_streaming"}

    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class _Speech(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any]


class _ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    IGNORED = Fields.IGNORED | {"display"}

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: int | None = None


class _OutputConfig(Fields):
    effort: str | None = None
    format: Json | None = None


_BLOCKS: dict[str, dict[str, type[Fields]]] = {
    "system": {"text": _TextBlock},
    "user": {"text": _TextBlock, "tool_result": _ResultBlock},
    "assistant": {"text": _TextBlock, "thinking": _ThoughtBlock, "tool_use": _UseBlock},
}


class CountBody(TurnBody):
    """A request, which to be counted needs no `max_tokens`."""

    IGNORED = TurnBody.IGNORED | {"context_management", "inference_geo", "speed"}

    messages: list[Any] = Field(min_length=1)
    system: str | list[Any] = ""
    tools: list[Any] = Field([])
    tool_choice: Json = Field({})
    thinking: Json = Field({})
    output_config: Json = Field({})
    max_tokens: int | None = None

    def conversation(self) -> tuple[list[Json], Json]:
        transcript = Transcript()
        if self.system:
            _add(transcript, "system", self.system, "system")
        for index, fields in enumerate(self.messages):
            speech = _Speech.read(fields, f"messages[{index}].")
            _add(transcript, speech.role, speech.content, f"messages[{index}].content")
        messages = transcript.finish()
        tools = [
            read_typed(each, f"tools[{index}].", {"custom": _CustomTool}, "custom")
            for index, each in enumerate(self.tools)
        ]
        choice, last = _ToolChoice.read(self.tool_choice, "tool_choice."), messages[-1]
        return messages, {
            "tools": [
                function_tool(
                    x.name, description=x.description, parameters=x.input_schema, strict=x.strict
                )
                for x in tools
            ],
            "tool_choice": _CHOICES.get(choice.type, {"name": choice.name}),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "continue_final_message": last["role"] == "assistant" and "tool_calls" not in last,
        }

    def _output_config(self) -> _OutputConfig:
        return _OutputConfig.read(self.output_config, "output_config.")

    def _effort(self) -> str | None:
        thinking = _Thinking.read(self.thinking, "thinking.")
        if thinking.type == "disabled":
            return "none"
        if (effort := self._output_config().effort) or thinking.type is None:
            return effort
        budget = thinking.budget_tokens or _BUDGETS["medium"]
        return next((name for name, most in _BUDGETS.items() if budget <= most), "high")


class MessagesBody(CountBody):
    """A request."""

    n: Literal[1] = 1
    max_tokens: int
    stop: list[Stop] = Field([], alias="stop_sequences", max_length=MAX_STOPS, fail_fast=True)
    metadata: Json = Field({})

    @property
    def length(self) -> int:
        return self.max_tokens

    def salt(self, key: int | None) -> str:
        user = self.metadata.get("user_id")
        return TurnBody.salt(self.model_copy(update={"user": [self.user, user]}), key)

    def _format(self) -> tuple[Any, str]:
        return self._output_config().format, "output_config.format"


def _add(transcript: Transcript, role: str, content: str | list[Any], path: str) -> None:
    if isinstance(content, str) or not content:
        transcript.add_text(role, content if isinstance(content, str) else "")
        return
    for index, fields in enumerate(content):
        match read_typed(fields, f"{path}[{index}].", _BLOCKS[role]):
            case _TextBlock(text=text):
                transcript.add_text(role, text)
            case _ThoughtBlock(thinking=text):
                transcript.add(role, "reasoning", text)
            case _UseBlock() as use:
                transcript.add(role, "tool_calls", function_call(use.id, use.name, use.input))
            case _ResultBlock() as result:
                text = _result_text(result, f"{path}[{index}].content")
                transcript.add_result(result.tool_use_id, "Error: " * result.is_error + text)


def _result_text(result: _ResultBlock, path: str) -> str:
    if isinstance(result.content, str):
        return result.content
    blocks = enumerate(result.content)
    return "\n".join(read_typed(x, f"{path}[{n}].", {"text": _TextBlock}).text for n, x in blocks)


class MessagesReply(BlockReply):
    """A `message`, or its events."""

    BODY = MessagesBody

    def _whole(self) -> Json:
        blocks = [_block(block, is_whole=True) for block in self._blocks]
        return self._message() | self._stop() | {"content": blocks}

    def _begun(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def _opened(self, block: Block) -> list[Json]:
        empty = _block(block, is_whole=False)
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def _grown(self, block: Block, text: str) -> Json:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _closed(self, block: Block, is_cut: bool) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _ended(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def _failed(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _message(self) -> Json:
        head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": self._model}
        stop = dict.fromkeys(("stop_reason", "stop_sequence"))
        return {**head, "content": [], **stop, "usage": self._usage()}

    def _stop(self) -> Json:
        sequence = self._choice.request.answer.stop_reason
        if self._choice.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(sequence, str) and not self._reader.num_calls:
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        reason = "tool_use" if self._reader.num_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the input's tokens do not include the cached ones."""
        request = self._choice.request
        cached = request.num_cached or 0
        return {
            "input_tokens": request.prompt_length - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._choice.count,
        }


def _block(block: Block, *, is_whole: bool) -> Json:
    if call := block.call:
        arguments = call.arguments if is_whole else {}
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    text = block.text if is_whole else ""
    if block.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}
