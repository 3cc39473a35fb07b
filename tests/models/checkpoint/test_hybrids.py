"""The checkpoints of Qwen3.5 and Qwen3-Next: wrappers, shared tensors and norms of 1 + w."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mojax
from mojax.models.checkpoint import eos_token_ids, load, read_config, read_outline
from mojax.models.checkpoint.metadata import INDEX, read_settings
from mojax.models.checkpoint.outline import formats_of, parameters_of
from mojax.models.mesh import make_mesh
from pallas_kernels.quantized import dequantize
from tests import fixtures
from tests.models.fp8 import FP8, SCHEMES
from tests.models.helpers import (
    assert_same_weights,
    shared_model,
    tensors_of,
    write_checkpoint,
    write_config,
)

MOE, DENSE, NEXT = fixtures.HYBRIDS
slow = pytest.mark.slow


def wrap(folder, family, inner=(), **outer):
    """Write the config.json of a multimodal model."""
    text = read_settings(fixtures.checkpoint(family)) | dict(inner)
    wrapper = {"model_type": family.removesuffix("_text"), "vision_config": {"hidden_size": 7}}
    (folder / "config.json").write_text(json.dumps(wrapper | {"text_config": text} | outer))
    return folder


def test_a_published_folder_loads_without_its_other_shards_and_saves_as_text(tmp_path):
    tensors = {n: x for n, x in tensors_of(MOE).items() if "mlp." not in n}
    tensors |= fixtures.expected(f"{MOE}_stacked")
    tensors = {n.replace("model.", "model.language_model."): x for n, x in tensors.items()}
    tensors |= dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones(2))
    save_file(tensors, wrap(tmp_path, MOE, {"mtp_num_hidden_layers": 1}) / "text.safetensors")
    places = dict.fromkeys(tensors, "text.safetensors")
    places |= {"model.visual.merger.norm.bias": "vision.safetensors", "mtp.norm.weight": "mtp"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    model = load(tmp_path)
    assert_same_weights(model, shared_model(MOE))

    mojax.save(model, tmp_path / "saved")
    np.testing.assert_equal(load_file(tmp_path / "saved" / "model.safetensors"), tensors_of(MOE))
    saved = json.loads((tmp_path / "saved" / "config.json").read_text())
    assert (saved["model_type"], saved["mtp_num_hidden_layers"]) == (MOE, 0)
    assert read_config(tmp_path / "saved") == model.config


@pytest.mark.parametrize("is_outer", [False, True])
def test_keys_that_may_stand_at_either_level(tmp_path, is_outer):
    skipped = ["model.language_model.layers.0.linear_attn.in_proj_z"]
    keys = {"dtype": "float16", "tie_word_embeddings": False, "eos_token_id": 7}
    keys["quantization_config"] = {"quant_method": "fp8", "modules_to_not_convert": skipped}
    model = read_outline(wrap(tmp_path, DENSE, **keys) if is_outer else wrap(tmp_path, DENSE, keys))
    assert (model.dtype, model.config.tie_embeddings) == (np.float16, False)
    assert eos_token_ids(tmp_path) == (7,)
    assert [f"layers.{i}.attention.z" in formats_of(model) for i in (0, 2)] == [False, True]


@pytest.mark.parametrize(
    ("inner", "outer", "message"),
    [
        ({}, {"model_type": "qwen4_exp"}, "'qwen4_exp' is not supported; .* qwen3_5, qwen3_5_moe,"),
        ({"model_type": "qwen4_exp_text"}, {}, "'qwen4_exp_text' is not supported"),
        ({}, {"text_config": None}, "text_config is missing"),
        ({"output_gate_type": "sigmoid"}, {}, "output_gate_type 'sigmoid' is not supported"),
        ({"attn_output_gate": False}, {}, "attn_output_gate false is not supported"),
        ({"mlp_only_layers": [0]}, {}, "mlp_only_layers .* not supported"),
        ({"norm_topk_prob": False}, {}, "norm_topk_prob is false, but"),
        ({"layer_types": ["linear_attention", "indexed_attention"]}, {}, "indexed_attention"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, {}, "sliding_attention"),
        ({"head_dim": 12}, {}, "cannot turn 0.25 .* of 12"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor is 0.5 but"),
        ({"linear_num_value_heads": 6}, {}, r"\(6\) must be a multiple of .* \(4\)"),
        ({}, {"quantization_config": {"quant_method": "quark"}}, "'quark' is not supported"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, inner, outer, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        read_config(wrap(tmp_path, MOE, inner, **outer))


def test_a_shared_tensor_that_is_amiss_is_named_once(tmp_path):
    tensors, name = tensors_of(NEXT), "model.layers.0.linear_attn.in_proj_qkvz.weight"
    with pytest.raises(ValueError, match=rf"shape: {name} is \[64, 32\] instead of \[128, 32\]$"):
        load(write_checkpoint(tmp_path, NEXT, tensors | {name: tensors[name][:64]}))
    del tensors[name]
    with pytest.raises(ValueError, match=f"missing: {name}$"):
        load(write_checkpoint(tmp_path, NEXT, tensors))


def test_norms_lose_no_bit_in_bfloat16(tmp_path):
    w = np.linspace(-0.01, 0.01, 32).astype(jnp.bfloat16)
    write_checkpoint(tmp_path, DENSE, tensors_of(DENSE) | {"model.norm.weight": w})
    model = load(tmp_path, dtype="bfloat16")
    np.testing.assert_array_equal(model.norm.weight[...] - 1, np.float32(w))
    assert model.layers[1].attention.q_norm.dtype == np.float32
    assert jax.eval_shape(lambda m: m.norm(m.embedding(jnp.arange(2))), model).dtype == jnp.bfloat16


def test_shards_of_shared_tensors(tmp_path):
    model = load(fixtures.checkpoint(NEXT), mesh=make_mesh(2, 4), fully_sharded=True)
    assert_same_weights(model, shared_model(NEXT))
    mojax.save(model, tmp_path)
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), tensors_of(NEXT))
    with pytest.raises(ValueError, match="2 DeltaNet key heads cannot be shared by 4 devices"):
        load(fixtures.checkpoint(DENSE), mesh=make_mesh(1, 4))


def write_in_fp8(folder, family, scheme, dim=128):
    """Write a checkpoint in FP8, and in `plain` the one that it stands for."""
    heads = ("num_attention_heads", "linear_num_key_heads")
    sizes = dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), dim)
    widths = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    sizes |= dict.fromkeys(("hidden_size", *widths), 256) | dict.fromkeys(heads, 2)
    sizes |= {"linear_num_value_heads": 4}
    outline = read_outline(write_config(folder, family, **sizes))
    mojax.save(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), outline), folder)
    stated, block, suffix = SCHEMES[scheme]
    rng, stored, meant = np.random.default_rng(0), {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        stored[name] = meant[name] = rng.standard_normal(tensor.shape, np.float32)
        if name.endswith(tuple(f"_{x}.weight" for x in ("proj", "qkv", "qkvz", "z"))):
            units = np.minimum(block or tensor.shape, tensor.shape)
            scales = np.float32(rng.uniform(1, 2, tensor.shape // units))
            stored[name], stored[name + suffix] = stored[name].astype(FP8), scales
            meant[name] = np.float32(stored[name]) * np.kron(scales, np.ones(units, np.float32))
    write_checkpoint(folder / "plain", family, meant, **sizes)
    return write_checkpoint(folder, family, stored, **sizes, quantization_config=stated)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        (NEXT, "blocks"),
        pytest.param(MOE, "blocks", marks=slow),
        pytest.param(NEXT, "channel", marks=slow),
        pytest.param(DENSE, "one scale", marks=slow),
    ],
)
def test_each_part_of_an_fp8_tensor_keeps_its_scales(tmp_path, family, scheme):
    model = load(write_in_fp8(tmp_path, family, scheme), mesh=make_mesh(1, 2))
    mixers = {path.partition(".attention.")[2] for path in formats_of(model)}
    assert mixers == {"", *"qkvz", "out.weight", "qkv.q", "qkv.k", "qkv.v", "qkv.gate"}
    plain = parameters_of(load(tmp_path / "plain"))
    for path, parameter in parameters_of(model).items():
        weight = dequantize(jax.device_get(parameter.get_value()), np.float32)
        np.testing.assert_array_equal(weight, plain[path][...], err_msg=path)


@slow
def test_a_block_of_scales_that_spans_a_query_and_its_gate_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"spans two projections: .*q_proj.weight_scale_inv"):
        load(write_in_fp8(tmp_path, MOE, "blocks", dim=64))


@slow
def test_dummy_heads_have_short_and_long_memories_and_tokens_spread_over_the_experts(tmp_path):
    model = load(write_config(tmp_path, MOE, hidden_size=128), load_format="dummy")
    mixer = model.layers[0].attention
    spans = 1 / (np.exp(mixer.a_log[...]) * np.logaddexp(0, mixer.dt_bias[...]))
    assert 0.5 < spans.min() < 2 and 500 < spans.max() < 2000
    _, routing = jax.jit(lambda model: model.token_logprobs(jnp.arange(128)[None]))(model)
    assert routing.balance_loss < 1.1 * model.config.experts_per_token
