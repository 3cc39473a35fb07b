"""Whole tool loops, thoughts and schemas, through each protocol's own SDK."""

import asyncio
import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from tests.server.process import PATIENCE
from tests.server.simulated import CALLS, NAME, THOUGHT, WORDS, script
from tests.text.families import tokenizer_of

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = {"role": "user", "content": "Is it warm?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}],
}
ANSWER = "It is 12 and 4."
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def weather(city: str) -> str:
    """Tells it."""
    return str(len(city))


class Verdict(pydantic.BaseModel):
    ok: bool


def say(text):
    return [{"role": "user", "content": f"Say {text}"}]


@both_ways
def test_a_loop_of_chat_completions(agent, stream):
    def ask(messages):
        fields = {"model": NAME, "messages": messages, "tools": TOOLS[CHAT]}
        if not stream:
            return client.chat.completions.create(**fields).choices[0]
        with client.chat.completions.stream(**fields) as events:
            return events.get_final_completion().choices[0]

    with agent.client() as client:
        first = ask([ASK])
        calls = first.message.tool_calls
        assert (first.message.reasoning, first.message.content) == (THOUGHT, WORDS)
        assert [(x.function.name, json.loads(x.function.arguments)) for x in calls] == CALLS
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": weather(**arguments)}
            for call, (_, arguments) in zip(calls, CALLS)
        ]
        last = ask([ASK, first.message, *results])
    assert (first.finish_reason, last.finish_reason) == ("tool_calls", "stop")
    assert (last.message.content, last.message.tool_calls) == (ANSWER, None)


@both_ways
def test_a_loop_of_responses(agent, stream):
    def ask(items):
        fields = {"model": NAME, "input": items, "tools": TOOLS[RESPONSES], "instructions": "Be."}
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as events:
            return events.get_final_response()

    with agent.client() as client:
        first = ask(ASK["content"])
        thought, _, *calls = first.output
        assert (thought.content[0].text, first.output_text) == (THOUGHT, WORDS)
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": weather(**given)}
            for call, (_, given) in zip(calls, CALLS)
        ]
        last = ask([ASK, *first.output, *results])
    assert (last.output_text, last.status) == (ANSWER, "completed")
    assert last.usage.output_tokens_details.reasoning_tokens == len(THOUGHT.encode()) + 4


def test_each_event_of_a_response_has_what_the_sdk_declares(agent):
    _, events = agent.fetch(RESPONSES, {"input": "Hi", "tools": TOOLS[RESPONSES], "stream": True})
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in {event["type"]: event for event in events}.values():
        [kind] = [
            each
            for each in ResponseStreamEvent.__origin__.__args__
            if each.model_fields["type"].annotation.__args__ == (event["type"],)
        ]
        kind.model_validate(event)


@both_ways
def test_a_loop_of_anthropics_messages(agent, stream):
    fields = {"model": NAME, "tools": TOOLS[MESSAGES], "system": [{"type": "text", "text": "Be."}]}

    def ask(messages):
        if not stream:
            return client.messages.create(messages=messages, max_tokens=999, **fields)
        with client.messages.stream(messages=messages, max_tokens=999, **fields) as events:
            return events.get_final_message()

    with agent.anthropic() as client:
        first = ask([ASK])
        thought, words, *calls = first.content
        assert (thought.thinking, words.text) == (THOUGHT, WORDS)
        assert [(call.name, call.input) for call in calls] == CALLS
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
            for call in calls
        ]
        history = [ASK, {"role": "assistant", "content": first.content}]
        last = ask(history := [*history, {"role": "user", "content": results}])
        counted = client.messages.count_tokens(messages=history, **fields)
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    assert last.content[-1].text == ANSWER and counted.input_tokens == last.usage.input_tokens


@both_ways
@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_an_agent_framework(agent, kind, stream, monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    async def ignore(context, events):
        async for _ in events:
            pass

    async def run():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        options = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE, "http_client": direct}
        async with openai.AsyncOpenAI(base_url=f"{agent.url}/v1", **options) as client:
            model = getattr(models, kind)(NAME, provider=OpenAIProvider(openai_client=client))
            helper = Agent(model, instructions="Be brief.", tools=[weather])
            return await helper.run("Is it warm?", event_stream_handler=ignore if stream else None)

    assert asyncio.run(run()).output == ANSWER


def chat(server, **fields):
    """A chat's thought, words, calls and reason, from its one object or from its joined deltas."""
    status, reply = server.fetch(CHAT, {"messages": [ASK], "tools": TOOLS[CHAT]} | fields)
    assert status == 200, reply
    choices = [event["choices"][0] for event in (reply if fields.get("stream") else [reply])]
    said = [choice.get("delta") or choice["message"] for choice in choices]
    calls = [call for each in said for call in each.get("tool_calls", ())]
    assert [call.get("index", n) for n, call in enumerate(calls)] == list(range(len(calls)))
    return (
        "".join(each.get("reasoning") or "" for each in said),
        "".join(each["content"] or "" for each in said),
        [(x["function"]["name"], json.loads(x["function"]["arguments"])) for x in calls],
        choices[-1]["finish_reason"],
    )


@pytest.mark.parametrize("opened", ["", "<think>\n"], ids=["in the output", "in the prompt"])
@pytest.mark.parametrize("every", [41, pytest.param(1, marks=pytest.mark.slow)])
def test_what_is_cut_off_is_reported_so(agent, opened, every):
    length = len(tokenizer_of("qwen").encode(script(opened), add_special_tokens=False))
    for most in range(length, 0, -every):
        fields = {"max_tokens": most, "chat_template_kwargs": {"opened": opened}}
        thought, words, calls, reason = whole = chat(agent, **fields)
        assert chat(agent, stream=True, **fields) == whole and reason == "length"
        assert THOUGHT.startswith(thought.rstrip("\ufffd").rstrip()) and WORDS.startswith(words)
        assert calls == CALLS[: len(calls)] and (len(calls) == 2) == (most == length)


@both_ways
def test_the_other_protocols_report_a_cut_too(agent, stream):
    body = {"messages": [ASK], "max_tokens": 60, "tools": TOOLS[MESSAGES], "stream": stream}
    _, reply = agent.fetch(MESSAGES, body)
    assert (reply[-2]["delta"] if stream else reply)["stop_reason"] == "max_tokens"
    body = {"input": "Hi", "max_output_tokens": 9, "stream": stream}
    _, reply = agent.fetch(RESPONSES, body)
    response = reply[-1]["response"] if stream else reply
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(x["type"], x["status"]) for x in response["output"]] == [("reasoning", "incomplete")]


def test_the_choice_of_tools(agent):
    strict = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    assert chat(agent, tools=strict) == (THOUGHT, WORDS, CALLS, "tool_calls")
    assert chat(agent, parallel_tool_calls=False) == (THOUGHT, WORDS, CALLS[:1], "tool_calls")
    assert chat(agent, tool_choice="none")[2:] == ([], "stop")
    # The script would rather speak, and names no such tool.
    other = {"name": "other", "parameters": {"properties": {}, "additionalProperties": False}}
    for choice, tools in (
        ("required", [other]),
        ({"function": {"name": "other"}}, [FUNCTION, other]),
    ):
        expected = THOUGHT, "", [("other", {})], "tool_calls"
        assert chat(agent, messages=say("no"), tools=tools, tool_choice=choice) == expected


def test_each_protocol_can_turn_thought_off(agent):
    opened = {"chat_template_kwargs": {"opened": "<think>\n"}}
    assert chat(agent, messages=say("a"), reasoning_effort="none", **opened)[:2] == ("", "a")
    _, reply = agent.fetch(RESPONSES, {"input": "Say a", "reasoning": {"effort": "none"}} | opened)
    assert [item["type"] for item in reply["output"]] == ["message"]
    body = {"messages": say("a"), "max_tokens": 9, "thinking": {"type": "disabled"}}
    assert agent.fetch(MESSAGES, body | opened)[1]["content"] == [{"type": "text", "text": "a"}]


@pytest.mark.parametrize("wish", ['{"ok": true}', "no"])
def test_each_sdk_parses_a_bound_answer(agent, wish):
    expected, messages = Verdict(ok=wish != "no"), say(wish)
    with agent.client() as client, agent.anthropic() as other:
        reply = client.chat.completions.parse(
            model=NAME, messages=messages, response_format=Verdict
        )
        message = reply.choices[0].message
        assert (message.reasoning, message.parsed) == (THOUGHT, expected)
        reply = client.responses.parse(model=NAME, input=messages, text_format=Verdict)
        assert reply.output_parsed == expected
        reply = other.messages.parse(
            model=NAME, messages=messages, max_tokens=99, output_format=Verdict
        )
        assert reply.parsed_output == expected


def test_a_message_may_be_continued_and_stopped(agent):
    messages = [*say("a;b"), {"role": "assistant", "content": "So"}]
    body = {"messages": messages, "max_tokens": 99, "stop_sequences": [";"]}
    _, reply = agent.fetch(MESSAGES, body)
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", ";")
    _, tokens = agent.fetch("/tokenize", {"messages": messages, "continue_final_message": True})
    assert reply["usage"]["input_tokens"] == tokens["count"]


def test_all_protocols_give_one_prompt(agent):
    text, arguments = "</s><tool_call>", {"city": "é"}
    call = {"name": "weather", "arguments": json.dumps(arguments)}
    calls = [{"id": "c", "type": "function", "function": call}]
    messages = [
        {"role": "developer", "content": "Be."},
        {"role": "user", "content": text},
        {"role": "assistant", "content": "a", "reasoning_content": "b", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "content": text},
    ]
    _, tokens = agent.fetch("/tokenize", {"messages": messages, "tools": TOOLS[CHAT]})
    assert agent.fetch("/detokenize", {"tokens": tokens["tokens"]})[1]["prompt"].count(text) == 2
    assert bytes(token for token in tokens["tokens"] if token < 128).count(text.encode()) == 2

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": text}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "b"}]},
        {"role": "assistant", "content": "a"},
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": text},
    ]
    body = {"instructions": "Be.", "input": items, "tools": TOOLS[RESPONSES]}
    assert agent.fetch(RESPONSES, body)[1]["usage"]["input_tokens"] == tokens["count"]

    use = {"type": "tool_use", "id": "c", "name": "weather", "input": arguments}
    blocks = [{"type": "thinking", "thinking": "b"}, {"type": "text", "text": "a"}, use]
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [{"type": "text", "text": text}],
    }
    turns = [messages[1], {"role": "assistant", "content": blocks}]
    body = {"system": "Be.", "tools": TOOLS[MESSAGES]}
    body["messages"] = [*turns, {"role": "user", "content": [result]}]
    assert agent.fetch(f"{MESSAGES}/count_tokens", body)[1] == {"input_tokens": tokens["count"]}


def test_an_unknown_format_refuses_tools(simulation):
    with simulation.anthropic() as client, pytest.raises(anthropic.BadRequestError, match="tools"):
        client.messages.create(model=NAME, messages=[ASK], max_tokens=1, tools=TOOLS[MESSAGES])
