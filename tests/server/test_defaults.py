"""A field that a request leaves out takes the checkpoint's value."""

import json

import pytest

from mojax import SamplingParams
from mojax.server.protocol import ChatBody, CompletionBody
from mojax.text.prompts import Prompt
from tests.server.test_access import CHAT, TEXT, bearer
from tests.server.tiny import start_server

HI = {"messages": [{"role": "user", "content": "hi"}]}
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
OWN = {"temperature": 0.6, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.5}


@pytest.mark.parametrize(("kind", "body"), [(ChatBody, HI), (CompletionBody, {"prompt": "a"})])
def test_only_a_given_field_overrides(kind, body):
    defaults = OWN | {"max_tokens": 16, "skip_special_tokens": False}
    for fields in {}, dict.fromkeys(defaults):
        assert kind.read(body | fields).params(defaults) == SamplingParams(**defaults)
    for name, value in NEUTRAL.items():
        expected = SamplingParams(**defaults | {name: value})
        assert kind.read(body | {name: value}).params(defaults) == expected


@pytest.mark.parametrize(
    ("body", "longest", "expected"),
    [
        (HI, None, 2000),
        (HI | {"max_tokens": 3000}, None, 3000),
        (HI | {"max_completion_tokens": 3000}, 2000, 2000),
        (HI | {"min_tokens": 2500}, None, 2500),
        (HI | {"logprobs": True, "top_logprobs": 9, "n": 100}, None, 1000),
        ({"prompt": "a"}, None, 16),
        ({"prompt": "a"}, 5, 5),
    ],
)
def test_the_length_of_an_answer(body, longest, expected):
    body = (ChatBody if "messages" in body else CompletionBody).read(body)
    params = body.params({"max_tokens": 2000}, longest)
    assert body.fit_logprobs(params, [Prompt(None, [1])], 10**6).max_tokens == expected


@pytest.mark.parametrize("source", ["auto", pytest.param("folder", marks=pytest.mark.slow)])
def test_the_command_reads_the_checkpoint_and_the_keys(folder, llm, tmp_path, source):
    for path in folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    (tmp_path / "generation_config.json").write_text(json.dumps(OWN | {"max_new_tokens": 24}))
    flag = f"--generation-config={tmp_path if source == 'folder' else source}"
    with start_server(tmp_path, flag, env={"MOJAX_API_KEY": "a\r\n\nb,c\n"}) as server:
        server.ready()

        def answer(path, body):
            fields = {"seed": 1, "ignore_eos": True, "return_token_ids": True}
            return server.fetch(path, body | fields, bearer("b,c"))[1]["choices"][0]["token_ids"]

        def offline(fields):
            params = SamplingParams(seed=1, ignore_eos=True, max_tokens=24, **fields)
            return llm.chat(HI["messages"], params, use_tqdm=False)[0].outputs[0].token_ids

        assert answer(CHAT, HI) == offline(OWN) != offline(NEUTRAL) == answer(CHAT, HI | NEUTRAL)
        assert len(answer(TEXT, {"prompt": "a"})) == 16
        assert len(answer(CHAT, HI | {"max_tokens": 30})) == (30 if source == "auto" else 24)
        statuses = [server.fetch("/v1/models", None, bearer(key))[0] for key in ("a", "b", "")]
        assert statuses == [200, 401, 401]
