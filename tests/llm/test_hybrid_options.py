"""A model with DeltaNet layers under the options that every family takes."""

import numpy as np
import pytest

import mojax
from mojax.cli import main
from mojax.models.mesh import make_mesh
from tests import fixtures
from tests.llm.helpers import greedy, make_llm, tokens_of
from tests.models.helpers import assert_logits, call, shared_model
from tests.training.test_train import EVERYTHING, assert_pytorchs_steps, like_pytorch

pytestmark = pytest.mark.slow
FAMILY = "qwen3_5_moe_text"
FOLDER, EXPECTED = fixtures.checkpoint(FAMILY), fixtures.expected(FAMILY)


@pytest.fixture(autouse=True)
def one_bucket(monkeypatch):
    monkeypatch.setattr("mojax.engine.sizing.CPU_LADDER", ())


def test_all_kinds_of_parallelism_with_offload():
    """Four devices share two KV heads."""
    layout = {"tensor_parallel_size": 4, "data_parallel_size": 2}
    llm = make_llm(FOLDER, **layout, cpu_offload_gb=1)
    results = llm.generate([EXPECTED["tokens"].tolist()] * 3, greedy(8))
    assert tokens_of(results) == [EXPECTED["greedy"][:8].tolist()] * 3


def test_fp8_weights_and_cache_stay_close():
    model = mojax.load(
        FOLDER, quantization="fp8", mesh=make_mesh(1, 2), enable_expert_parallel=True
    )
    tokens, llm = EXPECTED["tokens"], make_llm(model, kv_cache_dtype="fp8")
    [result] = llm.generate(tokens.tolist(), greedy(1, prompt_logprobs=0))
    found = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], tokens[1:])]
    logits = EXPECTED["logits"][:-1]
    wanted = logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)
    assert 0 < np.median(np.abs(found - wanted)) < 0.2 * wanted.std()


def test_packed_sequences_shorter_than_the_convolution_do_not_meet():
    lengths = [1, 2, 3, 5, 20]
    positions = np.concatenate([np.arange(length) for length in lengths])
    options = {"positions": positions, "segment_ids": np.repeat(range(5), lengths)[None]}
    logits = call(shared_model(FAMILY), EXPECTED["tokens"][None, positions], **options)
    assert_logits(logits[0], EXPECTED["logits"][positions])


def test_training_steps_equal_pytorchs(tmp_path):
    settings = EVERYTHING | {"offload_optimizer": False}
    assert_pytorchs_steps(like_pytorch(FAMILY, tmp_path, **settings), FAMILY)
    assert mojax.load(tmp_path / "out" / "model").config == shared_model(FAMILY).config


def test_a_plan_needs_room_for_each_requests_state(capsys):
    """Beside 69.3 GB of weights, 128 short requests have room for pages, but not for 65 MB each."""
    plan = ["plan", str(fixtures.FOLDER.parent / "configs" / "qwen3.5-35b-a3b"), "--context", "64"]
    assert main([*plan, "--batch", "8"]) == 0
    assert main([*plan, "--batch", "128"]) != 0
    assert "69.3 GB of weights" in capsys.readouterr().err
