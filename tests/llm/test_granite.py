"""Real weights against the answers of transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from mojax import LLM
from tests.llm.helpers import greedy

pytestmark = pytest.mark.hub

GOLDEN = json.loads(Path(__file__).with_name("granite.json").read_text(encoding="utf-8"))
TOLERANCE = 5e-3


def of_tokens(entries, tokens):
    return [entry[token].logprob for entry, token in zip(entries, tokens, strict=True)]


@pytest.mark.parametrize(
    "layout",
    [{}, {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}],
    ids=["one device", "4-way expert parallel"],
)
def test_float32_granite_gives_the_golden_tokens(layout):
    sizes = {"max_model_len": 512, "max_num_batched_tokens": 64, "kv_cache_tokens": 2048}
    llm = LLM(GOLDEN["model"], dtype="float32", **sizes, **layout)
    cases = GOLDEN["cases"]
    params = [greedy(len(case["token_ids"]), logprobs=0, prompt_logprobs=0) for case in cases]
    for case, result in zip(cases, llm.generate([case["prompt"] for case in cases], params)):
        [output] = result.outputs
        assert result.prompt_token_ids == case["prompt_token_ids"]
        assert output.token_ids == case["token_ids"]
        assert output.text == case["text"]
        answer = of_tokens(output.logprobs, output.token_ids)
        np.testing.assert_allclose(answer, case["logprobs"], rtol=0, atol=TOLERANCE)
        prompt = of_tokens(result.prompt_logprobs[1:], result.prompt_token_ids[1:])
        np.testing.assert_allclose(prompt, case["prompt_logprobs"], rtol=0, atol=TOLERANCE)
