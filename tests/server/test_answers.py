"""What the `openai` client gets from a real server, beside what the engine says offline."""

import inspect
import itertools
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from mojax import SamplingParams
from tests.server.tiny import MAX_LEN, NAME, PAGE, POISON, VOCAB, forced, start_server
from tests.text.tiny import BOS, EOS

HI = [{"role": "user", "content": "hi"}]
LETTERS = {str(letter): 50 for letter in b"abcdefghijklmnopqrstuvwxyz"}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def create(endpoint, stream, **fields):
    """The choices as dicts, with a stream's chunks joined; and the usage."""
    fields = {"model": NAME, "temperature": 0, "return_token_ids": True} | fields
    own = inspect.signature(endpoint.create).parameters
    extra = {name: fields.pop(name) for name in list(fields) if name not in own}
    if not stream:
        reply = endpoint.create(**fields, extra_body=extra).to_dict()
        return reply["choices"], reply["usage"]
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": extra}
    *chunks, last = [chunk.to_dict() for chunk in endpoint.create(**fields, **options)]
    assert last["choices"] == [] and {chunk["id"] for chunk in chunks} == {last["id"]}
    choices = {}
    for chunk in chunks:
        [part] = chunk["choices"]
        choice = choices.setdefault(part["index"], {})
        assert chunk["usage"] is None and not choice.get("finish_reason")
        _extend(choice, {"message" if key == "delta" else key: part[key] for key in part})
    return [choices[index] for index in range(len(choices))], last["usage"]


def _extend(whole, part):
    for key, value in part.items():
        if isinstance(value, dict):
            whole[key] = _extend(whole.get(key) or {}, value)
        elif isinstance(value, str | list) and whole.get(key) is not None:
            whole[key] += value
        else:
            whole[key] = value
    return whole


def offline(llm, prompt, **params):
    return llm.generate(prompt, SamplingParams(**{"temperature": 0} | params), use_tqdm=False)


@both_ways
def test_a_chat_equals_the_offline_one(client, llm, stream):
    [expected] = llm.chat(HI, SamplingParams(temperature=0, max_tokens=20), use_tqdm=False)
    [choice], usage = create(client.chat.completions, stream, messages=HI, max_completion_tokens=20)
    assert choice["message"] == {"role": "assistant", "content": expected.outputs[0].text}
    assert choice["token_ids"] == expected.outputs[0].token_ids
    assert choice["finish_reason"] == "length"
    assert choice["prompt_token_ids"] == expected.prompt_token_ids
    assert choice["prompt_token_ids"].count(BOS) == 1
    prompt = len(expected.prompt_token_ids)
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (prompt, 20)
    assert usage["total_tokens"] == prompt + 20


def test_parts_a_developer_and_a_returned_message(client):
    chat = client.chat.completions
    reply = chat.create(model=NAME, messages=HI, max_tokens=1, logit_bias={"65": 100})
    assert (reply.object, reply.model) == ("chat.completion", NAME)
    parts = [{"type": "text", "text": text} for text in ("é", "{{ b }}")]
    messages = [
        {"role": "developer", "content": "x"},
        reply.choices[0].message.model_dump(),
        {"role": "user", "content": parts},
    ]
    [choice], _ = create(chat, False, messages=messages, max_tokens=1)
    turns = bytes(choice["prompt_token_ids"][1:]).split(bytes([EOS]))
    assert turns == [b"system: x", b"assistant: A", "user: é\n{{ b }}".encode(), b"assistant: "]


def test_the_clients_own_stream_helper(client):
    fields = {"model": NAME, "messages": HI, "temperature": 0, "logprobs": True, "n": 2}
    fields |= {"logit_bias": LETTERS, "max_tokens": 6, "stop": "no such text"}
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields) as stream:
        joined = stream.until_done().current_completion_snapshot
    for expected, choice in zip(whole.choices, joined.choices, strict=True):
        assert choice.message.content == expected.message.content
        assert [entry.token for entry in choice.logprobs.content] == list(choice.message.content)


def test_default_lengths(client):
    [choice], _ = create(client.completions, False, prompt="a", logit_bias=LETTERS)
    assert len(choice["text"]) == 16
    for limit in None, 10**9:
        fields = {"messages": HI, "logit_bias": LETTERS, "max_tokens": limit}
        [choice], usage = create(client.chat.completions, False, **fields)
        assert (choice["finish_reason"], usage["total_tokens"]) == ("length", MAX_LEN)


@both_ways
@pytest.mark.parametrize("prompt", ["abc", ["abc", "d"], [5, 6, 7], [[5, 6, 7], [258]]])
def test_each_prompt_gets_n_seeded_answers(client, llm, prompt, stream):
    params = {"n": 3, "seed": 11, "temperature": 1.0, "top_k": 30, "max_tokens": 6}
    results = offline(llm, prompt, **params)
    outputs = [output for result in results for output in result.outputs]
    choices, usage = create(client.completions, stream, prompt=prompt, **params)
    assert [choice["index"] for choice in choices] == list(range(len(outputs)))
    assert [(c["text"], c["token_ids"]) for c in choices] == [
        (o.text, o.token_ids) for o in outputs
    ]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == len(choices)
    assert [c["prompt_token_ids"] for c in choices[::3]] == [r.prompt_token_ids for r in results]
    assert usage["prompt_tokens"] == sum(len(result.prompt_token_ids) for result in results)
    assert usage["completion_tokens"] == sum(len(output.token_ids) for output in outputs)


def test_every_option_and_bucket_edge_equals_offline_and_compiles_nothing(client, server, llm):
    options = [
        {"temperature": 0.9, "top_p": 0.5, "seed": 1},
        {"temperature": 2, "min_p": 0.3, "seed": 2},
        {"temperature": 1e-40, "top_p": 1e-9},
        {"presence_penalty": -2, "frequency_penalty": -1.5},
        {"repetition_penalty": 0.2},
        {"logit_bias": {str(EOS): 100}, "min_tokens": 3},
        {"logit_bias": {str(EOS): 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"logit_bias": {"7": 100}, "stop_token_ids": [7]},
    ]
    before = server.metrics()["compilations_total"]
    for params, length in zip(options, itertools.cycle([1, 2, 8, 9])):
        prompt = list(range(length))
        [expected] = offline(llm, prompt, **params)[0].outputs
        [choice], _ = create(client.completions, False, prompt=prompt, logprobs=1, **params)
        for name in "token_ids", "text", "finish_reason", "stop_reason":
            assert choice[name] == getattr(expected, name), params
    assert server.metrics()["compilations_total"] == before
    assert "Compiling" in server.log.partition("Ready: ")[0]  # so the fixture would see one


@pytest.mark.slow
def test_two_devices_answer_alike_and_compile_nothing(folder, llm):
    with start_server(folder, "--tensor-parallel-size=2") as server, server.client() as client:
        server.ready()
        for length, temperature in itertools.product([1, 2, 8, 9], [0, 0.8]):
            params = {"temperature": temperature, "top_p": 0.9, "seed": 3, "min_tokens": length}
            [result] = offline(llm, [7] * length, **params)
            fields = {"prompt": [7] * length, "echo": True, "logprobs": 2} | params
            [choice], _ = create(client.completions, True, **fields)
            assert choice["token_ids"] == result.outputs[0].token_ids
        assert "Compiling" not in server.log.partition("Ready: ")[2]


@both_ways
@pytest.mark.parametrize(
    ("max_tokens", "text", "reasons"), [(5, "x", ("stop", "abc")), (3, "xab", ("length", None))]
)
def test_the_start_of_a_stop_string_is_held_back(client, max_tokens, text, reasons, stream):
    fields = forced(b"xabcy") | {"max_tokens": max_tokens}
    [choice], _ = create(client.completions, stream, prompt="?", stop="abc", **fields)
    assert (choice["text"], (choice["finish_reason"], choice["stop_reason"])) == (text, reasons)


@both_ways
def test_a_prompt_may_end_inside_a_character(client, stream):
    data = list("a🌶b".encode())
    for split, echo in itertools.product(range(1, 5), [False, True]):
        fields = {"prompt": data[:split], "echo": echo} | forced(data[split:])
        [choice], _ = create(client.completions, stream, **fields)
        assert choice["text"] == "a" * echo + "🌶b"


@both_ways
def test_chat_logprobs(client, llm, stream):
    data = "é!".encode()
    params = forced(data)
    [result] = llm.chat(HI, SamplingParams(temperature=0, logprobs=3, **params), use_tqdm=False)
    fields = {"messages": HI, "logprobs": True, "top_logprobs": 3} | params
    [choice], _ = create(client.chat.completions, stream, **fields)
    content = choice["logprobs"]["content"]
    assert [entry["token"] for entry in content] == [r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert [entry["bytes"] for entry in content] == [[byte] for byte in data]
    for byte, entry, scores in zip(data, content, result.outputs[0].logprobs, strict=True):
        assert entry["logprob"] == pytest.approx(scores[byte].logprob, abs=1e-4)
        best = sorted((score.logprob for score in scores.values()), reverse=True)[:3]
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(best, abs=1e-4)


@both_ways
@pytest.mark.parametrize("top", [0, 20])  # 20 makes the reply a large one
def test_echo_scores_the_prompt_for_every_choice(client, llm, top, stream):
    prompt, params = "é</s>" + "o" * 50, forced(b"xab") | {"logprobs": top, "stop": "abc"}
    [result] = offline(llm, prompt, prompt_logprobs=top, **params)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    scores = result.prompt_logprobs + result.outputs[0].logprobs
    choices, _ = create(client.completions, stream, prompt=prompt, echo=True, n=2, **params)
    for choice in choices:
        assert choice["text"] == prompt + "xab"
        logprobs = choice["logprobs"]
        assert logprobs["tokens"][:4] == ["<s>", r"bytes:\xc3", r"bytes:\xa9", "</s>"]
        assert logprobs["text_offset"] == [0, 0, 0, 1, *range(5, 58)]
        assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
        expected = [each[token].logprob for token, each in zip(tokens[1:], scores[1:])]
        assert logprobs["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
        assert list(map(len, logprobs["top_logprobs"][1:])) == list(map(len, scores[1:]))


@both_ways
def test_echo_with_no_answer(client, stream):
    fields = {"prompt": [97, 98, 258], "echo": True, "logprobs": 1, "max_tokens": 0}
    [choice], usage = create(client.completions, stream, **fields)
    assert (choice["text"], choice["finish_reason"]) == ("ab", "length")
    assert choice["logprobs"]["tokens"] == ["a", "b", "token_id:258"]
    assert usage["completion_tokens"] == 0


def test_cached_tokens_and_the_metrics_count_exactly(client, server):
    before, prompt = server.metrics(), [201] * (3 * PAGE + 1)
    usages = [create(client.completions, stream, prompt=prompt)[1] for stream in (False, True)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 3 * PAGE]
    after = server.metrics()
    expected = {
        "cached_tokens_total": 3 * PAGE,
        "prompt_tokens_total": 2 * len(prompt),
        "generated_tokens_total": 32,
        "time_to_first_token_seconds_count": 2,
        "time_between_tokens_seconds_count": 30,
        "answer_seconds_count": 2,
        'requests_total{status="200"}': 2,
    }
    added = {name: value - before.get(name, 0) for name, value in after.items()}
    assert {name: added[name] for name in expected} == expected
    computed = 2 * (len(prompt) + 15) - 3 * PAGE
    routed = [added[f'expert_tokens_total{{expert="{expert}"}}'] for expert in range(4)]
    assert sum(routed) == added['device_tokens_total{device="0"}'] == computed * 2 * 2  # layers, k


@both_ways
def test_a_nan_request_fails_alone(client, llm, stream):
    def answer(prompt):
        try:
            [choice], _ = create(client.completions, stream, prompt=prompt, max_tokens=40)
        except openai.APIError as error:
            return error.code
        return choice["token_ids"]

    prompts = [[1, 2], [3, POISON], [[4], [POISON]], [5]]
    first, last = (r.outputs[0].token_ids for r in offline(llm, prompts[::3], max_tokens=40))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == [first, "invalid_logits", "invalid_logits", last]


def test_the_client_does_not_retry_a_nan_request(client, server):
    before = server.metrics().get('requests_total{status="500"}', 0)
    with pytest.raises(openai.InternalServerError, match="NaN"):
        client.with_options(max_retries=2).completions.create(model=NAME, prompt=[POISON])
    assert server.metrics()['requests_total{status="500"}'] == before + 1


def test_answers_that_do_not_fit_together_all_finish(client, server, llm):
    before, prompts = server.metrics(), [[1], [2], [3]]
    params = {"max_tokens": MAX_LEN, "ignore_eos": True}
    choices, _ = create(client.completions, True, prompt=prompts, **params)
    expected = [offline(llm, prompt, **params)[0].outputs[0].token_ids for prompt in prompts]
    assert [choice["token_ids"] for choice in choices] == expected
    assert server.metrics()["preemptions_total"] > before["preemptions_total"]


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len, model.vocab_size) == (NAME, MAX_LEN, VOCAB)
    assert client.models.retrieve(NAME) == model
    with pytest.raises(openai.NotFoundError, match=NAME):
        client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="'other'") as caught:
        client.chat.completions.create(model="other", messages=HI, stream=True)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
