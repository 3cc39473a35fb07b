"""Lark rules for the arguments of calls in formats that are not JSON.

llguidance reads the parts of a schema that such a format writes as JSON. The rest is read here.
A rule may allow less than its schema, such as one order of the keys, but never more.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from mojax.text.markup import CallFormat
from mojax.text.rules import ANY_TEXT, LarkWriter, literal
from mojax.text.tools import ALL_KINDS, Tool, kind_of, own_kinds, referred

_UNSUPPORTED = {
    "allOf", "contains", "dependencies", "dependentRequired", "dependentSchemas", "if",
    "maxProperties", "minProperties", "not", "oneOf", "patternProperties", "prefixItems",
    "propertyNames", "unevaluatedItems", "unevaluatedProperties", "uniqueItems",
}  # fmt: skip
_BOUNDS = {
    "const", "enum", "format", "items", "maxItems", "maxLength", "maximum", "minItems",
    "minLength", "minimum", "exclusiveMaximum", "exclusiveMinimum", "multipleOf", "pattern",
    "properties", "required", "additionalProperties",
}  # fmt: skip
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"[1-9][0-9]{{3}}-({_DAYS})|20([02468][048]|[13579][26])-02-29"
_HOURS = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOURS})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)+",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~:/?@!$&'()*+,;=#-]|%[0-9a-fA-F]{2})+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_KEY = "/[a-zA-Z0-9_.-]+/"
# Bare text that is read as a value of another type than string, if the schema has that type.
_LOOKS = {
    "integer": "-?[0-9]+", "number": "-?[0-9][0-9.eE+-]*", "boolean": "[Tt]rue|[Ff]alse",
    "array": r"\[(?s:.*)\]", "object": r"\{(?s:.*)\}",
}  # fmt: skip
_SCALARS = "integer", "number", "boolean", "null"


class ArgumentRules:
    """One tool's rules: as a format's `parameter` has them, or in a JSON with its `quote`."""

    def __init__(self, rules: LarkWriter, form: CallFormat, tool: Tool) -> None:
        self._rules, self._form, self._root = rules, form, tool.parameters
        self._name = tool.name
        self._values: dict[str, str] = {}

    def whole(self) -> str:
        """All the arguments of a call."""
        objects = [self._pairs(each) for each in self._cases(self._root)]
        return self._rules.either(objects)

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"the schema of the tool {self._name!r} has {what}, "
            "which is not supported in this model's format of calls"
        )

    def _cases(self, schema: Any, depth: int = 0) -> list[dict[str, Any]]:
        """A schema as alternatives with no reference or union at their top."""
        self._rules.spend(20)
        if isinstance(schema, bool):
            return [{}] * schema
        if depth > 32:
            raise self._refusal("references or unions that lead on without end")
        if not isinstance(schema, Mapping):
            raise self._refusal(f"{schema!r:.80} in place of a schema")
        keys = [key for key in ("$ref", "anyOf", "oneOf", "allOf") if key in schema]
        if not keys:
            return [dict(schema)]
        key, inner = keys[0], schema[keys[0]]
        parts = [referred(inner, self._root)] if key == "$ref" else inner
        if not isinstance(parts, list) or (key == "allOf" and len(parts) > 1):
            raise self._refusal(repr(key))
        own = {name: value for name, value in schema.items() if name != key}
        cases = []
        for case in (x for part in parts for x in self._cases(part, depth + 1)):
            shared = (own.keys() & case.keys()) & (_BOUNDS | _UNSUPPORTED | {"type"})
            if any(own[name] != case[name] for name in shared):
                raise self._refusal(f"{key!r} beside {min(shared)!r}")
            cases += self._cases(own | case, depth + 1)
        if key == "oneOf" and not self._are_disjoint(cases):
            raise self._refusal("a 'oneOf' whose cases may overlap")
        return cases

    def _are_disjoint(self, cases: list[dict[str, Any]]) -> bool:
        """Whether the cases differ in type, or in a constant property as pydantic's unions do."""
        kinds = [x.replace("integer", "number") for c in cases for x in own_kinds(c) or ALL_KINDS]
        if len(set(kinds)) == len(kinds):
            return True
        for key in cases[0].get("required", ()):
            tags = [case.get("properties", {}).get(key, {}).get("const") for case in cases]
            if None not in tags and len(set(map(repr, tags))) == len(cases):
                return all(key in case.get("required", ()) for case in cases)
        return False

    def _check(self, case: Mapping[str, Any]) -> None:
        for key in sorted(case.keys() & _UNSUPPORTED):
            if case[key] is not False or key != "uniqueItems":
                raise self._refusal(repr(key))

    def _pairs(self, case: Mapping[str, Any]) -> str:
        """An object's keys and values."""
        self._check(case)
        rules, is_bare = self._rules, bool(self._form.parameter)
        if "const" in case or "enum" in case:
            raise self._refusal("a constant for all of its parameters")
        other, required = case.get("additionalProperties", True), case.get("required", [])
        listed = dict(case.get("properties", {}))
        listed |= {key: other for key in required if key not in listed}
        if not listed:
            pair = "" if other is False else self._pair(None, other)
            pairs = pair and (f"{pair}*" if is_bare else f'({pair} ("," {pair})*)?')
            return pairs if is_bare else f'"{{" {pairs} "}}"'
        needed = set(required)
        # Gemma's template sorts the keys, so that is the order which the model has learned.
        keys = [key for key in listed if listed[key] is not False or key in needed]
        keys = keys if is_bare else sorted(keys, key=str.lower)
        items = [(self._pair(key, listed[key]), "" if key in needed else "?") for key in keys]
        if is_bare:
            return " ".join(pair + sign for pair, sign in items)
        some, may_be_empty = "", True  # `some` has at least one of the keys so far
        for pair, sign in items:
            ways = [f'{some} ("," {pair}){sign}'] * bool(some) + [pair] * may_be_empty
            some, may_be_empty = rules.either(ways), may_be_empty and bool(sign)
        return f'"{{" {some}{"?" * bool(some and may_be_empty)} "}}"'

    def _pair(self, key: str | None, schema: Any) -> str:
        rules, form = self._rules, self._form
        if key is not None and not re.fullmatch(r'(?!\s)[^<>{}\[\],:"\n]+(?<!\s)', key):
            raise self._refusal(f"the key {key!r:.80}")
        if not form.parameter:
            name = f'{_KEY} ":"' if key is None else literal(f"{key}:")
            return rules.either([f"{name} {self._value(schema)}"])
        before, after = form.parameter.split("VALUE")
        head = rules.text(before, KEY=_KEY if key is None else literal(key))
        closing, rest = after.rstrip("\n~"), after[len(after.rstrip("\n~")) :]
        cases = self._cases(schema)
        # A string must not pass for a value that would escape its bounds.
        bounded = {kind for case in cases if case.keys() & _BOUNDS for kind in self._kinds(case)}
        unlike = [rf"~/\s*({look})\s*/" for kind, look in _LOOKS.items() if kind in bounded]
        values = [x for case in cases for x in self._bare(case, closing, unlike)]
        return rules.either([f"{head} {self._either(values)} {rules.text(rest)}"])

    def _bare(self, case: dict[str, Any], closing: str, unlike: list[str]) -> list[str]:
        """A parameter's value and closing tag. A string has no quotes, and all else is JSON."""
        kinds, values = self._kinds(case), []
        if "string" in kinds:
            values.append(self._string(case, closing, *unlike))
        if others := sorted(kinds - {"string"}):
            value = self._rules.json(case | {"type": others}, self._root)
            values.append(f"{value} {self._rules.text(closing)}")
        if "boolean" in kinds and not case.keys() & {"const", "enum"}:
            values.append(f'("True" | "False") {self._rules.text(closing)}')
        return values

    def _value(self, schema: Any) -> str:
        """A value in the quoted JSON. Its rule is named first, since a schema may hold itself."""
        key = json.dumps(schema)
        self._rules.spend(len(key) // 16)
        if key not in self._values:
            self._values[key] = name = self._rules.new_name()
            values = [x for case in self._cases(schema) for x in self._quoted(case)]
            self._rules.define(name, self._either(values))
        return self._values[key]

    def _quoted(self, case: dict[str, Any]) -> list[str]:
        self._check(case)
        kinds, quote, values = self._kinds(case), self._form.quote, []
        if kinds & {"array", "object"} and case.keys() & {"const", "enum"}:
            raise self._refusal("a constant list or object")
        if "string" in kinds:
            values.append(f"{self._rules.text(quote)} {self._string(case, quote)}")
        if scalars := [kind for kind in _SCALARS if kind in kinds]:
            bounds = case.keys() & _BOUNDS - {"items", "properties", "additionalProperties"}
            values.append(
                self._rules.json({"type": scalars} | {k: case[k] for k in sorted(bounds)}, {})
            )
        if "object" in kinds:
            values.append(self._pairs(case))
        if "array" in kinds:
            least, most = _range(case, "Items")
            item, top = self._value(case.get("items", True)), "" if most is None else most - 1
            items = f'({item} ("," {item}){{{max(least - 1, 0)},{top}}}){"" if least else "?"}'
            items = f"{item}{'' if least else '?'}" if most == 1 else items
            values.append(f'"[" {"" if most == 0 else items} "]"')
        return values

    def _kinds(self, case: Mapping[str, Any]) -> set[str]:
        kinds = own_kinds({"type": case.get("type")}) or set(ALL_KINDS)
        if not kinds <= ALL_KINDS:
            raise self._refusal(f"the type {case['type']!r:.80}")
        if "const" in case or "enum" in case:
            held = set(map(kind_of, [case["const"]] if "const" in case else case["enum"]))
            kinds &= held | ({"number"} if "integer" in held else set())
        return kinds

    def _string(self, case: Mapping[str, Any], closing: str, *more: str) -> str:
        """A string's characters, and the markup that ends it."""
        self._check(case)
        bounds = [literal(case["const"])] if "const" in case else []
        if "enum" in case:
            bounds.append(f"({' | '.join(literal(x) for x in case['enum'] if isinstance(x, str))})")
        if (span := _range(case, "Length")) != (0, None):
            bounds.append(f"/(?s:.{{{span[0]},{'' if span[1] is None else span[1]}}})/")
        if (pattern := case.get("pattern")) is not None:
            first = "" if pattern.startswith("^") else "(?s:.*)"
            last = "" if pattern.endswith("$") and not pattern.endswith("\\$") else "(?s:.*)"
            inner = pattern[0 if first else 1 : None if last else -1]
            bounds.append(_regex(f"{first}(?:{inner}){last}"))
        if (name := case.get("format")) is not None:
            if name not in _FORMATS:
                raise self._refusal(f"the format {name!r:.80}")
            bounds.append(_regex(_FORMATS[name]))
        return self._rules.until(closing, " & ".join([*(bounds or [ANY_TEXT]), *more]))

    def _either(self, values: list[str]) -> str:
        if not values:
            raise self._refusal("a value that nothing fits")
        return self._rules.either(values)


def _range(case: Mapping[str, Any], what: str) -> tuple[int, int | None]:
    least, most = case.get(f"min{what}", 0), case.get(f"max{what}")
    if not all(type(x) is int and x >= 0 for x in (least, most or 0)) or (
        most is not None and most < least
    ):
        raise ValueError(f"a tool's schema has min{what} {least!r:.40} and max{what} {most!r:.40}")
    return least, most


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"
