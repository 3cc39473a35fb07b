import jax
import numpy as np
import pytest

from mojax.engine.sampling import init_state, install
from mojax.engine.sampling.penalties import adjust
from mojax.engine.sampling.row_options import unpack
from mojax.params import SamplingParams
from tests.engine.sampling.support import pack

LOGITS = np.float32([2, -2, 4, -4, 1, 0])
PROMPT, ANSWER = [0, 1, 0], [2, 3, 2]


@jax.jit
def adjust_rows(state, words, slots, lengths):
    return adjust(np.stack([LOGITS, LOGITS]), state, unpack(words, slots), slots, lengths)


def adjusted(**options):
    """The logits of a request in a reused slot; its neighbour's slot holds stale entries."""
    stale = SamplingParams(logit_bias={4: 50, 5: 9}, min_tokens=9)
    params = SamplingParams(**options)
    state = init_state(3, 8, LOGITS.size)
    for slot in range(3):
        state = install(state, slot, [4] * 8, stale, [0, 1, 2])
    state = install(state, 2, PROMPT + ANSWER, params, [5, 5, 3])
    words = pack([SamplingParams(), params], prompt_length=len(PROMPT))
    neighbour, row = adjust_rows(state, words, np.int32([1, 2]), np.int32([6, 6]))
    np.testing.assert_array_equal(neighbour, LOGITS)
    return row.tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repetition_penalty": 2}, [1, -4, 2, -8, 1, 0]),
        ({"repetition_penalty": 0.5}, [4, -1, 8, -2, 1, 0]),
        ({"presence_penalty": 1.5}, [2, -2, 2.5, -5.5, 1, 0]),
        ({"frequency_penalty": -0.5}, [2, -2, 5, -3.5, 1, 0]),
        ({"logit_bias": {0: -1, 5: 100, 2: -np.inf}}, [1, -2, -np.inf, -4, 1, 100]),
        ({"min_tokens": 4}, [2, -2, 4, -np.inf, 1, -np.inf]),
        ({"min_tokens": 3}, [2, -2, 4, -4, 1, 0]),
        ({"min_tokens": 4, "logit_bias": {5: 100}}, [2, -2, 4, -np.inf, 1, -np.inf]),
        (
            {"logit_bias": {2: -6}, "repetition_penalty": 2, "frequency_penalty": 1},
            [1, -4, (4 - 6) * 2 - 2, -9, 1, 0],
        ),
    ],
    ids=str,
)
def test_adjusted_logits(options, expected):
    assert adjusted(**options) == expected


def test_extreme_options_do_not_look_like_a_broken_model():
    assert np.isfinite(adjusted(logit_bias={0: 1e300, 2: 1e20}, repetition_penalty=1e-300)).all()


def test_install_donates_the_state_and_refuses_what_does_not_fit():
    params = SamplingParams(presence_penalty=1)
    old = init_state(3, 8, LOGITS.size)
    new = install(old, 0, [1, 2], params, [])
    assert old.history.is_deleted()
    with pytest.raises(ValueError, match="at most 8 entries, got 9"):
        install(new, 0, [1] * 9, params, [])
    assert new.history[0, :2].tolist() == [1, 2]
