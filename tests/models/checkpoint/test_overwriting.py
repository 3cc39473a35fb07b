"""What `save` must not destroy, or leave behind, in a folder that exists."""

import shutil

import pytest

import mojax
from tests import fixtures
from tests.models.helpers import shared_model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_without_a_model_loses_nothing(tmp_path):
    for name in ("model-a-of-b.safetensors", ".saving-notes"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds no model, but .* model-a-of-b\.safetensors"):
        mojax.save(shared_model("llama"), tmp_path)
    (tmp_path / "model-a-of-b.safetensors").rename(tmp_path / "mine.safetensors")
    before = contents(tmp_path)
    mojax.save(shared_model("llama"), tmp_path)
    assert contents(tmp_path).items() > before.items()


def test_saving_again_mends_a_replacement_that_was_killed(tmp_path):
    folder = shutil.copytree(fixtures.checkpoint("mixtral"), tmp_path / "model")
    (old := folder / ".saving-0123abcd" / "old").mkdir(parents=True)
    (folder / "config.json").rename(old / "config.json")
    mojax.save(shared_model("llama"), folder)
    assert contents(folder).keys() == contents(fixtures.checkpoint("llama")).keys()


def test_rounded_weights_do_not_replace_their_originals(tmp_path):
    folder = shutil.copytree(fixtures.checkpoint("llama"), tmp_path / "model")
    with pytest.raises(ValueError, match="fp8 weights would replace those in"):
        mojax.save(mojax.load(folder, quantization="fp8"), folder)
    assert contents(folder) == contents(fixtures.checkpoint("llama"))


def test_the_hubs_cache_is_not_written(tmp_path):
    snapshot = tmp_path / "models--owner--name" / "snapshots" / "abc"
    shutil.copytree(fixtures.checkpoint("llama"), snapshot)
    with pytest.raises(FileExistsError, match="the Hub's cached copy"):
        mojax.save(shared_model("llama"), snapshot)


def test_another_models_generation_config_goes_with_it(tmp_path):
    source = shutil.copytree(fixtures.checkpoint("llama"), tmp_path / "source")
    (source / "generation_config.json").unlink()
    target = shutil.copytree(fixtures.checkpoint("mixtral"), tmp_path / "target")
    mojax.save(mojax.load(source), target)
    assert contents(target).keys() == {"config.json", "model.safetensors"}
