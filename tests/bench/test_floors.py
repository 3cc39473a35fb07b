import dataclasses
import math
import random
from pathlib import Path

import jax
import pytest

from mojax.bench import floors
from mojax.bench.ceilings import KNOWN, Ceilings
from mojax.models.checkpoint import read_config, read_outline
from mojax.models.checkpoint.formats import Scheme, choose_scheme, formats_under
from mojax.models.checkpoint.outline import outline
from tests.models.test_surgery import PARTS, RICH, Average, Wrapper, change

CONFIGS = Path(__file__).parents[1] / "configs"
H100 = KNOWN["NVIDIA H100 80GB HBM3", "bfloat16"]
PROMPTS = {1: 1024, 8: 1024, 32: 1024, 128: 256}


def decode_ms(model, batch, **options):
    spans = [(PROMPTS[batch] + 32, PROMPTS[batch] + 160)] * batch
    experts = floors.even_experts(model.config, batch)
    return floors.Floors(model, H100, **options).memory_seconds(128, experts, spans) * 1000 / 128


def test_qwen3_on_an_h100():
    model = read_outline(CONFIGS / "qwen3-30b-a3b")
    assert [round(decode_ms(model, batch), 1) for batch in PROMPTS] == [2.0, 8.6, 18.3, 20.9]
    assert round(8192 / floors.Floors(model, H100).compute_seconds(8192), -2) == 83_600
    scoring = floors.Floors(model, H100).compute_seconds(1500, prompts=12, scored=True)
    assert round(12 * 1500 / scoring, -3) == 109_000


def test_mixtral_on_an_h100_in_fp8():
    model = read_outline(CONFIGS / "mixtral-8x7b", quantization="fp8")
    assert [round(decode_ms(model, batch), 1) for batch in PROMPTS] == [4.2, 14.0, 16.6, 17.0]
    assert round(8192 / floors.Floors(model, H100).compute_seconds(8192), -3) == 50_000
    saved = decode_ms(model, 32) - decode_ms(model, 32, kv_cache_dtype="fp8")
    assert saved == pytest.approx(32 * 1120.5 * 32 * 2 * 8 * 128 / 3.10e9)


def test_latent_attention_reads_one_latent_and_expands_the_heads_of_a_prompt():
    model = read_outline(CONFIGS / "glm-4.7-flash")
    assert [round(decode_ms(model, batch), 1) for batch in (1, 32)] == [2.3, 17.5]
    assert round(floors.Floors(model, H100).compute_seconds(8192), 3) == 0.118
    own = floors.Floors(model, Ceilings(1, 1))
    [decode], [prompt] = own.attention(9, 10), own.attention(0, 4)
    assert (decode.reading, decode.computing) == (470 * 576 * 2, 470 * 20 * 2 * (576 + 512))
    assert prompt.computing == 470 * 20 * 2 * (256 + 256)


def test_each_of_gemmas_layers_has_its_own_heads():
    model = outline(read_config(CONFIGS / "gemma-4-26b-a4b").first_layers(6), dtype="bfloat16")
    windows, full = floors.Floors(model, Ceilings(1, 1)).attention(1999, 2000)
    assert windows[:3] == (5, 5 * 1024 * 8 * 2 * 256 * 2, 5 * 1024 * 16 * 4 * 256)
    assert full[:3] == (1, 2000 * 2 * 2 * 512 * 2, 2000 * 16 * 4 * 512)


def test_four_bit_experts_save_bytes_and_no_operations():
    config = read_config(CONFIGS / "qwen3-30b-a3b").first_layers(1)
    models = (
        outline(config, formats_under(choose_scheme(None, name)), dtype="bfloat16")
        for name in (None, "int4")
    )
    plain, int4 = (floors.Floors(model, H100).experts(8, 50)[0] for model in models)
    assert int4.computing == plain.computing
    assert int4.reading == pytest.approx(plain.reading * (4 + 16 / 32) / 16)


def test_fp8_weights_that_meet_16_bit_rows_save_only_bytes():
    fp8 = formats_under(Scheme("fp8", "fp8"))
    models = outline(RICH), outline(RICH, fp8, rounds_rows=lambda *_: False), outline(RICH, fp8)
    plain, weights_only, both = (floors.Floors(model, H100) for model in models)
    assert plain.compute_seconds(8) == weights_only.compute_seconds(8) > both.compute_seconds(8)
    reading = [each.memory_seconds(1, 2, []) for each in (plain, weights_only, both)]
    assert reading[0] > reading[1] == reading[2]


def test_wrappers_change_no_floor_and_a_recurrent_mixer_reads_its_state():
    def of(model):
        own = floors.Floors(model, H100)
        return own.memory_seconds(1, 2, [(0, 9)]), own.compute_seconds(9, scored=True)

    model = outline(RICH)
    for path in sorted(PARTS, reverse=True):
        change(model, path, Wrapper)
    assert of(model) == pytest.approx(of(outline(RICH)), rel=1e-9, abs=0)

    model = outline(RICH)
    for layer in model.layers:
        layer.attention = Average()
    seconds = floors.Floors(model, H100).memory_seconds(0, 0, [(100, 105)])
    assert seconds * H100.read_bytes_per_s == pytest.approx(5 * RICH.num_layers * 32 * 4)


def test_gpt_oss_reads_about_its_whole_size_at_a_large_batch():
    model = read_outline(CONFIGS / "gpt-oss-120b")
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((model.layers, model.head)))
    seconds = floors.Floors(model, H100).memory_seconds(1, 128, [])
    assert seconds * H100.read_bytes_per_s == pytest.approx(size, rel=0.002)


def test_offloaded_experts_are_bound_by_the_link(monkeypatch):
    monkeypatch.setattr(floors, "ceilings", lambda dtype: H100)
    model, expert = read_outline(CONFIGS / "mixtral-8x7b", cpu_offload_gb=28), 3 * 14336 * 4096 * 2
    measured = floors.Floors.of(model, "auto")
    assert 0 < measured.link_bytes_per_s < math.inf
    own = floors.Floors(model, H100, link_bytes_per_s=41e9)
    resident = floors.Floors(read_outline(CONFIGS / "mixtral-8x7b"), H100)
    added = own.memory_seconds(1, 2, []) - resident.memory_seconds(1, 2, [])
    assert added == pytest.approx(10 * 2 * expert * (1 / 41e9 - 1 / 3.10e12))
    assert own.compute_seconds(8192) == pytest.approx(10 * 8 * expert / 41e9)


def test_even_routing_matches_a_simulation():
    config = read_config(CONFIGS / "qwen3-30b-a3b")
    rng = random.Random(0)
    touched = [len({e for _ in range(8) for e in rng.sample(range(128), 8)}) for _ in range(500)]
    assert floors.even_experts(config, 8) == pytest.approx(sum(touched) / 500, rel=0.01)


def test_windows_and_dense_layers():
    config = dataclasses.replace(
        read_config(CONFIGS / "mixtral-8x7b"),
        num_layers=2,
        sliding_window=3,
        full_attention_layers=(1,),
        dense_layers=(0, 1),
        mlp_size=10,
    )
    own = floors.Floors(outline(config), Ceilings(1, 1))
    pairs = sum(each.computing for each in own.attention(1, 5)) / (4 * 4096)
    assert pairs == (2 + 3 + 3 + 3) + (2 + 3 + 4 + 5)
    weights = sum(each.computing for each in own.dense(1)) / 2
    assert weights == 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 10)
