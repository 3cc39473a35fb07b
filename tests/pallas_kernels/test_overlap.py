"""Kernels start early only where XLA cannot see the difference."""

import jax
import jax.numpy as jnp
import pytest

from pallas_kernels.norm import add_rms_norm
from pallas_kernels.overlap import overlapped
from pallas_kernels.route import norm_and_route

pytestmark = pytest.mark.lowering
OPTIONS = {"eps": 1e-6, "implementation": "mosaic"}


def signalling(function):
    """Whether each kernel signals early, by name, and the traced function."""
    x, gain, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(8, 128), (128,), (8, 128)])
    traced = jax.jit(lambda weights, x: overlapped(function, weights, x)).trace((gain, w), x)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    calls = [line for line in lines if "@mosaic_gpu" in line]
    marks = {"output_operand_aliases": "fence", "mapa": "norm_and_route", "": "add_rms_norm"}
    names = [next(name for mark, name in marks.items() if mark in call) for call in calls]
    return {n: "launch_dependents" in call for n, call in zip(names, calls)}, str(traced.jaxpr)


def chain(between=lambda x: x, prepare=lambda w: w):
    def function(weights, x):
        gain, w = weights
        stream, x = add_rms_norm(x, x, gain, **OPTIONS)
        return norm_and_route(stream, between(x), gain, prepare(w), 2, **OPTIONS)

    return function


def test_kernels_that_only_feed_kernels_signal_and_their_results_leave_through_a_fence():
    signals, text = signalling(chain(lambda x: x.reshape(-1)[None].reshape(x.shape)))
    assert signals == {"add_rms_norm": True, "norm_and_route": True, "fence": False}
    assert "read early by norm_and_route" in text


@pytest.mark.parametrize(
    "between",
    [
        jax.jit(jnp.tanh),
        lambda x: jax.lax.reshape(x, x.shape, (1, 0)),
        lambda x: jnp.tile(x[:1], (8, 1)),
        lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x + 1, x),
    ],
)
def test_one_that_xla_reads_does_not_signal(between):
    signals, _ = signalling(chain(between))
    assert signals == {"add_rms_norm": False, "norm_and_route": True, "fence": False}


def changed_in_place(w):
    ref = jax.new_ref(w)
    jax.jit(lambda ref: ref.__setitem__(0, ref[1]))(ref)
    return jax.freeze(ref)


@pytest.mark.parametrize("prepare", [lambda w: 2 * w, changed_in_place])
def test_weights_that_the_program_computes_are_not_read_early(prepare):
    assert "read early" not in signalling(chain(prepare=prepare))[1]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: jax.checkpoint(f)(x),
        lambda f, x: jax.lax.cond(x[0, 0] > 0, f, jnp.negative, x),
        lambda f, x: jax.lax.fori_loop(0, 2, lambda _, x: f(x), x),
    ],
)
def test_kernels_within_another_transform_do_not_overlap(transform):
    signals, text = signalling(lambda w, x: transform(lambda x: 2 * chain()(w, x)[1], x))
    assert signals == {"add_rms_norm": False, "norm_and_route": False}
    assert "read early" not in text


def test_without_kernels_there_is_no_fence():
    assert signalling(lambda weights, x: x * weights[0])[0] == {}
