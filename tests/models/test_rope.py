import json

import jax.numpy as jnp
import numpy as np
import pytest

from mojax.models import Rope
from mojax.models.checkpoint import read_config
from mojax.models.rope import frequencies, rotation
from tests import fixtures
from tests.models.helpers import write_config

CASES = json.loads((fixtures.FOLDER / "rope.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_frequencies_match_transformers_at_published_sizes(name, tmp_path):
    case = CASES[name]
    folder = write_config(tmp_path, "llama", rope_parameters=case["rope_parameters"])
    rope = read_config(folder).rope
    actual, wanted = frequencies(rope, 128), np.float32(case["frequencies"])
    assert actual.dtype == np.float32
    # torch's own float32 power is now and then off in the last bit.
    np.testing.assert_array_max_ulp(actual, wanted, maxulp=2)
    assert (actual == wanted).mean() > 0.9
    assert rope.amplitude == pytest.approx(case["amplitude"])


def test_rotation_turns_each_pair_at_its_own_rate():
    cos, sin = rotation(Rope(theta=100, amplitude=2), 4, jnp.array([0, 3]))
    np.testing.assert_allclose(cos, 2 * np.cos([[0, 0], [3, 0.3]]), atol=1e-6)
    np.testing.assert_allclose(sin, 2 * np.sin([[0, 0], [3, 0.3]]), atol=1e-6)
    assert cos.dtype == sin.dtype == jnp.float32
