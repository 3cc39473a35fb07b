"""Small requests that ask for huge replies, which takes a model of some length."""

import json

import pytest

from mojax.async_llm.jobs import Job
from mojax.server.errors import ApiError
from mojax.server.protocol import ChatBody, CompletionBody
from mojax.server.replies import CompletionReply
from mojax.text.prompts import Prompt
from tests.server.simulated import SimulatedLLM

CHAT = {"messages": [{}], "logprobs": True}
ECHO = {"prompt": "", "echo": True, "max_tokens": 0}


def fit(fields, lengths=(1000,)):
    body = (ChatBody if "messages" in fields else CompletionBody).read(fields)
    prompts = [Prompt(None, [1] * length) for length in lengths]
    return body.fit_logprobs(body.params({}), prompts, max_model_len=101_000).max_tokens


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        (CHAT | {"logprobs": False, "n": 128}, None),
        (CHAT | {"top_logprobs": 19}, 50_000),
        (CHAT | {"top_logprobs": 19, "n": 100}, 500),
        (CHAT | {"top_logprobs": 19, "n": 100, "max_tokens": 500}, 500),
        (CHAT | {"top_logprobs": 9, "max_tokens": 10**9}, 10**9),  # the model's length ends it
        (ECHO | {"logprobs": 20, "n": 47}, 1),
    ],
)
def test_logprobs_within_the_limit(fields, max_tokens):
    assert fit(fields) == max_tokens


@pytest.mark.parametrize(
    ("fields", "lengths", "count"),
    [
        (CHAT | {"top_logprobs": 19, "n": 100, "max_tokens": 501}, [1], "1,002,000"),
        (CHAT | {"top_logprobs": 19, "n": 100, "min_tokens": 501}, [1], "1,002,000"),
        (ECHO | {"logprobs": 20, "n": 48}, [999], "1,008,000"),
        (ECHO | {"logprobs": 9}, [59_999, 49_999], "1,100,000"),
    ],
)
def test_logprobs_beyond_the_limit(fields, lengths, count):
    with pytest.raises(ApiError, match=f"{count} log-probs.* at most 1,000,000") as caught:
        fit(fields, lengths)
    assert (caught.value.status, caught.value.param) == (400, "logprobs")


def test_a_body_of_very_many_objects_is_refused_before_any_is_read():
    def chat(turns):
        return json.dumps({"messages": [{"role": "user", "content": "[{"}] * turns}).encode()

    assert len(ChatBody.parse(chat(65_534)).messages) == 65_534
    with pytest.raises(ApiError, match="more than 65,536 lists and objects"):
        ChatBody.parse(chat(65_535))


def test_the_server_applies_the_limit(simulation):
    body = {"prompt": "a", "max_tokens": 50_000, "logprobs": 20}
    status, reply = simulation.fetch("/v1/completions", body)
    assert status == 400 and "1,050,000 log-probs" in reply["error"]["message"]


def test_an_echoed_prompt_is_decoded_once_for_all_its_answers():
    llm, body = SimulatedLLM(), CompletionBody.read(ECHO | {"n": 50})
    tokenizer, decoded = llm.engine.tokenizer, []
    prompts = [Prompt(None, tokenizer.encode(letter * 100)) for letter in "ab"]
    groups = [llm.engine.submit(prompt, body.params({})) for prompt in prompts]
    job = Job(prompts, groups, streamed=False, arrival=0)
    for choice in job.choices:
        choice.count = 1
    token_bytes = tokenizer.token_bytes
    tokenizer.token_bytes = lambda *given: decoded.append(given) or token_bytes(*given)
    reply = json.loads(CompletionReply(body, job, "", tokenizer).write(job.take(), large=True))
    texts = [tokenizer.decode(prompt.token_ids) for prompt in prompts for _ in range(50)]
    assert [choice["text"] for choice in reply["choices"]] == texts
    assert len(decoded) == sum(len(prompt.token_ids) for prompt in prompts)
