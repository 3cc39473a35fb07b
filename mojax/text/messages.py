"""Checks a chat's messages and template variables, and gives them the form that templates read."""

import contextlib
import inspect
import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from mojax.outputs import ToolCall

Message = dict[str, Any]

THOUGHTS = "reasoning_content", "thinking", "reasoning"  # transformers takes the first for all
LISTS = "tools", "documents"
MAX_DEPTH = 64
MAX_VALUES = 2**16  # some 20,000 messages
_MAX_REPEATED = 2**22  # characters of variables, which a template may write once a message

_TEXT_PARTS = None, "text", "input_text", "output_text"
_MEDIA = "images", "audio"
# Arguments of transformers' functions. A template is a program, so a client must not give one.
_RESERVED = {
    "self", "messages", "conversation", "conversations", "chat_template", "tokenize", "padding",
    "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask",
    "tokenizer_kwargs", "sanitize_control_tokens",
}  # fmt: skip


def read_messages(messages: Any) -> list[Message]:
    """Each with no null field, its content as one string and its calls' arguments as objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a non-empty list, got {reprlib.repr(messages)}")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def read_variables(given: Any) -> dict[str, Any]:
    """`chat_template_kwargs`, with `tools` and `documents` as lists of objects."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"chat_template_kwargs must be a dict, not {reprlib.repr(given)}")
    variables = dict(given or {})
    for name in variables:
        if name in _RESERVED or not isinstance(name, str):
            raise ValueError(f"chat_template_kwargs may not hold {name!r}")
    for name in LISTS:
        # Llama 3 would announce the tools of an empty list.
        if (items := from_json(variables.pop(name, None))) in (None, "", [], ()):
            continue
        if isinstance(items, list | tuple):
            variables[name] = items = [
                x if type(x) is dict else _schema(from_json(x)) for x in items
            ]
        if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
            raise ValueError(f"{name} must be a list of objects, got {reprlib.repr(items)}")
    return variables


def function_call(call_id: str, name: str, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    """A call as OpenAI's chats and most templates have it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_json_arguments(message: Message) -> Message:
    """The message with its calls' arguments as JSON text."""

    def as_text(call: Mapping[str, Any]) -> dict[str, Any]:
        if inner := call.get("function"):
            return {**call, "function": as_text(inner)}
        if isinstance(arguments := call["arguments"], Mapping):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "arguments": arguments}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(as_text, calls))} if calls else message


def from_json(value: Any) -> Any:
    """What a JSON text stands for. OpenAI's API and Arrow hold objects of no fixed shape so."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def check_size(messages: Any, variables: Mapping[str, Any], *, only_depth: bool = False) -> None:
    """Refuse what a template would take far more time or memory for than its size suggests."""
    room, repeated = math.inf if only_depth else MAX_VALUES, 0
    for name, root in ("messages", messages), *variables.items():
        place = name if root is messages else f"chat_template_kwargs[{reprlib.repr(name)}]"
        is_variable = root is not messages and name not in LISTS
        stack = [(root, 0)]
        while stack:
            value, depth = stack.pop()
            if is_variable:
                repeated += len(value) if isinstance(value, str) else 8 * (1 + depth)
            if isinstance(value, Mapping):
                repeated += is_variable * sum(len(str(key)) for key in value)
                value = value.values()
            elif not isinstance(value, list | tuple):
                continue
            if depth >= MAX_DEPTH:
                raise ValueError(f"{place} is nested more than {MAX_DEPTH} deep")
            # A deep value counts for more, as `tojson(indent=...)` writes it that far in.
            if (room := room - len(value) * (1 + depth**2 / 100)) < 0:
                raise ValueError(f"{place} has too many values for a chat")
            stack += [(item, depth + 1) for item in value]
    if not only_depth and repeated * len(messages) > _MAX_REPEATED:
        raise ValueError(f"chat_template_kwargs is too large for {len(messages):,} messages")


def _message(given: Any, place: str) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"{place} must be a dict with a 'role' string, got {reprlib.repr(given)}")
    message = {key: value for key, value in given.items() if value is not None}
    for key in _MEDIA:
        if message.get(key):
            raise ValueError(f"{place} has {key!r}, but only text is supported")
    for key in "name", "refusal", *THOUGHTS:
        if not isinstance(message.get(key, ""), str):
            raise ValueError(f"{place}.{key} must be a string, got {reprlib.repr(message[key])}")
    thoughts = {message.pop(key) for key in THOUGHTS if key in message} - {""}
    if len(thoughts) > 1:
        raise ValueError(f"{place} has different thoughts under two of {', '.join(THOUGHTS)}")
    if thoughts:
        message[THOUGHTS[0]] = thoughts.pop()

    calls = from_json(message.pop("tool_calls", None)) or []
    if not isinstance(calls, list | tuple):
        raise ValueError(f"{place} needs a list of 'tool_calls', got {reprlib.repr(calls)}")
    if older := message.pop("function_call", None):
        calls = [*calls, {"type": "function", "function": from_json(older)}]
    if calls:
        message["tool_calls"] = [_call(from_json(call), place) for call in calls]

    may_lack = calls or THOUGHTS[0] in message or message.get("refusal")
    content = _text(message.get("content", "" if may_lack else None), place)
    message["content"] = "\n".join(filter(None, (content, message.pop("refusal", ""))))
    return message


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    wanted = f"{place} needs a 'content' string or text parts"
    if not isinstance(content, list | tuple):
        raise ValueError(f"{wanted}, got {reprlib.repr(content)}")
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in _TEXT_PARTS:
            raise ValueError(f"{wanted}, got a part of type {reprlib.repr(kind)}")
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            raise ValueError(f"{wanted}, got {reprlib.repr(part)}")
    return "\n".join(part["text"] for part in content)


def _call(call: Any, place: str) -> dict[str, Any]:
    """A template would encode arguments that are JSON text a second time."""
    if isinstance(call, ToolCall):
        call = function_call(call.id, call.name, call.arguments)
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"{place} has a tool call with no 'name': {reprlib.repr(call)}")
    arguments = from_json(function.get("arguments"))
    parsed = {**function, "arguments": {} if arguments in (None, "") else arguments}
    call = parsed if function is call else {**call, "function": parsed}
    return {key: value for key, value in call.items() if value is not None}


def _schema(tool: Any) -> Any:
    """A tool may be a Python function with type hints and a docstring."""
    if not inspect.isroutine(tool):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:  # Its own exceptions have no narrower base.
        raise ValueError(f"tools: {error}") from error
