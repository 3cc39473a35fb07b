import numpy as np
import pytest

from mojax.models import Config, Rope

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_layers": 2,
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 8,
    "num_experts": 4,
    "experts_per_token": 2,
    "expert_size": 8,
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 0}, "num_layers must be an integer of at least 1, got 0"),
        ({"hidden_size": 16.0}, "hidden_size must be an integer .* got 16.0"),
        ({"num_kv_heads": 3}, r"num_heads \(4\) must be a multiple of num_kv_heads \(3\)"),
        ({"head_dim": 7}, "head_dim must be even.* got 7"),
        ({"experts_per_token": 5}, r"experts_per_token \(5\) must be at most num_experts \(4\)"),
        ({"experts_per_token": 0}, "experts_per_token must be .* got 0"),
        ({"num_experts": 0, "mlp_size": 8}, r"at most num_experts \(0\)"),
        ({"expert_size": 0}, "expert_size must be .* got 0"),
        ({"dense_layers": (0,)}, "mlp_size must be .* got 0"),
        ({"dense_layers": (2,), "mlp_size": 8}, r"dense_layers .* 0 to 1, got \(2,\)"),
        ({"sliding_window": 0}, "sliding_window must be .* got 0"),
        ({"norm_eps": float("nan")}, "norm_eps must be a finite number above 0, got nan"),
        ({"attention_scale": -1}, "attention_scale must be .* got -1"),
        ({"rope": 1e6}, "rope must be a Rope"),
        ({"full_kv_heads": 3}, r"a multiple of num_kv_heads \(3\)"),
        ({"logit_cap": 0}, "logit_cap must be .* got 0"),
        ({"sandwich_layers": True}, "mlp_size must be .* got 0"),
        ({"kv_rank": 8}, r"rotary_dim must be even, and less than head_dim \(8\), got 64"),
        ({"kv_rank": 8, "rotary_dim": 4}, "num_kv_heads must be num_heads"),
        ({"kv_rank": 8, "rotary_dim": 4, "num_kv_heads": 4, "qk_norm": True}, "have qk_norm"),
    ],
)
def test_impossible_configs_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        Config(**SIZES | changes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "ntk"}, "'ntk' is not supported; the types are default, linear, llama3, yarn"),
        ({"theta": 1}, "theta must be a finite number above 1, got 1"),
        ({"kind": "yarn", "factor": 4}, "original_length must be"),
        ({"kind": "llama3", "original_length": 8, "high_freq_factor": 1}, "high_freq_factor"),
    ],
)
def test_impossible_ropes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Rope(**options)


def test_lists_and_numpy_integers_give_the_same_hashable_config():
    config = Config(**SIZES, mlp_size=np.int64(8), dense_layers=[1])
    assert {config} == {Config(**SIZES, mlp_size=8, dense_layers=(1,))}
    assert [config.is_sparse(layer) for layer in range(2)] == [True, False]
