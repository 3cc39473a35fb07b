"""The settings of a training run."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Literal

Decay = Literal["cosine", "linear", "constant"]

DEFAULT_SEQ_LEN = 2048
FINE_TUNING_RATE, FROM_SCRATCH_RATE = 2e-5, 6e-4
WARMUP_SHARE = 0.05
# A resumed run must keep these. The others change its length, its speed or what it writes.
FIXED = (
    "seq_len", "batch_size", "seed", "held_out", "dtype", "offload_optimizer", "learning_rate",
    "warmup_steps", "decay", "final_rate_share", "weight_decay", "beta1", "beta2", "max_grad_norm",
    "balance_loss", "z_loss",
)  # fmt: skip

_LEAST = {
    "steps": 1, "seq_len": 2, "batch_size": 1, "accumulate": 1, "data_parallel_size": 1,
    "tensor_parallel_size": 1, "keep_checkpoints": 1,
}  # fmt: skip
_BELOW = {
    "held_out": 1, "beta1": 1, "beta2": 1, "seed": 2**32, "learning_rate": 10, "steps": 2**31,
    "epochs": 2**31,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `mojax train`. None stands for a default that follows the model or data."""

    from_scratch: bool = False
    tokenizer: str | None = None
    revision: str | None = None
    dtype: str = "auto"
    implementation: Literal["auto", "mosaic", "xla", "interpret"] = "auto"

    steps: int | None = None
    epochs: float | None = None
    seq_len: int | None = None
    batch_size: int = 8
    accumulate: int = 1
    held_out: float = 0.02
    seed: int = 0

    learning_rate: float | None = None
    warmup_steps: int | None = None
    decay: Decay = "cosine"
    final_rate_share: float = 0.1
    weight_decay: float = 0.1
    beta1: float = 0.9
    beta2: float = 0.95
    max_grad_norm: float = 1.0
    balance_loss: float | None = None
    z_loss: float = 0.0

    remat: bool | None = None
    offload_optimizer: bool = False
    offload_update: Literal["stream", "cpu"] = "stream"
    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False

    eval_every: int = 100
    save_every: int = 500
    keep_checkpoints: int = 2
    allow_other_data: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) in (int, float):
                least, below = _LEAST.get(name, 0), _BELOW.get(name, math.inf)
                if not least <= value < below:
                    limit = f" and below {below}" if below < math.inf else ""
                    raise ValueError(f"{flag(name)} must be at least {least}{limit}, got {value}")
        if self.epochs == 0:
            raise ValueError("--epochs must be above 0")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give --steps or --epochs, not both")
        if (tokens := self.batch_size * (self.seq_len or 0)) >= 2**31:
            raise ValueError(f"--batch-size times --seq-len must be below 2^31, got {tokens:,}")
        if self.final_rate_share > 1:
            raise ValueError(f"--final-rate-share must be at most 1, got {self.final_rate_share}")
        if self.offload_update != "stream" and not self.offload_optimizer:
            raise ValueError("--offload-update needs --offload-optimizer")
        if self.batch_size % (self.accumulate * self.data_parallel_size):
            raise ValueError(
                f"--batch-size ({self.batch_size}) must be a multiple of --accumulate "
                f"({self.accumulate}) times --data-parallel-size ({self.data_parallel_size})"
            )

    def with_defaults(self, **defaults: Any) -> "Settings":
        """These settings, with `defaults` for those that are None."""
        missing = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return dataclasses.replace(self, **missing)

    def rate_at(self, step: int) -> float:
        """The learning rate of a step, counted from 1: up to its peak, then down to the last."""
        peak, warmup, steps = self.learning_rate, self.warmup_steps, self.steps
        assert peak is not None and warmup is not None and steps is not None
        if step <= warmup:
            return peak * step / warmup
        top = max(warmup, 1)
        done = (step - top) / max(steps - top, 1)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
        return peak * (self.final_rate_share + (1 - self.final_rate_share) * left[self.decay])


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
