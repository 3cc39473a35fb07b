"""Edited copies of the tiny checkpoints, and comparisons of models."""

import functools
import json

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

from mojax.models.checkpoint import load
from tests import fixtures

ABSENT = object()  # as a setting's value: leave the key out

call = jax.jit(lambda model, tokens, **options: model(tokens, **options))


@functools.cache
def shared_model(family):
    """A fixture's model, for tests that leave it as it is."""
    return load(fixtures.checkpoint(family))


def assert_logits(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-4, equal_nan=False)


def assert_same_weights(model, other):
    assert model.config == other.config
    for a, b in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def tensors_of(family):
    files = sorted(fixtures.checkpoint(family).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def write_config(folder, family, **changes):
    settings = json.loads((fixtures.checkpoint(family) / "config.json").read_text()) | changes
    settings = {key: value for key, value in settings.items() if value is not ABSENT}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def write_checkpoint(folder, family, tensors=None, **changes):
    write_config(folder, family, **changes)
    save_file(tensors_of(family) if tensors is None else tensors, folder / "model.safetensors")
    return folder
