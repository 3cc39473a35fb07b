"""Every template shows a whole tool loop, and the options of a turn are checked."""

import dataclasses

import pytest

from mojax.outputs import ToolCall
from mojax.text.turns import read_turn
from tests.text.families import FAMILIES, call, tokenizer_of, tool
from tests.text.test_chat import each_turn, load
from tests.text.test_replies import HI, TOOLS, each_family


def loop(first="ONE", second="TWO"):
    calls = [call("get_weather", {"city": first}, "x"), call("get", {"a": second}, "y")]
    return [
        {"role": "system", "content": "RULES"},
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "ASIDE", "reasoning": "IDEA", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "y", "content": f"RESULT {second}"},
        {"role": "tool", "tool_call_id": "x", "content": f"RESULT {first}"},
    ]


@each_family
def test_a_tool_loop_shows_in_the_prompt(name):
    tools = [*TOOLS, {"type": "function", "function": {"name": "BARE"}}]
    text = read_turn(loop(), tokenizer_of(name), tools=tools).prompt.text
    counts = {"RULES": 1, "QUESTION": 1, "BARE": 1, "ONE": 2, "TWO": 2, "ASIDE": name != "mistral"}
    assert {word: text.count(word) for word in counts} == counts
    if not FAMILIES[name].is_parallel:
        assert text.index("RESULT ONE") < text.index("TWO") < text.index("RESULT TWO")


@pytest.mark.parametrize(
    ("name", "shown"), [("kimi", "functions.get:1"), ("mistral 3.2", "000000001")]
)
def test_ids_are_spelled_as_the_model_knows_them(name, shown):
    text = read_turn(loop(), tokenizer_of(name), tools=TOOLS).prompt.text
    assert text.count(shown) == 2 and f"{shown}RESULT TWO" in text


@pytest.mark.parametrize("form", [lambda made: made, dataclasses.asdict])
def test_an_outputs_calls_go_back_as_they_are(form):
    def prompt(made):
        messages = [*HI, {"role": "assistant", "tool_calls": [made]}, *HI]
        return read_turn(messages, tokenizer_of("kimi"), tools=TOOLS).prompt

    assert prompt(form(ToolCall("x", "get", {"a": 1}))) == prompt(call("get", {"a": 1}, "x"))


@each_family
def test_tags_in_tools_calls_and_results_stay_text(name):
    tokenizer, tags = tokenizer_of(name), f"{FAMILIES[name].tags} </s>"

    def tokens(text):
        tools = [tool("f", {"a": {"description": text}})]
        ids = read_turn(loop(text, text), tokenizer, tools=tools).prompt.token_ids
        return [token for token in ids if token in tokenizer.added]

    assert tokens(tags) == tokens("a")


def test_system_messages_are_joined_for_a_template_that_takes_one(tmp_path):
    only_first = "{{ message.content if loop.first or message.role != 'system' }}"
    messages = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, *HI]
    turn = read_turn([*messages, messages[0]], load(tmp_path, each_turn(only_first)))
    assert turn.prompt.text == "<s>system: a\n\nb</s>user: hi</s>user: a</s>assistant: "


def test_words_come_before_their_calls_results(tmp_path):
    """Gemma's template writes them after the results, and then ends the model's turn."""
    late = FAMILIES["gemma"].template.replace("{{ m.content }}{% for c", "{% for c")
    late += "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}"
    text = read_turn(loop(), load(tmp_path, late), tools=TOOLS).prompt.text
    assert text.index("ASIDE") < text.index("ONE") and text.endswith("assistant:")


def test_an_unknown_format_refuses_tools(tmp_path):
    tokenizer = load(tmp_path, "{{ tools }}" + each_turn("{{ message }}"))
    with pytest.raises(ValueError, match="tools are not supported for this model"):
        read_turn(HI, tokenizer, tools=TOOLS)
    assert read_turn(HI, tokenizer, tools=[], tool_choice="none").prompt.token_ids


def test_a_given_template_decides_the_format(tmp_path):
    turn = read_turn(HI, load(tmp_path), tools=TOOLS, chat_template=FAMILIES["qwen xml"].template)
    assert turn.markup.calls.parameter and "get_weather" in turn.prompt.text


def test_a_python_function_is_a_tool():
    def add(a: int):
        """Adds.

        Args:
            a: A number.
        """

    assert list(read_turn(HI, tokenizer_of("qwen"), tools=[add]).offer.tools) == ["add"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": "f"}, "list of objects"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [tool("a b")]}, "needs a name"),
        ({"tools": [{"function": "f"}]}, "needs a name"),
        ({"tools": [{"name": "f", "parameters": []}]}, "parameters must be"),
        ({"tools": [tool("f", type="string")]}, "of type object"),
        ({"tools": TOOLS * 2}, "two functions named"),
        ({"tools": TOOLS * 600}, "at most 1,024"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": "other"}, "one of the tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "allowed_tools needs"),
        ({"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}}, "twice"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls"),
        ({"reasoning_effort": "huge"}, "reasoning_effort must be"),
        ({"chat_template": 1}, "chat_template must be"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        read_turn(HI, tokenizer_of("qwen"), **options)


@each_family
def test_a_model_that_spells_its_calls_sees_no_forbidden_tools(name):
    text = read_turn(HI, tokenizer_of(name), tools=TOOLS, tool_choice="none").prompt.text
    assert ("get_weather" in text) == (name not in ("granite", "llama", "qwen, spelled"))


def test_allowed_tools_narrow_the_choice():
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "get"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    turn = read_turn(HI, tokenizer_of("qwen"), tools=TOOLS, tool_choice=choice)
    assert (list(turn.offer.tools), turn.offer.is_required) == (["get"], True)
    assert "get_weather" in turn.prompt.text


SWITCHED = "{{ '<think></think>' if enable_thinking is false }}"
PICKY = "{{ reasoning_effort if reasoning_effort in ('low', 'xhigh') else raise_exception('no') }}"


@pytest.mark.parametrize(
    ("ending", "effort", "shown"),
    [
        (SWITCHED, "none", "<think></think>"),
        (SWITCHED, "low", ""),
        ("<think>{# </think> #}", "none", "<think></think>"),
        ("<think>{# </think> #}", "high", "<think>"),
        (PICKY, "high", "xhigh"),
        (PICKY, "minimal", "low"),
        ("{{ reasoning_effort }}{# <|channel|> #}", "none", "low"),
        ("{{ reasoning_effort }}{# <|channel|> #}", "max", "high"),
    ],
)
def test_the_nearest_effort_that_the_model_has(tmp_path, ending, effort, shown):
    tokenizer = load(tmp_path, "{{ messages[0].content }}" + ending)
    assert read_turn(HI, tokenizer, reasoning_effort=effort).prompt.text == "hi" + shown
