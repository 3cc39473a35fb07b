"""Rewrites a chat where its template could not show it, so that every model can run a tool loop.

Small trial chats tell what a template can show. Granite 3's writes no calls, DeepSeek's no tools,
and Llama's and gpt-oss's one call a message.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

from mojax.text.calls import write_calls
from mojax.text.markup import CallFormat
from mojax.text.messages import THOUGHTS, Message, function_call
from mojax.text.templating import ROLES, Chat
from mojax.text.tokenizer import Tokenizer
from mojax.text.tools import function_of

_THOUGHT = THOUGHTS[0]
_WORDS, _RESULT = "the words", "the result"
_NO_PARAMETERS = {"type": "object", "properties": {}}
_USER, _SYSTEM = {"role": "user", "content": "a"}, {"role": "system", "content": "a"}


def _loop(count: int = 1, **fields: str) -> list[Message]:
    calls = [function_call(f"{n:09}", "f", {"a": 1}) for n in range(count)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
    return [_USER, {"role": "assistant", "tool_calls": calls, **fields}, *results]


def _tools(**fields: Any) -> dict[str, Any]:
    return {"tools": [{"type": "function", "function": {"name": "f", **fields}}]}


_TRIALS: dict[str, tuple[list[Message], dict[str, Any]]] = {
    "tools": ([_USER], _tools(description="a", parameters=_NO_PARAMETERS)),
    "bare tools": ([_USER], _tools()),
    "calls": (_loop(), {}),
    "parallel calls": (_loop(2), {}),
    "words": (_loop(content=_WORDS), {}),
    "words and thought": (_loop(content=_WORDS, reasoning="b"), {}),
    "two systems": ([_SYSTEM, _SYSTEM, _USER], {}),
    "late system": ([_USER, {"role": "assistant", "content": "a"}, _SYSTEM, _USER], {}),
    "system and results": ([_SYSTEM, *_loop()], {}),
}


class History:
    """What one template needs done to a chat. `form` is the model's format of calls."""

    def __init__(self, tokenizer: Tokenizer, template: str, form: CallFormat | None) -> None:
        self._tokenizer, self._template, self._form = tokenizer, template, form
        self._shows = functools.cache(self._try)

    def takes(self, effort: str) -> bool:
        """Whether the template takes this `reasoning_effort`."""
        return self._shows(effort)

    def rewrite(self, messages: list[Message], variables: dict[str, Any]) -> list[Message]:
        """The messages to render, from escaped ones. It may change the tools in `variables`."""
        roles = [ROLES.get(message["role"], message["role"]) for message in messages]
        count = next((n for n, role in enumerate(roles) if role != "system"), len(roles))
        if "system" in roles[count:] and not self._shows("late system"):
            messages = [
                message | {"role": "user"} if n > count and roles[n] == "system" else message
                for n, message in enumerate(messages)
            ]
        if count > 1 and not self._shows("two systems"):
            text = _joined(*(message["content"] for message in messages[:count]))
            messages = [messages[0] | {"content": text}, *messages[count:]]
        if not (form := self._form):
            return messages
        if variables.get("tools") and not self._shows("tools"):
            messages = _with_listing(messages, variables.pop("tools"), form)
        elif variables.get("tools") and not self._shows("bare tools"):
            variables["tools"] = list(map(_filled, variables["tools"]))
        if not any("tool_calls" in message for message in messages):
            return messages
        messages = list(map(_wrapped, messages))
        if form.ids:
            messages = _with_ids(messages, form.ids)
        if not self._shows("calls"):
            is_json = not (form.parameter or form.quote)
            return [_calls_as_text(each, form) for each in messages] if is_json else messages
        if not self._shows("parallel calls"):
            messages = _one_call_each(messages)
        if not self._shows("words"):
            messages = [x for each in messages for x in _words_apart(each, form)]
        elif not self._shows("words and thought"):
            messages = list(map(_words_as_thought, messages))
        if count and roles[-1] == "tool" and not self._shows("system and results"):
            messages = _system_in_user(messages)
        return messages

    def _try(self, name: str) -> bool:
        messages, variables = _TRIALS.get(name) or ([_USER], {"reasoning_effort": name})
        variables = {"add_generation_prompt": True, **variables}
        try:
            text = Chat(self._tokenizer, messages, variables, template=self._template).escaped
        except ValueError:
            return False
        return _WORDS not in text.partition(_RESULT)[2]  # Gemma's ends the turn with them


history_for = functools.lru_cache(maxsize=4)(History)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _filled(tool: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in function_of(tool).items() if value is not None}
    function = {"description": "", "parameters": _NO_PARAMETERS} | given
    return {"type": "function", "function": function}


def _wrapped(message: Message) -> Message:
    """Many templates read a call only under the key `function`."""
    calls = [
        x if "function" in x else function_call(x.get("id", ""), x["name"], x["arguments"])
        for x in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _with_listing(messages: list[Message], tools: list[Any], form: CallFormat) -> list[Message]:
    lines = [json.dumps(function_of(tool), ensure_ascii=False, default=str) for tool in tools]
    example = write_calls(form, [("tool_name", {"parameter": "value"})])
    listing = _joined("## Tools", "\n".join(lines), f"To call one of them, write:\n{example}")
    if ROLES.get(messages[0]["role"], messages[0]["role"]) != "system":
        return [{"role": "system", "content": listing}, *messages]
    return [messages[0] | {"content": _joined(messages[0]["content"], listing)}, *messages[1:]]


def _with_ids(messages: list[Message], spelling: str) -> list[Message]:
    """Clients make up ids of their own, and some reuse them in each turn."""
    renamed, ids, count = [], {}, 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            ids[str(call.get("id"))] = new = spelling.format(
                name=function_of(call)["name"], index=count
            )
            calls.append(call | {"id": new})
            count += 1
        if calls:
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and (new_id := ids.get(str(message.get("tool_call_id")))):
            message = message | {"tool_call_id": new_id}
        renamed.append(message)
    return renamed


def _calls_as_text(message: Message, form: CallFormat) -> Message:
    if not (calls := message.get("tool_calls")):
        return message
    text = write_calls(form, [(x["name"], x["arguments"]) for x in map(function_of, calls)])
    return _without(message, "tool_calls") | {"content": message["content"] + text}


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Each call in a message of its own, followed by its result."""
    split: list[Message] = []
    waiting: list[Message] = []  # later calls, as messages
    results: dict[str, list[Message]] = {}
    for message in [*messages, {"role": ""}]:
        if waiting and message["role"] == "tool":
            results.setdefault(str(message.get("tool_call_id")), []).append(message)
            continue
        for each in waiting:
            own = results.get(str(each["tool_calls"][0].get("id")), [])
            split += [each, own.pop(0)] if own else [each]
        split += [result for others in results.values() for result in others]
        waiting, results = [], {}
        if len(calls := message.get("tool_calls", ())) > 1:
            bare = {"role": message["role"], "content": ""}
            waiting = [(bare if n else message) | {"tool_calls": [x]} for n, x in enumerate(calls)]
        else:
            split.append(message)
    return split[:-1]


def _words_apart(message: Message, form: CallFormat) -> list[Message]:
    """Mistral's templates allow no two answers in a row, so there the words are left out."""
    if "tool_calls" not in message or not message["content"].strip():
        return [message]
    words = [] if "[TOOL_CALLS]" in form.ways else [_without(message, "tool_calls")]
    return [*words, _without(message, _THOUGHT) | {"content": ""}]


def _words_as_thought(message: Message) -> Message:
    if "tool_calls" not in message or _THOUGHT not in message:
        return message
    return message | {_THOUGHT: _joined(message[_THOUGHT], message["content"]), "content": ""}


def _system_in_user(messages: list[Message]) -> list[Message]:
    """Mistral's first templates put it there too, but only while the user speaks last."""
    system, *rest = messages
    for index in reversed(range(len(rest))):
        if rest[index]["role"] == "user":
            text = _joined(system["content"], rest[index]["content"])
            return [*rest[:index], rest[index] | {"content": text}, *rest[index + 1 :]]
    return messages
