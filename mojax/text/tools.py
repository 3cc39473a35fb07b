"""The tools of a chat, the choice among them, and what their schemas say of each parameter."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from mojax.text.markup import NAME

MAX_TOOLS = 1024
_MAX_NAME = 128
_MOST_CASES = 256  # of a union: a stream waits while they are read, for each parameter of a call
_MODES = "auto", "none", "required"
_KINDS = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array",
    dict: "object", type(None): "null",
}  # fmt: skip
ALL_KINDS = frozenset(_KINDS.values())


class Tool(NamedTuple):
    """A function that the model may call. A strict one's calls always fit `parameters`."""

    name: str
    parameters: Mapping[str, Any]
    is_strict: bool


class Offer(NamedTuple):
    """The tools that a reply may call, whether it must, and whether several times."""

    tools: Mapping[str, Tool]
    is_required: bool = False
    is_parallel: bool = True


def read_offer(given: Sequence[Mapping[str, Any]], choice: Any, is_parallel: Any) -> Offer:
    """Check `tools` and `tool_choice`. With "none", the offer is empty."""
    if len(given) > MAX_TOOLS:
        raise ValueError(f"tools may have at most {MAX_TOOLS:,} entries, got {len(given):,}")
    if not isinstance(is_parallel, bool):
        raise ValueError(f"parallel_tool_calls must be True or False, got {is_parallel!r:.80}")
    tools: dict[str, Tool] = {}
    for index, item in enumerate(given):
        tool = _tool(item, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"tools has two functions named {tool.name!r}")
    if choice in (None, "auto", "none"):
        return Offer({} if choice == "none" else tools, False, is_parallel)
    if not tools:
        raise ValueError(f"tool_choice={reprlib.repr(choice)} needs tools")
    if choice == "required":
        return Offer(tools, True, is_parallel)
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        mode = allowed.get("mode") if isinstance(allowed, Mapping) else None
        if mode not in ("auto", "required") or not isinstance(allowed.get("tools"), list):
            raise ValueError("tool_choice: allowed_tools needs tools, and a mode: auto or required")
        chosen = [_chosen(each, tools) for each in allowed["tools"] or [None]]
        return Offer({tool.name: tool for tool in chosen}, mode == "required", is_parallel)
    tool = _chosen(choice, tools)
    return Offer({tool.name: tool}, True, False)


def function_of(item: Mapping[str, Any]) -> Any:
    """A tool or a call, without OpenAI's wrapping."""
    return item.get("function") or item


def _chosen(choice: Any, tools: Mapping[str, Tool]) -> Tool:
    name = function_of(choice) if isinstance(choice, Mapping) else choice
    name = name.get("name") if isinstance(name, Mapping) else name
    if not isinstance(name, str) or name not in tools:
        raise ValueError(
            f"tool_choice must be {', '.join(_MODES)} or one of the tools, got {choice!r:.100}"
        )
    return tools[name]


def _tool(item: Mapping[str, Any], place: str) -> Tool:
    if (kind := item.get("type", "function")) != "function":
        raise ValueError(f"{place} has the type {kind!r:.80}, but only functions are supported")
    function = function_of(item)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (isinstance(name, str) and len(name) <= _MAX_NAME and re.fullmatch(NAME, name)):
        raise ValueError(
            f"{place} needs a name of up to {_MAX_NAME} letters, digits and _-.:/, got {name!r:.80}"
        )
    for key, wanted, words in (
        ("description", str, "a string"),
        ("parameters", Mapping, "a JSON schema"),
        ("strict", bool, "true or false"),
    ):
        if (value := function.get(key)) is not None and not isinstance(value, wanted):
            raise ValueError(f"{place}: {key} must be {words}, got {reprlib.repr(value)}")
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if schema.get("type", "object") != "object":
        raise ValueError(f"{place}: parameters must be of type object, not {schema['type']!r:.80}")
    return Tool(name, {"type": "object", **schema}, bool(function.get("strict")))


def kind_of(value: Any) -> str:
    """A JSON value's type, by a schema's name for it."""
    return _KINDS.get(type(value), "array")


def referred(reference: Any, root: Mapping[str, Any]) -> Any:
    """The part of a schema that a `$ref` points at, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    schema: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(schema, Mapping):
            schema = schema.get(step.replace("~1", "/").replace("~0", "~"))
        elif (
            isinstance(schema, list)
            and re.fullmatch(r"[0-9]{1,9}", step)
            and int(step) < len(schema)
        ):
            schema = schema[int(step)]
        else:
            return None
    return schema


def _alternatives(schema: Any, root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The schemas that references and unions lead to. A malformed part leads to none."""
    found, seen, stack = [], set(), [schema]
    for _ in range(_MOST_CASES):
        if not stack:
            break
        if isinstance(schema := stack.pop(), Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            parts = [schema.get(key) for key in ("anyOf", "oneOf", "allOf")]
            stack += [
                each for part in parts if isinstance(part, list) for each in part[:_MOST_CASES]
            ]
            stack.append(referred(schema.get("$ref"), root))
            found.append(schema)
    return found


def own_kinds(schema: Mapping[str, Any]) -> set[str]:
    """The types that a schema names, or that its constants have."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    named = schema.get("type")
    names = named if isinstance(named, list) else [named]
    names = [*names, *map(kind_of, values)] if isinstance(values, list) else names
    return {name for name in names if isinstance(name, str)} | (
        {"null"} if schema.get("nullable") else set()
    )


def parameter_kinds(tool: Tool, key: str) -> frozenset[str]:
    """The types that a parameter may have, for formats that write a string without quotes."""
    root, schemas = tool.parameters, []
    for outer in _alternatives(root, root):
        listed = outer.get("properties")
        is_listed = isinstance(listed, Mapping) and key in listed
        schemas.append(outer["properties"][key] if is_listed else outer.get("additionalProperties"))
    kinds = {kind for each in _alternatives({"anyOf": schemas}, root) for kind in own_kinds(each)}
    return frozenset(kinds | {"integer"} if "number" in kinds else kinds) or ALL_KINDS
