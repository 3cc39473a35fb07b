"""Builds a grammar in llguidance's Lark, whose tags are tokens where the vocabulary has them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mojax.structured import MAX_GRAMMAR_CHARACTERS, StructuredOutputsParams
from mojax.text.calls import PLACEHOLDER
from mojax.text.markup import TAG
from mojax.text.tools import referred

ANY_TEXT = "/(?s:.*)/"
_WORDS = {"~": r"/[ \n]{1,8}/?", "INDEX": "/[0-9]{1,4}/", "ID": "/[a-zA-Z0-9]{9}/"}
_OF_A_ROOT = "$defs", "definitions", "$id", "$schema"
_REFERENCE = re.compile(r'"\$ref": ("#(?:[^"\\]|\\.)*+")')
_MOST_ALTERNATIVES = 256  # in one rule


def literal(text: str) -> str:
    """A Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def without_definitions(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A schema that can stand inside another."""
    return {key: value for key, value in schema.items() if key not in _OF_A_ROOT}


class LarkWriter:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def grammar(self, start: str) -> str:
        """The whole of it."""
        return "\n".join([f"start: {start}", *self._lines, ""])

    def spend(self, characters: int) -> None:
        """Stop early at schemas whose references multiply."""
        self._size += characters
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(
                f"the schemas are too large: their grammar has over {MAX_GRAMMAR_CHARACTERS:,} "
                "characters"
            )

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, expression: str) -> None:
        self.spend(len(expression) + len(name))
        self._lines.append(f"{name}: {expression}")

    def rule(self, expression: str, options: str = "") -> str:
        """The name of a rule that says this."""
        if (key := (expression, options)) not in self._names:
            self._names[key] = name = self.new_name()
            self.define(name + options, expression)
        return self._names[key]

    def either(self, expressions: Sequence[str]) -> str:
        if len(expressions) > (most := _MOST_ALTERNATIVES):
            starts = range(0, len(expressions), most)
            expressions = [self.either(expressions[start : start + most]) for start in starts]
        return self.rule(" | ".join(each.strip() or '""' for each in expressions))

    def json(self, schema: Mapping[str, Any], root: Mapping[str, Any]) -> str:
        """JSON under a schema that is made of parts of `root`, and takes what they refer to."""
        parts: list[Any] = [schema]
        numbers: dict[str, int] = {}

        def moved(match: re.Match[str]) -> str:
            if (reference := json.loads(match[1])) not in numbers:
                numbers[reference] = len(parts)
                parts.append(referred(reference, root))
                if not isinstance(parts[-1], Mapping | bool):
                    raise ValueError(f"a tool's schema refers to {reference!r:.80}, which it lacks")
            return f'"$ref": "#/$defs/{numbers[reference]}"'

        for number, part in enumerate(parts):  # which grows meanwhile
            text = json.dumps(without_definitions(part) if isinstance(part, Mapping) else part)
            self.spend(len(text) // 8)
            parts[number] = json.loads(_REFERENCE.sub(moved, text))
        definitions = {"$defs": {str(n): parts[n] for n in numbers.values()}} if numbers else {}
        return self.rule(StructuredOutputsParams(json=parts[0] | definitions).expression)

    def text(self, markup: str, **words: str) -> str:
        """A format's string. `words` has the expressions of its placeholders."""
        items = []
        for index, part in enumerate(PLACEHOLDER.split(markup)):
            if index % 2:
                items.append((_WORDS | words)[part])
            else:
                items += [self._item(piece) for piece in self._pieces(part)]
        return " ".join(items)

    def until(self, markup: str, terminal: str = ANY_TEXT) -> str:
        """Text that matches a terminal, and then this markup."""
        first, *rest = self._pieces(markup)
        if terminal != ANY_TEXT and first not in self._tokens:
            terminal = self.without([markup], terminal)
        name = self._terminal(terminal)
        if first in self._tokens:
            return f"{name} {self.text(markup)}"
        # The lexer is greedy, and would take a spelled tag for more text.
        lazy = self.rule(f"{name} {literal(first)}", "[lazy]")
        return " ".join([lazy, *map(self._item, rest)])

    def without(self, markups: Sequence[str], terminal: str = ANY_TEXT) -> str:
        """Text that holds none of these. No text holds a token."""
        spelled = [x for x in markups if not any(p in self._tokens for p in self._pieces(x))]
        banned = [f"~({ANY_TEXT} {literal(text)} {ANY_TEXT})" for text in spelled]
        return self._terminal(" & ".join([terminal, *banned]))

    def _terminal(self, expression: str) -> str:
        if (key := (expression, "terminal")) not in self._names:
            self._names[key] = name = self.new_name().upper()
            self.define(name, expression)
        return self._names[key]

    def _pieces(self, markup: str) -> list[str]:
        """The tokens in some markup, and the text between them."""
        pieces = [""]
        for part in TAG.split(markup):
            if part in self._tokens:
                pieces += part, ""
            else:
                pieces[-1] += part
        return list(filter(None, pieces))

    def _item(self, piece: str) -> str:
        return f"<[{self._tokens[piece]}]>" if piece in self._tokens else literal(piece)
