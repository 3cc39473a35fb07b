"""`offload` and `master_weights` against plain optax on float32 weights."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from mojax.training import master_weights, offload
from mojax.training.optimizer_state import placed_shapes
from mojax.training.pieces import Program

WRAPPERS = {
    "device": master_weights,
    "stream": offload,
    "cpu": lambda optimizer: offload(optimizer, update="cpu"),
}
SHAPES = {"a": (8, 4), "b": (8, 4), "norm": (4,), "scalar": (), "wide": (8, 4)}


def clipped_adamw():
    schedule = optax.linear_schedule(1e-2, 1e-3, 4)
    return optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(schedule, weight_decay=0.1))


OTHERS = {
    "no state": optax.sgd(0.1),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "clipped last": optax.chain(optax.adam(0.1), optax.clip_by_global_norm(0.1)),
    "accumulating": optax.MultiSteps(clipped_adamw(), 2),
    "guarded": optax.apply_if_finite(clipped_adamw(), 3),
    "partly frozen": optax.partition(
        {"on": optax.lamb(0.1), "off": optax.set_to_zero()},
        {name: "off" if name == "b" else "on" for name in SHAPES},
    ),
    "injected": optax.inject_hyperparams(optax.lion)(learning_rate=0.01),
    "noisy": optax.noisy_sgd(0.1, key=0),
}


def draw(seed):
    rng = np.random.default_rng(seed)
    return {
        name: rng.normal(size=shape).astype(jnp.float32 if name == "wide" else jnp.bfloat16)
        for name, shape in SHAPES.items()
    }


def widen(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def stepper(optimizer, **options):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, **options)


def check_equals_plain(plain, wrapped, params):
    wanted = widen(params)
    wanted_state, state = plain.init(wanted), wrapped.init(params)
    plain_step, step = stepper(plain), stepper(wrapped, donate_argnums=(0, 1))
    for seed in range(1, 5):
        wanted, wanted_state = plain_step(wanted, wanted_state, widen(draw(seed)))
        params, state = step(params, state, draw(seed))
    for (name, param), master in zip(params.items(), state.masters, strict=True):
        master = np.asarray(param if name == "wide" else master).reshape(param.shape)
        np.testing.assert_allclose(master, wanted[name], rtol=1e-6, atol=1e-7)
        np.testing.assert_array_equal(param, master.astype(draw(0)[name].dtype), strict=True)
    return params, state


def memory_kinds(state):
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state) if leaf.ndim}


@pytest.mark.parametrize("way", WRAPPERS)
def test_equals_plain_optax_with_clipping(way):
    plain = clipped_adamw()
    params, state = check_equals_plain(plain, WRAPPERS[way](plain), jax.device_put(draw(0)))
    assert memory_kinds(state) == {"device" if way == "device" else "pinned_host"}
    assert memory_kinds(params) == {"device"}


@pytest.mark.parametrize("way", ["stream", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OTHERS)
def test_any_optimizer_works(name, way):
    check_equals_plain(OTHERS[name], WRAPPERS[way](OTHERS[name]), jax.device_put(draw(0)))


@pytest.mark.parametrize("way", WRAPPERS)
def test_state_is_sharded_like_the_parameters(way):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "tensor"))
    specs = {"a": P("data", "tensor"), "b": P("tensor"), "wide": P(None, "data")}
    params = {
        k: jax.device_put(v, NamedSharding(mesh, specs.get(k, P()))) for k, v in draw(0).items()
    }
    optimizer = WRAPPERS[way](clipped_adamw())
    for state in optimizer.init(params), check_equals_plain(clipped_adamw(), optimizer, params)[1]:
        moments = optax.tree.get(state.inner, "nu")
        arrays = state.masters[0], moments["a"], moments["b"], moments["wide"]
        assert [x.addressable_shards[0].data.size for x in arrays] == [8, 8, 16, 16]
        assert memory_kinds(state) == {"device" if way == "device" else "pinned_host"}


@pytest.mark.parametrize("way", WRAPPERS)
def test_nnx_optimizer_adds_up_updates_that_bfloat16_would_lose(way):
    model = nnx.Linear(
        2, 2, param_dtype=jnp.bfloat16, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)
    )
    optimizer = nnx.Optimizer(model, WRAPPERS[way](optax.sgd(2**-10, 0.0)), wrt=nnx.Param)

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones((1, 2))).sum())(model))

    for _ in range(16):
        step(model, optimizer)
    np.testing.assert_array_equal(widen(model.bias[...]), 1 - 2**-6)
    assert memory_kinds(optimizer.opt_state) == {"device" if way == "device" else "pinned_host"}


def test_donated_state_never_becomes_an_update():
    optimizer, params = offload(optax.sgd(0.5, 0.9)), {"w": jnp.ones(4, jnp.bfloat16)}
    for update in optimizer.update, jax.jit(optimizer.update, donate_argnums=1):
        updates, state = update(params, jax.jit(optimizer.init)(params), params)
        np.testing.assert_array_equal(updates["w"], -0.5)
        assert (memory_kinds(updates), memory_kinds(state)) == ({"device"}, {"pinned_host"})


@pytest.mark.lowering
@pytest.mark.parametrize("name", ["clipped", "guarded"])
def test_streaming_moves_one_array_each_way_at_a_time(name):
    whole = NamedSharding(Mesh(jax.devices()[:1], ("data",)), P())
    params = [jax.ShapeDtypeStruct((n, 2048), jnp.bfloat16, sharding=whole) for n in (8, 4) * 3]
    optimizer = offload(OTHERS.get(name, clipped_adamw()))
    state = placed_shapes(jax.eval_shape(optimizer.init, params), params, True)
    text = stepper(optimizer).trace(params, state, params).lower(lowering_platforms=("cuda",))
    signs = {"optimization_barrier": " ", '= "device"}} :': "<", '= "pinned_host"}} :': ">"}
    turns = "".join(signs[found] for found in re.findall("|".join(signs), text.as_text()))
    assert turns.split() == ["<"] * 6 + ["<>"] * 12 + [">"] * 6


@pytest.mark.parametrize("way", ["stream", "cpu"])
@pytest.mark.parametrize("clips", [False, True])
def test_only_clipping_makes_the_last_layer_wait_for_the_first_ones_gradient(way, clips):
    optimizer = WRAPPERS[way](clipped_adamw() if clips else optax.adamw(0.1))
    params = [jnp.ones((4, 4), jnp.bfloat16)] * 6
    state = optimizer.init(params)
    program = Program(
        lambda *grads: optimizer.update(list(grads), state, params)[1].masters, params
    )
    needed = program.piece(program.outputs[-1:]).inputs
    assert program.inputs[-1] in needed
    assert (program.inputs[0] in needed) == clips


def test_misuse_is_named():
    with pytest.raises(ValueError, match="update must be 'stream' or 'cpu', got 'gpu'"):
        offload(optax.sgd(1), update="gpu")
    with pytest.raises(ValueError, match="one of optax's"):
        offload(optax.adam)
    optimizer, params = offload(optax.sgd(1)), [jnp.ones(2)]
    with pytest.raises(ValueError, match="needs the parameters"):
        optimizer.update(params, optimizer.init(params))
    with pytest.raises(ValueError, match="for 1 parameters, not 2"):
        optimizer.update(params * 2, optimizer.init(params), params * 2)
