import dataclasses
import json
import shutil
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from mojax.models.checkpoint import load, shards
from mojax.models.families import FAMILIES, Naming
from tests import fixtures
from tests.models.helpers import (
    ABSENT,
    assert_logits,
    assert_same_weights,
    call,
    shared_model,
    tensors_of,
    write_checkpoint,
    write_config,
)


@pytest.mark.parametrize(
    "family",
    [
        *("mixtral", "qwen3_moe", "granitemoe", "qwen2_moe", "olmoe", "qwen3_next"),
        *fixtures.SIGMOID_ROUTED,
    ],
)
def test_both_layouts_of_the_experts_load_alike(tmp_path, family):
    original = tensors_of(family)
    stacked = {n: t for n, t in original.items() if "mlp." not in n and "_moe." not in n}
    stacked |= fixtures.expected(f"{family}_stacked")
    assert stacked.keys() != original.keys()
    assert_same_weights(load(write_checkpoint(tmp_path, family, stacked)), shared_model(family))


def test_old_and_new_rope_keys_give_the_same_logits(tmp_path):
    expected = fixtures.expected("llama")
    scaling = json.loads((fixtures.checkpoint("llama") / "config.json").read_text())
    scaling = scaling["rope_parameters"]
    theta = scaling.pop("rope_theta")

    def logits(**rope):
        model = load(write_checkpoint(tmp_path, "llama", rope_parameters=ABSENT, **rope))
        return call(model, expected["tokens"][None])[0]

    assert_logits(logits(rope_theta=theta, rope_scaling=scaling), expected["logits"])
    assert np.abs(logits(rope_theta=10_000, rope_scaling=scaling) - expected["logits"]).max() > 0.1


def test_stored_rope_frequencies_are_skipped(tmp_path):
    tensors = tensors_of("llama")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    assert_same_weights(load(write_checkpoint(tmp_path, "llama", tensors)), shared_model("llama"))


def test_a_family_names_its_own_tensors_and_those_that_it_skips(tmp_path, monkeypatch):
    wanted = shared_model("llama")
    layer = {"mlp_norm.weight": ("ffn_norm",)}
    naming = Naming(prefix="text.", head="text.out", layer=layer, skipped=r"vision\..*")
    monkeypatch.setitem(FAMILIES, "llama", dataclasses.replace(FAMILIES["llama"], naming=naming))
    changes = {"model.": "text.", "lm_head.weight": "text.out"}
    changes["post_attention_layernorm.weight"] = "ffn_norm"
    tensors = {"vision.weight": np.ones(1)} | tensors_of("llama")
    for old, new in changes.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    assert_same_weights(load(write_checkpoint(tmp_path, "llama", tensors)), wanted)


def test_a_tied_embedding_may_be_stored_twice_or_as_the_head(tmp_path):
    tensors = tensors_of("qwen3")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    assert_same_weights(load(write_checkpoint(tmp_path, "qwen3", tensors)), shared_model("qwen3"))
    del tensors["model.embed_tokens.weight"]
    assert_same_weights(load(write_checkpoint(tmp_path, "qwen3", tensors)), shared_model("qwen3"))


@pytest.mark.parametrize(
    ("stated", "asked", "wanted"),
    [
        ({}, "auto", "bfloat16"),
        ({"torch_dtype": "float16"}, "auto", "float16"),
        ({"torch_dtype": "float16", "dtype": "float32"}, "auto", "float32"),
        ({"dtype": "float32"}, jnp.bfloat16, "bfloat16"),
        ({}, "half", "float16"),
        ({}, "float", "float32"),
    ],
)
def test_dtypes(tmp_path, stated, asked, wanted):
    tensors = {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors_of("llama").items()}
    folder = write_checkpoint(tmp_path, "llama", tensors, **{"dtype": ABSENT} | stated)
    model = load(folder, dtype=asked)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {wanted}
    np.testing.assert_array_equal(model.head.weight[...], tensors["lm_head.weight"].astype(wanted))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype must be one of bfloat16, float16, float32, got 'int8'"),
        ({"dtype": "bf61"}, "dtype must be .* got 'bf61'"),
        ({"load_format": "pt"}, "load_format must be 'auto' or 'dummy', got 'pt'"),
        ({"implementation": "triton"}, "implementation .*'triton'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        load(fixtures.checkpoint("llama"), **options)


def test_progress_counts_bytes_and_the_source_is_kept():
    folder, calls = fixtures.checkpoint("qwen3_moe"), []
    model = load(folder, progress=lambda *counts: calls.append(counts))
    total = sum(tensor.nbytes for tensor in tensors_of("qwen3_moe").values())
    assert calls == sorted(set(calls))
    assert calls[0][0] < total
    assert calls[-1] == (total, total)
    assert model.source == str(folder)


def test_tensors_larger_than_a_copy_block(monkeypatch):
    wanted = shared_model("mixtral")
    monkeypatch.setattr(shards, "COPY_BLOCK", 500)
    assert_same_weights(load(fixtures.checkpoint("mixtral")), wanted)


def test_the_model_outlives_its_files(tmp_path):
    model = load(write_checkpoint(tmp_path, "llama"))
    file = tmp_path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert_same_weights(model, shared_model("llama"))


def test_the_host_holds_one_parameter_at_a_time(tmp_path, monkeypatch):
    width = 1 << 15
    tensors = {
        name: np.ones([width if size == 48 else size for size in tensor.shape], np.float32)
        for name, tensor in tensors_of("llama").items()
    }
    write_checkpoint(tmp_path, "llama", tensors, intermediate_size=width)
    # Like an accelerator, this device keeps nothing in the host's NumPy memory.
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda array: jnp.copy(put(array)))
    tracemalloc.start()
    try:
        model = load(tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    largest = max(leaf.nbytes for leaf in jax.tree.leaves(model))
    assert largest <= peak < 2 * largest < sum(tensor.nbytes for tensor in tensors.values())


def refused(folder, message, error=ValueError):
    """Loading fails with this message before any weight has been read."""
    with pytest.raises(error, match=message):
        load(folder, progress=lambda *_: pytest.fail("a weight was read"))


EXPERT = "model.layers.1.block_sparse_moe.experts.3.w3.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {}, f"missing: {EXPERT}$"),
        (lambda w: {EXPERT: w, "model.extra": w}, "unexpected: model.extra$"),
        (lambda w: {EXPERT + "s": w}, f"missing: {EXPERT}; unexpected: {EXPERT}s$"),
        (lambda w: {EXPERT: w.reshape(32, 24)}, rf"{EXPERT} is \[32, 24\] instead of \[24, 32\]"),
        (lambda w: {EXPERT: w.astype(np.int8)}, f"{EXPERT} is I8"),
        (lambda w: {EXPERT: w.astype(jnp.float8_e4m3fn)}, f"{EXPERT} is F8_E4M3"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, edit, message):
    tensors = tensors_of("mixtral")
    tensors |= edit(tensors.pop(EXPERT))
    refused(write_checkpoint(tmp_path, "mixtral", tensors), message)


def test_a_stacked_checkpoint_is_faulted_in_its_own_spelling(tmp_path):
    tensors = {name: t for name, t in tensors_of("qwen3_moe").items() if "mlp." not in name}
    tensors |= fixtures.expected("qwen3_moe_stacked")
    del tensors["model.layers.2.mlp.experts.down_proj"]
    write_checkpoint(tmp_path, "qwen3_moe", tensors)
    refused(tmp_path, "missing: model.layers.2.mlp.experts.down_proj$")


def test_a_config_that_does_not_describe_the_weights(tmp_path):
    write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    refused(tmp_path, r"unexpected: model.layers.1.* and 12 more$")
    write_checkpoint(tmp_path, "llama", tie_word_embeddings=True)
    refused(tmp_path, "lm_head.weight .* differs from model.embed_tokens.weight")
    write_checkpoint(tmp_path, "qwen3", tie_word_embeddings=False)
    refused(tmp_path, "missing: lm_head.weight$")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data[:-1], "is truncated: tensor model.norm.weight ends at byte"),
        (lambda data: data[:100], "is truncated: it ends in its header, at byte 100"),
        (lambda data: b"", "is truncated"),
        (lambda data: b"version 1 of a pointer", "is a Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>", "is not a safetensors file"),
        (lambda data: data.replace(b'"shape"', b'"shade"'), "has a damaged .*shape"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "has a damaged .*lm_head.weight"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, edit, message):
    file = write_checkpoint(tmp_path, "llama") / "model.safetensors"
    file.write_bytes(edit(file.read_bytes()))
    refused(tmp_path, f"model.safetensors {message}")


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(fixtures.checkpoint("qwen3_moe"), tmp_path / "model")


def test_only_the_shards_in_the_index_are_read(sharded):
    save_file({"other": np.ones(1)}, sharded / "consolidated.safetensors")
    assert_same_weights(load(sharded), shared_model("qwen3_moe"))


def test_a_whole_file_beside_an_index(sharded):
    save_file(tensors_of("qwen3_moe"), sharded / "model.safetensors")
    refused(sharded, "has both model.safetensors and the shards")
    for shard in sharded.glob("model-*"):
        shard.unlink()
    assert_same_weights(load(sharded), shared_model("qwen3_moe"))


def test_the_shards_know_better_than_the_index_which_holds_what(sharded):
    first, *_, last = sorted(sharded.glob("*.safetensors"))
    contents = first.read_bytes()
    last.replace(first)
    last.write_bytes(contents)
    assert_same_weights(load(sharded), shared_model("qwen3_moe"))


def test_an_adapter_beside_the_weights(tmp_path):
    (write_checkpoint(tmp_path, "llama") / "adapter_config.json").write_text("{}")
    assert_same_weights(load(tmp_path), shared_model("llama"))
    (tmp_path / "adapter_model.safetensors").touch()
    refused(tmp_path, "has adapter_config.json and adapter_model.safetensors beside")
    (tmp_path / "config.json").unlink()
    refused(tmp_path, "has no config.json: it holds an adapter", FileNotFoundError)


def test_a_missing_or_repeated_shard(sharded):
    first, *_, last = sorted(sharded.glob("*.safetensors"))
    last.unlink()
    refused(sharded, f"has no {last.name}", FileNotFoundError)
    shutil.copy(first, last)
    refused(sharded, f"is in both .*{first.name} and {last.name}")


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({}, "weight_map is missing"),
        ({"weight_map": {"a": 1}}, "weight_map.a must be a string, got 1"),
        ({"weight_map": {"a": "../other.safetensors"}}, "not a file in the folder"),
    ],
)
def test_a_bad_index(sharded, index, message):
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(sharded, f"index.json: .*{message}")


def test_weights_in_another_format(tmp_path):
    (write_config(tmp_path, "llama") / "pytorch_model.bin").touch()
    refused(tmp_path, "has no model.safetensors; .* not pytorch_model.bin", FileNotFoundError)
