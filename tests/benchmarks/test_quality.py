"""benchmarks/quality.py, against the loss of the model's own call."""

import numpy as np
import pytest

from benchmarks import quality
from tests.llm.helpers import make_llm, plain_logprobs, random_model
from tests.text.tiny import write_tokenizer

TEXT = "Each token chooses two of four experts."


def test_losses_are_those_of_the_first_and_last_excerpts(tmp_path):
    model = random_model()
    model.source = str(write_tokenizer(tmp_path, add_bos=False))
    llm = make_llm(model)
    expected = [
        -plain_logprobs(model, tokens)[np.arange(11), tokens[1:]]
        for tokens in (list(TEXT[:12].encode()), list(TEXT[-12:].encode()))
    ]
    found = quality.losses(llm, TEXT, sequences=2, length=12)
    np.testing.assert_allclose(found, np.concatenate(expected), rtol=0, atol=1e-4)
    with pytest.raises(SystemExit, match="has 39 tokens, not 4 x 12"):
        quality.losses(llm, TEXT, sequences=4, length=12)
