import json

import pytest

from tests.llm.helpers import make_llm, random_model
from tests.text.tiny import write_tokenizer


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """A model that reads and writes bytes, and whose files disagree about EOS."""
    folder = write_tokenizer(tmp_path_factory.mktemp("model"))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 2}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    model = random_model()
    model.source = str(folder)
    return model


@pytest.fixture(scope="package")
def shared_llm(model):
    return make_llm(model)


@pytest.fixture
def llm(shared_llm):
    """One engine for many tests, each of which must leave it idle with every page free."""
    yield shared_llm
    stats = shared_llm.stats()
    assert (stats["running"], stats["waiting"], stats["free_pages"]) == (0, 0, stats["total_pages"])
