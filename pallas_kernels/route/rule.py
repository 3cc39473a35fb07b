"""How logits become a token's experts and their weights."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

type Score = Literal["softmax", "sigmoid"]

LOWEST = jnp.finfo(jnp.float32).min
SIGMOID_EPS = 1e-20  # DeepSeek adds it to a sum of sigmoids, which may underflow


class PerExpert(NamedTuple):
    """A router's optional float32 vectors [E]."""

    bias: jax.Array | None = None
    selection_bias: jax.Array | None = None
    expert_scale: jax.Array | None = None


def sortable(x: jax.Array) -> jax.Array:
    """NaN and -inf rank last, but before an expert that cannot be chosen."""
    return jnp.where(x > LOWEST, x, LOWEST)


@jax.tree_util.register_static
@dataclass(frozen=True)
class RoutingRule:
    """The keywords of `route` that are no arrays, and their meaning for float32 logits [T, E]."""

    score: Score = "softmax"
    groups: int = 1
    kept_groups: int = 1
    normalize: bool = True
    routing_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.score not in ("softmax", "sigmoid"):
            raise ValueError(f"score must be softmax or sigmoid; got {self.score!r}")
        counts = self.kept_groups, self.groups
        if not all(isinstance(n, Integral) for n in counts) or not 1 <= counts[0] <= counts[1]:
            raise ValueError(
                "groups and kept_groups must be integers with 1 <= kept_groups <= groups; "
                f"got groups={self.groups!r}, kept_groups={self.kept_groups!r}"
            )
        if not isinstance(self.routing_scale, Real) or not 0 < self.routing_scale < math.inf:
            raise ValueError(f"routing_scale must be a positive number; got {self.routing_scale!r}")

    @property
    def drops_groups(self) -> bool:
        return self.kept_groups < self.groups

    def check(self, experts: int, k: int) -> None:
        """Refuse groups that do not suit a choice of `k` among so many experts."""
        size, rest = divmod(experts, self.groups)
        if rest or (self.drops_groups and size < 2):
            raise ValueError(f"{experts} experts make no {self.groups} equal groups of 2 or more")
        if k > self.kept_groups * size:
            raise ValueError(
                f"kept_groups={self.kept_groups} leaves {self.kept_groups * size} experts, "
                f"too few to choose {k}"
            )

    def scores(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits) if self.score == "softmax" else jax.nn.sigmoid(logits)

    def shares(self, logits: jax.Array) -> jax.Array:
        """The scores of these logits, divided by their sum."""
        if self.score == "softmax":
            return jax.nn.softmax(logits)
        # In logarithms, as a quotient's gradient would overflow where the sum is tiny.
        logs = jax.nn.log_sigmoid(logits)
        total = jnp.logaddexp(jax.nn.logsumexp(logs, -1, keepdims=True), math.log(SIGMOID_EPS))
        return jnp.exp(logs - total)

    def merits(self, logits: jax.Array, selection_bias: jax.Array | None) -> jax.Array:
        """What the experts are ranked by. Where the logits serve, they do not saturate."""
        if selection_bias is not None:
            return sortable(self.scores(logits) + selection_bias)
        return sortable(self.scores(logits) if self.drops_groups else logits)

    def choose(
        self, logits: jax.Array, k: int, selection_bias: jax.Array | None = None
    ) -> jax.Array:
        """The ids [T, k] of the best experts, from the best down."""
        merits = self.merits(logits, selection_bias)
        if self.drops_groups:
            tokens, experts = logits.shape
            grouped = merits.reshape(tokens, self.groups, experts // self.groups)
            sums = sortable(jax.lax.top_k(grouped, 2)[0].sum(-1))
            kept = jax.lax.top_k(sums, self.kept_groups)[1]
            is_kept = (kept[:, :, None] == jnp.arange(self.groups)).any(1)
            merits = jnp.where(is_kept[:, :, None], grouped, -jnp.inf).reshape(logits.shape)
        return jax.lax.top_k(merits, k)[1]

    def weigh(
        self, logits: jax.Array, ids: jax.Array, expert_scale: jax.Array | None = None
    ) -> jax.Array:
        """The weights [T, k] of the experts `ids`, however those were chosen."""

        def chosen(values: jax.Array) -> jax.Array:
            return jnp.take_along_axis(jnp.broadcast_to(values, logits.shape), ids, axis=1)

        weights = self.shares(chosen(logits)) if self.normalize else chosen(self.scores(logits))
        return self.scaled(weights, None if expert_scale is None else chosen(expert_scale))

    def scaled(self, weights: jax.Array, expert_scales: jax.Array | None) -> jax.Array:
        """The weights times `routing_scale`, and each times its own expert's scale."""
        if self.routing_scale != 1:
            weights *= float(self.routing_scale)
        return weights if expert_scales is None else weights * expert_scales
