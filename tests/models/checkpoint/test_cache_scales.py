"""A checkpoint's scales for an FP8 cache."""

import numpy as np
import pytest
from flax import nnx

import mojax
from mojax.models.mesh import make_mesh
from tests.models.helpers import assert_same_weights, tensors_of, write_checkpoint


def write(folder, scales):
    named = {f"model.layers.1.self_attn.{name}": np.array(x, "f") for name, x in scales.items()}
    return write_checkpoint(folder, "qwen3", tensors_of("qwen3") | named)


@pytest.mark.parametrize(
    ("scales", "wanted"),
    [
        ({"k_scale": 2, "v_scale": [3]}, [2, 3]),
        ({"attn.k_scale": 2, "attn.v_scale": 3, "attn.prob_scale": 9}, [2, 3]),
        ({"k_proj.k_scale": 2, "v_proj.v_scale": 3}, [2, 3]),
        ({"k_proj.output_scale": 2, "v_proj.output_scale": 3, "q_proj.output_scale": 9}, [2, 3]),
        ({"qkv_proj.k_scale": 2, "qkv_proj.v_scale": 3}, [2, 3]),
        ({"k_cache.scale": 2, "v_cache.scale": 3, "q.scale": 9}, [2, 3]),
        ({"kv_scale": 2}, [2, 2]),
        ({"k_scale": 2}, [2, 2]),
        ({"kv_scale": 9, "k_scale": 2, "v_scale": 3}, [2, 3]),
        ({"k_scale": [[1], [2]], "v_scale": [[3], [1]]}, [2, 3]),
    ],
)
def test_each_spelling_is_read(tmp_path, scales, wanted):
    first, second = mojax.load(write(tmp_path, scales), dtype="bfloat16").layers
    assert first.attention.cache_scales is None
    np.testing.assert_array_equal(
        second.attention.cache_scales[...], np.float32(wanted), strict=True
    )


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"k_scale": 0, "v_scale": 1}, "k_scale in .* must be above 0"),
        ({"k_scale": 1, "v_scale": [1, -1]}, "v_scale in .* must be above 0"),
        ({"kv_scale": np.inf}, "kv_scale in .* is not finite"),
        ({"v_scale": 1}, "k_scale is missing"),
        ({"k_scale": 1, "k_proj.k_scale": 2}, "disagree: .*k_proj.k_scale"),
        ({"mine.k_scale": 1}, "unexpected: .*mine.k_scale"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, scales, message):
    with pytest.raises(ValueError, match=message):
        mojax.load(write(tmp_path, scales))


def test_they_are_on_every_device_and_are_saved_but_not_trained(tmp_path):
    source = write(tmp_path / "source", {"k_scale": 0.1, "v_scale": 0.3})
    model = mojax.load(source, mesh=make_mesh(2, 2), fully_sharded=True, dtype="bfloat16")
    sharding = model.layers[1].attention.cache_scales.get_value().sharding
    assert sharding.is_fully_replicated and len(sharding.device_set) == 4
    assert "cache_scales" not in nnx.state(model, nnx.Param)["layers"][1]["attention"]
    mojax.save(model, tmp_path / "saved")
    assert_same_weights(mojax.load(tmp_path / "saved"), mojax.load(source, dtype="bfloat16"))


def test_an_engine_takes_a_model_with_other_scales(tmp_path):
    llm = mojax.LLM(write(tmp_path, {"kv_scale": 2}), max_num_batched_tokens=8, max_num_seqs=1)
    llm.update_weights(mojax.load(write(tmp_path, {"kv_scale": 3})))
    assert llm.model.layers[1].attention.cache_scales[...].tolist() == [3, 3]
