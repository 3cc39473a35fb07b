"""How each family of models writes its thoughts and its calls, as data.

Parsing, grammars and the rewriting of a history all follow from these tables. In their strings
`~` is optional whitespace, and these words stand for something:

    NAME, INDEX, ID   the tool, and the call's number or id
    ARGUMENTS         a JSON object, or else the format's `parameter` once for each KEY and VALUE
    CALL, CALLS       a JSON object of the name and the arguments, and several with commas
"""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from mojax.text.tokenizer import Tokenizer

NAME = r"[\w.:/-]+"
TAG = re.compile(r"(<[^<>\s]+>|\[[A-Z_/]+\])")
# Where a reply starts: at its beginning, inside a thought, after one, or inside the answer.
Place = Literal["start", "thought", "after", "answer"]


@dataclass(frozen=True, eq=False)
class ThoughtFormat:
    """A thought comes first in a reply. Where a reply is several messages, each has a `header`."""

    open: str
    close: str
    next_message: str = ""
    header: tuple[str, str] | None = None
    answer: str = ""  # the header of the answer
    may_recur: bool = False  # after words too, where no text would show its special tokens
    efforts: tuple[str, ...] = ()  # those that the model knows, if its template takes any

    def texts(self) -> list[str]:
        """All of its markup."""
        return [self.open, self.close, self.next_message, self.answer]


@dataclass(frozen=True, eq=False)
class CallFormat:
    """A call is a key of `ways`, that key's value, and `close`. An empty key starts the reply."""

    signs: tuple[str, ...]  # all of these are in the chat template
    ways: Mapping[str, str]
    close: str = ""
    before: str = ""  # the first call
    between: str | None = ""  # None if a reply has only one call
    after: str = ""  # the last call
    arguments_key: str = "arguments"
    parameter: str = ""
    quote: str = ""  # around strings, in a JSON with bare keys
    ids: str = ""  # how a history must spell them
    pattern: str = ""  # reads a call, where models stray from `ways`

    def texts(self) -> list[str]:
        """All of its markup."""
        around = self.close, self.before, self.after, self.parameter, self.quote
        return [*self.ways, *self.ways.values(), *around]


_HARMONY = ThoughtFormat(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    next_message="<|start|>assistant",
    header=("<|channel|>", "<|message|>"),
    answer="<|channel|>final<|message|>",
    efforts=("low", "medium", "high"),
)
# By a tag that is in the template or the vocabulary. The first that fits is taken.
THOUGHT_FORMATS = {
    "<|channel|>": _HARMONY,
    "<channel|>": ThoughtFormat("<|channel>thought\n", "<channel|>", may_recur=True),
    "[/THINK]": ThoughtFormat("[THINK]", "[/THINK]", may_recur=True),
    "</think>": ThoughtFormat("<think>", "</think>"),
}

_HARMONY_CALL = "functions.NAME~<|constrain|>json<|message|>ARGUMENTS"
_DEEPSEEK = "<｜tool▁call▁begin｜>"
CALL_FORMATS = {
    "gpt-oss": CallFormat(
        signs=("<|channel|>commentary", "<|call|>"),
        ways={
            "<|channel|>commentary to=": _HARMONY_CALL,
            "<|channel|>analysis to=": _HARMONY_CALL,
            " to=": "functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        },
        close="<|call|>",
        between=None,
        pattern=rf"(?:functions\.)?(?P<name>{NAME}+).*?<\|message\|>(?P<arguments>.*)",
    ),
    "Gemma 4": CallFormat(
        signs=("<|tool_call>", "<tool_call|>"),
        ways={"<|tool_call>": "call:NAMEARGUMENTS"},
        close="<tool_call|>",
        quote='<|"|>',
    ),
    "Kimi": CallFormat(
        signs=("<|tool_call_argument_begin|>",),
        ways={"<|tool_call_begin|>": "functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS"},
        close="<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
        ids="functions.{name}:{index}",
    ),
    "DeepSeek V3": CallFormat(
        signs=(_DEEPSEEK, "```json"),
        ways={_DEEPSEEK: "function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```"},
        close="<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        between="\n",
        after="<｜tool▁calls▁end｜>",
    ),
    "DeepSeek V3.1": CallFormat(
        signs=(_DEEPSEEK,),
        ways={_DEEPSEEK: "NAME<｜tool▁sep｜>ARGUMENTS"},
        close="<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),
    "GLM": CallFormat(
        signs=("<tool_call>", "<arg_key>"),
        ways={"<tool_call>": "NAME~ARGUMENTS"},
        close="</tool_call>",
        between="~",
        parameter="<arg_key>KEY</arg_key>~<arg_value>VALUE</arg_value>~",
    ),
    "Qwen XML": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        ways={"<tool_call>": "\n<function=NAME>\nARGUMENTS</function>\n"},
        close="</tool_call>",
        between="\n",
        parameter="<parameter=KEY>\nVALUE\n</parameter>\n",
    ),
    "Granite 3": CallFormat(
        signs=("<|start_of_role|>", "<|tool_call|>"),
        ways={"<|tool_call|>": "~[~CALLS~]", "<tool_call>": "~[~CALLS~]"},
    ),
    "Qwen JSON": CallFormat(
        signs=("<tool_call>", "</tool_call>", "arguments"),
        ways={"<tool_call>": "\nCALL\n"},
        close="</tool_call>",
        between="\n",
    ),
    "Mistral 3.2": CallFormat(
        signs=("[TOOL_CALLS]", "[CALL_ID]"),
        ways={"[TOOL_CALLS]": "NAME[CALL_ID]ID[ARGS]ARGUMENTS"},
        ids="{index:09}",
        pattern=rf"(?P<name>{NAME})(?:\[CALL_ID\]\w*)?\[ARGS\](?P<arguments>.*)",
    ),
    "Mistral 3": CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"), ways={"[TOOL_CALLS]": "NAME[ARGS]ARGUMENTS"}
    ),
    "Mistral": CallFormat(
        signs=("[TOOL_CALLS]",), ways={"[TOOL_CALLS]": "~[~CALLS~]"}, ids="{index:09}"
    ),
    "Llama 3": CallFormat(
        signs=("<|start_header_id|>", "ipython", "parameters"),
        ways={"": "CALL", "<|python_tag|>": "CALL"},
        between=None,
        arguments_key="parameters",
    ),
}


@dataclass(frozen=True, eq=False)
class Markup:
    """A checkpoint's formats. A tag in `tokens` counts only as that token, not spelled out."""

    thought: ThoughtFormat | None
    calls: CallFormat | None
    tokens: Mapping[str, int]

    def starts_message(self, opening: str) -> bool:
        """Whether a call that opens so stands only at the start of a reply, or of a message."""
        return not opening or self._has_headers

    @property
    def spells_calls(self) -> bool:
        """Whether a call may open with ordinary text."""
        openings = self.calls.ways if self.calls and not self._has_headers else ()
        return any(opening not in self.tokens for opening in openings)

    @property
    def _has_headers(self) -> bool:
        return bool(self.thought and self.thought.header)


@functools.lru_cache(maxsize=4)
def find_markup(tokenizer: Tokenizer, template: str) -> Markup:
    """The formats that a checkpoint's template and vocabulary show."""
    calls = next((x for x in CALL_FORMATS.values() if all(s in template for s in x.signs)), None)
    added = _tokens(tokenizer, THOUGHT_FORMATS.values())
    signs = [sign for where in (template, added) for sign in THOUGHT_FORMATS if sign in where]
    thought = THOUGHT_FORMATS[signs[0]] if signs else None
    return Markup(thought, calls, _tokens(tokenizer, filter(None, (thought, calls))))


def markup_ids(tokenizer: Tokenizer) -> set[int]:
    """The tokens that a grammar's text may not hold. Not every tag is marked as special."""
    tags = _tokens(tokenizer, [*THOUGHT_FORMATS.values(), *CALL_FORMATS.values()])
    return {*tokenizer.special_ids, *tags.values()}


def _tokens(tokenizer: Tokenizer, formats: Iterable[ThoughtFormat | CallFormat]) -> dict[str, int]:
    tags = {tag for each in formats for text in each.texts() for tag in TAG.findall(text)}
    return {token.content: n for n, token in tokenizer.added.items() if token.content in tags}
