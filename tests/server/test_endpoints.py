"""The guards of the completions hold for every other endpoint, each in its protocol's words."""

import contextlib
import re
import select

import anthropic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mojax.server.messages_api import MessagesBody
from mojax.server.protocol import ChatBody, CompletionBody
from mojax.server.responses_api import ResponsesBody
from tests.server.process import Server, finish
from tests.server.simulated import NAME, VOCAB
from tests.server.test_clients import leave
from tests.server.test_refusals import HI, MIB, nested
from tests.server.test_tools import CHAT, MESSAGES, RESPONSES, TOOLS
from tests.text.tiny import BOS

COUNT = f"{MESSAGES}/count_tokens"
GOOD = {
    RESPONSES: {"input": HI, "max_output_tokens": 1},
    MESSAGES: {"messages": HI, "max_tokens": 1},
    COUNT: {"messages": HI},
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [1]},
}
LONG = {RESPONSES: {"max_output_tokens": 60_000}, MESSAGES: {"max_tokens": 60_000}}


def refusal(server, path, body, headers=None, status=400):
    """The error's message."""
    actual, reply = server.fetch(path, body, headers)
    assert actual == status, reply
    assert reply.get("type") == ("error" if path.startswith(MESSAGES) else None)
    return reply["error"]["message"]


@pytest.mark.parametrize("path", GOOD)
def test_guards(simulation, path):
    good = GOOD[path]
    assert simulation.fetch(path, good)[0] == 200
    assert "JSON" in refusal(simulation, path, b"{")
    assert "temprature" in refusal(simulation, path, good | {"temprature": 0})
    assert "nested more than 64" in refusal(simulation, path, good | {"metadata": nested(64)})
    assert "other" in refusal(simulation, path, good | {"model": "other"}, status=404)
    assert "Origin" in refusal(simulation, path, good, {"origin": "http://a.example"}, 403)
    assert "bytes" in refusal(simulation, path, b"", {"content-length": str(4 * MIB + 1)}, 413)


def test_a_grammar_is_not_read_on_the_threads_that_all_requests_need():
    body = CompletionBody.read({"prompt": "a", "structured_outputs": {"grammar": "neither"}})
    params = body.params({})
    assert params.structured_outputs is None and body.needs_compiling(params)


def test_a_full_queue_refuses_them_all(simulation):
    body = {"prompt": "a", "max_tokens": 60_000, "n": 8}
    with contextlib.closing(simulation.send("/v1/completions", body)):
        simulation.wait_for_load(4, 4)
        for path, good in GOOD.items():
            assert "no room" in refusal(simulation, path, good, status=429)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", LONG)
def test_a_client_that_leaves(simulation, path, stream):
    connection = simulation.send(path, GOOD[path] | LONG[path] | {"stream": stream})
    simulation.wait_for_load(1, 0)
    leave(simulation, connection, running=0)


def test_keys_caches_and_a_shutdown():
    def cached(path, key, **fields):
        messages = [{"role": "user", "content": path * 40}]
        body = GOOD[path] | {"input" if path == RESPONSES else "messages": messages} | fields
        usage = server.fetch(path, body, {"x-api-key": key})[1]["usage"]
        return usage.get("cache_read_input_tokens", 0) + usage.get("input_tokens_details", {}).get(
            "cached_tokens", 0
        )

    with Server.simulated({"caching": True}, api_key=["a", "b"], drain_seconds=0) as server:
        server.ready()
        for path, good in GOOD.items():
            for headers in {}, {"x-api-key": "c"}, {"x-api-key": ""}, {"authorization": "a"}:
                assert "API key" in refusal(server, path, good, headers, 401)
            assert server.fetch(path, good, {"authorization": "Bearer b"})[0] == 200
        clients = [(path, key, {}) for path in LONG for key in "ab"]
        clients += [
            (RESPONSES, "a", {"prompt_cache_key": "x"}),
            (MESSAGES, "a", {"cache_salt": "x"}),
        ]
        clients += [(MESSAGES, "a", {"metadata": {"user_id": user}}) for user in "xy"]
        for is_repeat in False, True:
            for path, key, fields in clients:
                assert bool(cached(path, key, **fields)) == is_repeat, (path, key, fields)

        body = GOOD[RESPONSES] | LONG[RESPONSES] | {"stream": True}
        connection = server.send(RESPONSES, body, {"x-api-key": "a"})
        with server.anthropic("a") as client:
            events = client.messages.create(model=NAME, messages=HI, max_tokens=60_000, stream=True)
            server.wait_for_load(2, 0)
            server.process.terminate()
            with pytest.raises(anthropic.APIStatusError, match="shutting down"):
                list(events)
        assert finish(connection)[1][-1]["code"] == "shutting_down"


def block(role, **fields):
    return {"messages": [{"role": role, "content": [fields]}]}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "a"}, "previous_response_id is not supported"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"n": 2}, "n: "),
        (RESPONSES, {"input": []}, "non-empty"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, r"input\[0\].type 'item_reference'"),
        (RESPONSES, {"input": block("user", type="input_image")["messages"]}, "'input_image'"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, r"tools\[0\].type 'web_search'"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text.format needs a schema"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"text": {"format": {"type": "json_object", "schema": {"a": 1}}}}, "schema"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "response_format is not"),
        (MESSAGES, {"return_token_ids": True}, "return_token_ids is not supported"),
        (MESSAGES, {"max_tokens": None}, "max_tokens: Field required"),
        (MESSAGES, block("user", type="image"), r"content\[0\].type 'image'"),
        (MESSAGES, block("user", type="tool_use"), "'tool_use'"),
        (MESSAGES, block("user", type="tool_result", tool_use_id="a", content=[{}]), "type"),
        (MESSAGES, {"tools": [{"type": "bash_20250124"}]}, "bash_20250124"),
        (MESSAGES, {"tools": TOOLS[MESSAGES], "tool_choice": {"type": "tool"}}, "one of the tools"),
        (MESSAGES, {"stop_sequences": ["a"] * 17}, "stop_sequences: .* at most 16"),
        (COUNT, {"system": "a" * MIB}, "first 589,824"),
        ("/tokenize", {"prompt": "a" * MIB}, "first 589,824"),
        ("/tokenize", {"messages": HI}, "either prompt or messages"),
        ("/tokenize", {"prompt": "\ud800"}, "not valid Unicode"),
        ("/tokenize", {"chat_template": "x"}, "chat_template is not supported"),
        ("/detokenize", {"tokens": [VOCAB]}, "from 0 to 999"),
        ("/detokenize", {"tokens": [-1]}, "from 0 to 999"),
        ("/detokenize", {"tokens": [1] * 600_000}, "at most 524,288"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_fields(agent, path, fields, cause):
    assert re.search(cause, refusal(agent, path, GOOD[path] | fields))


def test_tokens_and_back(simulation):
    _, reply = simulation.fetch("/tokenize", {"prompt": "a é", "return_token_strs": True})
    ids, spelled = [BOS, *"a é".encode()], ["<s>", "a", "Ġ", "Ã", "©"]
    assert reply == {"count": 5, "max_model_len": 65536, "tokens": ids, "token_strs": spelled}
    assert simulation.fetch("/detokenize", {"tokens": ids}) == (200, {"prompt": "<s>a é"})
    _, reply = simulation.fetch("/tokenize", {"prompt": "a" * 70_000, "add_special_tokens": False})
    assert reply["count"] == 70_000


_WORDS = "type name function parameters properties required content text role user tool_calls "
_WORDS += "input_schema format json_schema schema strict tool_result thinking effort $ref enum"
_WORD = st.sampled_from(_WORDS.split())
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | _WORD,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORD, inner, max_size=3),
    max_leaves=6,
)
_BODIES = {CHAT: ChatBody, RESPONSES: ResponsesBody, MESSAGES: MessagesBody}
_FIELDS = [
    (path, field.alias or name)
    for path, body in _BODIES.items()
    for name, field in body.model_fields.items()
    if name not in ("logit_bias", "min_tokens") and "penalty" not in name  # the simulation has none
]


@settings(max_examples=120, deadline=None, suppress_health_check=list(HealthCheck))
@given(field=st.sampled_from(_FIELDS), value=_JSON)
def test_no_value_of_any_field_breaks_the_server(agent, field, value):
    path, name = field
    body = GOOD.get(path, GOOD[MESSAGES]) | {"tools": TOOLS[path], name: value}
    assert agent.fetch(path, body)[0] in (200, 400, 404)


@pytest.mark.slow
def test_a_slow_schema_holds_up_no_other_request(agent):
    def slow(seed):
        sizes = {f"p{n}": {"type": "integer", "maximum": seed + 7**20 + n} for n in range(1500)}
        return {
            "messages": HI,
            "max_tokens": 1,
            "structured_outputs": {"json": {"properties": sizes}},
        }

    waiting, answered = [agent.send(CHAT, slow(seed)) for seed in range(2)], 0
    while not select.select([each.sock for each in waiting], [], [], 0)[0]:
        assert agent.fetch(CHAT, GOOD[MESSAGES])[0] == 200
        answered += 1
    assert {status for status, _ in map(finish, waiting)} <= {200, 400} and answered > 3
