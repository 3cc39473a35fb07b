"""A chat's next turn: its prompt, the grammar that binds its reply, and that reply's parser."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mojax.params import SamplingParams
from mojax.structured import StructuredOutputsParams
from mojax.text.binding import reply_grammar
from mojax.text.history import History, history_for
from mojax.text.markup import CALL_FORMATS, Markup, Place, ThoughtFormat, find_markup
from mojax.text.messages import THOUGHTS, check_size, read_variables
from mojax.text.parsing import ReplyParser
from mojax.text.prompts import Prompt, need_tokenizer, refuse_huge
from mojax.text.templating import Chat, find_template
from mojax.text.tokenizer import Tokenizer
from mojax.text.tools import Offer, read_offer

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_SWITCHES = "enable_thinking", "thinking"  # templates' names for one thing
_TEMPLATES_OWN = 64  # characters that a template may put around a message's thought


@dataclass(frozen=True)
class Turn:
    """See `read_turn`. With `forbids_calls`, the chat has some tool that may not be called."""

    prompt: Prompt
    tokenizer: Tokenizer
    markup: Markup
    place: Place
    offer: Offer
    forbids_calls: bool

    @property
    def binds_calls(self) -> bool:
        """Whether the tools need a grammar, even if the answer does not."""
        is_strict = any(tool.is_strict for tool in self.offer.tools.values())
        return is_strict or self.offer.is_required or self.forbids_calls

    def bind(self, params: SamplingParams) -> SamplingParams:
        """The parameters, with one grammar for their `structured_outputs` and for the calls."""
        answer, offer = params.structured_outputs, self.offer
        has_more = offer.tools or (self.markup.thought and self.place != "answer")
        if not (has_more if answer else self.binds_calls):
            return params
        expression = answer.expression if answer else None
        grammar = reply_grammar(self.markup, self.place, offer, expression)
        return replace(params, structured_outputs=StructuredOutputsParams(grammar=grammar))

    def parser(self, params: SamplingParams) -> ReplyParser:
        """A parser for one answer, to feed as the answer grows."""
        skip = params.skip_special_tokens
        return ReplyParser(self.tokenizer, self.markup, self.place, self.offer, skip)

    def count_thought(self, token_ids: Sequence[int]) -> int:
        """How many tokens of an answer that has a thought lead up to that thought's end."""
        assert self.markup.thought
        pieces, close = list(map(self.tokenizer.token_bytes, token_ids)), self.markup.thought.close
        thought, tag, _ = b"".join(pieces).partition(close.encode())
        ends = list(itertools.accumulate(map(len, pieces)))
        return min(bisect.bisect_left(ends, len(thought + tag)) + 1, len(pieces))


def read_turn(
    messages: Any,
    tokenizer: Tokenizer | None,
    *,
    tools: Any = None,
    tool_choice: Any = None,
    parallel_tool_calls: bool = True,
    reasoning_effort: str | None = None,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    max_model_len: int | None = None,
) -> Turn:
    """Render a chat with its template. With `max_model_len`, the work that it takes is bounded.

    Tools in `chat_template_kwargs` are only shown to the model: its calls of them stay text.
    """
    tokenizer = need_tokenizer(tokenizer, "a chat")
    if max_model_len and isinstance(chat_template_kwargs, Mapping):
        check_size([], chat_template_kwargs)  # before JSON text in them is parsed
    variables = read_variables(chat_template_kwargs)
    listed = read_variables({"tools": tools}).get("tools", [])
    if listed and "tools" in variables:
        raise ValueError("tools are given twice: as tools, and in chat_template_kwargs")
    offer = read_offer(listed, tool_choice, parallel_tool_calls)
    variables |= {"tools": listed} if listed else {}
    is_open = variables.setdefault("continue_final_message", continue_final_message)
    variables.setdefault("add_generation_prompt", add_generation_prompt and not is_open)

    template = find_template(tokenizer, chat_template, variables.get("tools"))
    markup = find_markup(tokenizer, template)
    if listed and not markup.calls:
        raise ValueError(
            "tools are not supported for this model: its chat template has none of the formats of "
            f"calls that mojax knows ({', '.join(CALL_FORMATS)})"
        )
    if listed and not offer.tools and markup.spells_calls:
        del variables["tools"]  # A grammar would stop the model only at the tag's last letter.
    history = history_for(tokenizer, template, markup.calls)
    if reasoning_effort is not None:
        variables = _effort(reasoning_effort, markup.thought, history, variables) | variables
    check = functools.partial(refuse_huge, tokenizer=tokenizer, max_model_len=max_model_len)
    chat = Chat(
        tokenizer,
        messages,
        variables,
        template=template,
        rewrite=history.rewrite,
        check_length=check if max_model_len else None,
    )
    text, place = chat.escaped, _place(chat, markup.thought, is_open=bool(is_open))
    if markup.thought and (place, reasoning_effort) == ("thought", "none") and not is_open:
        text, place = text + markup.thought.close, "after"  # The template has no switch.
    prompt = Prompt(chat.control.unescape(text), chat.control.encode(text).tolist())
    return Turn(prompt, tokenizer, markup, place, offer, len(offer.tools) < len(listed))


def check_effort(effort: Any) -> str:
    """Refuse what is no `reasoning_effort`."""
    if effort not in EFFORTS:
        raise ValueError(f"reasoning_effort must be one of {', '.join(EFFORTS)}: {effort!r:.80}")
    return effort


def _effort(
    effort: Any, thought: ThoughtFormat | None, history: History, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The template's variables for the nearest effort that the model has."""
    check_effort(effort)
    known = (thought and thought.efforts) or EFFORTS
    nearest = sorted(
        (x for x in known if x != "none" or effort == "none"),
        key=lambda x: abs(EFFORTS.index(x) - EFFORTS.index(effort) - 0.1),
    )
    variables: dict[str, Any] = {}
    if taken := next(filter(history.takes, nearest), None):
        variables["reasoning_effort"] = taken
    if not given.keys() & set(_SWITCHES):
        variables |= dict.fromkeys(_SWITCHES, effort != "none")
    return variables


def _place(chat: Chat, thought: ThoughtFormat | None, *, is_open: bool) -> Place:
    """Where the prompt leaves off. The thoughts of earlier turns say nothing about that."""
    if not is_open:
        end = chat.escaped.rstrip()
        if thought and end.endswith(thought.open.rstrip()):
            return "thought"
        is_closed = thought and not thought.header and end.endswith(thought.close)
        return "after" if is_closed else "start"
    last = chat.messages[-1]
    own = len(last["content"]) + len(last.get(THOUGHTS[0], "")) + _TEMPLATES_OWN
    tail = chat.escaped[-own:]
    return (
        "thought" if thought and tail.rfind(thought.open) > tail.rfind(thought.close) else "answer"
    )
