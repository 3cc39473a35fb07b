"""Training steps as XLA compiles them for H100s, at OLMoE's widths."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from mojax import compat
from mojax.models.checkpoint.outline import share_bytes, total_bytes
from mojax.training.model_spec import ModelSpec
from mojax.training.settings import Settings
from mojax.training.step import Step
from mojax.training.updater import GPU_COMPILER_OPTIONS
from pallas_kernels import ClampedSwiglu, LowRank
from pallas_kernels.moe import reference
from tests.cuda import compiler

pytestmark = pytest.mark.cuda
CONFIG = Path(__file__).parents[1] / "configs" / "olmoe-1b-7b" / "config.json"


def compiled(folder, layers, **options):
    config = json.loads(CONFIG.read_text()) | {"num_hidden_layers": layers}
    (folder / CONFIG.name).write_text(json.dumps(config))
    settings = Settings(seq_len=512, dtype="bfloat16", balance_loss=0.01, **options)
    spec = ModelSpec(str(folder), settings)
    traced = Step(spec, settings).trace(remat=True)
    return spec.shapes, compiler.compile(traced, GPU_COMPILER_OPTIONS, spec.mesh.size)


@pytest.mark.parametrize("update", ["stream", "cpu"])
def test_offloaded_state_is_updated_in_place_on_the_host(update, tmp_path):
    weights, step = compiled(tmp_path, 1, offload_optimizer=True, offload_update=update)
    state = 6 * total_bytes(weights)  # a master copy and two moments, in float32
    assert step.memory.host_alias_size_in_bytes == state
    assert step.memory.argument_size_in_bytes < 1.01 * total_bytes(weights)


def test_zero_3_holds_whole_weights_and_gradients_for_only_a_few_layers(tmp_path):
    weights, step = compiled(tmp_path, 12, data_parallel_size=8)
    layer = total_bytes({path: x for path, x in weights.items() if path.startswith("layers.0.")})
    assert step.memory.temp_size_in_bytes < share_bytes(weights) + 4 * layer
    experts, _, width, hidden = weights["layers.0.moe.gate_up"].shape
    assert step.layouts(experts, 2, width, hidden // 8) == {"3,2,1,0"}


def repeated_sums():
    """The matmuls that add in place and run twice, in a gradient that its card has no room for."""
    tokens, experts, width = 2048, 32, 2880

    def array(*shape, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype)

    def gradients(floats, dy, matrices, ids):
        def layer(x, weights, biases, terms):
            return reference.fused_moe(x, *matrices, weights, ids, biases, ClampedSwiglu(), terms)

        y, pull_back = jax.vjp(layer, *floats)
        return y, pull_back(dy)

    x, a = array(tokens, width), array(experts, 16, width)
    terms = LowRank(a, array(experts, 16, 2, width), 0.5), LowRank(a, a, 0.5)
    floats = x, array(tokens, 4), (array(experts, 2, width), array(experts, width)), terms
    matrices = array(experts, 2, width, width), array(experts, width, width)
    traced = jax.jit(gradients).trace(floats, x, matrices, array(tokens, 4, dtype=jnp.int32))
    card = compiler.HOPPER._replace(memory_gib=10)
    text = compiler.compile(traced, GPU_COMPILER_OPTIONS, card=card).text
    bodies = {part.partition(" ")[0]: part for part in text.split("\n\n")}
    repeats = re.findall(r"\.remat\d* = .* calls=(%[\w.-]+)", text)
    return [name for name in repeats if '"beta":1' in bodies[name]]


def test_a_program_that_lacks_memory_adds_nothing_twice(monkeypatch):
    monkeypatch.delenv("JAX_COMPILER_ENABLE_REMAT_PASS")
    jax.config.update("jax_compiler_enable_remat_pass", True)
    by_default = repeated_sums()
    compat.prepare()
    assert by_default and not repeated_sums()
