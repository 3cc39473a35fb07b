"""What mojax 0.1.0 saved from a source whose keys disagree is still the model that it ran."""

import json

import pytest

import mojax
from mojax.models.checkpoint import read_config
from tests.models.helpers import ABSENT, assert_same_weights, write_checkpoint, write_config

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
SHORTER = {"original_max_position_embeddings": 32}


def as_it_saved(folder):
    """It wrote its source's config.json, with the dtype under both names."""
    path = folder / "config.json"
    values = json.loads(path.read_text()) | {"dtype": "float32", "torch_dtype": "float32"}
    path.write_text(json.dumps(values, indent=2) + "\n")
    return folder


@pytest.mark.parametrize(
    ("family", "stated", "meant"),
    [
        ("llama", {"rope_theta": 7}, {}),
        ("llama", {"final_logit_softcapping": 30, "hidden_activation": "gelu"}, {}),
        ("llama", {"compression_config": {"quant_method": "awq"}}, {}),
        ("llama", {"transformers_weights": "mine.safetensors"}, {}),
        ("mixtral", {"norm_topk_prob": False, "use_sliding_window": False}, {}),
        ("qwen3", {"use_sliding_window": False}, {"sliding_window": None, "layer_types": None}),
        ("qwen3", {"layer_types": ["full_attention"] * 2},
         {"layer_types": ["full_attention"] * 2, "max_window_layers": 2}),
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.5}}, {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN, **SHORTER}, {"rope_parameters": YARN | SHORTER}),
        ("qwen3", {"rope_scaling": {"factor": 4}}, {"rope_parameters": ABSENT}),
        ("gpt_oss", {"num_experts_per_tok": ABSENT, "experts_per_token": 3},
         {"num_experts_per_tok": 4}),
    ],
)  # fmt: skip
def test_its_config_means_what_it_did(tmp_path, family, stated, meant):
    saved = as_it_saved(write_config(tmp_path / "saved", family, **stated))
    wanted = read_config(write_config(tmp_path / "meant", family, **meant))
    assert read_config(saved).normalized() == wanted.normalized()


def test_it_is_saved_again_without_the_disagreement(tmp_path):
    keys = {"rope_scaling": YARN | {"attn_factor": 0.5}, "embedding_multiplier": 12}
    model = mojax.load(as_it_saved(write_checkpoint(tmp_path / "old", "llama", **keys)))
    mojax.save(model, tmp_path / "new")
    path = tmp_path / "new" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text())))
    assert_same_weights(mojax.load(tmp_path / "new"), model)


@pytest.mark.parametrize(
    ("old", "new"), [("{", '{"rope_theta": 7,'), ("\n}", ',\n  "rope_theta": 7\n}')]
)
def test_a_later_edit_is_checked_like_any_other(tmp_path, old, new):
    path = as_it_saved(write_config(tmp_path, "llama")) / "config.json"
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match="rope_theta is 7 but"):
        read_config(tmp_path)
