"""Experts in pinned host memory give the same answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mojax.models import offload
from mojax.models.checkpoint import load, read_outline
from mojax.models.checkpoint.outline import parameters_of
from mojax.models.mesh import make_mesh
from tests import fixtures
from tests.models.helpers import assert_logits, assert_same_weights, call, shared_model

MIXTRAL = fixtures.FOLDER.parent / "configs" / "mixtral-8x7b"


def on_host(model):
    return [path for path, x in parameters_of(model).items() if offload.on_host(x)]


def test_whole_layers_are_offloaded_evenly():
    paths = on_host(read_outline(MIXTRAL, cpu_offload_gb=10))  # a layer's experts take 2.8 GB
    assert paths == [
        f"layers.{i}.moe.{name}" for i in (7, 15, 23, 31) for name in ("down", "gate_up")
    ]
    sharded = read_outline(MIXTRAL, cpu_offload_gb=10, mesh=make_mesh(1, 2), quantization="fp8")
    assert len(on_host(sharded)) == 2 * 15


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mixtral", {"cpu_offload_gb": -1}, "a number of at least 0, got -1"),
        ("mixtral", {"cpu_offload_gb": np.nan}, "a number of at least 0, got nan"),
        ("mixtral", {"cpu_offload_gb": "8"}, "a number of at least 0, got '8'"),
        ("mixtral", {"cpu_offload_gb": 1, "fully_sharded": True}, "combined with fully_sharded"),
        ("llama", {"cpu_offload_gb": 1}, "offloads experts, but the model has none"),
    ],
)
def test_bad_arguments(family, options, message):
    with pytest.raises(ValueError, match=message):
        load(fixtures.checkpoint(family), mesh=make_mesh(2, 1), **options)


def test_offloaded_weights_go_straight_to_the_host(monkeypatch):
    put, on_device = jax.device_put, []

    def spy(values, *where):
        if not offload.on_host(result := put(values, *where)):
            on_device.append(result.ndim)
        return result

    monkeypatch.setattr(jax, "device_put", spy)
    model = load(fixtures.checkpoint("mixtral"), cpu_offload_gb=np.inf)
    assert max(on_device) == 2
    assert model.layers[0].moe.down.get_value().sharding.memory_kind == "pinned_host"
    assert_same_weights(model, shared_model("mixtral"))


@pytest.fixture
def poisoned(monkeypatch):
    """What was not fetched is NaN."""
    monkeypatch.setattr(
        jax.lax, "empty", lambda shape, dtype: jnp.full(shape, np.nan).astype(dtype)
    )
    offload.fetch_chosen.clear_cache()


def test_only_the_chosen_experts_are_fetched(poisoned):
    where = offload.host_sharding(jnp.zeros(()).sharding)
    experts = jax.device_put(np.arange(5, dtype=np.float32)[:, None], where)
    fetched = offload.fetch_chosen(experts, np.array([[3, 1], [-1, 3], [5, -1]]))
    assert not offload.on_host(fetched)
    np.testing.assert_array_equal(fetched[:, 0], [np.nan, 1, np.nan, 3, np.nan])


@jax.jit
def prefill_then_decode(model, tokens):
    first, cache = model.decode(tokens[:, :-1], jnp.arange(39), model.init_cache(1, 40))
    last, _ = model.decode(tokens[:, -1:], jnp.array([39]), cache)
    return jnp.concatenate([first, last], 1)[0]


@pytest.mark.parametrize(
    ("family", "layout", "spread"),
    [
        ("gpt_oss", None, False),
        pytest.param("qwen3_moe", (1, 2), False, marks=pytest.mark.slow),
        pytest.param("mixtral", (1, 2), True, marks=pytest.mark.slow),
    ],
)
def test_the_answers_do_not_change(poisoned, family, layout, spread):
    options = {"mesh": layout and make_mesh(*layout), "enable_expert_parallel": spread}
    model = load(fixtures.checkpoint(family), cpu_offload_gb=1, **options)
    expected = fixtures.expected(family)
    assert_logits(prefill_then_decode(model, expected["tokens"][None]), expected["logits"])


@pytest.mark.slow
def test_a_call_on_a_few_tokens():
    model = load(fixtures.checkpoint("mixtral"), cpu_offload_gb=1e-6)
    expected = fixtures.expected("mixtral")
    assert on_host(model) == ["layers.1.moe.down", "layers.1.moe.gate_up"]
    assert_logits(call(model, expected["tokens"][None, :3])[0], expected["logits"][:3])


def test_a_prefill_asks_for_the_next_layer_before_it_computes_this_one():
    model = read_outline(fixtures.checkpoint("mixtral"), cpu_offload_gb=1)
    traced = jax.jit(lambda m, t: m.decode(t, jnp.arange(64), m.init_cache(1, 64)))
    events = [
        equation.params.get("name", equation.primitive.name)
        for equation in traced.trace(model, np.zeros((1, 64), int)).jaxpr.eqns
    ]
    order = [event for event in events if event in ("device_put", "_call_layer")]
    assert order == ["device_put"] * 4 + ["_call_layer"] * 2
