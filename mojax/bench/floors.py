"""The least time that a workload can take: its bytes or operations over a device's ceilings."""

from collections.abc import Iterable
from dataclasses import dataclass

from mojax.bench.ceilings import Ceilings
from mojax.models.config import Config


def sparse_layers(config: Config) -> int:
    """How many layers have experts."""
    return sum(map(config.is_sparse, range(config.num_layers)))


def even_experts(config: Config, tokens: float) -> float:
    """How many of a layer's experts a step is expected to touch, if tokens choose at random."""
    if not config.num_experts:
        return 0.0
    return config.num_experts * (1 - (1 - config.experts_per_token / config.num_experts) ** tokens)


def layer_weights(config: Config, experts: float) -> float:
    """Matrix elements in all layers, counting `experts` experts in each sparse one."""
    sparse = sparse_layers(config)
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    moe = config.num_experts + 3 * config.expert_size * experts
    mlp = 3 * config.mlp_size
    rows = config.num_layers * attention + sparse * moe + (config.num_layers - sparse) * mlp
    return rows * config.hidden_size


def attended_pairs(config: Config, start: int, end: int) -> int:
    """Query-key pairs, over all layers, of one sequence's positions `start` to `end` - 1."""

    def before(length: int, window: int | None) -> int:
        seen = min(length, window or length)
        return seen * (seen + 1) // 2 + (length - seen) * seen

    windows = map(config.window, range(config.num_layers))
    return sum(before(end, window) - before(start, window) for window in windows)


@dataclass(frozen=True)
class Floors:
    """One model's floors on one device. `itemsize` is the bytes of a weight or a cached value."""

    config: Config
    itemsize: int
    ceilings: Ceilings

    def memory_seconds(self, steps: int, experts: float, spans: Iterable[tuple[int, int]]) -> float:
        """The time to read the weights `steps` times, and the live cache for each decoded token.

        `experts` are read in each sparse layer; `spans` holds each sequence's decoded positions.
        """
        config = self.config
        weights = layer_weights(config, experts) + config.vocab_size * config.hidden_size
        pairs = sum(attended_pairs(config, start, end) for start, end in spans)
        cache = pairs * 2 * config.num_kv_heads * config.head_dim
        return (steps * weights + cache) * self.itemsize / self.ceilings.read_bytes_per_s

    def compute_seconds(self, tokens: int) -> float:
        """The time for the matrix products of one prompt's prefill."""
        config = self.config
        linear = 2 * tokens * layer_weights(config, config.experts_per_token)
        attention = 4 * attended_pairs(config, 0, tokens) * config.num_heads * config.head_dim
        return (linear + attention) / self.ceilings.matmul_flops
