"""Gemma 4, DeepSeek-V3, Kimi, GLM and Ministral, in the folders as they are published."""

import itertools
import json
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import mojax
from mojax.models import Config, Decoder, Rope
from mojax.models.checkpoint import eos_token_ids, load, read_config
from mojax.models.checkpoint.loader import read_outline
from mojax.models.checkpoint.metadata import INDEX, read_settings
from mojax.models.checkpoint.outline import formats_of, outline, parameters_of
from mojax.models.checkpoint.overrides import overridden
from mojax.models.families import FAMILIES, Settings, settings_for
from mojax.models.mesh import make_mesh, obstacle
from pallas_kernels.quantized import dequantize
from tests import fixtures
from tests.models.fp8 import FP8, SCHEMES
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

GEMMA, DEEPSEEK, FLASH, GLM = fixtures.SANDWICHES[0], *fixtures.SIGMOID_ROUTED
PUBLISHED = fixtures.FOLDER.parent / "configs"
SIGMOID = {"router_score": "sigmoid", "selection_bias": True, "shared_expert_gate": False}
slow = pytest.mark.slow


def test_published_configs():
    assert read_config(PUBLISHED / "gemma-4-26b-a4b") == Config(
        vocab_size=262_144, hidden_size=2816, num_layers=30, max_length=262_144,
        num_heads=16, num_kv_heads=8, head_dim=256, full_kv_heads=2, full_head_dim=512,
        sliding_window=1024, full_attention_layers=range(5, 30, 6), full_shared_kv=True,
        full_rope=Rope(kind="proportional", theta=1e6, fraction=0.25),
        qk_norm=True, value_norm=True, attention_scale=1, sandwich_layers=True,
        mlp_size=2112, num_experts=128, experts_per_token=8, expert_size=704, expert_scale=True,
        activation="gelu_pytorch_tanh", tie_embeddings=True, logit_cap=30,
        embedding_scale=2816**0.5, round_embedding_scale=True,
    )  # fmt: skip
    assert read_config(PUBLISHED / "glm-4.7-flash") == Config(
        vocab_size=154_880, hidden_size=2048, num_layers=47, max_length=202_752, norm_eps=1e-5,
        num_heads=20, num_kv_heads=20, head_dim=256, value_dim=256, q_rank=768, kv_rank=512,
        rope=Rope(theta=1e6), attention_scale=1 / 16, mlp_size=10_240, dense_layers=[0],
        num_experts=64, experts_per_token=4, expert_size=1536, shared_expert_size=1536,
        routing_scale=1.8, **SIGMOID,
    )  # fmt: skip
    assert read_config(PUBLISHED / "glm-4.5-air") == Config(
        vocab_size=151_552, hidden_size=4096, num_layers=46, max_length=131_072, norm_eps=1e-5,
        num_heads=96, num_kv_heads=8, head_dim=128, qkv_bias=True,
        rope=Rope(theta=1e6, fraction=0.5), mlp_size=10_944, dense_layers=[0],
        num_experts=128, experts_per_token=8, expert_size=1408, shared_expert_size=1408, **SIGMOID,
    )  # fmt: skip
    deepseek = read_config(PUBLISHED / "deepseek-v3")
    assert deepseek.attention_scale == pytest.approx((1 + 0.1 * math.log(40)) ** 2 / 192**0.5)
    assert replace(deepseek, attention_scale=None) == Config(
        vocab_size=129_280, hidden_size=7168, num_layers=61, max_length=163_840,
        num_heads=128, num_kv_heads=128, head_dim=192, q_rank=1536, kv_rank=512,
        rope=Rope(kind="yarn", factor=40, original_length=4096),
        mlp_size=18_432, dense_layers=range(3),
        num_experts=256, experts_per_token=8, expert_size=2048, shared_expert_size=2048,
        expert_groups=8, kept_groups=4, routing_scale=2.5, **SIGMOID,
    )  # fmt: skip


@pytest.mark.parametrize("name", ["gemma-4-26b-a4b", "glm-4.7-flash", "glm-4.5-air", "deepseek-v3"])
def test_a_published_config_is_written_back_with_or_without_its_source(name):
    config, source = read_config(PUBLISHED / name), read_settings(PUBLISHED / name)
    for keys in settings_for(config, source), settings_for(config):
        assert FAMILIES[keys["model_type"]].read(Settings(keys)) == config
        assert not keys.get("num_nextn_predict_layers")
    assert settings_for(config, source)["model_type"] == source["model_type"]


@pytest.mark.parametrize("mscales", [{"mscale_all_dim": 0.5}, {"mscale": 2, "mscale_all_dim": 1}])
def test_any_yarn_of_latent_attention_is_written_back(tmp_path, mscales):
    rope = {"rope_type": "yarn", "factor": 8, "original_max_position_embeddings": 64} | mscales
    config = read_config(write_config(tmp_path, DEEPSEEK, rope_parameters=rope))
    for keys in settings_for(config, read_settings(tmp_path)), settings_for(config):
        assert not FAMILIES[DEEPSEEK].misfits(config, keys)
        assert keys["num_nextn_predict_layers"] == 0


def test_gemmas_defaults(tmp_path):
    absent = ("head_dim", "per_layer_config", "layer_types", "rope_parameters", "sliding_window")
    changes = dict.fromkeys(absent, ABSENT) | {"num_global_key_value_heads": 1}
    config = read_config(write_config(tmp_path, "gemma4_dense", num_hidden_layers=8, **changes))
    assert (config.full_attention_layers, config.sliding_window) == ((5, 7), 512)
    assert config.heads(0) == (2, 256, Rope(), False)
    # Without attention_k_eq_v, transformers does not read num_global_key_value_heads.
    assert config.heads(7) == (2, 512, Rope(kind="proportional", theta=1e6, fraction=0.25), False)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        (GEMMA, {"hidden_size_per_layer_input": ABSENT}, "hidden_size_per_layer_input 256"),
        (GEMMA, {"num_kv_shared_layers": 1}, "num_kv_shared_layers 1"),
        (GEMMA, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        (GEMMA, {"hidden_activation": "silu"}, "hidden_activation 'silu' is not supported"),
        (GEMMA, {"layer_types": ["sliding_attention"] * 2}, "layer_types must end in full"),
        (GEMMA, {"per_layer_config": {"00": {"head_dim": 4}}}, "per_layer_config of layer 0"),
        (GEMMA, {"per_layer_config": {"1": {"intermediate_size": 4}}}, "config of layer 1"),
        (GEMMA, {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling must be in"),
        (GEMMA, {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        (GEMMA, {"top_k_experts": None}, "top_k_experts is missing"),
        (DEEPSEEK, {"rope_interleave": False}, "rope_interleave false"),
        (DEEPSEEK, {"attention_bias": True}, "attention_bias true"),
        (DEEPSEEK, {"topk_method": "greedy"}, "topk_method 'greedy'"),
        (DEEPSEEK, {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        (DEEPSEEK, {"moe_layer_freq": 2}, "moe_layer_freq 2"),
        (DEEPSEEK, {"n_group": 3}, "8 experts make no 3 equal groups"),
        (DEEPSEEK, {"model_type": "deepseek_v32"}, "'deepseek_v32' is not supported.*kimi_k25"),
        (FLASH, {"mlp_layer_types": ["dense"]}, "mlp_layer_types must list"),
        (FLASH, {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, family, changes, message):
    with pytest.raises(ValueError, match=f"config.json: .*{message}"):
        read_config(write_config(tmp_path, family, **changes))


def test_a_mistral_with_layer_types_is_a_ministral(tmp_path):
    config = read_config(
        write_config(tmp_path, "mistral", layer_types=["full_attention", "sliding_attention"])
    )
    assert config == replace(shared_model("mistral").config, full_attention_layers=(0,))
    assert settings_for(config, read_settings(tmp_path))["model_type"] == "ministral"


@pytest.mark.parametrize(
    ("family", "types", "renamed", "skipped"),
    [
        (GEMMA, ("gemma4", GEMMA), ("model.", "model.language_model."),
         ("model.vision_tower.std_bias", "model.embed_vision.embedding_projection.weight")),
        (DEEPSEEK, ("kimi_k25", "kimi_k2"), ("", "language_model."),
         ("vision_tower.patch_embed.proj.bias", "mm_projector.proj.0.weight")),
        (DEEPSEEK, ("kimi_k25", DEEPSEEK), ("", "language_model.", ".layers.", ".blocks."),
         ("vision_tower.patch_embed.proj.bias", "mm_projector.proj.0.weight")),
        (DEEPSEEK, ("kimi_k2",), ("", ""), ("model.layers.2.enorm.weight", "model.layers.2.mlp.x")),
        (GLM, (GLM,), ("", ""), ("model.layers.2.eh_proj.weight", "model.layers.2.hnorm.weight")),
    ],
)  # fmt: skip
def test_a_folder_loads_without_its_other_shards_and_saves_as_text(
    tmp_path, family, types, renamed, skipped
):
    keys = read_settings(fixtures.checkpoint(family)) | {"model_type": types[-1], "eos_token_id": 1}
    keys = {"model_type": types[0], "text_config": keys} if len(types) > 1 else keys
    (tmp_path / "config.json").write_text(json.dumps(keys | {"eos_token_id": [1, 106]}))
    tensors = tensors_of(family)
    for old, new in itertools.batched(renamed, 2):
        tensors = {name.replace(old, new, 1): x for name, x in tensors.items()}
    save_file(tensors | {skipped[0]: np.ones(2)}, tmp_path / "text.safetensors")
    places = dict.fromkeys([*tensors, skipped[0]], "text.safetensors") | {skipped[1]: "absent"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    model = load(tmp_path)
    assert_same_weights(model, shared_model(family))

    mojax.save(model, saved := tmp_path / "saved")
    np.testing.assert_equal(load_file(saved / "model.safetensors"), tensors_of(family))
    assert json.loads((saved / "config.json").read_text())["model_type"] == family
    assert eos_token_ids(saved) == (1, 106)
    for loaded in model, load(tmp_path, hf_overrides={"rms_norm_eps": 0.5}):
        with pytest.raises(ValueError, match="would lose the tensors that were not loaded"):
            mojax.save(loaded, tmp_path)


@pytest.mark.parametrize("nest", [dict, lambda keys: {"text_config": keys}], ids=["top", "inner"])
def test_overrides_reach_the_text_model_from_either_level(nest):
    """The published file has the first of these keys inside, and the second at both levels."""
    overrides = nest({"top_k_experts": 2, "tie_word_embeddings": False})
    config = read_config(overridden(PUBLISHED / "gemma-4-26b-a4b", overrides))
    assert (config.experts_per_token, config.tie_embeddings) == (2, False)
    plain = read_config(overridden(fixtures.checkpoint(GEMMA), overrides))
    assert not plain.tie_embeddings


def test_gemmas_experts_may_be_stored_apart(tmp_path):
    tensors = tensors_of(GEMMA)
    for experts in (f"model.layers.{layer}.experts" for layer in range(2)):
        gates, ups = np.split(tensors.pop(f"{experts}.gate_up_proj"), 2, axis=1)
        stacks = {"gate": gates, "up": ups, "down": tensors.pop(f"{experts}.down_proj")}
        for name, stack in stacks.items():
            tensors |= {f"{experts}.{e}.{name}_proj.weight": x for e, x in enumerate(stack)}
    assert_same_weights(load(write_checkpoint(tmp_path, GEMMA, tensors)), shared_model(GEMMA))


@slow
def test_fp8_blocks_with_a_partial_one_and_a_widened_kv_b_proj(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256}
    sizes |= {"q_lora_rank": 128, "kv_lora_rank": 256, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes |= {"qk_rope_head_dim": 64}
    config = read_config(write_config(tmp_path, DEEPSEEK, **sizes))
    mojax.save(Decoder(config, rngs=nnx.Rngs(0)), tmp_path)
    stored, rng = load_file(tmp_path / "model.safetensors"), np.random.default_rng(0)
    meant = dict(stored)
    for name, (rows, columns) in ((n, x.shape) for n, x in meant.items() if "_proj" in n):
        scales = np.float32(rng.uniform(1, 2, (-(-rows // 128), columns // 128)) / 20)
        stored[name], stored[f"{name}_scale_inv"] = (50 * stored[name]).astype(FP8), scales
        meant[name] = np.float32(stored[name]) * scales.repeat(128, 0).repeat(128, 1)[:rows]
    plain = load(write_checkpoint(tmp_path / "plain", DEEPSEEK, meant, **sizes))
    write_checkpoint(tmp_path, DEEPSEEK, stored, **sizes, quantization_config=SCHEMES["blocks"][0])
    model = load(tmp_path, mesh=make_mesh(1, 2))
    mixers = {path.partition(".attention.")[2] for path in formats_of(model)}
    assert mixers == {"", "q_down", "q_up", "kv_down", "out.weight"}
    wanted = parameters_of(plain)
    for path, parameter in parameters_of(model).items():
        weight = dequantize(jax.device_get(parameter.get_value()), np.float32)
        np.testing.assert_array_equal(weight, wanted[path][...], err_msg=path)
    logits, wanted = (np.asarray(call(x, np.arange(16)[None])) for x in (model, plain))
    assert np.std(logits - wanted) < 0.2 * wanted.std()


@slow
@pytest.mark.parametrize(
    ("name", "billions"),
    [("gemma-4-26b-a4b", 25.2), ("glm-4.7-flash", 29.9), ("deepseek-v3", 671.0)],
)
def test_a_published_outline_has_the_published_size(name, billions):
    parameters = parameters_of(read_outline(PUBLISHED / name)).values()
    assert round(sum(math.prod(x.shape) for x in parameters) / 1e9, 1) == billions


def test_the_kv_heads_of_both_kinds_of_layer_must_suit_the_devices():
    config = read_config(PUBLISHED / "gemma-4-26b-a4b")
    assert [n for n in range(1, 17) if not obstacle(config, 1, n, False)] == [1, 2, 4, 8, 16]
    config = replace(config, num_heads=24, full_kv_heads=3, num_kv_heads=2)
    assert "2 KV heads cannot be shared by 6" in obstacle(config, 1, 6, False)


def test_gemmas_embedding_scale_is_rounded_to_the_models_dtype():
    config = replace(shared_model(GEMMA).config, embedding_scale=2816**0.5)
    model, rows = outline(config, dtype=jnp.bfloat16), np.linspace(1, 2, 4096).reshape(128, 32)
    model.embedding.weight.set_value(rows := jnp.asarray(rows, jnp.bfloat16))
    model.layers, model.norm = nnx.List(), nnx.Sequential()
    model.head = nnx.data(nnx.Sequential())
    model.config = replace(config, logit_cap=None)
    assert_logits(model(np.arange(128)[None])[0], np.float32(rows * 53))


@slow
def test_gemmas_dummy_weights_spread_tokens_over_the_experts(tmp_path):
    folder = write_config(tmp_path, GEMMA, hidden_size=256, dtype="bfloat16")
    model = load(folder, load_format="dummy")
    logprobs, routing = jax.jit(Decoder.token_logprobs)(model, np.arange(128)[None])
    counts = np.asarray(routing.tokens_per_expert)
    assert np.isfinite(logprobs).all() and counts.min() > 0.6 * counts.mean()
