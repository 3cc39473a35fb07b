"""A reply's grammar leaves the thought free, and binds the answer and the calls."""

import functools
import random

import jsonschema
import numpy as np
import pytest

from mojax.engine.grammars import Grammars
from mojax.params import SamplingParams
from mojax.structured import StructuredOutputsParams
from mojax.text.turns import read_turn
from tests.text.families import FAMILIES, tokenizer_of, tool
from tests.text.test_replies import HI, TOOLS, each_family, parsed, written
from tests.text.tiny import EOS

BOOLEAN = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
SHORT = {"type": "string", "maxLength": 3}
NODE = {"value": {"type": "integer", "minimum": 1, "maximum": 9}, "next": {"$ref": "#/$defs/Node"}}
PROPERTIES = {
    "unit": {"enum": ["C", "F", 3]},
    "code": {"type": "string", "pattern": "^[a-c]{2}/\\d$"},
    "day": {"type": "string", "format": "date"},
    "note": {"anyOf": [SHORT, {"type": "null"}]},
    "same": {"$ref": "#/properties/note"},
    "list": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
    "node": {"$ref": "#/$defs/Node"},
    "sure": {"type": "boolean"},
}
CLOSED = {"additionalProperties": False}
DEFINITIONS = {"$defs": {"Node": {"type": "object", "properties": NODE, **CLOSED}}}
HARD = [
    tool("go", PROPERTIES, ["unit", "node"], **CLOSED, **DEFINITIONS),
    tool("go_on", {"n": NODE["value"]}, **CLOSED),
]


def strict(tools):
    return [each | {"function": each["function"] | {"strict": True}} for each in tools]


@functools.cache
def grammars_of(name):
    tokenizer = tokenizer_of(name)
    return Grammars(tokenizer, 256 + len(FAMILIES[name].tags.split()))


def bound(name, messages=HI, answer=None, **options):
    """The turn, and a matcher of its grammar."""
    turn = read_turn(messages, tokenizer_of(name), **options)
    params = turn.bind(
        SamplingParams(structured_outputs=answer and StructuredOutputsParams(**answer))
    )
    return turn, grammars_of(name).compile(params.structured_outputs.lark())


def accepts(name, reply, **options):
    turn, matcher = bound(name, **options)
    ids = turn.tokenizer.encode(reply, False) if isinstance(reply, str) else reply[:-1]
    matcher = matcher.deep_copy()
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def walk(matcher, rng):
    """A random reply that the grammar allows, or None if it grew long. Tags are likely."""
    matcher, ids = matcher.deep_copy(), []
    while len(ids) < 400:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        allowed = np.flatnonzero(bits).tolist()
        if matcher.is_accepting() and (allowed.pop() and (not allowed or rng.random() < 0.3)):
            return [*ids, EOS]
        weights = [100 if token > 255 else 0.2 if token in b" \t\r\n" else 1 for token in allowed]
        ids += rng.choices(allowed, weights)
        assert matcher.consume_token(ids[-1])
    return None


@each_family
def test_a_grammar_allows_what_the_template_writes(name):
    (calls, _), (words, _) = written(name), written(name, with_calls=False)
    assert accepts(name, calls, tools=strict(TOOLS)) and accepts(name, words, tools=strict(TOOLS))
    assert accepts(name, calls, tools=[TOOLS[0], *strict(TOOLS[1:])])
    assert accepts(name, words, tools=TOOLS, tool_choice="none")
    assert not accepts(name, calls, tools=TOOLS, tool_choice="none")
    assert not accepts(name, words, tools=TOOLS, tool_choice="required")
    assert not accepts(name, calls, tools=strict([tool("get_weather", {}, ["x"]), TOOLS[1]]))
    is_single = not FAMILIES[name].is_parallel
    assert accepts(name, calls, tools=strict(TOOLS), parallel_tool_calls=False) == is_single


@each_family
@pytest.mark.parametrize("choice", ["required", pytest.param("go", marks=pytest.mark.slow)])
def test_whatever_the_grammar_allows_is_a_valid_call(name, choice):
    options = {"chat_template_kwargs": {"opened": "</think>"}} if "spelled" in name else {}
    (turn, matcher), rng = bound(name, tools=HARD, tool_choice=choice, **options), random.Random(0)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in HARD}
    replies = list(filter(None, (walk(matcher, rng) for _ in range(10))))
    assert len(replies) > 3
    for ids in replies:
        _, words, calls = parsed(turn, ids)
        assert not words and calls, turn.tokenizer.decode(ids)
        assert choice == "required" or [each for each, _ in calls] == [choice]
        for called, arguments in calls:
            jsonschema.validate(
                arguments, schemas[called], format_checker=jsonschema.FormatChecker()
            )


THOUGHT_BEFORE = [*HI, {"role": "assistant", "content": "<think>a</think>b"}, *HI]
SPELLS_A_THOUGHT = [{"role": "user", "content": "<think>"}]


@pytest.mark.parametrize("name", ["qwen", "qwen, spelled"])
@pytest.mark.parametrize(
    ("messages", "opened", "starts"),
    [
        (HI, "<think>\n", {"{ é</think>\n\n"}),
        (HI, "<think>\n\n</think>\n\n", {""}),
        (THOUGHT_BEFORE, "<think>\n", {"{ é</think>\n\n"}),
        (THOUGHT_BEFORE, "", {"", "<think>{ é</think>"}),
        (SPELLS_A_THOUGHT, "", {"", "<think>{ é</think>"}),
    ],
)
def test_the_thought_is_free_and_the_answer_bound(name, messages, opened, starts):
    options = {"messages": messages, "answer": {"json": BOOLEAN}}
    options["chat_template_kwargs"] = {"opened": opened}
    for start in "", "{ é</think>\n\n", "<think>{ é</think>", "\n":
        if not (opened == "<think>\n" and start.startswith("<")):
            assert accepts(name, start + '{"ok": true}', **options) == (start in starts)
        assert not accepts(name, start + '{"ok": 1}', **options)


@each_family
@pytest.mark.parametrize(
    ("answer", "valid"),
    [
        ({"choice": [" a", "b"]}, {" a", "b"}),
        ({"grammar": 'start: "c" | "dd"'}, {"c", "dd"}),
        ({"json": {"const": {"a": 1}}, "disable_any_whitespace": True}, {'{"a": 1}'}),
    ],
    ids=["choice", "grammar", "json"],
)
def test_a_reply_is_the_bound_answer_or_calls(name, answer, valid):
    (turn, matcher), rng = bound(name, answer=answer, tools=strict(HARD[1:])), random.Random(0)
    for ids in filter(None, (walk(matcher, rng) for _ in range(8))):
        _, words, calls = parsed(turn, ids)
        assert (words in valid) != bool(calls), turn.tokenizer.decode(ids)


@each_family
def test_only_the_allowed_tools_can_be_called(name):
    def only(*tools):
        allowed = {"mode": "auto", "tools": list(tools)}
        return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}

    assert not accepts(name, written(name)[0], **only(TOOLS[1]))
    assert accepts(name, written(name, with_calls=False)[0], **only(TOOLS[1]))
    assert not read_turn(HI, tokenizer_of(name), **only(*TOOLS)).binds_calls


@pytest.mark.parametrize("name", ["qwen xml", "glm 4.7"])
@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ["1", "a", 2]},
        {"enum": ["True", "a", False]},
        {"anyOf": [{"type": "string", "pattern": "^[0-9a]$"}, {"type": "integer", "maximum": -1}]},
        {"anyOf": [{"type": "string"}, {"type": "integer", "maximum": -1}]},
    ],
)
def test_a_bare_string_cannot_pass_for_a_value_out_of_bounds(name, schema):
    options = {"tool_choice": "f", "chat_template_kwargs": {"opened": "</think>"}}
    turn, matcher = bound(name, tools=[tool("f", {"a": schema}, ["a"])], **options)
    rng = random.Random(0)
    for ids in (walk(matcher, rng) for _ in range(6)):
        for _, arguments in parsed(turn, ids)[2] if ids else ():
            jsonschema.validate(arguments["a"], schema)


def test_a_chat_that_binds_nothing_has_no_grammar():
    params = SamplingParams()
    assert read_turn(HI, tokenizer_of("qwen"), tools=TOOLS).bind(params) is params


def doubling(depth):
    levels = {f"{n}": {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": levels | {f"{depth}": {"type": "null"}}}


@pytest.mark.parametrize("name", ["qwen xml", "gemma"])
@pytest.mark.parametrize(
    ("schema", "more", "cause"),
    [
        ({"type": "string", "format": "rhyme"}, {}, "rhyme"),
        ({"type": "array", "uniqueItems": True}, {}, "uniqueItems"),
        ({"type": "string", "not": {"const": "a"}}, {}, "'not'"),
        ({"type": "text"}, {}, "'text'"),
        ({"type": "string", "pattern": 1}, {}, "malformed"),
        ({"type": "string", "pattern": "("}, {}, "regex"),
        ({"type": "string", "maxLength": "a"}, {}, "maxLength"),
        ({"oneOf": [SHORT, {"type": "string"}]}, {}, "oneOf"),
        ({"$ref": "#/properties/a"}, {}, "without end"),
        ({"$ref": "other.json"}, {}, "in place of a schema"),
        ({"$ref": "#/$defs/0"}, doubling(15), "too large"),
        ({}, {"minProperties": 2}, "minProperties"),
    ],
)
def test_a_schema_that_cannot_be_held_to_is_refused(name, schema, more, cause):
    with pytest.raises(ValueError, match=cause):
        bound(name, tools=[tool("f", {"a": schema}, ["a"], **more)], tool_choice="required")


@pytest.mark.parametrize("name", ["qwen", "qwen xml", "gemma", "kimi"])
def test_a_schema_brings_only_the_definitions_that_it_needs(name):
    lists = {f"p{n}": {"type": "array", "items": {"$ref": f"#/$defs/D{n}"}} for n in range(300)}
    wordy = {f"D{n}": {"type": "integer", "maximum": n, "title": "a" * 500} for n in range(300)}
    bound(name, tools=[tool("f", lists, **{"$defs": wordy})], tool_choice="required")
    with pytest.raises(ValueError, match=r"schema"):
        bound(name, tools=[tool("f", lists)], tool_choice="required")
