"""The engine on a Hopper GPU, with two layers of each published model."""

import math
import re
import time
from dataclasses import replace

import jax
import pytest

from mojax import SamplingParams
from mojax.engine.compile.xla_options import GPU_COMPILER_OPTIONS
from mojax.engine.constraints import Constraint
from mojax.engine.launch import Launch
from mojax.engine.limits import GPU_STEPS, Limits
from mojax.engine.step import Programs
from mojax.models.changes import variables
from mojax.models.checkpoint.outline import expert_matrices
from mojax.models.offload import host_sharding
from pallas_kernels.dispatch import record_choices
from pallas_kernels.mailbox import Mailbox
from tests.h100 import launches
from tests.llm import comparison
from tests.llm.comparison import two_layers

pytestmark = pytest.mark.gpu
# Each family once. Qwen3 in bfloat16 has the large step and the tied embedding, below.
every_variant = pytest.mark.parametrize(
    ("name", "format", "cache"),
    [
        ("granite-1b-a400m", None, "auto"),
        ("gpt-oss-20b", "mxfp4", "auto"),
        ("olmoe-1b-7b", None, "auto"),
        ("qwen1.5-moe-a2.7b", None, "auto"),
        ("mixtral-8x7b", "fp8", "auto"),
        ("qwen3-30b-a3b", "fp8_block", "fp8"),
    ],
)

# (prompt, answer). The longest answers start first, and so decode beside the others' chunks.
# There are more requests than slots, and lengths on both sides of a page's and a chunk's end.
LENGTHS = [
    (1, 70), (31, 40), (32, 36), (33, 33), (700, 24),
    (129, 12), (5, 9), (257, 6), (128, 3), (64, 1),
]  # fmt: skip
PASSING_ON = "parameter", "bitcast", "tuple", "get-tuple-element", "while", "custom-call"


def test_long_answers_last_through_thousands_of_launches_and_preemption():
    model = comparison.sensitive_model(two_layers("qwen3-30b-a3b"))
    llm = comparison.engine(model, (8, 128), max_model_len=12288, kv_cache_tokens=65536)
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True, detokenize=False)
    results = llm.generate([[token] * 32 for token in range(8)], params, use_tqdm=False)
    assert [len(result.outputs[0].token_ids) for result in results] == [12256] * 8
    stats = llm.stats()
    assert stats["preemptions"] > 0
    assert stats["free_pages"] == stats["total_pages"]


def test_a_mask_gives_the_best_allowed_token_beside_requests_without_one():
    llm = comparison.engine(comparison.sensitive_model(two_layers("qwen3-30b-a3b")), (8, 128))
    plain = SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, logprobs=20)
    masked = replace(plain, allowed_token_ids=range(0, llm.model.config.vocab_size, 2))
    results = llm.generate([[token] * 5 for token in range(4)], [masked, plain] * 2)
    for result, step in zip(results, [2, 1] * 2):
        [output] = result.outputs
        for token, ranked in zip(output.token_ids, output.logprobs, strict=True):
            best = max(entry.logprob for other, entry in ranked.items() if other % step == 0)
            assert token % step == 0 and ranked[token].logprob == best


def test_masks_in_a_running_launch_give_the_tokens_of_one_step_a_launch(monkeypatch):
    model = comparison.sensitive_model(two_layers("qwen3-30b-a3b"))
    params = SamplingParams(max_tokens=300, seed=0, detokenize=False, allowed_token_ids=[5, 6, 7])

    def finish_mask(constraint, mask):  # each mask follows from the token before
        mask[:] = 0
        mask[(constraint._tokens or [0])[-1] * 7919 % 4000] = 0xFF00FF

    def answers(stall=0):
        stalls, post = iter([0] * 20 + [stall]), Mailbox.post
        with monkeypatch.context() as patch:
            patch.setattr(Mailbox, "post", lambda *a: (time.sleep(next(stalls, 0)), post(*a)))
            [output] = llm.generate([1, 2, 3], params, use_tqdm=False)[0].outputs
        return output.token_ids

    def turns_taken():
        return llm.engine.runner.mailbox.ticket(0)[2] - 1

    monkeypatch.setattr(Constraint, "finish_mask", finish_mask)
    llm = comparison.engine(model, (8, 128))
    tokens, turns = answers(), turns_taken()
    assert turns >= 299
    stalled = answers(stall=2.5)
    assert 20 < turns_taken() - turns < 100  # a request that was late takes no more turns
    for each in tokens, stalled:  # after the stall all is computed again, and may round otherwise
        assert [token // 32 for token in each] == [x * 7919 % 4000 for x in [0, *each[:299]]]
    monkeypatch.setattr(Launch, "_serve_masks", lambda *_: None)
    monkeypatch.setattr(Limits, "decode_steps", lambda *_: 1)
    assert answers() == tokens


@every_variant
def test_mosaic_agrees_with_xla(name, format, cache):
    check_against_xla(two_layers(name), format, cache)


def test_a_hybrids_mosaic_agrees_with_xla():
    check_against_xla(comparison.hybrid(), "fp8_block", "auto")


@pytest.mark.parametrize("case", [x for x in comparison.CUT_MODELS if x != "gemma"])
def test_mosaic_agrees_with_xla_on_a_cut_model(case):
    config, format = comparison.cut_model(case)
    # The bounds are for two layers, and the errors of more add in squares. Norms after the branches
    # double them: that is what bfloat16 loses against float32 on the XLA path alone.
    growth = (config.num_layers / 2) ** 0.5 * (2 if config.sandwich_layers else 1)
    check_against_xla(config, format, "auto", growth)


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_a_large_step_agrees_with_xla_although_it_skips_its_padding(is_hybrid):
    model = (comparison.hybrid(), "fp8") if is_hybrid else (two_layers("qwen3-30b-a3b"), None)
    check_against_xla(*model, "auto", buckets=(8, 2048))


@pytest.mark.parametrize(
    ("name", "layers", "format", "cache", "buckets"),
    [
        ("qwen3-30b-a3b", 2, None, "auto", (8, 2048)),
        ("qwen3-30b-a3b", 2, "fp8_block", "fp8", (8, 128)),
        ("gpt-oss-20b", 2, "mxfp4", "auto", (8, 128)),
        ("qwen3.5-35b-a3b", 4, "fp8", "auto", (8, 512)),
        ("glm-4.7-flash", 2, None, "auto", (8, 128)),
    ],
)
def test_mma_agrees_with_xla(name, layers, format, cache, buckets):
    config = comparison.published_config(name).first_layers(layers)
    check_against_xla(config, format, cache, buckets=buckets, kernels="mma")


def check_against_xla(config, format, cache, growth=1, buckets=(8, 128), kernels="mosaic"):
    jax.clear_caches()  # choices are made while tracing
    model = comparison.sensitive_model(config, "mma" if kernels == "mma" else "auto", format)
    with record_choices() as choices:
        llm = comparison.engine(model, buckets, kv_cache_dtype=cache)
        sequences, logprobs = comparison.generate(llm, LENGTHS)
    comparison.assert_mosaic(choices, kernels)

    with record_choices() as choices:
        portable = comparison.engine(
            comparison.with_implementation(model, "xla"), (512,), kv_cache_dtype=cache
        )
        expected = comparison.score(portable, sequences)
    assert {c.implementation for c in choices} == {"xla"}
    comparison.assert_close(logprobs, expected, growth * comparison.bound(format, cache))


def test_offload_changes_no_bit(monkeypatch):
    # With offload a launch is one step. Both engines need the same batches to round alike.
    monkeypatch.setattr("mojax.engine.sizing.GPU_STEPS", 1)
    model = comparison.sensitive_model(two_layers("gpt-oss-20b"), format="mxfp4")
    buckets = 8, 128  # one fetches the chosen experts, the other all of them
    wanted = comparison.generate(comparison.engine(model, buckets), LENGTHS)
    for variable in variables(expert_matrices(model)):
        weight = variable.get_value()
        variable.set_value(jax.device_put(weight, host_sharding(weight.sharding)))
    sequences, logprobs = comparison.generate(comparison.engine(model, buckets), LENGTHS)
    assert sequences == wanted[0]
    assert logprobs.tolist() == wanted[1].tolist()


@pytest.mark.parametrize(
    ("name", "layers", "format", "bucket"),
    [
        ("qwen3-30b-a3b", 3, None, 32),
        ("qwen3.5-35b-a3b", 4, "fp8", 32),
        ("qwen3.5-35b-a3b", 4, "fp8", 256),
        ("glm-4.7-flash", 3, None, 32),
    ],
)
def test_overlapping_kernels_change_no_bit(name, layers, format, bucket, monkeypatch):
    config = comparison.published_config(name, vocab_size=8192).first_layers(layers)
    model = comparison.sensitive_model(config, format=format)

    def answers(pages):  # Engines with equal limits would share their programs.
        if bucket == 256:
            llm = comparison.engine(model, (256,), max_num_seqs=256, kv_cache_tokens=256 * pages)
            return comparison.generate(llm, [(1 + 7 * row % 40, 300 - row) for row in range(240)])
        llm = comparison.engine(model, (8, 32), max_model_len=10240, kv_cache_tokens=64 * pages)
        return comparison.generate(llm, [(5, 10000), (70, 2000), (33, 900), (200, 40)])

    sequences, logprobs = answers(301)
    monkeypatch.setattr("mojax.engine.limits._OVERLAPPED_TOKENS", 0)
    wanted = answers(302)
    assert sequences == wanted[0]
    assert logprobs.tolist() == wanted[1].tolist()


def test_two_steps_a_launch_change_no_bit(monkeypatch):
    config = comparison.published_config("qwen3-30b-a3b", vocab_size=8192).first_layers(2)
    model = comparison.sensitive_model(config, format="fp8")

    def answers(pages):  # Engines with equal limits would share their programs.
        llm = comparison.engine(model, (8, 32), max_num_seqs=32, kv_cache_tokens=32 * pages)
        return comparison.generate(llm, [(1, 601)] * 24)

    sequences, logprobs = answers(601)
    monkeypatch.setattr("mojax.engine.limits._LOOPING_TOKENS", 0)
    wanted = answers(602)
    assert sequences == wanted[0]
    assert logprobs.tolist() == wanted[1].tolist()


@every_variant
def test_a_decode_step_is_one_command_buffer_and_copies_nothing(name, format, cache, tmp_path):
    check_decode_step(comparison.abstract_model(two_layers(name), format=format), cache, tmp_path)


def test_a_tied_embedding_is_not_copied_for_the_logits(tmp_path):
    config = replace(two_layers("qwen3-30b-a3b"), tie_embeddings=True)
    check_decode_step(comparison.abstract_model(config), "auto", tmp_path)


def check_decode_step(model, cache, tmp_path):
    # No other test has these limits: a program from the compilation cache would dump nothing.
    limits = Limits(
        num_pages=4001,
        max_model_len=4096,
        max_steps=GPU_STEPS,
        has_mailbox=True,
        kv_cache_dtype=cache,
    )
    programs = Programs(model, limits, jax.devices()[0])
    lowered = programs.step(8).lower()
    step = lowered.compile(GPU_COMPILER_OPTIONS | {"xla_dump_to": str(tmp_path)})

    pages, memory, layer = programs.pages, step.memory_analysis(), model.layers[0]
    assert memory.alias_size_in_bytes >= sum(entry.size * entry.dtype.itemsize for entry in pages)
    # This has to leave room for cuBLAS's 32 MiB of workspace; the next check finds smaller copies.
    assert memory.temp_size_in_bytes < 2 * min(pages[0].size, math.prod(layer.moe.gate_up.shape))
    assert written_by_xla(step.as_text(), math.prod(layer.attention.qkv.k.shape)) == []

    assert launches(tmp_path) == ["kCommandBuffer"]


def written_by_xla(hlo, least):
    """The step's own instructions, kernels apart, that write `least` narrow values or more."""
    entry = hlo[hlo.index("\nENTRY") :]
    [loop] = re.findall(r" while\(.*body=([^\s,]+)", entry)  # over the steps of a launch
    entry += re.search(rf"^{re.escape(loop)} .*?^}}", hlo, re.MULTILINE | re.DOTALL)[0]
    instructions = re.findall(r"^ +(?:ROOT )?(\S+) = (.*?) ([a-z-]+)\(", entry, re.MULTILINE)
    assert any(operation == "custom-call" for _, _, operation in instructions)
    return [
        f"{name} = {result} {operation}"
        for name, result, operation in instructions
        if operation not in PASSING_ON
        for shape in re.findall(r"(?:bf16|f8e4m3fn|u8|u32)\[([\d,]+)\]", result)
        if math.prod(map(int, shape.split(","))) >= least
    ]
