"""Reads the JSON objects of a request. A field that is null counts as absent."""

import functools
import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mojax.server.errors import ApiError
from mojax.text import Tokenizer
from mojax.text.messages import MAX_DEPTH, MAX_VALUES

Json = dict[str, Any]

# What an object may lack, with the values that do not ask for it.
_HARMLESS: dict[str, list[Any]] = {
    "annotations": [[]],
    "background": [False],
    "best_of": [1],
    "defer_loading": [False],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "suffix": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "truncation": ["disabled"],
}


class Fields(BaseModel):
    """An object. A field that it neither has nor ignores is refused by name."""

    model_config = ConfigDict(strict=True)
    # These change no answer.
    IGNORED: ClassVar[frozenset[str]] = frozenset({
        "cache_control", "include_obfuscation", "metadata", "parallel_tool_calls", "prediction",
        "prompt_cache_options", "prompt_cache_retention", "service_tier", "store",
    })  # fmt: skip

    @classmethod
    def read(cls, fields: Any, path: str = "") -> Self:
        """Check a JSON object. `path` says where in the body it is."""
        if not isinstance(fields, dict):
            where = path.rstrip(".") or None
            raise ApiError(400, f"{where or 'the body'} must be a JSON object", param=where)
        known, given = _names(cls), {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in known:
                given[name] = value
            elif name not in cls.IGNORED and value not in _HARMLESS.get(name, ()):
                raise unsupported(path + name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = f"{path}{first['loc'][0]}"
            raise ApiError(400, f"{name}: {first['msg']}", param=name) from None


class RequestBody(Fields):
    """The outermost object."""

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Read a request's bytes."""
        try:
            fields = json.loads(data)
            _check_nesting(fields)
        except RecursionError:
            message = f"the body's JSON is nested more than {MAX_DEPTH} deep"
            raise ApiError(400, message) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        return cls.read(fields)


def read_typed(fields: Any, path: str, kinds: dict[str, type[Fields]], default: str = "") -> Any:
    """Check an object as the one of `kinds` that its `type` names."""
    kind = (fields.get("type") or default) if isinstance(fields, dict) else next(iter(kinds))
    if not isinstance(kind, str) or kind not in kinds:
        raise unsupported(f"{path}type", f" {kind!r:.80}")
    return kinds[kind].read(fields, path)


def unsupported(param: str, value: str = "") -> ApiError:
    """The refusal of a field, or of one of its values."""
    message = f"{param}{value} is not supported by this server"
    return ApiError(400, message, code="unsupported_parameter", param=param)


def need(tokenizer: Tokenizer | None, purpose: str) -> Tokenizer:
    """Refuse what cannot be done without a tokenizer."""
    if tokenizer is None:
        raise ApiError(400, f"{purpose} needs a tokenizer, and this server takes only token ids")
    return tokenizer


@functools.cache
def _names(kind: type[Fields]) -> set[str]:
    return {field.alias or name for name, field in kind.model_fields.items()}


def _check_nesting(fields: Any) -> None:
    """Refuse more than a chat may hold. If too deep, raise as the parser does at its own limit."""
    level: list[Any] = [[fields]]
    room = MAX_VALUES
    for _ in range(MAX_DEPTH + 1):
        level = [
            value
            for outer in level
            for value in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(value, (list, dict))
        ]
        if (room := room - len(level)) < 0:
            message = f"the body has too many values: more than {MAX_VALUES:,} lists and objects"
            raise ApiError(400, message)
    if level:
        raise RecursionError
