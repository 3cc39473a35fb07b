"""The engine on a Hopper GPU, with two layers of each published model."""

import math
import re

import jax
import pytest

from mojax.engine.limits import Limits
from mojax.engine.runner import GPU_COMPILER_OPTIONS
from mojax.engine.step import Programs
from pallas_kernels.dispatch import record_choices
from tests.llm import comparison
from tests.llm.comparison import PUBLISHED, published_config

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", PUBLISHED)]

# (prompt, answer). The longest answers start first, and so decode beside the others' chunks.
# There are more requests than slots, and lengths on both sides of a page's and a chunk's end.
LENGTHS = [
    (1, 70), (31, 40), (32, 36), (33, 33), (700, 24),
    (129, 12), (5, 9), (257, 6), (128, 3), (64, 1),
]  # fmt: skip


def test_mosaic_agrees_with_xla(name):
    jax.clear_caches()  # choices are made while tracing
    model = comparison.sensitive_model(published_config(name, num_layers=2))
    with record_choices() as choices:
        llm = comparison.engine(model, (8, 128))
        sequences, logprobs = comparison.generate(llm, LENGTHS)
    comparison.assert_mosaic(choices)

    with record_choices() as choices:
        portable = comparison.engine(comparison.with_implementation(model, "xla"), (512,))
        expected = comparison.score(portable, sequences)
    assert {c.implementation for c in choices} == {"xla"}
    comparison.assert_close(logprobs, expected)


def test_a_decode_step_is_one_command_buffer_and_copies_nothing(name, tmp_path):
    model = comparison.abstract_model(published_config(name, num_layers=2))
    # No other test has these limits: a program from the compilation cache would dump nothing.
    limits = Limits(num_pages=4001, max_model_len=4096)
    lowered = Programs(model, limits, jax.devices()[0]).step(8).lower()
    step = lowered.compile(GPU_COMPILER_OPTIONS | {"xla_dump_to": str(tmp_path)})

    pages = jax.eval_shape(lambda m: m.init_pages(limits.num_pages, limits.page_size), model)
    memory, layer = step.memory_analysis(), model.layers[0]
    assert memory.alias_size_in_bytes >= sum(2 * entry.size for entry in pages)
    # This has to leave room for cuBLAS's 32 MiB of workspace; the next check finds smaller copies.
    assert memory.temp_size_in_bytes < 2 * min(pages[0].size, math.prod(layer.moe.gate_up.shape))
    assert written_by_xla(step.as_text(), math.prod(layer.attention.qkv.k.shape)) == []

    [dump] = tmp_path.glob("*jit_step*thunk_sequence_after_thunk_passes.txt")
    assert re.findall(r"^\d+: (k\w+)", dump.read_text(), re.MULTILINE) == ["kCommandBuffer"]


def written_by_xla(hlo, least):
    """The step's own instructions, kernels apart, that write `least` bfloat16 values or more."""
    entry = hlo[hlo.index("\nENTRY") :]
    instructions = re.findall(r"^ +(?:ROOT )?(\S+) = (.*?) ([a-z-]+)\(", entry, re.MULTILINE)
    assert any(operation == "custom-call" for _, _, operation in instructions)
    return [
        f"{name} = {result} {operation}"
        for name, result, operation in instructions
        if operation not in ("parameter", "bitcast", "tuple", "get-tuple-element", "custom-call")
        for shape in re.findall(r"bf16\[([\d,]+)\]", result)
        if math.prod(map(int, shape.split(","))) >= least
    ]
