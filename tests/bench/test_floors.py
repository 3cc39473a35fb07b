import dataclasses
import random
from pathlib import Path

import pytest

from mojax.bench import floors
from mojax.bench.ceilings import KNOWN
from mojax.models.checkpoint import read_config

CONFIGS = Path(__file__).parents[1] / "configs"
H100 = KNOWN["NVIDIA H100 80GB HBM3", "bfloat16"]
H100_FP8_FLOPS = 1488e12
PROMPTS = {1: 1024, 8: 1024, 32: 1024, 128: 256}


def decode_ms(config, batch):
    spans = [(PROMPTS[batch] + 32, PROMPTS[batch] + 160)] * batch
    experts = floors.even_experts(config, batch)
    return floors.Floors(config, 2, H100).memory_seconds(128, experts, spans) * 1000 / 128


def test_qwen3_on_an_h100():
    config = read_config(CONFIGS / "qwen3-30b-a3b")
    assert [round(decode_ms(config, batch), 1) for batch in PROMPTS] == [2.0, 8.6, 18.3, 20.9]
    assert round(8192 / floors.Floors(config, 2, H100).compute_seconds(8192), -2) == 83_600


def test_mixtral_on_an_h100_with_its_layers_in_fp8():
    """FP8 saves a byte a weight in the layers, and speeds up only their matrix products."""
    config = read_config(CONFIGS / "mixtral-8x7b")

    def saved_ms(batch):
        weights = floors.layer_weights(config, floors.even_experts(config, batch))
        return 1000 * weights / H100.read_bytes_per_s

    steps = [round(decode_ms(config, batch) - saved_ms(batch), 1) for batch in PROMPTS]
    assert steps == [4.2, 14.0, 16.6, 17.0]

    operations = 2 * 8192 * floors.layer_weights(config, config.experts_per_token)
    saved = operations / H100.matmul_flops - operations / H100_FP8_FLOPS
    seconds = floors.Floors(config, 2, H100).compute_seconds(8192) - saved
    assert round(8192 / seconds, -3) == 50_000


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
    assert floors.attended_pairs(config, 1, 5) == (2 + 3 + 3 + 3) + (2 + 3 + 4 + 5)
    assert floors.layer_weights(config, 8) == 2 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 10)
