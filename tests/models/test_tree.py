import dataclasses

import jax
from flax import nnx

from mojax.models import Decoder
from mojax.models.tree import modules_in
from tests.llm.helpers import CONFIG


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_it_finds_what_flax_finds_in_the_same_order():
    config = dataclasses.replace(CONFIG, num_layers=11)
    model = nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
    model.again = model.layers[10].moe
    model.extra = nnx.data({"b": [nnx.Module(), 1], "a": (model.norm, nnx.Dict(c=nnx.Module()))})
    model.pair = nnx.data(Pair(nnx.Module(), 2))
    ours, theirs = ([(p, id(x)) for p, x in f(model)] for f in (modules_in, nnx.iter_modules))
    assert ours == theirs
