"""benchmarks/accuracy.py, apart from its peer."""

import numpy as np

import mojax
from benchmarks import accuracy
from tests.llm.helpers import plain_logprobs, random_model
from tests.text.tiny import write_tokenizer


def test_both_paths_score_the_excerpts_and_their_answers(tmp_path, monkeypatch):
    monkeypatch.setattr("mojax.engine.sizing.CPU_LADDER", ())
    model, engine = random_model(), mojax.LLM
    model.source = str(write_tokenizer(tmp_path, add_bos=False))
    monkeypatch.setattr(mojax, "LLM", lambda _, dtype, **sizes: engine(model, **sizes))
    rows, found = accuracy.through_mojax("", "Each token chooses two experts.", 2, 9, 3)
    assert bytes(rows[:, :9].ravel().tolist()) == b"Each toke experts."
    exact = np.array([plain_logprobs(model, row)[np.arange(11), row[1:]] for row in rows])
    for logprobs in found.values():
        shifted = logprobs + (np.arange(11) >= 8)
        assert accuracy.errors(shifted, exact, 3) == {"text": 0, "answers": 1, "worst": 1}
