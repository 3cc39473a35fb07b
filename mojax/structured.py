"""What an answer must look like, and the same as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mojax.matchers import as_lark

MAX_GRAMMAR_CHARACTERS = 2**20

_KINDS = ("json", "regex", "choice", "grammar", "json_object")
# Enough to indent. With no bound, a model can go on with whitespace until `max_tokens`.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


@dataclass(frozen=True)
class StructuredOutputsParams:
    """Binds an answer, by exactly one of the first five fields.

    Attributes:
        json: A JSON schema, as a dict or as text.
        regex: A regular expression that the whole answer matches.
        choice: The possible answers.
        grammar: A grammar in Lark, with a rule `start`, or in GBNF, with a rule `root`.
        json_object: True for any JSON object.
        disable_any_whitespace: Write JSON on one line, with a space after each comma and colon.
        whitespace_pattern: A regular expression for the whitespace in JSON.
    """

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = None
    expression: str = field(init=False, repr=False)  # what a rule of a Lark grammar would say

    def __post_init__(self) -> None:
        given = [name for name in _KINDS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise ValueError(
                f"structured_outputs takes exactly one of {', '.join(_KINDS)}, got {given}"
            )
        for name in "regex", "grammar", "whitespace_pattern":
            if not isinstance(value := getattr(self, name), str | None):
                raise ValueError(f"structured_outputs: {name} must be a string, got {value!r:.80}")
            _check_size(name, value or "")
        object.__setattr__(self, "expression", self._expression())
        _check_size(given[0], self.expression)

    def lark(self) -> str:
        """The whole grammar."""
        return f"start: {self.expression}\n"

    def _expression(self) -> str:
        if self.regex is not None:
            from llguidance import regex_to_lark

            # As in a JSON schema, \d and \w are ASCII.
            return f"/{regex_to_lark(self.regex, 'dw')}/" if self.regex else '""'
        if self.grammar is not None:
            return f"%lark {{\n{as_lark(self.grammar)}\n}}"
        if self.choice is not None:
            return _alternatives(self.choice)
        if self.json is None and self.json_object is not True:
            raise ValueError(
                f"structured_outputs: json_object must be True, got {self.json_object!r:.80}"
            )
        spacing: dict[str, Any] = {"whitespace_pattern": self.whitespace_pattern or _WHITESPACE}
        if self.disable_any_whitespace or self.whitespace_pattern == "":
            spacing = {"whitespace_flexible": False}
            if self.disable_any_whitespace:
                spacing |= {"item_separator": ", ", "key_separator": ": "}
        return _json_rule({"type": "object"} if self.json is None else self.json, spacing)


def _check_size(name: str, text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"structured_outputs: {name} has {len(text):,} characters, "
            f"and the limit is {MAX_GRAMMAR_CHARACTERS:,}"
        )


def _json_rule(schema: Any, spacing: dict[str, Any]) -> str:
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, Mapping):
            raise ValueError(f"a schema is a dict, not {schema!r:.80}")
        # A schema's own options are replaced, as they could let answers through that it forbids.
        schema = {**schema, "x-guidance": spacing}
        return f"%json {json.dumps(schema, allow_nan=False, ensure_ascii=False)}"
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"structured_outputs: json is not a JSON schema: {error}") from None


def _alternatives(choice: Any) -> str:
    is_list = isinstance(choice, list | tuple)
    if not (is_list and choice and all(isinstance(text, str) for text in choice)):
        raise ValueError(
            f"structured_outputs: choice must be a list of one or more strings, got {choice!r:.80}"
        )
    _check_size("choice", "|".join(choice))
    from llguidance import regex_to_lark

    # One lexeme, since the parser allows a rule only 2,000 alternatives.
    escaped = ("".join(x if x.isalnum() else f"\\x{{{ord(x):x}}}" for x in text) for text in choice)
    return f"/({regex_to_lark('|'.join(escaped))})/"
