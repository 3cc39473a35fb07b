"""Expert parallelism: the exchange, and `MoE` in someone else's model."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from mojax.models import MoE, expert_parallel
from tests.parallel.helpers import assert_trees_close

DEVICES, HIDDEN = 4, 16


def line():
    return jax.make_mesh((DEVICES,), ("x",), (AxisType.Auto,))


def documented_ragged_all_to_all(
    operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, axis_name
):
    """What `lax.ragged_all_to_all` is documented to do, with NaN where its rules are broken."""
    me, rows = lax.axis_index(axis_name), jnp.arange(len(output))
    everyone = lax.all_gather((operand, input_offsets, send_sizes, output_offsets), axis_name)
    for source in range(DEVICES):
        sent, starts, sizes, targets = (array[source] for array in everyone)
        run = rows - targets[me]
        values = sent.at[starts[me] + run].get(mode="fill")
        output = jnp.where(((run >= 0) & (run < sizes[me]))[:, None], values, output)
        is_valid = (recv_sizes[source] == sizes[me]) & (targets[me] + sizes[me] <= len(output))
        output = jnp.where(is_valid, output, jnp.nan)
    return output


@pytest.fixture
def ragged(monkeypatch):
    """Take a GPU's branch of the exchange."""
    monkeypatch.setattr(lax, "ragged_all_to_all", documented_ragged_all_to_all)
    monkeypatch.setattr(
        expert_parallel, "_padded", lambda *a, most, **o: expert_parallel._ragged(*a, **o)
    )
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("branch", ["padded", "ragged"])
def test_the_exchange_delivers_rows_in_order_of_source(branch, request):
    if branch == "ragged":
        request.getfixturevalue("ragged")
    most, capacity = 3, 3 * DEVICES
    exchange = jax.jit(
        jax.shard_map(
            lambda rows, sizes: expert_parallel.exchange(rows, sizes, ("x",), most, capacity),
            mesh=line(), in_specs=(P("x"), P()), out_specs=P("x"), check_vma=False,
        )
    )  # fmt: skip
    rng, shape = np.random.default_rng(0), (DEVICES, DEVICES)
    to_one = np.tile([0, 0, most, 0], (DEVICES, 1))
    for sizes in np.zeros(shape, int), to_one, to_one.T, *rng.integers(most + 1, size=(8, *shape)):
        rows = np.full((DEVICES, capacity, 1), np.nan)
        arrivals = [[] for _ in range(DEVICES)]
        for source in range(DEVICES):
            for row, target in enumerate(np.repeat(range(DEVICES), sizes[source])):
                rows[source, row] = 100 * source + row + 1
                arrivals[target].append(100 * source + row + 1)
        wanted = [values + [0] * (capacity - len(values)) for values in arrivals]
        assert exchange(rows.reshape(-1, 1), sizes).reshape(DEVICES, -1).tolist() == wanted


class Given(nnx.Module):
    """A router that reads its choices from the first columns of x."""

    def __call__(self, x):
        return jax.nn.sigmoid(x[:, 2:4]), jnp.round(x[:, :2]).astype(int), x


def moe(router=None, **options):
    layer = MoE(HIDDEN, 8, 8, 2, rngs=nnx.Rngs(0), **options)
    layer.router = router or layer.router
    return jax.tree.map(lambda weight: 10 * weight, layer)


@jax.jit
@functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
def gradients(layer, x, mask):
    y = layer(x, mask=mask)
    return jnp.sin(y).sum(), y


def tokens(*shape):
    x = np.random.default_rng(0).normal(size=(*shape, HIDDEN)).astype(np.float32)
    mask = np.arange(x[..., 0].size).reshape(shape) % 5 != 3
    return np.where(mask[..., None], x, np.nan), mask


@pytest.mark.parametrize("branch", ["padded", "ragged"])
def test_no_token_is_dropped_and_padding_stays_out_of_the_gradients(branch, request):
    if branch == "ragged":
        request.getfixturevalue("ragged")
    plain, spread = moe(Given()), moe(Given(), mesh=line(), expert_axis="x")
    x, mask = tokens(13)
    rng = np.random.default_rng(1)
    for choices in [6, 7], [0, 7], [rng.permutation(8)[:2] for _ in x]:
        x[:, :2] = choices
        grads, y = gradients(spread, x, mask)
        assert_trees_close((grads, y), gradients(plain, x, mask))
        assert (np.abs(y).sum(1) > 0).tolist() == mask.tolist()


def test_a_token_crosses_to_a_device_once():
    def arrivals(x, ids):
        def count(x, weights, ids, count):
            counts.append(count)
            return x

        counts = []
        expert_parallel.send_to_experts(count, x, jnp.ones(ids.shape), ids, ("x",), per_device=2)
        return counts[0][None]

    ids = np.tile([[0, 1, 4], [2, 3, -1]], (DEVICES, 1))
    mapped = jax.shard_map(arrivals, mesh=line(), in_specs=P("x"), out_specs=P("x"))
    assert jax.jit(mapped)(np.ones((len(ids), 1)), ids).tolist() == [DEVICES] * 3 + [0]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_moe_in_someone_elses_mesh(kind):
    mesh = jax.make_mesh((2, 4), ("batch", "experts"), (kind, kind))
    x, mask = tokens(2, 5)
    wanted = gradients(moe(), x, mask)
    with jax.set_mesh(mesh):
        layer = moe(mesh=mesh, expert_axis="experts")
        assert layer.down[...].addressable_shards[0].data.shape == (2, HIDDEN, 8)
        got = gradients(layer, *jax.device_put((x, mask), NamedSharding(mesh, P("batch"))))
    assert_trees_close(got, wanted)


def test_moe_inside_someone_elses_shard_map():
    layer, (x, mask) = moe(mesh=line(), expert_axis="x"), tokens(8)
    specs = jax.tree.map(lambda weight: weight.sharding.spec, layer), P("x"), P("x")
    mapped = jax.shard_map(
        lambda layer, x, mask: layer(x, mask=mask), mesh=line(), in_specs=specs, out_specs=P("x")
    )
    assert_trees_close(jax.jit(mapped)(layer, x, mask), gradients(moe(), x, mask)[1])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_moe_built_under_jit_and_vmap_is_split_by_expert(kind):
    mesh = jax.make_mesh((2, 4), ("batch", "experts"), (kind, kind))

    def build(key):
        return MoE(HIDDEN, 8, 8, 2, mesh=mesh, expert_axis="experts", rngs=nnx.Rngs(key))

    keys = jax.random.split(jax.random.key(0), 4)
    with jax.set_mesh(mesh):
        down = jax.jit(lambda keys: nnx.vmap(build)(keys).down[...])(keys)
    assert down.addressable_shards[0].data.shape == (4, 2, HIDDEN, 8)


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["batch", "experts"])
def test_moe_inside_a_shard_map_over_one_axis_of_an_explicit_mesh(axis):
    mesh, (x, mask) = jax.make_mesh((2, 2), ("batch", "experts")), tokens(2, 5)
    wanted = gradients(moe(), x, mask)
    with jax.set_mesh(mesh):
        layer = moe(mesh=mesh, expert_axis="experts")
        own = jax.tree.map(lambda w: w.sharding.spec if axis == "experts" else P(), layer)

        @functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
        def mapped_gradients(layer, x, mask):
            y = jax.shard_map(
                lambda layer, x, mask: layer(x, mask=mask),
                in_specs=(own, P(axis), P(axis)), out_specs=P(axis), axis_names={axis},
            )(layer, x, mask)  # fmt: skip
            return jnp.sin(y).sum(), y

        got = jax.jit(mapped_gradients)(layer, *jax.device_put((x, mask), P(axis)))
    assert_trees_close(got, wanted)


def test_an_axis_that_does_not_suit_is_refused():
    with pytest.raises(ValueError, match="expert_axis must name an axis of the mesh; got 'y'"):
        moe(mesh=line(), expert_axis="y")
    with pytest.raises(ValueError, match="8 experts cannot be shared by the 3 devices of 'x'"):
        moe(mesh=jax.make_mesh((3,), ("x",)), expert_axis="x")


@pytest.mark.slow
def test_the_halves_of_a_large_batch_give_the_same_results():
    x, mask = tokens(DEVICES * (expert_parallel.ROWS_TO_HALVE + 1))
    got = gradients(moe(mesh=line(), expert_axis="x"), x, mask)
    assert_trees_close(got, gradients(moe(), x, mask), atol=1e-3)
