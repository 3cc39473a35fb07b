"""A conversation under a chat template, in which nothing vanishes and users' text stays text."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from mojax.text.control import ControlTokens, new_mark
from mojax.text.messages import (
    LISTS,
    THOUGHTS,
    Message,
    check_size,
    read_messages,
    read_variables,
    with_json_arguments,
)
from mojax.text.tokenizer import Tokenizer

# Other names of the usual roles, for templates that skip or refuse them.
ROLES = {
    "developer": "system", "human": "user", "gpt": "assistant", "model": "assistant",
    "function": "tool", "ipython": "tool", "observation": "tool",
}  # fmt: skip
PROMPTING = "add_generation_prompt", "continue_final_message"
_TRUSTED = "system", "assistant"  # their text may hold control tokens, such as <think>
_MARKUP = re.compile(r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{2,20}\]")
_SEPARATOR = re.compile(r"""(?:split|partition)\(\s*['"]([^'"\\]{3,40})['"]""")
_MOST_CUTS = 16  # in a message; what follows them is one piece
_DATE_FIELDS = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTxXyYzZ"]


class _Piece(NamedTuple):
    """Something that was written, and must show in the prompt."""

    turn: int | None
    field: str
    is_thought: bool = False


class Chat:
    """`messages` are checked, escaped, and renamed where the template would lose them otherwise.

    `escaped` is their rendering, and `thinned` has the turns whose thoughts it drops, as later ones
    follow. `today` is the date for templates that print one. `check_length` may refuse a rendering;
    with it, the size of what goes into the template is bounded too. `rewrite` gets the escaped
    messages and variables before the template does.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Any,
        variables: Any,
        *,
        template: str | None = None,
        today: datetime | None = None,
        rewrite: Callable[[list[Message], dict[str, Any]], list[Message]] | None = None,
        check_length: Callable[[str], None] | None = None,
    ) -> None:
        self._pretrained, self._check_length = tokenizer.pretrained, check_length
        bounded = check_length is not None
        if bounded and isinstance(messages, list | tuple) and isinstance(variables, Mapping):
            check_size(messages, variables)  # and again below, once JSON text is parsed
        messages, variables = read_messages(messages), read_variables(variables)
        check_size(messages, variables, only_depth=not bounded)
        template = template or find_template(tokenizer, None, variables.get("tools"))
        self._template = _dated(template, today) if today else template
        self._cuts = _cuts(template)
        self.control = _control_tokens(tokenizer, template)
        self._variables = variables | {
            name: self.control.escape(variables[name]) for name in LISTS if name in variables
        }
        self.thinned: set[int] = set()
        self.messages: list[Message] = []
        self.escaped = ""
        messages = list(map(self._escaped, messages))
        if rewrite:
            messages = rewrite(messages, self._variables)
        self._adopt(self._ended_once(self._settled(messages)))

    def render(self, messages: Sequence[Message], **changes: Any) -> str:
        """The escaped text of these turns. Whatever the template trips over is a ValueError."""
        try:
            text = self._pretrained.apply_chat_template(
                list(messages),
                chat_template=self._template,
                tokenize=False,
                **self._variables | changes,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = self.control.unescape(str(error))
            raise ValueError(f"the chat template failed: {cause:.300}") from error
        assert isinstance(text, str)
        return text

    def encode(self, messages: Sequence[Message], **changes: Any) -> np.ndarray:
        """The ids of these turns. The template writes BOS itself where the model wants one."""
        return self.control.encode(self.render(messages, **changes))

    def check_last(self, messages: Sequence[Message], index: int) -> None:
        """Refuse a turn, the chat's `index`-th, that loses something even as the last of these."""
        for piece in self._lost(messages, add_generation_prompt=False):
            if piece.turn == len(messages) - 1:
                raise _refusal(piece._replace(turn=index), messages[-1])

    def _adopt(self, messages: list[Message]) -> None:
        if messages != self.messages:
            self.escaped = self.render(messages)
            if self._check_length:
                self._check_length(self.control.unescape(self.escaped))
            self.messages = messages

    def _escaped(self, message: Message) -> Message:
        escaped = self.control.escape(message)
        if ROLES.get(message["role"], message["role"]) in _TRUSTED:
            escaped |= {key: message[key] for key in ("content", THOUGHTS[0]) if key in message}
        return escaped

    def _settled(self, messages: list[Message]) -> list[Message]:
        """The messages in a form of which the template loses nothing, or else a refusal."""
        renamed = [m | {"role": ROLES.get(m["role"], m["role"])} for m in messages]
        try:
            self._adopt(messages)
            lost = self._lost(messages)
        except ValueError as error:
            if renamed == messages and isinstance(error.__cause__, TypeError):
                renamed = list(map(with_json_arguments, messages))  # DeepSeek adds them to a string
            if renamed == messages:
                raise
            return self._settled(renamed)
        if any(p.turn is not None and renamed[p.turn] != messages[p.turn] for p in lost):
            return self._settled(renamed)

        is_prompt = any(map(self._variables.get, PROMPTING))
        if lost and not is_prompt and len(messages) > 1 and messages[-1]["role"] == "assistant":
            # Mistral's templates write the system message and the tools only into a prompt.
            unprompted = set(self._lost(messages[:-1], add_generation_prompt=True))
            lost = [
                piece
                for piece in lost
                if piece in unprompted
                or (piece.turn is not None and messages[piece.turn]["role"] == "assistant")
            ]

        named = list(messages)
        asides_show: bool | None = None
        for piece in lost:
            if piece.turn is None:
                raise _refusal(piece, {})
            message, is_thought = messages[piece.turn], piece.is_thought
            is_earlier = piece.turn < len(messages) - 1
            if piece.field == "name":
                named[piece.turn] = self._named_in_text(message)
                continue
            if is_earlier and piece.field == "content" and "tool_calls" in message:
                if asides_show is None:  # gpt-oss takes the words before a call for a thought
                    upto = self._lost(messages[: piece.turn + 1], add_generation_prompt=False)
                    asides_show = _Piece(piece.turn, "content") not in upto
                is_thought |= asides_show
            if not (is_thought and is_earlier):
                raise _refusal(piece, message)
            self.thinned.add(piece.turn)
        return named

    def _ended_once(self, messages: list[Message]) -> list[Message]:
        """Take off an answer's last token, such as EOS, where the template writes the same."""
        mark, bare, marked = new_mark(), {}, list(messages)
        for index, message in enumerate(messages):
            words = message["content"].rstrip()
            if message["role"] == "assistant" and (token := self.control.ending(words)):
                words = words.removesuffix(token)
                marked[index] = message | {"content": f"{words}{mark}{index:08}"}
                bare[index] = words, token
        messages = list(messages)
        if bare:
            for after in self.render(marked, continue_final_message=False).split(mark)[1:]:
                words, token = bare[index := int(after[:8])]
                if after[8:].lstrip().startswith(token):
                    messages[index] = messages[index] | {"content": words}
        return messages

    def _named_in_text(self, message: Message) -> Message:
        """The speaker's name goes before the words, and after a thought that may be cut off."""
        message = dict(message)
        is_answer = message["role"] == "assistant"
        *thought, words = (
            self._cuts.split(message["content"]) if is_answer else [message["content"]]
        )
        message["content"] = f"{''.join(thought)}{message.pop('name')}: {words}"
        return message

    def _lost(self, messages: Sequence[Message], **changes: Any) -> list[_Piece]:
        """What the template leaves out. One rendering tells, with a numbered tag on each piece."""
        mark, pieces = new_mark(), list[_Piece]()

        def tag(text: str, *piece: Any) -> str:
            if not (words := text.rstrip()):
                return text
            pieces.append(_Piece(*piece))
            return f"{words}{mark}{len(pieces) - 1:08}{text[len(words) :]}"

        def tag_object(item: Mapping[str, Any], *piece: Any) -> dict[str, Any]:
            """A call, a tool or a document."""
            if isinstance(inner := item.get("function"), Mapping):
                return {**item, "function": tag_object(inner, *piece)}
            if isinstance(arguments := item.get("arguments"), Mapping) and arguments:
                return {**item, "arguments": {**arguments, tag("_", *piece): ""}}
            if arguments == {} and isinstance(item.get("name"), str):
                sign = tag("_", *piece)  # Kimi's template takes the name from the call's id
                return {**item, "name": item["name"] + sign, "arguments": {sign: ""}}
            texts = [key for key, x in item.items() if isinstance(x, str) and x.strip()]
            known = [key for key in ("arguments", "text", "content", "name") if key in texts]
            return {**item, **{key: tag(item[key], *piece) for key in (known or texts)[:1]}}

        def tag_message(index: int, message: Message) -> Message:
            role = ROLES.get(message["role"], message["role"])
            parts = self._cuts.split(message["content"], _MOST_CUTS)
            for i in range(0, len(parts), 2):
                is_open = i < len(parts) - 1 or (i > 0 and "/" not in parts[i - 1])
                is_thought = role == "assistant" and is_open  # which may have been cut short
                parts[i] = tag(parts[i], index, "content", is_thought)
            if role not in ("user", *_TRUSTED) and not message["content"].strip():
                parts = [tag("_", index, "content")]  # an empty result is news too
            tagged = message | {"content": "".join(parts)}
            if (key := THOUGHTS[0]) in message:
                tagged[key] = tag(message[key], index, key, True)
            if "name" in message and role != "tool":  # a result's name only repeats its call's
                tagged["name"] = tag(message["name"], index, "name")
            if calls := message.get("tool_calls"):
                tagged["tool_calls"] = [
                    tag_object(call, index, f"tool_calls[{n}]") for n, call in enumerate(calls)
                ]
            return tagged

        tagged = [tag_message(index, message) for index, message in enumerate(messages)]
        for name in LISTS:
            if items := self._variables.get(name):
                changes[name] = [tag_object(x, None, f"{name}[{n}]") for n, x in enumerate(items)]
        text = self.render(tagged, continue_final_message=False, **changes)
        found = set(map(int, re.findall(rf"{mark}(\d{{8}})", text)))
        return [piece for number, piece in enumerate(pieces) if number not in found]


def find_template(tokenizer: Tokenizer, given: str | None, tools: Any) -> str:
    """The template that is given or named, or else the checkpoint's for a chat with these tools."""
    if not isinstance(given, str | None):
        raise ValueError(f"chat_template must be a string, got {given!r:.80}")
    try:
        return tokenizer.pretrained.get_chat_template(given, tools)
    except ValueError:
        raise ValueError("this tokenizer has no chat template: give the prompt as text") from None


def _refusal(piece: _Piece, message: Message) -> ValueError:
    if piece.turn is None:
        return ValueError(f"the chat template leaves out {piece.field}")
    what = "the thought in " * piece.is_thought + f"messages[{piece.turn}].{piece.field}"
    return ValueError(f"the chat template leaves out {what} (its role is {message['role']!r:.40})")


@functools.lru_cache(maxsize=4)
def _control_tokens(tokenizer: Tokenizer, template: str) -> ControlTokens:
    return ControlTokens(tokenizer, template)


@functools.lru_cache(maxsize=4)
def _cuts(template: str) -> re.Pattern[str]:
    """Markup that the template names, such as </think>, and so may cut a message's text at."""
    named = sorted({*_MARKUP.findall(template), *_SEPARATOR.findall(template)})
    return re.compile(f"({'|'.join(map(re.escape, named)) or '(?!)'})")


@functools.lru_cache(maxsize=4)
def _dated(template: str, today: datetime) -> str:
    """The template with a clock that stands still. transformers passes it no function of ours."""
    fields = "".join(f"|replace({x!r}, {today.strftime(x)!r})" for x in _DATE_FIELDS)
    return f"{{% macro strftime_now(form) %}}{{{{ form{fields} }}}}{{% endmacro %}}\n{template}"
