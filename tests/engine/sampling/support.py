"""A sort-based reference for the sampler, and ways to call the real one."""

import functools
from unittest import mock

import jax
import numpy as np

from mojax.engine import sampling
from mojax.params import pack_options


def probabilities(logits, params):
    """The distribution that `params` asks for, in float64."""
    logits = np.asarray(logits, np.float64)
    descending = np.sort(logits)[::-1]
    if 0 < params.top_k < logits.size:
        logits = np.where(logits >= descending[params.top_k - 1], logits, -np.inf)
    weights = np.exp((logits - descending[0]) / params.temperature)
    weights[weights < params.min_p] = 0
    if params.top_p < 1:
        reached = np.cumsum(np.sort(weights)[::-1]) >= params.top_p * weights.sum()
        weights[logits < descending[reached.argmax()]] = 0
    return weights / weights.sum()


def pack(params, seeds=None, prompt_length=0):
    seeds = range(len(params)) if seeds is None else seeds
    rows = [pack_options(p, seed=s, prompt_length=prompt_length) for p, s in zip(params, seeds)]
    return np.stack(rows)


def as_on_gpu(function):
    """Jit `function` with the branches that a GPU takes, on whatever device the tests use."""

    @functools.wraps(function)
    def traced(*args):
        with mock.patch("jax.lax.platform_dependent", lambda cpu, default: default()):
            return function(*args)

    return jax.jit(traced)


sample_as_on_gpu = as_on_gpu(sampling.sample.__wrapped__)


def run(logits, params, *, seeds=None, lengths=0, sample=sampling.sample):
    """One step on fresh state, with row i in slot i."""
    logits = np.asarray(logits, np.float32)
    rows, vocab_size = logits.shape
    state = sampling.init_state(rows, 16, vocab_size)
    slots, lengths = np.arange(rows, dtype=np.int32), np.full(rows, lengths, np.int32)
    return jax.device_get(sample(state, logits, pack(params, seeds), slots, lengths)[1])
