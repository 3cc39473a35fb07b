"""What a family has to say about itself."""

from collections.abc import Callable
from dataclasses import dataclass

from ..config import Config
from .settings import Settings


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """One spelling of a sparse layer's tensors, below `model.layers.N.`.

    A name with `{expert}` in it stands for one tensor an expert; any other holds them all.
    """

    router: str
    gate_up: tuple[str, ...]  # gate and up apart, or one tensor with the gate half first
    down: str
    interleaved: bool = False  # gate and up alternate, and matrices are [in, out] unless in MXFP4


@dataclass(frozen=True)
class Family:
    """A class in transformers, a translation of config.json, and the spellings of the experts.

    The first spelling is the published one, which `save` writes.
    """

    architecture: str
    translate: Callable[[Settings], Config]
    spellings: tuple[ExpertNames, ...] = ()

    @property
    def published(self) -> ExpertNames | None:
        return next(iter(self.spellings), None)


PER_EXPERT = ExpertNames(
    router="mlp.gate.weight",
    gate_up=("mlp.experts.{expert}.gate_proj.weight", "mlp.experts.{expert}.up_proj.weight"),
    down="mlp.experts.{expert}.down_proj.weight",
)
# How transformers 5 holds most families in memory, and so sometimes saves them.
STACKED = ExpertNames(
    router="mlp.gate.weight",
    gate_up=("mlp.experts.gate_up_proj",),
    down="mlp.experts.down_proj",
)
