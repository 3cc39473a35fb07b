"""The scripts in benchmarks/. vLLM is stood in for by a mock that records what it is asked."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace as Bag
from unittest.mock import MagicMock, Mock

import pytest

from benchmarks import chart, vllm_gpu


@pytest.fixture
def engine(monkeypatch):
    def generate(prompts, params, use_tqdm):
        return [Bag(outputs=[Bag(token_ids=[i] * p.max_tokens)]) for i, p in enumerate(params)]

    llm = Mock(generate=Mock(side_effect=generate))
    llm.collective_rpc.return_value = [{"gpu": "H100", "quantization": None}]
    llm.llm_engine.vllm_config.model_config.get_vocab_size.return_value = 1000
    llm.llm_engine.vllm_config.cache_config = Bag(block_size=16, num_gpu_blocks=3000)
    monkeypatch.setitem(sys.modules, "vllm", Bag(LLM=lambda **options: llm, SamplingParams=Bag))
    monkeypatch.setattr(vllm_gpu, "metadata", Bag(version=lambda name: "0.26.0"))
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return llm


@pytest.fixture
def results(engine, tmp_path):
    (tmp_path / "config.json").touch()
    vllm_gpu.main([str(tmp_path), "--out", str(tmp_path / "vllm.json"), "--repeats=2"])
    return json.loads((tmp_path / "vllm.json").read_text())


def test_vllm_gets_the_prompts_and_reports_the_keys_of_mojax_bench(engine, results):
    calls = [call.args for call in engine.generate.call_args_list[:4]]
    rng = random.Random(1)
    assert [(prompts, params.max_tokens) for prompts, [params] in calls] == [
        ([{"prompt_token_ids": rng.choices(range(1000), k=1024)}], n) for n in (32, 32, 160, 160)
    ]
    assert all(hasattr(vllm_gpu.Worker, c.args[0]) for c in engine.collective_rpc.call_args_list)
    short, long = results["decode_batch_8"]["seconds"]
    assert results["decode_batch_8"]["ms_per_step"] == 1000 * (long - short) / 128
    assert results["decode_batch_8"]["distinct_last_tokens"] == 8
    assert "has 48000" in results["decode_batch_128"]["skipped"]
    assert len(results["prefill"]["seconds"]) == 2
    assert results["throughput"]["output_tokens"] == 144160


@pytest.mark.parametrize("embedding", ["model.embed_tokens.weight", "model.embedding.weight"])
def test_vllms_embedding_and_experts_are_redrawn_or_missed_aloud(embedding, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", MagicMock())

    def deviations(names):
        worker, parameters = vllm_gpu.Worker(), {name: Mock(data=Mock(ndim=2)) for name in names}
        worker.get_model = lambda: Bag(named_parameters=parameters.items)
        worker.mojax_draw_weights()
        return [p.data.normal_.call_args.kwargs["std"] for p in parameters.values()]

    names = [embedding, "mlp.experts.w13_weight", "mlp.experts.w2_weight"]
    assert deviations(names) == [1, 0.02, 0.002]
    for missing in names:
        with pytest.raises(RuntimeError, match=f"no parameter .*{missing[-9:]}"):
            deviations(set(names) - {missing})


@pytest.mark.parametrize(
    ("dtype", "format"), [("bfloat16", None), ("float8_e4m3fn", "fp8"), ("uint8", "mxfp4")]
)
def test_vllms_quantization_is_that_of_its_experts(dtype, format, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", Mock(float8_e4m3fn="float8_e4m3fn"))
    down = Bag(dtype=dtype, is_floating_point=lambda: "float" in dtype)
    model = Bag(modules=list, named_parameters={"experts.w2_weight": down}.items)
    assert vllm_gpu.Worker.mojax_describe(Mock(get_model=lambda: model))["quantization"] == format


def test_vllm_script_runs_from_anywhere_without_jax(tmp_path):
    command = [sys.executable, "-S", "-X", "importtime", Path(vllm_gpu.__file__), "--help"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "mojax.bench.definitions" in done.stderr


def test_chart_shows_what_both_measured(results, tmp_path, capsys):
    ours = {
        "setup": results["setup"],
        "decode_batch_1": {"ms_per_step": 3.21, "floor_ms_per_step": 2},
        "decode_batch_128": {"ms_per_step": 23.45, "floor_ms_per_step": 21},
        "prefill": {"tokens_per_s": 56789, "floor_tokens_per_s": 83600},
    }
    (tmp_path / "mojax.json").write_text(json.dumps(ours))
    files, out = [str(tmp_path / f"{n}.json") for n in ("mojax", "vllm")], tmp_path / "chart.svg"
    chart.main([*files, f"--out={out}"])
    svg = out.read_text()
    assert all(f">{text}<" in svg for text in ("3.21", "56,789", "vLLM 0.26.0"))
    assert ">23.45<" not in svg and "Mixed" not in svg
    with pytest.raises(SystemExit):
        chart.main([*reversed(files), f"--out={out}"])
    assert "mojax's file first" in capsys.readouterr().err
    with pytest.raises(ValueError, match="the gpu differs: H200, H100"):
        chart.draw(ours | {"setup": ours["setup"] | {"gpu": "H200"}}, results)
    with pytest.raises(ValueError, match="the quantization differs: fp8, None"):
        chart.draw(ours | {"setup": ours["setup"] | {"quantization": "fp8"}}, results)
