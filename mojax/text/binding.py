"""The grammar of a whole reply: its thought is free, and its answer and its calls are bound."""

from mojax.text.arguments import ArgumentRules
from mojax.text.calls import PLACEHOLDER, is_list
from mojax.text.markup import CallFormat, Markup, Place
from mojax.text.rules import ANY_TEXT, LarkWriter, literal, without_definitions
from mojax.text.tools import Offer, Tool

_ANY_OBJECT = {"type": "object"}
_LINES = r"/\n{1,2}/?"
_NO_OBJECT = r"/\s*([^\s{](?s:.*))?/"


def reply_grammar(markup: Markup, place: Place, offer: Offer, answer: str | None) -> str:
    """`answer` is a Lark expression, or None for any text. An empty offer allows no call."""
    rules, thought, form = LarkWriter(markup.tokens), markup.thought, markup.calls
    is_in_answer = place == "answer"
    ways = []
    if not offer.is_required:
        header = rules.text(thought.answer) if thought and not is_in_answer else ""
        ways.append(f"{header} {rules.rule(answer) if answer else _words(rules, markup)}")
    if form and offer.tools:
        may_speak = not (answer or offer.is_required)
        calls = _Calls(rules, markup, form, offer).rule(may_speak)
        if thought and thought.header and is_in_answer:
            calls = f"{rules.text(thought.close + thought.next_message)} {calls}"
        ways.append(calls)
    body = rules.either(ways)
    if not thought or place not in ("start", "thought"):
        return rules.grammar(body)
    after = rules.text(thought.next_message) or _LINES
    rest = f"{rules.until(thought.close)} {after}"
    if place == "thought":
        return rules.grammar(f"{rest} {body}")
    before = "" if thought.header else _LINES
    return rules.grammar(f"({before} {rules.text(thought.open)} {rest})? {body}")


def _words(rules: LarkWriter, markup: Markup) -> str:
    """Any text that the parser would not take for a call."""
    if not (form := markup.calls):
        return rules.without([])
    openings = [form.before or way for way in form.ways if not markup.starts_message(way)]
    return rules.without(openings, _speech(form))


def _speech(form: CallFormat) -> str:
    return _NO_OBJECT if "" in form.ways else ANY_TEXT


class _Calls:
    def __init__(self, rules: LarkWriter, markup: Markup, form: CallFormat, offer: Offer) -> None:
        self._rules, self._markup, self._form, self._offer = rules, markup, form, offer
        self._tools = [
            tool if tool.is_strict or offer.is_required else tool._replace(parameters=_ANY_OBJECT)
            for tool in offer.tools.values()
        ]
        self._is_parallel = offer.is_parallel and form.between is not None

    def rule(self, may_speak: bool) -> str:
        """All the calls of a reply, after any words if it `may_speak`."""
        rules, form = self._rules, self._form
        bodies = {opening: self._body(way) for opening, way in form.ways.items()}
        firsts = []
        for opening, body in bodies.items():
            start = form.before + opening
            if self._markup.starts_message(opening):
                firsts.append(f"{rules.text(start)} {body}")
            elif may_speak:
                firsts.append(f"{rules.until(start, _speech(form))} {body}")
            else:
                firsts.append(f"{_LINES} {rules.text(start)} {body}")
        more = ""
        if self._is_parallel and not is_list(form):
            call = rules.either([f"{rules.text(start)} {body}" for start, body in bodies.items()])
            more = f"({rules.text(form.between or '')} {call})*"
        return rules.rule(f"{rules.either(firsts)} {more} {rules.text(form.after)}")

    def _body(self, way: str) -> str:
        """What follows a call's opening."""
        rules, close = self._rules, self._form.close
        if "NAME" in PLACEHOLDER.findall(way):
            named = [
                rules.text(way + close, NAME=literal(tool.name), ARGUMENTS=self._arguments(tool))
                for tool in self._tools
            ]
            return rules.either(named)
        call = rules.either([self._object(tool) for tool in self._tools])
        calls = f"{call} ({rules.text(',~')} {call})*" if self._is_parallel else call
        return rules.rule(rules.text(way + close, CALL=call, CALLS=calls))

    def _arguments(self, tool: Tool) -> str:
        form = self._form
        if not (form.parameter or form.quote):
            return self._rules.json(tool.parameters, tool.parameters)
        try:
            return ArgumentRules(self._rules, form, tool).whole()
        except (TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"the schema of the tool {tool.name!r} is malformed") from error

    def _object(self, tool: Tool) -> str:
        """A call that is one JSON object."""
        own = without_definitions(tool.parameters)
        properties = {"name": {"const": tool.name}, self._form.arguments_key: own}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        if self._form.ids:
            properties["id"] = {"type": "string", "pattern": "^[a-zA-Z0-9]{9}$"}
        return self._rules.json(schema | {"additionalProperties": False}, tool.parameters)
