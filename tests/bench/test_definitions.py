"""The requests that either engine gets, at their real sizes."""

import subprocess
import sys

import pytest

from mojax.bench import definitions
from mojax.bench.definitions import DEFAULT_WORKLOADS, Workloads
from tests.bench.recorder import LIMITS, Recorder

GREEDY = {"temperature": 0, "ignore_eos": True, "detokenize": False}
SAMPLED = {"temperature": 1.0, "logprobs": 0}


@pytest.fixture(autouse=True)
def small_workloads():
    """Keeps the real sizes."""


def run(workloads, llm=None, limits=LIMITS, **settings):
    llm = llm or Recorder()
    return dict(Workloads(llm, dict, 1000, limits, **settings).run(workloads)), llm.calls


def decode(batch, prompt):
    return [(batch, prompt, answer, {}) for answer in (96, 96, 24, 24)]


# Each call's requests, prompt length, answer length and sampling.
CALLS = {
    "decode": [
        *(call for batch in (1, 4, 8, 32) for call in decode(batch, 1024)),
        *decode(128, 256),
    ],
    "first_token": [(1, n, 1, {}) for n in (100, 600, 2200, 4500, 8192) for _ in range(4)],
    "long": [(1, 32000, 1, {})] * 3 + decode(1, 32000),
    "turns": [(16, 4200 + 182 * turn, 32, {}) for turn in range(5)],
    "rollouts": [(32, 100, 4, SAMPLED | {"n": 8}), (32, 2000, 320, SAMPLED | {"n": 8})],
    "long_rollouts": [(8, 12000, 160, SAMPLED | {"n": 16})],
    "scoring": [(12, 1500, 1, {"prompt_logprobs": 1})] * 2,
}


@pytest.mark.parametrize("workload", CALLS)
def test_sizes(workload):
    _, calls = run([workload])
    assert [([*map(len, prompts)], params) for prompts, params in calls] == [
        ([prompt] * count, [GREEDY | sampler | {"max_tokens": answer}] * count)
        for count, prompt, answer, sampler in CALLS[workload]
    ]


@pytest.mark.parametrize("names", [["mixed"], ["throughput"], ["mixed", "throughput"]])
def test_mixed_requests_start_with_the_longest_answer(names):
    results, [(prompts, params)] = run(names)
    answers = [p["max_tokens"] for p in params]
    assert answers == sorted(answers, reverse=True)
    assert sorted(zip(map(len, prompts), answers)) == sorted(zip(*definitions.mixed_lengths()))
    assert results["throughput"]["output_tokens"] == 144160


def test_rates_count_every_token():
    results, _ = run(["rollouts", "long_rollouts", "scoring", "first_token", "prefill"])
    for name, key, tokens in (
        ("rollouts", "output_tokens_per_s", 256 * 320),
        ("long_rollouts", "output_tokens_per_s", 128 * 160),
        ("scoring", "tokens_per_s", 12 * 1500),
    ):
        assert results[name][key] == tokens / results[name]["seconds"]
    assert results["prefill"]["tokens_per_s"] == 8192000 / results["first_token_8192"]["ms"]


def test_a_workload_neither_changes_another_nor_leaves_it_a_prefix():
    names = [name for name in DEFAULT_WORKLOADS if name != "prefill"]
    alone = [run([name], scale=10)[1] for name in names]
    assert run(names[::-1], scale=10)[1] == [call for calls in alone[::-1] for call in calls]
    starts = [{tuple(p[:8]) for prompts, _ in calls for p in prompts} for calls in alone]
    assert sum(map(len, starts)) == len(set().union(*starts))


@pytest.mark.parametrize("workload", ["decode", "first_token", "rollouts", "scoring"])
def test_no_timed_prompt_comes_twice(workload):
    starts = [tuple(p[:8]) for prompts, _ in run([workload], scale=10)[1] for p in prompts]
    assert len(starts) == len(set(starts))


def test_each_turn_continues_the_last_with_its_reply():
    _, [(first, _), (second, _), *_] = run(["turns"])
    assert len({tuple(history[:4000]) for history in first}) == 1
    assert [history[:4232] for history in second] == [h + [i] * 32 for i, h in enumerate(first)]


def test_what_is_too_long_for_the_model_is_skipped_unsent():
    results, calls = run(DEFAULT_WORKLOADS, limits=LIMITS | {"max_model_len": 4500}, repeats=1)
    skipped = {name: record["skipped"] for name, record in results.items() if "skipped" in record}
    assert list(skipped) == [
        "first_token_4500", "first_token_8192", "prefill", "first_token_32000",
        "decode_batch_1_at_32000", "turns", "long_rollouts",
    ]  # fmt: skip
    assert skipped["turns"] == "needs max_model_len of 4960, has 4500"
    assert max(len(prompt) for prompts, _ in calls for prompt in prompts) == 2200


def test_short_answers_fail_their_row_and_the_rest_go_on():
    class Curt(Recorder):
        def generate(self, prompts, params, use_tqdm):
            return super().generate(prompts, [p | {"max_tokens": 1} for p in params], use_tqdm)

    results, _ = run(["turns", "scoring"], Curt())
    assert results["turns"] == {"error": "RuntimeError: an answer has 1 of its 32 tokens"}
    assert results["scoring"]["tokens_per_s"] > 0


def test_the_file_stands_alone(tmp_path):
    subprocess.run([sys.executable, "-IS", definitions.__file__], cwd=tmp_path, check=True)
