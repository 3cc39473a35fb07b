"""NVFP4 and int4 weights: as published, sharded, offloaded, random, and quantized while loading."""

import json

import jax
import numpy as np
import pytest

import mojax
from mojax.models.checkpoint import load, read_config, read_outline
from mojax.models.checkpoint.formats import Coding
from mojax.models.checkpoint.metadata import read_family
from mojax.models.checkpoint.outline import codings_of, formats_of, parameters_of, stored_shapes
from mojax.models.mesh import make_mesh
from mojax.models.offload import fetch, on_host
from pallas_kernels import dequantize
from tests import fixtures
from tests.fixtures import four_bits
from tests.fixtures.four_bits import CASES, SECTIONS, SIZES, TOKENS, words
from tests.llm.helpers import make_llm
from tests.models.helpers import ABSENT, write_checkpoint, write_config

slow = pytest.mark.slow
MOE, NEXT = "qwen3_moe", "qwen3_next"
ONE_LAYER = {"num_hidden_layers": 1, "mlp_only_layers": []}
UP = "model.layers.0.mlp.experts.1.up_proj."
logprobs = jax.jit(lambda model: model.token_logprobs(TOKENS[None])[0][0])
numbers = jax.jit(lambda weight: dequantize(fetch(weight)))


def write(folder, family, kind, changes=None, section=None, spelling=0, **sizes):
    """Write a 4-bit checkpoint, and in `plain` the one that it stands for."""
    sizes = SIZES.get(family, {}) | sizes
    model = read_outline(write_config(folder, family, **sizes))
    naming = read_family(folder).namings[spelling]
    parts = [naming.parts(path, shape) for path, shape in stored_shapes(model).items()]
    stored, meant = four_bits.draw({name: x.shape for x in parts for name in x.names}, kind)
    stored = {name: x for name, x in (stored | (changes or {})).items() if x is not None}
    write_checkpoint(folder / "plain", family, meant, **sizes)
    section = SECTIONS[kind] if section is None else section
    return write_checkpoint(folder, family, stored, **sizes, quantization_config=section)


def assert_stands_for(model, plain):
    """Equal numbers but for padding, and for the rounding of a global scale's inverse."""
    wanted = parameters_of(plain)
    for path, parameter in parameters_of(model).items():
        own, other = parameter.get_value(), np.asarray(wanted[path][...])
        own = np.asarray(own if isinstance(own, jax.Array) else numbers(own))
        other = np.pad(other, [(0, a - b) for a, b in zip(own.shape, other.shape)])
        np.testing.assert_allclose(own, other, rtol=3e-7, err_msg=path)


def assert_as_transformers(found, family, kind):
    wanted = fixtures.expected("four_bits")[f"{family} {kind}"]
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(family, kind, marks=() if kind == "modelopt" else slow)
        for family, kind in CASES
        if (family, kind) not in [(MOE, "awq"), (MOE, "gptq sym"), (NEXT, "gptq")]  # see layouts
    ],
)
def test_each_format_matches_transformers(tmp_path, family, kind):
    model = load(write(tmp_path, family, kind))
    assert_as_transformers(logprobs(model), family, kind)
    formats = formats_of(model)
    four = "nvfp4" if kind in ("modelopt", "mixed", "nvfp4-pack-quantized") else "int4"
    assert model.quantization == formats["head.weight"] == four
    mixers = {format for path, format in formats.items() if ".attention." in path}
    assert mixers == {"fp8" if kind == "mixed" else four}
    plain = {path for path, x in parameters_of(model).items() if len(x.shape) > 1} - set(formats)
    assert all(
        x.endswith((".a", ".b", "_conv", "router.weight", "embedding.weight", "gate"))
        for x in plain
    )
    assert formats == formats_of(read_outline(tmp_path))


@pytest.mark.parametrize("kind", ["awq", "gptq_v2", "asymmetric", "nvfp4-pack-quantized"])
def test_weights_are_exact_when_devices_cut_groups_and_tiles(tmp_path, kind):
    write(tmp_path, MOE, kind, **ONE_LAYER)
    model = load(tmp_path, mesh=make_mesh(1, 2))
    assert len(formats_of(model)) == 7
    assert_stands_for(model, load(tmp_path / "plain"))


@slow
@pytest.mark.parametrize(
    ("family", "kind", "layout", "options"),
    [
        (MOE, "gptq sym", (1, 4), {}),  # in which the last device has only padding
        (MOE, "awq", (2, 1), {"fully_sharded": True}),
        (NEXT, "gptq", (2, 2), {"enable_expert_parallel": True}),
    ],
)
def test_each_layout_matches_transformers(tmp_path, family, kind, layout, options):
    model = load(write(tmp_path, family, kind), mesh=make_mesh(*layout), **options)
    assert sum(".moe." in path and "shared" not in path for path in formats_of(model)) == 2
    assert_as_transformers(logprobs(model), family, kind)


@slow
def test_the_engine_with_offload_on_two_devices_and_the_names_of_a_format(tmp_path):
    options = {"quantization": "modelopt_fp4", "tensor_parallel_size": 2, "cpu_offload_gb": 1}
    llm = make_llm(write(tmp_path, MOE, "modelopt"), **options)
    assert on_host(llm.model)
    params = mojax.SamplingParams(max_tokens=1, prompt_logprobs=0)
    [result] = llm.generate([TOKENS.tolist()], params)
    found = [entry[token].logprob for entry, token in zip(result.prompt_logprobs[1:], TOKENS[1:])]
    assert_as_transformers(found, MOE, "modelopt")
    assert make_llm(llm.model, quantization="nvfp4").model is llm.model
    with pytest.raises(ValueError, match="already quantized with 'modelopt'"):
        load(tmp_path, quantization="gptq")


@slow
@pytest.mark.parametrize(
    ("family", "kind", "spelling", "widened"),
    [
        ("deepseek_v3", "asymmetric", 0, "attention.kv_up"),
        ("gemma4_text", "modelopt", 1, "router.weight"),
    ],
)
def test_what_cannot_stay_in_four_bits_is_widened(tmp_path, family, kind, spelling, widened):
    """So are rows of 48, and a vocabulary is padded for two devices."""
    sizes = {"intermediate_size": 48, "moe_intermediate_size": 64, "vocab_size": 131}
    sizes |= {"head_dim": 16} if family == "gemma4_text" else {}
    model = load(write(tmp_path, family, kind, spelling=spelling, **sizes), mesh=make_mesh(1, 2))
    formats = formats_of(model)
    assert any(path.endswith("moe.down") for path in formats)
    assert not any(path.endswith((widened, "mlp.down.weight")) for path in formats)
    assert_stands_for(model, load(tmp_path / "plain"))


@pytest.mark.parametrize(
    ("kind", "qweight", "zero", "axis"),
    [
        ("gptq", np.full((8, 192), 0x76543210), 1, 1),
        ("gptq_v2", np.full((8, 192), 0x76543210), 0, 1),
        ("awq", np.full((64, 24), 0x75316420), 0, 0),
    ],
)
def test_hand_made_words(tmp_path, kind, qweight, zero, axis):
    changes = {"qweight": np.int32(qweight), "qzeros": np.zeros((1, 24), np.int32)}
    changes["scales"] = np.ones((1, 192), np.float16)
    write(tmp_path, MOE, kind, {UP + end: x for end, x in changes.items()}, **ONE_LAYER)
    weight = numbers(load(tmp_path).layers[0].moe.gate_up[...])[1, 1]
    np.testing.assert_array_equal(weight, np.indices((192, 64))[axis] % 8 - zero)


def test_float16_scales_keep_their_bits_in_a_bfloat16_model(tmp_path):
    write(tmp_path, MOE, "gptq", **ONE_LAYER)
    own = load(tmp_path, dtype="bfloat16").layers[0].moe.down[...]
    np.testing.assert_array_equal(numbers(own), load(tmp_path / "plain").layers[0].moe.down[...])


def test_the_tensors_overrule_what_the_settings_say_of_groups_and_zero_points(tmp_path):
    section = SECTIONS["gptq sym"] | {"lm_head": False, "dynamic": {"-:.*attn.*": {}}}
    write(tmp_path, MOE, "gptq", section=section, **ONE_LAYER)
    model = load(tmp_path)
    assert list(codings_of(model).values()) == [Coding("int4", 64, False, "float16")] * 7
    assert_stands_for(model, load(tmp_path / "plain"))


@slow
def test_signed_zero_points_that_are_not_packed(tmp_path):
    points = np.random.default_rng(0).integers(16, size=(192, 1))
    for name, zeros in {"signed": np.int8(points - 8), "packed": words(points.T).T.copy()}.items():
        changes = {UP + "weight_zero_point": zeros}
        write(tmp_path / name, MOE, "asymmetric", changes, **ONE_LAYER)
    signed, packed = (load(tmp_path / x).layers[0].moe.gate_up[...] for x in ("signed", "packed"))
    np.testing.assert_array_equal(numbers(signed), numbers(packed))


def test_modelopts_settings_in_a_file_of_their_own(tmp_path):
    write(tmp_path, MOE, "modelopt", section=ABSENT, **ONE_LAYER)
    file, own = tmp_path / "hf_quant_config.json", {"exclude_modules": ["lm_head", "*self_attn*"]}
    file.write_text(json.dumps({"quantization": own | {"quant_algo": "NVFP4", "group_size": 16}}))
    assert len(formats_of(read_outline(tmp_path))) == 2
    model = load(tmp_path)
    mojax.save(model, tmp_path / "saved")
    assert_stands_for(model, load(tmp_path / "saved"))
    file.write_text(
        json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}})
    )
    assert read_outline(tmp_path).quantization is None


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gptq", {"g_idx": np.arange(64, dtype=np.int32) % 2}, f"act-order, .*: {UP}g_idx$"),
        ("pack-quantized", {"weight_g_idx": np.int32([1, 0] * 32)}, "act-order"),
        ("gptq", {"bias": np.ones(192, np.float16)}, f"unexpected: {UP}bias$"),
        ("awq", {"qzeros": None}, f"missing: {UP}qzeros$"),
        ("asymmetric", {"weight_zero_point": None}, f"missing: {UP}weight_zero_point$"),
        ("awq", {"qweight": np.zeros((8, 192), np.int32)}, r"is \[8, 192\] instead of \[64, 24\]"),
        ("awq", {"scales": np.ones((3, 192), np.float16)}, r"is \[3, 192\] instead of \[1, 192\]"),
        ("modelopt", {"weight_scale_2": None}, f"missing: {UP}weight_scale_2$"),
        ("modelopt", {"pre_quant_scale": np.ones(64, "f")}, f"unexpected: {UP}pre_quant_scale$"),
        pytest.param("awq", {"scales": np.full((1, 192), -np.inf, "e")}, "not finite", marks=slow),
        ("modelopt", {"weight_scale": np.full((192, 4), np.nan, four_bits.FP8)}, "not finite"),
        ("nvfp4-pack-quantized", {"weight_global_scale": np.zeros(1, "f")}, f"{UP}.* is 0"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, kind, changes, message):
    changes = {UP + end: x for end, x in changes.items()}
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, MOE, kind, changes, **ONE_LAYER))


def with_weights(kind, **changes):
    group = SECTIONS[kind]["config_groups"]["a"]
    return {"config_groups": {"a": group | {"weights": group["weights"] | changes}}}


ROTATED = {"config_groups": {"u": {"apply": [{"location": "weight_input"}, {"location": "input"}]}}}


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gptq", {"desc_act": True}, r"act-order \(desc_act true\)"),
        ("gptq", {"bits": 8}, "GPTQ bits 8 is not supported"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "GPTQ bits 2"),
        ("gptq", {"dynamic": {"-:(": {}}}, "no regular expression"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"group_size": 16}, "group_size 16 is not supported"),
        ("awq", {"version": "gemv"}, "AWQ version 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "'llm-awq' is not supported"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ("modelopt", {"pre_quant_scale": True}, "pre_quant_scale"),
        ("modelopt", {"group_size": 32}, "NVFP4 group_size 32"),
        ("mixed", {"quantized_layers": {"mlp": {"quant_algo": "MXFP8"}}}, "mlp's .* 'MXFP8'"),
        ("mixed", {"quantized_layers": None}, "quantized_layers is missing"),
        ("asymmetric", with_weights("asymmetric", actorder="group"), "act-order"),
        ("asymmetric", {"format": "int-quantized"}, "format 'int-quantized'"),
        ("asymmetric", {"transform_config": ROTATED}, "location 'input'"),
        ("asymmetric", with_weights("asymmetric", type="float"), "float4 by group"),
    ],
)
def test_a_variant_is_refused_from_its_config_alone(tmp_path, kind, changes, message):
    with pytest.raises(ValueError, match=message):
        read_config(write_config(tmp_path, MOE, quantization_config=SECTIONS[kind] | changes))


@pytest.mark.parametrize(
    ("kind", "changes", "wanted"),
    [
        ("awq", {"lm_head": False, "modules_to_not_convert": ["layers.1.", "self_attn"]}, {"moe"}),
        ("gptq", {"modules_in_block_to_quantize": [["mlp.down_proj"]]}, {"head", "mlp"}),
        ("gptq", {"desc_act": True, "static_groups": True, "ignore": ["layers"]}, {"head"}),
        ("channel", {"ignore": [r"re:.*mlp\.(gate|up|down)_proj.*", "re:.*attn"]}, {"head", "moe"}),
        ("mixed", {"quantized_layers": {"layers.0.mlp.experts": {"quant_algo": "NVFP4"}}}, {"moe"}),
    ],
)
def test_the_settings_say_which_modules_an_outline_quantizes(tmp_path, kind, changes, wanted):
    write_config(tmp_path, MOE, **SIZES[MOE], quantization_config=SECTIONS[kind] | changes)
    paths = formats_of(read_outline(tmp_path))
    assert {path.split(".")[2 * path.startswith("layers")] for path in paths} == wanted


def test_four_bits_beside_fp8_blocks_go_by_the_name_of_the_four_bits(tmp_path):
    section = SECTIONS["nvfp4-pack-quantized"]
    blocks = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
    groups = section["config_groups"] | {"b": {"targets": ["self_attn"], "weights": blocks}}
    section = section | {"format": "mixed-precision", "config_groups": groups}
    write_config(tmp_path, MOE, **SIZES[MOE], quantization_config=section)
    model = read_outline(tmp_path, quantization="nvfp4")
    assert set(formats_of(model).values()) == {"nvfp4", "fp8_block"}


@slow
@pytest.mark.parametrize("kind", ["mixed", "gptq sym"])
def test_random_weights_take_the_checkpoints_formats(tmp_path, kind):
    write(tmp_path, MOE, kind, **ONE_LAYER)
    drawn, real = (load(tmp_path, load_format=x, mesh=make_mesh(1, 2)) for x in ("dummy", "auto"))
    shapes = [jax.tree.flatten(jax.tree.map(jax.typeof, model))[0] for model in (drawn, real)]
    assert shapes[0] == shapes[1]
    assert numbers(drawn.head.weight[...]).std() == pytest.approx(0.02, rel=0.1)


def test_int4_while_loading_takes_the_experts_and_does_not_depend_on_the_layout(tmp_path):
    folder = write(tmp_path, MOE, "awq", **ONE_LAYER) / "plain"
    one, two = (load(folder, quantization="int4", mesh=mesh) for mesh in (None, make_mesh(1, 2)))
    assert formats_of(one) == dict.fromkeys(["layers.0.moe.down", "layers.0.moe.gate_up"], "int4")
    own, split = (np.asarray(numbers(x.layers[0].moe.down[...])) for x in (one, two))
    np.testing.assert_array_equal(own, split[..., :192])
    wanted = load(folder).layers[0].moe.down[...]
    assert 0.01 < np.std(own - wanted) / np.std(wanted) < 0.1  # 16 levels leave about 0.08
    with pytest.raises(ValueError, match=r"'int4' takes experts .* this model has none"):
        load(fixtures.checkpoint("llama"), quantization="int4")
