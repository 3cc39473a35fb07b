"""Chat templates, rendered in a sandbox with the extras that published templates expect."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = Mapping[str, Any]


def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """Lay out a conversation. Whatever the template refuses or trips over is a ValueError."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a non-empty list, got {messages!r:.80}")
    messages = [_checked(message, index) for index, message in enumerate(messages)]
    try:
        return _compile(template).render({**variables, "messages": messages})
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {error}") from error


def _checked(message: Message, index: int) -> Message:
    """The message, with its content as one string and the arguments of tool calls as objects."""
    name = f"messages[{index}]"
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"{name} must be a dict with a 'role' string, got {message!r:.80}")
    content = message.get("content")
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"{name} needs a list of 'tool_calls', got {calls!r:.80}")
        content = "" if content is None else content
        message = {**message, "content": content, "tool_calls": list(map(_parsed, calls))}
    if isinstance(content, str):
        return message
    wanted = f"{name} needs a 'content' string or text parts"
    if not isinstance(content, list):
        raise ValueError(f"{wanted}, got {content!r:.80}")
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else None
            got = repr(part) if kind in (None, "text") else f"a part of type {kind!r}"
            raise ValueError(f"{wanted}, got {got:.80}")
    return {**message, "content": "\n".join(part["text"] for part in content)}


def _parsed(call: Any) -> Any:
    """OpenAI's API gives a call's arguments as JSON text, which a template would encode again."""
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for trainers; its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)
