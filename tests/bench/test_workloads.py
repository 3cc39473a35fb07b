import json

import jax
import pytest

import mojax
from benchmarks.comparison import SAME_SETUP, read
from mojax import LLM
from mojax.bench import Bench, definitions
from mojax.bench.results import unit_of
from mojax.cli import main
from mojax.cli.bench import start_engine
from mojax.cli.flags import EngineFlags
from tests.cli.tiny import CONFIG, LIMIT_OPTIONS, LIMITS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, load_format="dummy", dtype="bfloat16", **LIMITS)


@pytest.mark.slow
def test_command_writes_and_prints_every_result(folder, tmp_path, capsys):
    jax.clear_caches()  # As in a new process: kernels report their choice when they are traced.
    out = tmp_path / "new" / "result.json"
    options = [
        *LIMIT_OPTIONS,
        "--repeats=2",
        "--workloads",
        "decode,prefill",
        "throughput",
        "sampling",
    ]
    assert main(["bench", str(folder), "--out", str(out), *options]) == 0

    results = json.loads(out.read_text())
    sampled = [f"sampling_{name}_batch_{n}" for n in (1, 4) for name in ("top_k_top_p", "top_p")]
    names = ["decode_batch_1", "decode_batch_4", "prefill", "throughput", *sampled]
    assert list(results) == ["setup", *names]
    assert results["setup"]["engine_args"] == LIMITS
    assert results["setup"]["kv_cache_tokens"] == 512
    assert read(out, "mojax")["setup"].keys() >= set(SAME_SETUP)
    recorded = ("batches", "decode_lengths", "offloaded_layers", "link_bytes_per_s")
    assert [results["setup"][key] for key in recorded] == [[1, 4], [2, 34], 0, None]
    assert results["setup"]["attention_backend"] == results["setup"]["moe_backend"] == "xla"

    decode, prefill, sampling = (results[name] for name in (names[1], "prefill", sampled[-1]))
    short, long = decode["seconds"]
    assert decode["ms_per_step"] == pytest.approx(1000 * (long - short) / 32)
    # Of so small a vocabulary, greedy answers soon run together; sampled ones stay apart.
    assert sampling["experts_touched"] == pytest.approx(decode["even_experts_touched"], rel=0.25)
    assert prefill["tokens_per_s"] == pytest.approx(32 / sorted(prefill["seconds"])[1])
    assert sampling["ratio_to_greedy"] == sampling["ms_per_step"] / decode["ms_per_step"]

    printed = capsys.readouterr().out
    for name in names:
        assert f"RESULT {name}: {json.dumps(results[name])}" in printed
        assert f"\n {name} " in printed


@pytest.mark.slow
def test_a_short_offloaded_run_records_its_settings(folder, tmp_path):
    out = tmp_path / "result.json"
    options = ["--workloads=decode", "--batches=2", "--decode-lengths=3,19", "--cpu-offload-gb=1"]
    assert main(["bench", str(folder), f"--out={out}", *options, *LIMIT_OPTIONS]) == 0
    results = json.loads(out.read_text())
    setup = results["setup"]
    assert list(results) == ["setup", "decode_batch_2"]
    assert (setup["batches"], setup["decode_lengths"]) == ([2], [3, 19])
    assert setup["offloaded_layers"] == CONFIG["num_hidden_layers"]
    assert 0 < setup["link_bytes_per_s"] < float("inf")


def test_steps_and_experts_are_those_of_the_timed_steps(llm):
    [(name, record)] = Bench(llm).run(["decode"], [1])
    assert (name, record["steps"]) == ("decode_batch_1", 32)
    assert record["experts_touched"] == pytest.approx(2, abs=0.15)


def test_every_workload_runs_with_its_floor(llm):
    results = dict(Bench(llm, repeats=1, decode_lengths=(2, 4), scale=400).run())
    assert all(map(unit_of, results.values())), results
    floors = {name: record.get(f"floor_{unit_of(record).key}") for name, record in results.items()}
    assert {name for name in floors if not floors[name]} == {"turns", "rollouts", "long_rollouts"}


def test_a_second_run_finds_no_prefix_of_the_first(llm, monkeypatch):
    monkeypatch.setattr(definitions, "PREFILL_PROMPT", 70)
    before = llm.stats()["cached_tokens"]
    for _ in range(2):
        assert dict(Bench(llm).run(["prefill"]))["prefill"]["prompt_tokens"] == 70
    assert llm.stats()["cached_tokens"] == before


def test_an_engine_for_the_benchmark_has_its_own_defaults(monkeypatch):
    monkeypatch.setattr(mojax, "LLM", lambda model, progress, **options: options)
    options = start_engine("model", EngineFlags(), None)
    assert options == {"load_format": "dummy", "dtype": "bfloat16", "skip_tokenizer_init": True}


def test_batches_and_answers_can_be_chosen(llm):
    [(name, record)] = Bench(llm, repeats=1, decode_lengths=(3, 7)).run(["decode"], batches=[2])
    short, long = record["seconds"]
    assert (name, record["prompt_tokens"]) == ("decode_batch_2", 8)
    assert record["steps"] == 4
    assert record["ms_per_step"] == 1000 * (long - short) / 4


def test_workloads_that_do_not_fit_are_skipped(llm, monkeypatch):
    monkeypatch.setattr(definitions, "DECODE_PROMPTS", {8: 4, 4: 90})
    monkeypatch.setattr(definitions, "PREFILL_PROMPT", 128)
    reasons = [record["skipped"] for _, record in Bench(llm).run(["decode", "prefill"])]
    assert [reason.split()[1] for reason in reasons] == [
        "max_num_seqs",
        "kv_cache_tokens",
        "max_model_len",
    ]


def test_mistakes_are_refused_before_the_engine_starts(folder, tmp_path, capsys):
    assert main(["bench", str(folder), "--workloads", "decod"]) == 1
    assert capsys.readouterr().err.startswith("error: unknown workload 'decod'")
    (tmp_path / "file").touch()
    assert main(["bench", str(folder), "--out", str(tmp_path / "file" / "result.json")]) == 1
    assert capsys.readouterr().err.startswith("error: ")
