import dataclasses
import math

import numpy as np
import pytest

from mojax.engine.sampling.row_options import Options
from mojax.params import OPTION_WORDS, SamplingParams, Word, needs_install, pack_options


def test_defaults_are_vllms():
    params = SamplingParams()
    assert (params.n, params.max_tokens, params.min_tokens, params.seed) == (1, 16, 0, None)
    assert (params.temperature, params.top_k, params.top_p, params.min_p) == (1, 0, 1, 0)
    assert (params.detokenize, params.skip_special_tokens, params.ignore_eos) == (True, True, False)
    assert not needs_install(params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be an integer of at least 1, got 0"),
        ({"n": True}, "n must be an integer .* got True"),
        ({"temperature": -1}, "temperature .* at least 0, got -1"),
        ({"temperature": math.nan}, "temperature .* got nan"),
        ({"temperature": math.inf}, "temperature must be a finite .* got inf"),
        ({"temperature": 10**400}, "temperature must be a finite"),
        ({"temperature": "0.7"}, "temperature .* got '0.7'"),
        ({"top_k": -2}, "top_k .* at least -1, got -2"),
        ({"top_k": 1.5}, "top_k must be an integer .* got 1.5"),
        ({"top_p": 0}, "top_p .* above 0 and at most 1, got 0"),
        ({"top_p": 1.1}, "top_p .* at most 1, got 1.1"),
        ({"min_p": -0.1}, "min_p .* at least 0 and at most 1, got -0.1"),
        ({"seed": 2**64}, f"seed .* to {2**64 - 1}, got {2**64}"),
        ({"max_tokens": 0}, "max_tokens .* at least 1, got 0"),
        ({"min_tokens": 17}, r"min_tokens .* max_tokens \(16\), got 17"),
        ({"stop": ""}, "stop must be a non-empty string, got ''"),
        ({"stop": ["a", 1]}, "stop .* got 1"),
        ({"stop": "a", "detokenize": False}, "stop=.* needs detokenize=True"),
        ({"stop_token_ids": 2}, "stop_token_ids must be a list, got 2"),
        ({"stop_token_ids": [-1]}, "stop_token_ids .* at least 0, got -1"),
        ({"stop_token_ids": range(257), "min_tokens": 1}, "stop_token_ids .* 256 entries, got 257"),
        ({"ignore_eos": "no"}, "ignore_eos must be True or False, got 'no'"),
        ({"repetition_penalty": 0}, "repetition_penalty .* above 0, got 0"),
        ({"presence_penalty": 2.5}, "presence_penalty .* at most 2, got 2.5"),
        ({"frequency_penalty": -3}, "frequency_penalty .* at least -2 .* got -3"),
        ({"logit_bias": [1]}, "logit_bias must be a dict"),
        ({"logit_bias": {"a": 1}}, "key of logit_bias .* got 'a'"),
        ({"logit_bias": {1: math.nan}}, r"logit_bias\[1\] .* got nan"),
        ({"logit_bias": {1: math.inf}}, r"logit_bias\[1\] .* got inf"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias .* 1024 entries, got 1025"),
        ({"logprobs": 21}, "logprobs .* from 0 to 20, got 21"),
        ({"prompt_logprobs": -1}, "prompt_logprobs .* from 0 to 20, got -1"),
    ],
)
def test_bad_values_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        SamplingParams(**options)


def test_other_spellings_are_normalized():
    loose = SamplingParams(
        stop="end",
        stop_token_ids=np.array([3]),
        seed=-1,
        logprobs=True,
        logit_bias={"5": 1},
        top_p=np.float32(0.5),
    )
    assert loose == SamplingParams(
        stop=("end",), stop_token_ids=(3,), logprobs=1, logit_bias={5: 1.0}, top_p=0.5
    )
    assert dataclasses.replace(loose) == loose
    assert SamplingParams(stop=None, stop_token_ids=None) == SamplingParams()


def test_later_edits_to_the_arguments_do_not_reach_the_params():
    stop, bias = ["a"], {1: 2.0}
    params = SamplingParams(stop=stop, logit_bias=bias)
    stop.clear()
    bias.clear()
    assert (params.stop, params.logit_bias) == (["a"], {1: 2.0})


@pytest.mark.parametrize(
    "options",
    [{"stop_token_ids": [0, 9]}, {"logit_bias": {9: 1}}, {"logprobs": 10}, {"prompt_logprobs": 10}],
)
def test_options_must_fit_the_vocabulary(options):
    params = SamplingParams(**options)
    params.check_vocabulary(10)
    with pytest.raises(ValueError, match=f"^{next(iter(options))} .*9"):
        params.check_vocabulary(9)


def test_plain_greedy_packs_to_zeros():
    params = SamplingParams(temperature=0, top_k=5, top_p=0.5, stop="a", prompt_logprobs=1)
    assert pack_options(params, seed=3, prompt_length=9).tolist() == [0] * OPTION_WORDS


def test_huge_values_fit_their_words():
    params = SamplingParams(top_k=2**70, min_tokens=2**70, max_tokens=None)
    row = pack_options(params, seed=2**64 + 1, prompt_length=1)
    assert row[[Word.TOP_K, Word.MIN_TOKENS, Word.SEED_LOW]].tolist() == [2**31 - 1, 2**31 - 1, 1]


def test_the_device_reads_the_words_in_the_hosts_order():
    assert Options._fields == tuple(word.name.lower() for word in Word)
