"""The least time that a workload can take: its bytes or operations over a device's ceilings."""

import math
import timeit
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import numpy as np

from mojax.bench.ceilings import Ceilings, ceilings
from mojax.models import Config, Decoder
from mojax.models.checkpoint.outline import expert_matrices
from mojax.models.offload import on_host

FP8_SPEEDUP = 1488 / 726  # of matmuls, as measured on an H100; all known ceilings are Hopper's
_EXPERT_BYTES = {"fp8": 1, "mxfp4": 17 / 32}  # a weight; FP8's scales add under 1%


def sparse_layers(config: Config) -> int:
    """How many layers have experts."""
    return sum(map(config.is_sparse, range(config.num_layers)))


def even_experts(config: Config, tokens: float) -> float:
    """How many of a layer's experts a step is expected to touch, if tokens choose at random."""
    if not config.num_experts:
        return 0.0
    return config.num_experts * (1 - (1 - config.experts_per_token / config.num_experts) ** tokens)


def projection_weights(config: Config) -> int:
    """Matrix elements in all layers that every token uses, apart from the routers'."""
    sparse = sparse_layers(config)
    attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    mlps = sparse * config.shared_expert_size + (config.num_layers - sparse) * config.mlp_size
    return (config.num_layers * attention + 3 * mlps) * config.hidden_size


def attended_pairs(config: Config, start: int, end: int) -> int:
    """Query-key pairs, over all layers, of one sequence's positions `start` to `end` - 1."""

    def before(length: int, window: int | None) -> int:
        seen = min(length, window or length)
        return seen * (seen + 1) // 2 + (length - seen) * seen

    windows = map(config.window, range(config.num_layers))
    return sum(before(end, window) - before(start, window) for window in windows)


@dataclass(frozen=True)
class Floors:
    """One model's floors on one device. `itemsize` is the bytes of a value that is not quantized.

    The experts of `offloaded_layers` come over a link of `link_bytes_per_s`.
    """

    config: Config
    itemsize: int
    ceilings: Ceilings
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    offloaded_layers: int = 0
    link_bytes_per_s: float = math.inf

    @classmethod
    def of(cls, model: Decoder, kv_cache_dtype: str) -> "Floors":
        """The floors on the default device."""
        offloaded = sum(map(on_host, expert_matrices(model)))
        return cls(
            model.config, model.dtype.itemsize, ceilings(model.dtype.name),
            model.quantization, kv_cache_dtype, offloaded, _link() if offloaded else math.inf,
        )  # fmt: skip

    def memory_seconds(self, steps: int, experts: float, spans: Iterable[tuple[int, int]]) -> float:
        """The time to read the weights `steps` times, and the live cache for each decoded token.

        `experts` are read in each sparse layer; `spans` holds each sequence's decoded positions.
        A layer's experts cannot be fetched before its routing is known, so the link's time adds.
        """
        config = self.config
        head = config.vocab_size * config.hidden_size
        weights = (head + self._router_weights) * self.itemsize
        weights += projection_weights(config) * (1 if self.quantization == "fp8" else self.itemsize)
        resident = (sparse_layers(config) - self.offloaded_layers) * experts * self._expert_bytes
        pairs = sum(attended_pairs(config, start, end) for start, end in spans)
        cache = pairs * 2 * config.num_kv_heads * config.head_dim
        cache *= 1 if self.kv_cache_dtype.startswith("fp8") else self.itemsize
        on_device = (steps * (weights + resident) + cache) / self.ceilings.read_bytes_per_s
        return on_device + steps * self._link_seconds(experts)

    def compute_seconds(self, tokens: int, *, prompts: int = 1, scored: bool = False) -> float:
        """The time for the prompts' matrix products, or for the link's work beside them.

        Every token of a `scored` prompt goes through the head.
        """
        config = self.config
        experts = sparse_layers(config) * config.experts_per_token * self._expert_weights
        is_faster = self.quantization == "fp8" and self.ceilings.source == "known"
        matrices = (projection_weights(config) + experts) / (FP8_SPEEDUP if is_faster else 1)
        head = config.vocab_size * config.hidden_size if scored else 0
        linear = 2 * tokens * (matrices + self._router_weights + head)
        attention = 4 * attended_pairs(config, 0, tokens) * config.num_heads * config.head_dim
        link = self._link_seconds(even_experts(config, prompts * tokens))
        return max(prompts * (linear + attention) / self.ceilings.matmul_flops, link)

    @property
    def _router_weights(self) -> int:
        return sparse_layers(self.config) * self.config.num_experts * self.config.hidden_size

    @property
    def _expert_weights(self) -> int:
        return 3 * self.config.expert_size * self.config.hidden_size

    @property
    def _expert_bytes(self) -> float:
        return self._expert_weights * _EXPERT_BYTES.get(self.quantization or "", self.itemsize)

    def _link_seconds(self, experts: float) -> float:
        return self.offloaded_layers * experts * self._expert_bytes / self.link_bytes_per_s


def _link() -> float:
    """The bytes a second from pinned host memory to the default device, as measured now."""
    device = jax.sharding.make_single_device_sharding(jax.devices()[0])
    data = jax.device_put(np.ones(2**28, np.uint8), device.with_memory_kind("pinned_host"))
    times = timeit.repeat(lambda: jax.device_put(data, device).block_until_ready(), number=1)
    return data.nbytes / min(times)
