"""What a family's template writes parses back, however it is cut into pieces or cut off."""

import pytest

from mojax.outputs import ToolCall
from mojax.params import SamplingParams
from mojax.text import TextStream
from mojax.text.turns import read_turn
from tests.text.families import FAMILIES, call, reply_of, tokenizer_of, tool
from tests.text.tiny import EOS

HI = [{"role": "user", "content": "hi"}]
PARAMS = SamplingParams()
FIRST = {
    "city": 'Orléans, "FR"\n',
    "code": "007",
    "max-days": 3,
    "more": {"a": [1.5, True, None, "x,y:{"]},
    "now": False,
}
TOOLS = [
    tool(
        "get_weather",
        {
            "city": {"type": "string"},
            "code": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "max-days": {"type": "integer"},
            "more": {"$ref": "#/$defs/More"},
            "now": {"type": "boolean"},
        },
        ["city"],
        **{"$defs": {"More": {"type": "object"}}},
    ),
    tool("get"),
]
THOUGHT, WORDS = "I need é.\nSo: 1 < 2", "Let me see <b>."
each_family = pytest.mark.parametrize("name", FAMILIES)


def written(name, *, with_calls=True):
    """The ids that the template writes for a full message, and that message's parts."""
    family = FAMILIES[name]
    calls = [("get_weather", FIRST), ("get", {})][: with_calls * (1 + family.is_parallel)]
    thought, words = THOUGHT * family.thinks or None, WORDS * (family.speaks or not calls)
    message = {"role": "assistant", "content": words, "reasoning": thought}
    message["tool_calls"] = [call(*each, id=f"c{n}") for n, each in enumerate(calls)]
    turn = read_turn([*HI, message], tokenizer_of(name), tools=TOOLS, add_generation_prompt=False)
    return reply_of(turn), (thought, words, calls)


def pieces_of(turn, ids, params=PARAMS):
    """Each token's text, as the engine gives it, and why the answer ended."""
    stream = TextStream(
        turn.tokenizer, [], stop=params.stop, skip_special_tokens=params.skip_special_tokens
    )
    pieces = []
    for token in ids:
        pieces.append(stream.push(token, skip=token == EOS))
        if stream.stop_reason:
            break
    pieces[-1] += stream.finish()
    return pieces, "stop" if stream.stop_reason or ids[-1] == EOS else "length"


def plain(parts):
    return parts.reasoning, parts.content, [(x.name, x.arguments) for x in parts.tool_calls]


def parsed(turn, ids, cuts=(), params=PARAMS):
    """The joined parts of an answer that arrives cut at these points."""
    (pieces, reason), parser = pieces_of(turn, ids, params), turn.parser(params)
    cuts = [cut for cut in cuts if cut < len(pieces)]
    deltas = [
        parser.feed(ids[a:b], "".join(pieces[a:b]), reason if b == len(pieces) else None)
        for a, b in zip([0, *cuts], [*cuts, len(pieces)])
    ]
    calls = [each for delta in deltas for each in delta.tool_calls]
    assert len({each.id for each in calls}) == len(calls)
    thought = "".join(delta.reasoning or "" for delta in deltas) or None
    assert (thought, "".join(delta.content for delta in deltas), calls) == parser.total()
    return plain(parser.total())


def said(name, text, *, params=PARAMS, **options):
    """The parts of this reply, whether it comes whole or a token at a time."""
    turn = read_turn(HI, tokenizer_of(name), **{"tools": TOOLS} | options)
    ids = [*turn.tokenizer.encode(text, False), EOS] if isinstance(text, str) else text
    whole = parsed(turn, ids, params=params)
    assert parsed(turn, ids, range(1, len(ids)), params) == whole
    return whole


@each_family
@pytest.mark.parametrize("with_calls", [True, False])
def test_round_trip(name, with_calls):
    ids, expected = written(name, with_calls=with_calls)
    assert said(name, ids) == expected
    assert said(name, ids, params=SamplingParams(skip_special_tokens=False)) == expected
    # Text that may begin a stop string comes late.
    assert said(name, ids, params=SamplingParams(stop=["2<?", ">.?", "\n?", "}?"])) == expected


@pytest.mark.parametrize(
    "name", [x if "qwen" in x else pytest.param(x, marks=pytest.mark.slow) for x in FAMILIES]
)
def test_a_cut_anywhere_changes_nothing(name):
    (ids, expected), turn = written(name), read_turn(HI, tokenizer_of(name), tools=TOOLS)
    for cut in range(1, len(ids)):
        assert parsed(turn, ids, [cut]) == expected


@pytest.mark.parametrize(
    ("name", "opened"),
    [(name, "") for name in FAMILIES]
    + [("qwen", "<think>\n"), ("qwen, spelled", "<think>\n"), ("gemma", "<|channel>thought\n")],
)
def test_what_is_cut_off_is_no_call_and_no_answer(name, opened):
    ids, (thought, words, calls) = written(name)
    tokenizer = tokenizer_of(name)
    turn = read_turn(HI, tokenizer, tools=TOOLS, chat_template_kwargs={"opened": opened})
    ids = ids[len(tokenizer.encode(opened, False)) :]
    for length in range(1, len(ids)):
        its_thought, its_words, its_calls = whole = parsed(turn, ids[:length])
        assert parsed(turn, ids[:length], range(1, length, 5)) == whole
        assert (thought or "").startswith((its_thought or "").rstrip("\ufffd").rstrip())
        assert words.startswith(its_words) and its_calls == calls[: len(its_calls)]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen", " a <think>b</think> c\n", (None, " a <think>b</think> c\n", [])),
        ("qwen", "<think>\n\n</think>\n\na", (None, "a", [])),
        ("qwen", "<think>a <tool_call> b", ("a <tool_call> b", "", [])),
        ("qwen", "a <tool_call>{b}</tool_call> c", (None, "a <tool_call>{b}</tool_call> c", [])),
        ("qwen", '<tool_call>{"name": "f", "arguments": {"a": NaN}}', None),
        ("qwen", "<tool_call>" + "[" * 2000, None),
        ("qwen", '<tool_call>{"name": "f", "arguments": "{}"}', (None, "", [("f", {})])),
        ("qwen", 'a\n<tool_call>{"name": "f"}</tool_call>b', (None, "a\nb", [("f", {})])),
        ("qwen xml", "<tool_call>\n<function=f>\n<parameter=a>\nb\n</parameter>", None),
        (
            "qwen xml",
            "<tool_call><function=get_weather><parameter=city>\n  1</parameter>.\n</parameter>"
            "<parameter=code>None</parameter></function></tool_call>",
            (None, "", [("get_weather", {"city": "  1</parameter>.", "code": None})]),
        ),
        ("gemma", "<|tool_call>call:f{a:None}<tool_call|>", (None, "", [("f", {"a": None})])),
        ("granite", '<tool_call>[{"name": "f"}]\nDone.', (None, "Done.", [("f", {})])),
        ("llama", '{"name": "Ann", "age": 3}', None),
        ("llama", '{"age": 3}', None),
        ("llama", '<|python_tag|>{"name": "f"}; {"name": "g"}', (None, "", [("f", {}), ("g", {})])),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>b<|end|><|start|>assistant<|channel|>commentary to=functions.f "
            '<|constrain|>json<|message|>{"c": 1}<|call|>',
            ("a", "b", [("f", {"c": 1})]),
        ),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", (None, "{}", [])),
        ("gpt-oss", "Hello to=you", None),
        ("gpt-oss", "<|channel|>analysis <|constrain|>json<|message|>a<|end|>", ("a", "", [])),
        ("gpt-oss", "<|channel|>analysis to=functions.f<|message|>{}", (None, "", [("f", {})])),
        ("gemma", "a<|channel>thought\nb<channel|>c", ("b", "ac", [])),
        ("mistral 3", "[THINK]a[/THINK]b[THINK]c[/THINK]d", ("a\nc", "bd", [])),
        ("qwen", '<tool_call>{"name": "f", "city": "Paris"}</tool_call>', None),
        ("granite", '<tool_call>[{"name": "f", "args": {"a": 1}}]', None),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_what_models_really_write(name, text, expected):
    """What is no call stays text."""
    assert said(name, text) == (expected or (None, text, []))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("granite", "<|tool_call|>[@]"),
        ("granite", "<tool_call>[@]\n"),
        ("mistral", "[TOOL_CALLS] [@]"),
        ("llama", "<|python_tag|>@"),
        ("qwen", "<tool_call>@\n"),
    ],
)
def test_each_call_may_have_an_opening_of_its_own(name, form):
    text = form.replace("@", '{"name": "f"}') + form.replace("@", '{"name": "g"}')
    assert said(name, text) == (None, "", [("f", {}), ("g", {})])


def test_a_call_of_gpt_oss_in_its_thought_is_no_answer():
    text = "<|channel|>analysis to=python code<|message|>print(1)<|call|>"
    assert said("gpt-oss", text, tools=None) == ("print(1)", "", [])


@pytest.mark.parametrize(
    ("name", "stop", "count"),
    [
        ("glm 4.5", "<arg_key>", 0),
        ("glm 4.7", "<arg_key>code", 0),
        ("glm 4.7", "</tool_call>", 1),
        ("mistral 3", '{"city', 0),
        ("kimi", '{"city', 0),
    ],
)
def test_a_stop_string_makes_no_call_of_fewer_arguments(name, stop, count):
    ids, (*_, calls) = written(name)
    assert said(name, ids, params=SamplingParams(stop=stop))[2] == calls[:count]


def test_a_tag_that_is_only_spelled_stays_text():
    text = '<think>a</think><tool_call>{"name": "get"}</tool_call>'
    assert said("qwen", [*text.encode(), EOS]) == (None, text, [])


def test_a_call_is_text_where_no_tool_was_offered():
    text = '<tool_call>{"name": "get"}</tool_call>'
    assert said("qwen", text, tools=None) == (None, text, [])


def test_only_the_first_call_counts_unless_parallel():
    for name in "qwen", "granite":
        ids, (thought, words, calls) = written(name)
        assert said(name, ids, parallel_tool_calls=False) == (thought, words, calls[:1])


def test_a_stop_string_ends_the_parts_where_it_ends_the_text():
    text = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>bcd"
    assert said("gpt-oss", text, params=SamplingParams(stop="cd")) == ("a", "b", [])
    ids, (thought, words, calls) = written("qwen")
    params = SamplingParams(stop="</tool_call>")
    assert said("qwen", ids, params=params) == (thought, words, calls[:1])


@pytest.mark.parametrize(
    ("start", "expected"), [("<think>a", ("b", "c")), ("a", (None, "b</think>c"))]
)
def test_a_continued_message_may_be_in_its_thought(start, expected):
    messages = [*HI, {"role": "assistant", "content": start}]
    turn = read_turn(messages, tokenizer_of("qwen"), continue_final_message=True)
    assert parsed(turn, turn.tokenizer.encode("b</think>c", False)) == (*expected, [])


@pytest.mark.parametrize("start", ["", "<think>", "<tool_call>"])
def test_a_stream_keeps_no_text_to_go_over_again(start):
    turn = read_turn(HI, tokenizer_of("qwen, spelled"), tools=TOOLS)
    parser = turn.parser(PARAMS)
    for character in start + "<a>  " * 200:
        parser.feed([ord(character)], character)
        assert len(parser._parser._buffer + parser._parser._body + parser._unplaced) < 20


def test_calls_are_what_the_api_names():
    turn = read_turn(HI, tokenizer_of("qwen"), tools=TOOLS)
    text = '<tool_call>{"name": "get", "arguments": {}}</tool_call>'
    [made] = turn.parser(PARAMS).feed(turn.tokenizer.encode(text, False), text, "stop").tool_calls
    assert made == ToolCall(made.id, "get", {}) and made.id.startswith("call_")
