"""Reads the text of calls into names and arguments, and writes it from them."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mojax.text.markup import NAME, CallFormat
from mojax.text.tools import ALL_KINDS, Tool, kind_of, parameter_kinds

Call = tuple[str, dict[str, Any]]

PLACEHOLDER = re.compile(r"((?<!\[CALL_)ID|NAME|INDEX|ARGUMENTS|(?<![\[_])CALLS?|KEY|VALUE|~)")
_PATTERNS = {
    "NAME": f"(?P<name>{NAME})",
    "INDEX": r"\d+",
    "ARGUMENTS": "(?P<arguments>.*)",
    "KEY": r"(?P<key>[^<>\n]+)",
    "~": r"\s*+",
}
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_DECODER = json.JSONDecoder(strict=False)  # models put line breaks in strings
_BESIDE_ARGUMENTS = {"name", "type", "id"}


def read_calls(
    form: CallFormat, opening: str, text: str, tools: Mapping[str, Tool], *, is_closed: bool
) -> tuple[list[Call], str]:
    """The calls in the text that follows an opening, and any words after them.

    Raises ValueError if it is not calls. Unless it `is_closed`, a stop string may have cut it.
    """
    way = form.ways[opening]
    try:
        if "CALL" in "".join(PLACEHOLDER.findall(way)):
            calls, rest = _json_calls(form, text, None if opening else tools)
        else:
            pieces = [text] if form.close else text.split(opening)
            calls, rest = [_named_call(form, way, x, tools, is_closed) for x in pieces], ""
        json.dumps(calls, allow_nan=False)
    except RecursionError:
        raise ValueError("a call is nested too deep") from None
    return calls, rest


def write_calls(form: CallFormat, calls: Sequence[Call]) -> str:
    """The calls as the model would write them, in a format whose arguments are JSON."""
    opening, way = next(iter(form.ways.items()))
    dump = functools.partial(json.dumps, ensure_ascii=False, default=str)
    objects = [dump({"name": name, form.arguments_key: values}) for name, values in calls]

    def write(index: int) -> str:
        name, values = calls[index]
        words = {"NAME": name, "INDEX": str(index), "ID": f"{index:09}", "~": ""}
        words |= {"ARGUMENTS": dump(values), "CALL": objects[index]}
        words |= {"CALLS": ", ".join(objects)} if is_list(form) else {}
        return opening + PLACEHOLDER.sub(lambda match: words[match[0]], way) + form.close

    written = map(write, range(1 if is_list(form) else len(calls)))
    return form.before + (form.between or "").replace("~", "").join(written) + form.after


def is_list(form: CallFormat) -> bool:
    """Whether one opening is followed by all of a reply's calls."""
    return any("CALLS" in PLACEHOLDER.findall(way) for way in form.ways.values())


def _json_calls(
    form: CallFormat, text: str, known: Mapping[str, Tool] | None
) -> tuple[list[Call], str]:
    """Without markup before it, an object is a call only if it names a `known` tool."""
    openings = "".join(f"|{re.escape(opening)}" for opening in form.ways if opening)
    between = re.compile(rf"(?:[\s,;]{openings})*+")  # a model may open each call anew
    objects, end = [], len(text) - len(text.lstrip())
    while text.startswith(("{", "["), end):
        value, end = _DECODER.raw_decode(text, end)
        objects += value if isinstance(value, list) else [value]
        gap = between.match(text, end)
        end = gap.end() if gap else end
    calls = []
    for each in objects or [None]:
        name = each.get("name") if isinstance(each, dict) else None
        if not name or not isinstance(name, str) or (known is not None and name not in known):
            raise ValueError("a call has no name")
        arguments = each.get("arguments", each.get("parameters"))
        if not each.keys() & {"arguments", "parameters"} and each.keys() - _BESIDE_ARGUMENTS:
            raise ValueError("a call's arguments are under another key")
        calls.append((name, _object(arguments) if arguments else {}))
    return calls, text[end:]


def _named_call(
    form: CallFormat, way: str, text: str, tools: Mapping[str, Tool], is_closed: bool
) -> Call:
    match = re.fullmatch(form.pattern or _pattern(way), text.strip(), re.DOTALL)
    if not match:
        raise ValueError("a call is malformed")
    name, arguments = match["name"], match["arguments"].strip()
    if not is_closed and way.endswith("ARGUMENTS") and (form.parameter or not arguments):
        raise ValueError("nothing shows that a call has all its arguments")
    if form.parameter:
        return name, _parameters(form.parameter, arguments, tools.get(name))
    return name, _object(_as_json(arguments, form.quote) if form.quote else arguments or {})


def _object(arguments: Any) -> dict[str, Any]:
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are no object")
    return arguments


@functools.cache
def _pattern(way: str) -> str:
    """A regular expression for a format's string, which is loose about whitespace."""
    way = re.sub(r"[\s~]+", "~", re.sub(r"[\s~]*ARGUMENTS[\s~]*", "ARGUMENTS", way.strip()))
    return "".join(_PATTERNS.get(part) or re.escape(part) for part in PLACEHOLDER.split(way))


def _parameters(parameter: str, text: str, tool: Tool | None) -> dict[str, Any]:
    before, after = parameter.split("VALUE")
    pad = "\n" * before.endswith("\n")
    head, tail = re.compile(_pattern(before)), after.strip("\n~")
    # A value may hold the closing tag, unless another parameter follows that.
    end = re.compile(rf"{re.escape(tail)}\s*+(?={re.escape(before.partition('KEY')[0])}|\Z)")
    arguments, at = {}, 0
    while at < len(text):
        if not (start := head.match(text, at)) or not (stop := end.search(text, start.end())):
            raise ValueError("a parameter is malformed")
        value = text[start.end() : stop.start()].removeprefix(pad).removesuffix(pad)
        kinds = parameter_kinds(tool, start["key"]) if tool else ALL_KINDS
        arguments[start["key"]], at = _typed(value, kinds), stop.end()
    return arguments


def _typed(text: str, kinds: frozenset[str]) -> Any:
    """Only its schema tells whether a parameter's 1 is a number or a string."""
    with contextlib.suppress(ValueError, RecursionError):
        value = _DECODER.decode(_PYTHONS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
        if not isinstance(value, str) and (kind_of(value) in kinds or "string" not in kinds):
            return value
    return text


def _as_json(text: str, quote: str) -> str:
    """JSON from Gemma's dialect. transformers' reader of it fails at a key such as `max-age`."""
    parts = text.split(quote)
    parts[1::2] = map(json.dumps, parts[1::2])
    for index in range(0, len(parts), 2):
        keyed = re.sub(r"(?<=[{,])\s*+([^{}\[\],:\"]++)(?=:)", _quoted, parts[index])
        parts[index] = re.sub(r"(?<=[:,\[])None(?=[,\]}])", "null", keyed)
    return "".join(parts)


def _quoted(match: re.Match[str]) -> str:
    return json.dumps(match[1].strip())
