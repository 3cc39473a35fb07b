"""What a family has to say about itself."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..config import Config
from .common import check_unread_keys, is_same, usual_keys
from .naming import ExpertNames, Naming
from .rotary import longest, rope_keys
from .settings import Settings


@dataclass(frozen=True)
class Family:
    """A class in transformers, its config.json both ways, and the names of its tensors.

    `spellings` are those of the experts. The first is the published one, which `save` writes.
    `fit_naming` adds what depends on a model's sizes to the `naming`. `wrapper` is the
    `model_type` of the multimodal models that have one of this family as their `text_config`.
    `aliases` are other values of `model_type` for the same model.
    """

    architecture: str
    translate: Callable[[Settings], Config]
    spellings: tuple[ExpertNames, ...] = ()
    describe: Callable[[Config], dict[str, Any]] = usual_keys
    naming: Naming = field(default_factory=Naming)
    fit_naming: Callable[[Naming, Config], Naming] | None = None
    wrapper: str | None = None
    aliases: tuple[str, ...] = ()

    def fitted(self, config: Config) -> "Family":
        """The family with the names of this model's tensors."""
        naming = self.fit_naming(self.naming, config) if self.fit_naming else self.naming
        return dataclasses.replace(self, naming=naming)

    @property
    def namings(self) -> list[Naming]:
        """Each way in which a checkpoint may name its tensors, the published one first."""
        spellings = self.spellings or (self.naming.experts,)
        return [
            dataclasses.replace(naming, experts=experts)
            for naming in self.naming.with_each_prefix
            for experts in spellings
        ]

    @property
    def published(self) -> Naming:
        return self.namings[0]

    def read(self, settings: Settings) -> Config:
        """`translate`, unless a key that it leaves unread describes another model."""
        config = self.translate(settings)
        check_unread_keys(settings, config)
        if settings.flag("use_sliding_window") and not config.normalized().sliding_window:
            by_rule = self.translate(Settings(settings.values | {"layer_types": None}))
            if by_rule.normalized().sliding_window:
                raise ValueError(
                    "use_sliding_window and max_window_layers give some layers a window, "
                    "but layer_types gives it to none; correct one, or remove layer_types"
                )
        return config

    def misfits(self, config: Config, keys: Mapping[str, Any]) -> list[str]:
        """The fields of `config` that would be different once these keys were read."""
        ours, theirs = map(_facts, (config, self.translate(Settings(keys))))
        return [f"{k}={getattr(config, k)!r}" for k in ours if not is_same(ours[k], theirs[k])]


def _facts(config: Config) -> dict[str, Any]:
    length = longest(config.rope, config.max_length)
    return vars(config.normalized()) | {"rope": rope_keys(config.rope), "max_length": length}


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
