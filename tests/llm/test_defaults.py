"""Sampling defaults come from the checkpoint's generation_config.json."""

import json

import pytest

from mojax import LLM, SamplingParams
from mojax.cli import main
from tests.cli.tiny import LIMIT_OPTIONS, LIMITS, write_model

SETTINGS = {"temperature": 0.6, "top_k": 1, "top_p": None, "max_new_tokens": 3, "do_sample": True}


def folder_with(path, settings):
    (write_model(path) / "generation_config.json").write_text(json.dumps(settings))
    return path


def test_a_call_without_parameters_takes_the_checkpoints(tmp_path):
    llm = LLM(folder_with(tmp_path, SETTINGS), load_format="dummy", **LIMITS)
    wanted = SamplingParams(temperature=0.6, top_k=1, max_tokens=3)
    assert llm.get_default_sampling_params() == wanted
    [own] = llm.generate("Hi")[0].outputs
    [greedy] = llm.generate("Hi", SamplingParams(temperature=0, ignore_eos=True))[0].outputs
    assert (own.token_ids, len(greedy.token_ids)) == (greedy.token_ids[:3], 16)


def test_they_can_be_ignored_or_come_from_another_folder(tmp_path):
    model = folder_with(tmp_path / "model", {"top_p": 0})
    with pytest.raises(
        ValueError, match=r"generation_config\.json: top_p .*generation_config='vllm'"
    ):
        LLM(model, load_format="dummy")
    other = folder_with(tmp_path / "other", {"min_p": 0.1})
    for source, wanted in ("vllm", SamplingParams()), (other, SamplingParams(min_p=0.1)):
        llm = LLM(model, load_format="dummy", generation_config=source, **LIMITS)
        assert llm.get_default_sampling_params() == wanted


def test_a_flag_comes_before_the_checkpoint(tmp_path, capsys):
    command = ["generate", str(folder_with(tmp_path, SETTINGS)), "Hi", "--load-format=dummy"]
    for flags, answer in ([], "AAA\n"), (["--max-tokens=2"], "AA\n"):
        assert main([*command, *LIMIT_OPTIONS, "--logit-bias=65=100", *flags]) == 0
        assert capsys.readouterr().out == answer
