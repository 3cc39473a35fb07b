"""One tiny model in many layouts, and the collectives in a compiled program."""

import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from mojax.models import Config, Decoder
from mojax.models.mesh import make_mesh

# An odd vocabulary, fewer KV heads than 4 devices, biases, and a dense layer beside a sparse one.
CONFIG = Config(
    vocab_size=131,
    hidden_size=32,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    head_dim=8,
    max_length=256,
    mlp_size=24,
    dense_layers=(0,),
    num_experts=8,
    experts_per_token=3,
    expert_size=16,
    qk_norm=True,
    attention_bias=True,
    mlp_bias=True,
)


def abstract(data=1, tensor=1, experts=False, *, config=CONFIG, **options):
    options = {"mesh": make_mesh(data, tensor), "enable_expert_parallel": experts} | options
    return nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), **options))


@functools.cache
def _values(config):
    rng = np.random.default_rng(0)
    leaves = jax.tree.leaves(abstract(config=config))
    return [np.float32(rng.normal(0, 0.25, x.shape) + (x.ndim == 1)) for x in leaves]


def model_on(*layout, config=CONFIG, **options):
    """The same weights whatever the layout, large enough for every token to matter."""
    model = abstract(*layout, config=config, **options)
    leaves, tree = jax.tree.flatten(model)
    padded = [
        np.pad(values, [(0, a - b) for a, b in zip(leaf.shape, values.shape)])
        for leaf, values in zip(leaves, _values(config), strict=True)
    ]
    return model.layout.apply(jax.tree.unflatten(tree, padded))


def assert_trees_close(tree, wanted, atol=2e-5):
    """Equal, but for the rows of zeros that pad a vocabulary."""
    paths = jax.tree.leaves_with_path(tree)
    for (path, got), want in zip(paths, jax.tree.leaves(wanted), strict=True):
        want = np.pad(want, [(0, a - b) for a, b in zip(got.shape, want.shape)] or 0)
        name = jax.tree_util.keystr(path)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=atol, equal_nan=False, err_msg=name)


class Collective(NamedTuple):
    kind: str
    bytes: int  # of its result on one device


_BYTES = {"f32": 4, "s32": 4, "u32": 4, "bf16": 2, "pred": 1}
_KINDS = "all-reduce|all-gather|ragged-all-to-all|all-to-all|reduce-scatter|collective-permute"


def collectives(compiled):
    """The collectives of a compiled program."""
    found = re.findall(rf"= (.*?) ({_KINDS})(?:-start)?\(", compiled.as_text())
    return [Collective(kind, _size(result)) for result, kind in found]


def _size(result):
    arrays = re.findall(r"(\w+)\[([\d,]*)\]", result)
    return sum(_BYTES[t] * math.prod(map(int, filter(None, s.split(",")))) for t, s in arrays)
