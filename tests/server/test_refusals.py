"""Bad requests get an error in OpenAI's shape that names the cause."""

import json
import re

import openai
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mojax.server.protocol import ChatBody, CompletionBody
from tests.server.process import finish
from tests.server.tiny import MAX_LEN, NAME, POISON, VOCAB
from tests.text.tiny import EOS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "hi"}]
GOOD = {CHAT: {"messages": HI, "max_tokens": 1}, TEXT: {"prompt": "hi", "max_tokens": 1}}
TOOL = {"type": "function", "function": {"name": "f"}}
MIB = 2**20


def refusal(result, status=400):
    """The error's message."""
    assert result[0] == status, result
    error = result[1]["error"]
    assert set(error) == {"message", "type", "param", "code"} and len(error["message"]) < 600
    return error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"functions": [TOOL["function"]]},
        {"web_search_options": {}},
        {"modalities": ["audio"]},
        {"extra_body": {"temprature": 0}},
    ],
)
def test_a_field_that_we_lack_is_named(client, fields):
    [name] = fields.get("extra_body", fields)
    with pytest.raises(openai.BadRequestError, match=name) as caught:
        client.chat.completions.create(model=NAME, messages=HI, stream=True, **fields)
    assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")


def test_fields_that_change_nothing_are_accepted(server):
    harmless = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
    harmless |= {"user": "me", "store": False, "audio": None, "n": None, "best_of": 1, "stop": []}
    for path, body in GOOD.items():
        data = b"\xef\xbb\xbf" + json.dumps(body | harmless, indent=1).encode() + b"\r\n"
        assert server.fetch(path, data)[0] == 200


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (TEXT, {"prompt": None}, "prompt: Field required"),
        (TEXT, {"prompt": []}, "prompt must be"),
        (TEXT, {"prompt": {"prompt": "a"}}, "prompt must be"),
        (TEXT, {"prompt": [[]]}, "empty"),
        (TEXT, {"prompt": [1, True]}, "integer token ids"),
        (TEXT, {"prompt": [VOCAB]}, f"token id {VOCAB}"),
        (TEXT, {"prompt": [-(10**30)]}, "token id -1000"),
        (TEXT, {"prompt": "a\ud800"}, "not valid Unicode"),
        (TEXT, {"prompt": ["a", "a" * MAX_LEN]}, f"max_model_len is {MAX_LEN}"),
        (TEXT, {"prompt": "a" * MIB}, "first 65,536: max_model_len"),
        (CHAT, {"messages": HI * 20_000}, "first 65,536: max_model_len"),
        (TEXT, {"prompt": ["a"] * 129}, "at most 128"),
        (TEXT, {"prompt": ["a", "b"], "n": 65}, "at most 128"),
        (CHAT, {"n": 10**12}, "at most 128"),
        (TEXT, {"n": 0}, "n must be"),
        (TEXT, {"max_tokens": 0}, "max_tokens must be"),
        (TEXT, {"max_tokens": "5"}, "max_tokens: Input should be a valid integer"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (TEXT, {"temperature": float("nan")}, "temperature"),
        (TEXT, {"top_p": 0}, "top_p"),
        (TEXT, {"seed": 2**64}, "seed"),
        (TEXT, {"stream": "yes"}, "stream"),
        (TEXT, {"stream_options": {"other": 1}}, "stream_options.other"),
        (TEXT, {"stop": ["a"] * 17}, "stop: .* at most 16"),
        (TEXT, {"stop": "a" * 257}, "stop: .* at most 256"),
        (TEXT, {"stop": ""}, "stop"),
        (TEXT, {"stop_token_ids": [1] * 257}, "stop_token_ids: .* at most 256"),
        (TEXT, {"logit_bias": {str(VOCAB): 1}}, "logit_bias has token id"),
        (TEXT, {"logit_bias": ["x" * 10_000]}, "logit_bias must be"),
        (TEXT, {"logprobs": 21}, "logprobs: .* 20"),
        (TEXT, {"cache_salt": ""}, "cache_salt"),
        (TEXT, {"user": ["a"]}, "user"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"suffix": "x"}, "suffix"),
        (TEXT, {"\ud800" * 10_000: 1}, "ud800"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["hi"]}, r"messages\[0\] must be"),
        (CHAT, {"messages": [*HI, {"role": "critic", "content": "x"}]}, r"messages\[1\].role"),
        (CHAT, {"messages": [{"role": "user"}]}, r"messages\[0\].content"),
        (CHAT, {"messages": [HI[0] | {"tool_calls": [TOOL]}]}, r"messages\[0\].tool_calls"),
        (CHAT, {"messages": [HI[0] | {"content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"tool_choice": "required"}, "needs tools"),
        (CHAT, {"reasoning_effort": "huge"}, "reasoning_effort must be"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "needs a schema"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
        (TEXT, {"structured_outputs": {"regex": "("}}, "regex"),
        (TEXT, {"structured_outputs": {"json": {"type": "text"}}}, "compiled: .*: text$"),
        (TEXT, {"structured_outputs": {"json": {"uniqueItems": True}}}, "uniqueItems"),
        (TEXT, {"structured_outputs": {"json": {"const": "a" * 2 * MIB}}}, "limit is 1,048,576"),
        (TEXT, {"structured_outputs": {"structural_tag": "a"}}, "structural_tag is not supported"),
        (TEXT, {"structured_outputs": {}, "response_format": {"type": "json_object"}}, "not both"),
        (TEXT, {"allowed_token_ids": [VOCAB]}, "allowed_token_ids has token id"),
        (TEXT, {"bad_words": ["a" * 257]}, "bad_words"),
        (CHAT, {"chat_template_kwargs": {"refuse": True}}, "Not today"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "may not hold 'chat_template'"),
        (CHAT, {"chat_template_kwargs": {"self": 1}}, "may not hold 'self'"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_fields(server, path, fields, cause):
    assert re.search(cause, refusal(server.fetch(path, GOOD[path] | fields)))


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000, b"1" * 5000], ids=len
)
def test_bad_json(server, data):
    assert "JSON" in refusal(server.fetch(TEXT, data))


def nested(depth, wrap=lambda inner: [inner]):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda x: [0, x], lambda x: {"a": x}], ids=["lists", "objects"])
def test_nesting_is_bounded_anywhere(simulation, wrap):
    assert simulation.fetch(TEXT, GOOD[TEXT] | {"metadata": nested(63, wrap)})[0] == 200
    deep = nested(64, wrap)
    for path, fields in [
        (TEXT, {"metadata": deep}),
        (TEXT, {"prompt": deep}),
        (TEXT, {"logit_bias": deep}),
        (CHAT, {"messages": [{"role": "user", "content": deep}]}),
        (CHAT, {"chat_template_kwargs": {"tools": nested(900, wrap)}}),
    ]:
        assert "nested more than 64" in refusal(simulation.fetch(path, GOOD[path] | fields))


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([{"a": nested(900)}], "nested more than 64"),
        (json.dumps([{"a": nested(900)}]), "nested more than 64"),
        ([json.dumps({"a": nested(900)})], "nested more than 64"),
        ([{"a": nested(58)}] * 2000, "too many values"),
        ([{"a": nested(58)}] * 20, "max_model_len"),
    ],
    ids=["deep", "as text", "each as text", "wide", "long"],
)
def test_what_a_template_would_blow_up_is_refused(server, tools, cause):
    """The template indents its tools, so their text grows with the square of their depth."""
    sent = [
        server.send(CHAT, GOOD[CHAT] | {"chat_template_kwargs": {"tools": tools}}) for _ in range(4)
    ]
    plain = {"chat_template_kwargs": {"tools": [{"name": "f"}]}}
    assert server.fetch(CHAT, GOOD[CHAT] | plain)[0] == 200
    for connection in sent:
        assert cause in refusal(finish(connection))


_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("0a", max_size=2), inner),
    max_leaves=3,
)
_FIELDS = [(CHAT, name) for name in ChatBody.model_fields]
_FIELDS += [(TEXT, name) for name in CompletionBody.model_fields]


@settings(max_examples=200, deadline=None, suppress_health_check=list(HealthCheck))
@given(field=st.sampled_from(_FIELDS), value=_JSON)
def test_no_value_of_any_field_breaks_the_server(server, field, value):
    path, name = field
    status, reply = server.fetch(path, GOOD[path] | {name: value})
    assert status in (200, 400, 404) or reply["error"]["code"] == "invalid_logits"


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"logit_bias": {"1": 1e300, "2": -1e300, "02": float("-inf")}}, 200),
        ({"logit_bias": dict.fromkeys(range(VOCAB), float("-inf"))}, 500),
        ({"temperature": 1e308, "min_p": 5e-324, "top_p": 5e-324, "top_k": 10**30}, 200),
        ({"temperature": 10**400}, 400),
        ({"repetition_penalty": 1e308, "seed": 2**64 - 1, "n": 2}, 200),
        ({"repetition_penalty": 5e-324, "seed": -(2**63)}, 200),
        ({"min_tokens": 10**30, "max_tokens": 10**40, "prompt": [1] * (MAX_LEN - 1)}, 200),
        ({"min_tokens": 1, "stop_token_ids": [t for t in range(257) if t != EOS]}, 200),
        ({"prompt": [1, POISON, 2], "echo": True, "logprobs": 20}, 500),
    ],
)
def test_extreme_values_leave_the_engine_alive(server, fields, status):
    assert server.fetch(TEXT, GOOD[TEXT] | fields)[0] == status


def test_a_large_body_is_refused_before_it_is_sent(server):
    connection = server.send(TEXT, b"", {"content-length": str(4 * MIB + 1)})
    assert "4,194,304 bytes" in refusal(finish(connection), 413)


def test_a_large_body_is_refused_however_it_is_sent(server, client):
    refusal(server.fetch(TEXT, iter([b" " * MIB] * 5)), 413)
    with pytest.raises(openai.APIStatusError, match="max_body_bytes"):
        client.completions.create(model=NAME, prompt="a" * 8 * MIB)
    assert server.fetch(TEXT, json.dumps(GOOD[TEXT]).ljust(4 * MIB))[0] == 200


def test_other_paths_and_methods(server):
    assert "POST /v1/embeddings" in refusal(server.fetch("/v1/embeddings", {}), 404)
    assert "GET /v1/completions" in refusal(server.fetch(TEXT), 405)
